"""Writing a batch of transactions into a cache, as one more delta of each table that they change. Calls block.

The rule is that of `store.maintenance.merge`. Only the steps that read a large table become jobs on the cluster: new
facts that join small dimensions need none.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rewriter.matching.cache_schema import Rollup
from store.backends.spark import dialect
from store.backends.spark.lake import REPLICA_ROWS, Lake
from store.backends.spark.layers import Layer, next_number
from store.backends.spark.location import Files
from store.engine.dialect import from_text
from store.engine.sessions import registered
from store.engine.standard_sql import Dialect
from store.maintenance.backend import Merged
from store.maintenance.decode import Changes, Decoder, Truncation, absent_keys_sql, unidentified
from store.maintenance.merge import listed_rows
from store.maintenance.versions import next_version
from store.maintenance.widen import admitted, may_reach_old_facts
from store.materialize.join_stats import recounted
from store.materialize.rollups import Regrouping
from store.replication.spool import Transaction
from store.schema.join_sql import Joins
from store.schema.layout import Layout
from store.schema.mirror import LEAF, Mirror, same_row, select_list
from store.schema.version import CacheVersion


@dataclass(slots=True)
class _Change:
    """What a merge has done to one mirror so far."""

    before: str  # The mirror's relation before the merge.
    layers: list[Layer] = field(default_factory=list)
    only_new: bool = True

    @property
    def deletes(self) -> list[Files]:
        return [layer.deletes for layer in self.layers if layer.deletes]


def merge(lake: Lake, version: CacheVersion, transactions: Sequence[Transaction], decoder: Decoder) -> Merged:
    layout, changes = version.layout, dict[int, _Change]()
    for batch in decoder.batches(layout, transactions):
        oid = batch.table if isinstance(batch, Truncation) else batch.mirror.table.oid
        change = changes[oid] = changes.get(oid) or _Change(lake.relation(layout.mirrors[oid].name))
        if isinstance(batch, Truncation):
            change.layers.append(_truncate(lake, layout.mirrors[oid], batch.leaf))
            change.only_new = False
        else:
            layout = admitted(layout, batch)
            change.layers.append(_apply(lake, batch))
            change.only_new &= batch.only_new

    dimensions = {role.table.oid for role in layout.schema.roles[1:]} & changes.keys()
    differing = {oid: _differing(lake, layout.mirrors[oid], changes[oid]) for oid in dimensions}
    affected, keys = _affected(lake, layout, changes, differing)
    lost, gained = _rejoin(lake, layout, affected, keys) if affected else (None, None)
    join_stats = recounted(lake, affected, layout, {oid: each.only_new for oid, each in changes.items()})

    dimension_rows = {}
    for oid, files in differing.items():
        with lake.lent(files) as relation:
            dimension_rows[oid] = listed_rows(lake.session, layout.mirrors[oid], relation)
    regroup = partial(_regroup, lake, version, lost if lost and lost.rows else None, gained)
    added, removed = (each.rows if each else 0 for each in (gained, lost))
    return Merged(next_version(lake, version, layout, join_stats, added, removed, regroup), dimension_rows)


def _apply(lake: Lake, changes: Changes) -> Layer:
    mirror, number = changes.mirror, next_number(lake.session)
    table, columns = mirror.name, mirror.conversions()
    flags = [name for name in changes.rows.column_names if name.endswith("_unchanged")]
    origins = {
        f"{key}_origin": mirror.stored[name].physical
        for key, name in zip(mirror.identity, mirror.key or (), strict=False)
    }
    carried = {name: name for name in flags + ["existed"] * bool(flags)} | {
        name: from_text(name, physical) for name, physical in origins.items() if flags
    }
    staged = f"SELECT {select_list(columns | carried)} FROM batch"
    with registered(lake.session, {"batch": changes.rows}):
        is_append = changes.only_new or (mirror.is_bag and all(changes.rows["present"].to_pylist()))
        deletes = None if is_append else lake.write_delta(table, staged, number, mirror.identity, lake.local)
        if deletes and not mirror.is_bag:
            changes.check_growth(changes.rows["present"].to_pylist().count(True) - _count_held(lake, mirror, deletes))
        if not flags and (is_append or not mirror.is_bag):
            rows = lake.write_delta(table, f"{staged} WHERE present", number, site=lake.local)
            return lake.add_delta(table, number, rows, deletes)
        batch = lake.view(lake.write(staged, site=lake.local))
    if flags and lake.counts(lambda _: absent_keys_sql(mirror, batch))[0]:
        raise unidentified(mirror)
    select = _bag_rows(mirror, batch) if mirror.is_bag else _filled_rows(mirror, batch, flags)
    return lake.add_delta(table, number, lake.write_delta(table, select, number), deletes)


def _count_held(lake: Lake, mirror: Mirror, keys: Files) -> int:
    """How many of the mirror's rows have these keys."""
    same = same_row("old", "gone", {name: name for name in mirror.identity})
    select = f"SELECT count(*) FROM {mirror.name} old SEMI JOIN {lake.view(keys)} gone ON {same}"
    return lake.counts(lambda _: select)[0]


