"""Answering with changes that are not merged yet, and writing nothing.

A query reads the stored rows less those of the affected facts, plus those facts joined afresh. That holds
just as well once some of the changes have been merged, so a merge need not wait for such a query.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import pyarrow

from pgwire.pgoutput import UNCHANGED
from rewriter.scalars import EngineQuery
from store.engine import EngineError, Rows
from store.joins import Joins
from store.layout import Layout
from store.mirror import select_list
from store.replication.spool import Transaction
from store.upkeep.changes import Changes, Decoder, Row, Truncation
from store.upkeep.fit import differing_columns, fitted, may_reach_old_facts

# Past these a merge is cheaper, and decoding would hold up the event loop.
MAX_CHANGES = 3_000
MAX_BYTES = 2 << 20
_BELIED = "a changed row belies the census"


class Unmerged(Exception):
    """The query cannot be answered until the changes have been merged."""


def needs_merge(error: EngineError) -> bool:
    return str(error).endswith(_BELIED)


@dataclass(frozen=True, slots=True)
class Overlay:
    """The net effect of some transactions on a copy's mirrors. Tables are by OID."""

    layout: Layout
    transactions: Sequence[Transaction] = ()
    changes: Mapping[int, Changes] = field(default_factory=dict)
    misfits: frozenset[tuple[int, str]] = frozenset()  # Columns with a value that is unknown, or breaks the layout.
    truncated: frozenset[int] = frozenset()

    def up_to(self, transactions: Sequence[Transaction], decoder: Decoder) -> "Overlay":
        """The overlay of those transactions. If they begin with this one's, only the rest are decoded."""
        known = len(self.transactions)
        if list(transactions[:known]) != list(self.transactions):
            return Overlay(self.layout).up_to(transactions, decoder)
        changes, truncated = dict(self.changes), set(self.truncated)
        added: dict[int, list[Row]] = {}
        for message in (message for each in transactions[known:] for message in each.messages()):
            for change in decoder.changes(message):
                if isinstance(change, Truncation):
                    truncated.add(change.table)
                    continue
                if (table := change.table) not in added:
                    changes[table] = changes[table].copy() if table in changes else Changes(self.layout.mirrors[table])
                changes[table].add(change.old, change.new)
                added.setdefault(table, []).extend(filter(None, [change.new]))
        misfits = {(table, name) for table, rows in added.items() if rows for name in self._misfits(table, rows)}
        return Overlay(self.layout, transactions, changes, self.misfits | misfits, frozenset(truncated))

    def rows(self, query: EngineQuery) -> Rows | None:
        """What the query must read, or None if its table will do. Raises Unmerged."""
        changed = {oid: each.only_new for oid, each in self.changes.items()} | dict.fromkeys(self.truncated, False)
        sql, columns = _fold(self.layout, query, frozenset(changed.items()))
        for oid, names in columns.items():
            if oid in self.truncated or any((oid, name) in self.misfits for name in names):
                raise Unmerged

        def inputs() -> dict[str, pyarrow.Table]:
            tables = {}
            for oid, names in columns.items():
                cells = self.changes[oid].columns()
                tables[f"pending_{oid}"] = self.changes[oid].to_arrow({name: cells[name] for name in names})
            return tables

        return Rows(sql, inputs) if sql else None

    def _misfits(self, table: int, rows: list[Row]) -> set[str]:
        columns = dict(zip(self.layout.mirrors[table].stored, zip(*rows, strict=True), strict=True))
        unknown = {name for name, cells in columns.items() if UNCHANGED in cells}
        return unknown | differing_columns(self.layout, fitted(self.layout, table, columns), table)


