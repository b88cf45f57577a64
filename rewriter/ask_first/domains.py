"""Domains that PostgreSQL lists for the engine, so that facts can be grouped below a range join, as in gap filling.

Where facts are compared with a few outer rows, such as a series or a calendar table, the session is first asked for the
values that those rows bring to the comparisons. The engine joins the facts to that list and groups them by it, and the
finish joins the outer rows to those groups by equality (`normalize.domains`).

Near miss: `(SELECT day FROM calendar LIMIT 7)` may give the question and the finish other rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from catalog.types import BUILTIN, TIMES, Kind
from rewriter.ask_first.questions import MOST_READ, Answer, Questions, Rows, Use
from rewriter.ask_first.tables import tied
from rewriter.logical.join_graph import Group, crossed, denormalise, equated, normalise
from rewriter.logical.nodes import (
    Construct,
    Expr,
    FromItem,
    Join,
    JoinKind,
    Node,
    Operator,
    Partial,
    Ref,
    Scan,
    Select,
    Syntax,
)
from rewriter.logical.trees import free_relations, is_row_local, leaves, position, rebuild
from rewriter.logical.types import likely_type
from rewriter.lowering.expressions import Lowering
from rewriter.lowering.listed_rows import column_of, listed_input
from rewriter.lowering.relation import Input
from rewriter.lowering.session_inputs import as_compared
from rewriter.normalize.decorrelate import Link, Outer, Unlinked, by_equality
from rewriter.normalize.domains import conditions_on, unpadded
from rewriter.physical.nodes import Value

_COMPARISONS = ("=", "<", "<=", ">", ">=")
_COMPARED = (Kind.INTEGER, Kind.NUMERIC, Kind.FLOAT, *TIMES)


@dataclass(frozen=True, slots=True)
class _Domain:
    item: Partial
    conditions: dict[Expr, Expr]  # As they read the domain, by the original.
    links: tuple[Link, ...]

    @property
    def on(self) -> list[Expr]:
        return [link.on(link.key) for link in self.links]


@dataclass(frozen=True, slots=True)
class ListedDomains:
    """The domains of one select. A partial stands for each, until it is joined to the facts' input."""

    questions: Questions
    lowering: Lowering
    listed: dict[int, tuple[Input, Answer]] = field(default_factory=dict)  # By partial.

    def in_joins(self, select: Select, matched: set[int]) -> Select:
        """Rewrite the joins between outer rows and the relations that a cache stands for."""
        assert select.source is not None
        top, before = normalise(select.source, select.where), len(self.listed)
        if any(group.full_joins for group in top.groups()):
            return select
        self._in_group(matched, [top])
        source, where = denormalise(top)
        return replace(select, source=source, where=where) if len(self.listed) > before else select

    def in_subquery(self, inner: Select, outer: Outer) -> Unlinked | None:
        """Unlink a subquery whose WHERE compares its rows with outer ones."""
        own, items = {leaf.id for leaf in leaves(inner.source)}, list(unpadded(outer.source))
        source, where, links = inner.source, inner.where, list[Link]()
        for part in _compared_with(where, own, items):
            if source and (domain := self._domain(where, own, part, outer.conditions)):
                source, links = Join(JoinKind.INNER, source, domain.item), [*links, *domain.links]
                where = tuple(domain.conditions.get(each, each) for each in where)
        rest = by_equality(replace(inner, source=source, where=where))
        return Unlinked(rest.select, (*links, *rest.links)) if links else None

    def _in_group(self, matched: set[int], path: list[Group]) -> None:
        """Give domains to the last group of a path from the top, and to those nested in it."""
        group, nested = path[-1], list(path[-1].left_joined)
        for around in path if (own := matched & group.ids) else ():
            for part in _compared_with(group.conditions, own, _items(around, matched)):
                if domain := self._domain(group.conditions, own, part, tuple(around.conditions)):
                    group.inner.append(domain.item)
                    group.conditions = [*(domain.conditions.get(each, each) for each in group.conditions), *domain.on]
        for nullable in nested:
            if matched & nullable.ids:
                self._in_group(matched, [*path, nullable])
            elif not nullable.left_joined:
                self._for_nullable(group, nullable, matched & group.ids)

    def _for_nullable(self, group: Group, nullable: Group, own: set[int]) -> None:
        """Rewrite `facts LEFT JOIN bands`. Each row of the domain must have a band, so it takes the whole of the ON."""
        items = _items(nullable, own)
        local = conditions_on(crossed(items), tuple(nullable.conditions))
        on = [each for each in nullable.conditions if each not in local]
        domain = self._domain(on, own, items, local) if _compared_with(on, own, items) == [items] else None
        if domain and domain.conditions.keys() == set(on):
            listed = Group([domain.item], [], list(domain.conditions.values()))
            group.left_joined.insert(group.left_joined.index(nullable), listed)
            nullable.conditions = [*local, *domain.on]

    def _domain(
        self, conditions: Sequence[Expr], own: set[int], items: list[FromItem], filters: tuple[Expr, ...]
    ) -> _Domain | None:
        """List what some outer items bring to the conditions."""
        source, outer = crossed(items), {item.id for item in items}
        compared = {each: pairs for each in conditions if (pairs := _comparisons(each, own, outer))}
        values = tuple(dict.fromkeys(value for pairs in compared.values() for value in pairs.values()))
        question = Select(values, source, conditions_on(source, filters), distinct=())
        is_small = math.prod(max(item.table.rows, 1) for item in items if isinstance(item, Scan)) <= MOST_READ
        can_ask = values and is_small and self.questions.can_ask(question, Use.DOMAIN)
        if not (can_ask and (answer := self.questions.ask(question))):
            return None
        item = Partial(next(self.questions.ids))

        def listed(rows: Rows) -> tuple[tuple[tuple[Expr, ...], tuple[tuple[Expr, Ref], ...]], Input] | None:
            """The conditions that these rows can serve, the column for each value that those need, and the domain."""
            columns: dict[Expr, list[Value]] = {}
            for at, value in enumerate(values):
                type_, cells = BUILTIN.get(answer.types[at]), [row[at] for row in rows]
                if type_ and type_.kind in _COMPARED and (column := column_of(cells, type_, self.lowering)):
                    columns[value] = column
            usable = tuple(each for each, pairs in compared.items() if _is_usable(each, pairs, columns))
            if not (used := [each for each in values if any(each in compared[x].values() for x in usable)]):
                return None
            refs = [Ref(item.id, position(n), columns[each][0].physical.type) for n, each in enumerate(used, 1)]
            distinct = list(dict.fromkeys(zip(*(columns[each] for each in used), strict=True)))
            by_ref = dict[Expr, Sequence[Value]](zip(refs, zip(*distinct, strict=True), strict=True))
            table = listed_input(item.id, by_ref, len(distinct) if rows else 0, self.lowering)
            return (usable, tuple(zip(used, refs, strict=True))), table

        if not (made := answer.listed(listed)):
            return None
        (usable, held), table = made
        self.listed[item.id], refs = (table, answer), dict(held)
        converted = {each: _reading(each, compared[each], own, refs) for each in usable}
        return _Domain(item, converted, tuple(Link(ref, value) for value, ref in refs.items()))