def _bag_rows(mirror: Mirror, batch: str) -> str:
    """All the copies that are left of each row that came or went."""
    listed = select_list({name: name for name in mirror.conversions()} | {"present": "TRUE"})
    old = f"SELECT {listed} FROM {mirror.name} old SEMI JOIN {batch} USING ({', '.join(mirror.identity)})"
    new = f"SELECT {listed} FROM {batch} WHERE"
    return f"({old} UNION ALL {new} present) EXCEPT ALL {new} NOT present"


def _filled_rows(mirror: Mirror, batch: str, flags: Sequence[str]) -> str:
    """A select of the batch's rows, with the large unchanged values that the stream left out taken from the mirror."""
    columns = {}
    for name in mirror.conversions():
        flag = f"{name.removesuffix('_scale')}_unchanged"
        columns[name] = f"CASE WHEN {flag} THEN old.{name} ELSE new.{name} END" if flag in flags else f"new.{name}"
    same = " AND ".join(f"old.{key} = new.{key}_origin" for key in mirror.identity)
    return f"SELECT {select_list(columns)} FROM {batch} new LEFT JOIN {mirror.name} old ON {same} WHERE new.present"


def _truncate(lake: Lake, mirror: Mirror, leaf: int) -> Layer:
    where = f" WHERE {mirror.stored[LEAF.name].name} = {leaf}" if LEAF.name in mirror.stored else ""
    number = next_number(lake.session)
    deletes = lake.write_delta(mirror.name, f"SELECT * FROM {mirror.name}{where}", number, mirror.identity)
    return lake.add_delta(mirror.name, number, None, deletes)


def _differing(lake: Lake, mirror: Mirror, change: _Change) -> Files:
    """A dimension's rows that differ, both as they were and as they are."""
    new = f"SELECT * FROM {lake.relation(mirror.name, change.layers)}"
    if not change.deletes:
        return lake.write(new)
    same = same_row("old", "gone", {name: name for name in mirror.identity})
    old = f"SELECT * FROM {change.before} old SEMI JOIN {lake.view(*change.deletes)} gone ON {same}"
    return lake.write(f"({old} EXCEPT ALL {new}) UNION ALL ({new} EXCEPT ALL {old})")


def _affected(
    lake: Lake, layout: Layout, changes: dict[int, _Change], differing: dict[int, Files]
) -> tuple[Joins | None, list[str]]:
    """The affected facts as they now are, and selects of the keys whose wide rows must go."""
    fact, keys, reaching = layout.mirror(0), [], {}
    identity = ", ".join(f"r0.{name}" for name in fact.identity)
    if own := changes.get(fact.table.oid):
        keys = [f"SELECT {identity} FROM {lake.view(*own.deletes)} r0"] if own.deletes else []
    for role in range(1, len(layout.schema.roles)):
        files = differing.get(oid := layout.mirror(role).table.oid)
        if files and files.rows and may_reach_old_facts(layout, role, only_new=changes[oid].only_new):
            reaching[role] = lake.view(files)
    facts = lake.relation(fact.name, own.layers if own else [])
    if reaching:
        reached = lake.view(lake.write(partial(_reached_sql, layout, reaching)))
        keys.append(f"SELECT {identity} FROM {reached} r0")
        on = f"{reached} reached ON {same_row('r0', 'reached', {name: name for name in fact.identity})}"
        both = f"SELECT * FROM {fact.name} r0 SEMI JOIN {on} UNION ALL SELECT * FROM {facts} r0 ANTI JOIN {on}"
        facts = lake.view(lake.write(both))
    return Joins(layout, {0: facts}) if own or reaching else None, keys