@lru_cache(256)
def _fold(
    layout: Layout, query: EngineQuery, changed: frozenset[tuple[int, bool]]
) -> tuple[str | None, dict[int, list[str]]]:
    """The SQL, and the columns that it reads of each table's changes. `changed` says which have only new rows."""
    only_new, fact = dict(changed), layout.mirror(0)
    outputs = sorted({column.name for column in query.columns()})
    roles = _roles_relied_on(layout, query, outputs)
    changed_roles = [role for role in roles if layout.mirror(role).table.oid in only_new]
    if not changed_roles:
        return None, {}
    if fact.is_bag or not all(_is_foldable(layout, role, changed_roles) for role in roles):
        raise Unmerged
    columns = _columns_read(layout, roles, outputs)
    pending, relations = {}, {}
    for role in changed_roles:
        mirror = layout.mirror(role)
        conversions = mirror.conversions(columns[mirror.table.oid])
        pending[role] = f"(SELECT {select_list(conversions)} FROM pending_{mirror.table.oid} batch)"
        relations[role] = (
            f"(SELECT {', '.join(conversions)} FROM {mirror.name} ANTI JOIN {pending[role]} "
            f"USING ({', '.join(mirror.identity)}) UNION ALL FROM {pending[role]} WHERE present)"
        )
    relations.pop(0, None)

    affected = [f"FROM {pending[0]}"] if 0 in pending else []
    if reaching := {
        role: pending[role]
        for role in relations
        if may_reach_old_facts(layout, role, only_new=only_new[layout.mirror(role).table.oid])
    }:
        reached = Joins(layout, relations).reaching(reaching, fact.conversions(columns[fact.table.oid]))
        others = f" ANTI JOIN {pending[0]} USING ({', '.join(fact.identity)})" if 0 in pending else ""
        affected.append(f"FROM ({reached}){others}")
    read = {oid: names for oid, names in columns.items() if oid in only_new}
    if not affected:
        return None, read
    return _union(layout, roles, outputs, relations, " UNION ALL ".join(affected)), read


def _union(layout: Layout, roles: list[int], outputs: list[str], relations: dict[int, str], affected: str) -> str:
    """The plan trusts the census, so a row that belies it raises. OFFSET keeps filters from hiding one."""
    joins = Joins(layout, relations | {0: "(FROM affected WHERE present)"})
    belied = [
        joins.orphaned(role) if layout.census[role].unmatched else joins.unmatched(role)
        for role in roles
        if role and not layout.census[role].orphans
    ]
    kept = " AND ".join(layout.matched_sql(role) for role in roles if layout.shape.roles[role].required)
    where = f"CASE WHEN {' OR '.join(belied)} THEN error('{_BELIED}') ELSE {kept} END" if belied else kept
    same_fact = " AND ".join(f'stored."{name}" = affected.{key}' for key, name in layout.identity.items())
    stored = ", ".join(f'stored."{name}"' for name in outputs)
    return (
        f"(WITH affected AS MATERIALIZED ({affected}) "
        f"SELECT {stored or 1} FROM {layout.table} stored ANTI JOIN affected ON {same_fact} "
        f"UNION ALL (SELECT {joins.outputs(outputs) or 1} FROM {joins.sql(roles)} WHERE {where} OFFSET 0))"
    )


def _roles_relied_on(layout: Layout, query: EngineQuery, outputs: list[str]) -> list[int]:
    """Each of the others is proven to add only columns, whatever rows it has, and the query reads none."""
    roles = {*query.roles, *(layout.outputs[name].role for name in outputs)}
    for index, (role, census) in enumerate(zip(layout.shape.roles, layout.census, strict=True)):
        if role.required or census.unreferenced == 0:
            roles.add(index)
    return sorted(set().union(*map(layout.shape.ancestry, roles)))


def _is_foldable(layout: Layout, role: int, changed_roles: list[int]) -> bool:
    """The stream gives only the key of a row as it was, so that must be all that the role is joined on."""
    if layout.census[role].unreferenced == 0 and {0, role} & set(changed_roles):
        return False
    link = {own.name for _, own in layout.shape.roles[role].link}
    return role not in changed_roles or link <= set(layout.mirror(role).key or ())


def _columns_read(layout: Layout, roles: list[int], outputs: list[str]) -> dict[int, list[str]]:
    read = {(layout.outputs[name].role, layout.outputs[name].column) for name in outputs}
    for role in roles:
        read |= {(role, name) for name in layout.mirror(role).key or ()}
        read |= {(column.relation, column.name) for pair in layout.shape.roles[role].link for column in pair}
    by_table = {(layout.mirror(role).table.oid, name) for role, name in read}
    return {oid: sorted(name for table, name in by_table if table == oid and name) for oid, _ in by_table}