def _items(group: Group, matched: set[int]) -> list[FromItem]:
    return [item for item in group.inner if isinstance(item, FromItem) and item.id not in matched]


def _compared_with(conditions: Sequence[Expr], own: set[int], items: list[FromItem]) -> list[list[FromItem]]:
    """Partition the outer items that the conditions compare with, other than by equating two columns."""
    ids = {item.id for item in items}
    return tied(items, [free_relations(x) - own for x in conditions if _comparisons(x, own, ids) and not equated(x)])


def _comparisons(condition: Expr, own: set[int], outer: set[int]) -> dict[Operator, Expr] | None:
    """A condition's comparisons of an inner number or time with an outer one, each with the latter as it is compared.

    None if it reads the outer rows in any other way.
    """
    if not is_row_local(condition):
        return None
    match condition:
        case _ if free_relations(condition) <= own:
            return {}
        case Construct(Syntax.AND | Syntax.OR | Syntax.NOT, args):
            parts = [_comparisons(arg, own, outer) for arg in args]
            return None if None in parts else {each: value for part in parts for each, value in (part or {}).items()}
        case Operator(name, (left, right)) if name in _COMPARISONS:
            for inner, other in ((left, right), (right, left)):
                type_, (mine, theirs) = likely_type(inner), map(free_relations, (inner, other))
                if mine and theirs and mine <= own and theirs <= outer and (not type_ or type_.kind in _COMPARED):
                    return {condition: as_compared(other, inner)}
    return None


def _reading(condition: Expr, comparisons: dict[Operator, Expr], own: set[int], columns: dict[Expr, Ref]) -> Expr:
    def edit(node: Node) -> Node | None:
        if not (isinstance(node, Operator) and node in comparisons):
            return None
        column = columns[comparisons[node]]
        return replace(node, args=tuple(arg if free_relations(arg) <= own else column for arg in node.args))

    return rebuild(condition, edit)


def _is_usable(condition: Expr, comparisons: dict[Operator, Expr], columns: dict[Expr, list[Value]]) -> bool:
    """Whether the domain has a condition's values. No NULL finds its row again, so the condition must fail on it."""
    if not all(each in columns for each in comparisons.values()):
        return False
    has_nulls = any(cell.value is None for each in comparisons.values() for cell in columns[each])
    return condition in comparisons or not has_nulls