def _reached_sql(layout: Layout, changed: Mapping[int, str], spoken: Dialect) -> str:
    """The keys of the facts that reach these rows, which are given by role."""
    identity, joins = ", ".join(f"r0.{name}" for name in layout.mirror(0).identity), Joins(layout).written_in(spoken)
    return " UNION ALL ".join(f"SELECT {identity} {joins.reaching(*each)}" for each in changed.items())


def _rejoin(lake: Lake, layout: Layout, affected: Joins, keys: Sequence[str]) -> tuple[Files | None, Files]:
    """Join the affected facts again. Returns the rows that the wide table has lost, and those that it has gained."""
    table, number, deletes, lost = layout.table, next_number(lake.session), None, None
    if keys:
        renamed = select_list({name: key for key, name in layout.identity.items()})
        select = f"SELECT {renamed} FROM ({' UNION ALL '.join(keys)})"
        deletes = lake.write_delta(table, select, number, layout.identity.values())
        same = " AND ".join(f'old."{name}" = gone."{name}"' for name in layout.identity.values())
        lost = lake.write(f"SELECT * FROM {table} old SEMI JOIN {lake.view(deletes)} gone ON {same}")
    gained = lake.write_delta(table, lambda spoken: affected.written_in(spoken).wide_rows(), number)
    lake.add_delta(table, number, gained, deletes)
    return lost, gained


def _regroup(
    lake: Lake, version: CacheVersion, lost: Files | None, gained: Files | None, layout: Layout
) -> dict[str, int]:
    """Add a delta to each roll-up, and return their group counts. DuckDB does the work if it has all the inputs."""
    assert gained
    session, replicas, done = lake.session, set(lake.replicas()), list[Rollup]()
    changed = {name: files for name, files in (("lost", lost), ("gained", gained)) if files}
    if is_small := lake.is_small(changed.values()):
        for name, files in changed.items():
            lake.download(f"TEMP TABLE {name}", files, layout.wide.stored.values())
    columns = select_list({name: f'"{name}"' for name in layout.outputs})
    remote = {name: f"(SELECT {columns} FROM {lake.view(files)})" for name, files in changed.items()}

    for rollup in layout.wide.rollups:
        table, number, keys = rollup.table, next_number(session), [key.name for key in rollup.keys.values()]
        here = Regrouping(layout, rollup, done, "lost" if lost else None, "gained")
        if is_small and table in replicas and _stage_locally(lake, here, replicas):
            deletes = lake.write_delta(table, "FROM touched", number, keys, lake.local)
            rows = lake.write_delta(table, "FROM regrouped", number, site=lake.local)
        else:
            there = replace(here, lost=remote.get("lost"), gained=remote["gained"])
            deletes = lake.write_delta(table, there.touched_sql(dialect), number, keys, lake.remote)
            rows = lake.write_delta(table, there.regrouped_sql(dialect, lake.view(deletes)), number, site=lake.remote)
            if table in replicas:
                lake.download("TEMP TABLE touched", deletes, rollup.keys.values())
                lake.download("TEMP TABLE regrouped", rows, rollup.held)
        lake.add_delta(table, number, rows, deletes)
        # One that Spark alone has is not counted again. It stays there until it is built anew.
        groups = here.apply(lake) if table in replicas else version.groups[table]
        if groups > REPLICA_ROWS:
            session.execute(f"DROP TABLE IF EXISTS {table}")
            replicas.discard(table)
        done.append(replace(rollup, rows=groups))
    for name in (*changed, "touched", "regrouped"):
        session.execute(f"DROP TABLE IF EXISTS temp.{name}")
    return {rollup.table: rollup.rows for rollup in done}


def _stage_locally(lake: Lake, regrouping: Regrouping, replicas: Collection[str]) -> bool:
    """Stage a roll-up's change in DuckDB. Returns False if its groups must be computed again from a large table."""
    wide, source = regrouping.layout.wide, regrouping.recomputation
    if source is None or source.table in replicas:
        regrouping.stage(lake.session)
    elif source.table == wide.table and lake.is_small(lake.files(wide.table)):
        with lake.opened(wide.table, wide.stored.values()) as relation:
            replace(regrouping, relations={wide.table: relation}).stage(lake.session)
    else:
        return False
    return True
