"""Decorrelation: a correlated subquery or a LATERAL subselect becomes a join, and so runs once, not once for each row.

It takes two steps. *Unlinking* replaces the correlation by keys of the subquery that must equal outer values. Where it
is correlated by more than `=`, that takes a domain (`domains`). The subquery is then grouped or numbered by those keys.

It is not among `RULES`. The planner uses it for the subqueries that read a cache's fact.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

from catalog.types import TEXT
from rewriter.logical.join_graph import equated, never_null_columns
from rewriter.logical.nodes import (
    NULL,
    Aggregate,
    Construct,
    Derived,
    Expr,
    Join,
    JoinKind,
    Node,
    Number,
    Operator,
    Query,
    Ref,
    Relation,
    Scan,
    Select,
    Subquery,
    Syntax,
    Tail,
)
from rewriter.logical.nullability import never_null
from rewriter.logical.row_order import hides_input_order
from rewriter.logical.trees import (
    above_grouping,
    aggregates,
    builtin,
    builtin_operator,
    contains,
    free_relations,
    has_grouping_sets,
    has_windows,
    is_aggregation,
    is_constant,
    is_plain,
    leaves,
    meant,
    numbering,
    position,
    rebuild,
    rebuild_below,
    substitute,
    walk,
)
from rewriter.logical.types import certain_type
from rewriter.normalize.grouping_below import grouping_below
from rewriter.normalize.lateral import is_lateral
from rewriter.normalize.merge_subqueries import can_move, merged

_NULL_IF_EMPTY = {"sum", "avg", "min", "max", "bool_and", "bool_or", "every", "array_agg", "string_agg", "mode", "corr"}
_NULL_IF_EMPTY |= {"percentile_cont", "percentile_disc", "variance", "var_pop", "var_samp"}
_NULL_IF_EMPTY |= {"stddev", "stddev_pop", "stddev_samp", "json_agg", "jsonb_agg"}
_ONE = Number("1")


class Link(NamedTuple):
    key: Expr
    outer: Expr
    joins_nulls: bool = False

    def on(self, column: Expr) -> Expr:
        pair = replace(column, type=certain_type(self.key)) if isinstance(column, Ref) else column, self.outer
        return Construct(Syntax.IS_NOT_DISTINCT, pair) if self.joins_nulls else Operator("=", pair)


class Unlinked(NamedTuple):
    """A subquery that gives its rows for all outer rows at once. Each has those whose keys equal its values."""

    select: Select
    links: tuple[Link, ...]


class Outer(NamedTuple):
    """The rows that a subquery is evaluated for. No row that fails one of the conditions matters."""

    source: Relation
    conditions: tuple[Expr, ...]


class _AsJoin(NamedTuple):
    derived: Derived
    on: tuple[Expr, ...]
    values: tuple[Expr, ...]  # Of the subquery's outputs.


ByDomain = Callable[[Select, Outer], Unlinked | None]
_Form = Callable[[Unlinked, int], _AsJoin]


def decorrelated(
    select: Select, is_wanted: Callable[[Select], bool], ids: Iterator[int], by_domain: ByDomain | None = None
) -> Select:
    """Turn a select's LATERAL subselects and scalar subqueries into joins.

    Condition: the subquery is wanted, can be unlinked, and has a form that `_one_row_each` or `_rows_for_each` takes.
    A scalar one must give at most one row. An EXISTS that no semi-join or mark join could take is treated as one.
    """
    has_subselects = any(isinstance(leaf, Derived) for leaf in leaves(select.source))
    if select.source is None or not (has_subselects or contains(Subquery, select)):
        return select
    if any(free_relations(each) and is_wanted(each) for each in _for_each_group(select)):
        select = grouping_below(select, next(ids))
    assert select.source is not None
    decorrelation = _Decorrelation(select, is_wanted, ids, by_domain)
    source = decorrelation.in_joins(select.source, select.where)
    if source != select.source:
        select = merged(replace(select, source=source))
    source, done = select.source or source, dict[Node, Expr]()
    filters = [x.args[0] if isinstance(x, Construct) and x.syntax is Syntax.NOT else x for x in select.where]

    def as_join(node: Node) -> Node | None:
        nonlocal source
        if not isinstance(node, Subquery):
            return node if isinstance(node, Query) else None
        outer = Outer(source, select.where)
        if node not in done and (joined := decorrelation.value(node, outer, is_filter=node in filters)):
            source = Join(JoinKind.LEFT, source, joined.derived, joined.on)
            (done[node],) = joined.values
        return done.get(node, node)

    changed = for_each_row(select, as_join)
    return replace(changed, source=source) if done else select


def for_each_row(select: Select, edit: Callable[[Node], Node | None]) -> Select:
    """Edit the expressions that a select evaluates for each of its joined rows, as `rebuild` does."""
    keys = () if has_grouping_sets(select) else select.group_by

    def per_group(node: Node) -> Node | None:
        if isinstance(node, Aggregate) or node in keys:
            return rebuild(node, edit)
        return node if isinstance(node, Query) else None

    where = tuple(rebuild(condition, edit) for condition in select.where)
    above = replace(select, source=None, where=(), tail=Tail(select.tail.order_by))
    above = rebuild_below(above, per_group if is_aggregation(select) else edit)
    return replace(above, source=select.source, where=where, tail=replace(select.tail, order_by=above.tail.order_by))


def _for_each_group(select: Select) -> list[Select]:
    """The scalar subqueries that a select evaluates above its grouping."""
    if not select.group_by:
        return []
    rest = for_each_row(select, lambda node: NULL if isinstance(node, Expr) else None)
    found = (node for node in walk(*above_grouping(rest), subqueries=False) if isinstance(node, Subquery))
    return [each.query for each in found if not each.keyword and isinstance(each.query, Select)]


def by_equality(inner: Select) -> Unlinked:
    """Take out of a subquery's WHERE the equalities between its own columns and outer ones."""
    own = {leaf.id for leaf in leaves(inner.source)}
    links, local = [], []
    for condition in inner.where:
        if (pair := equated(condition)) and (pair[0].relation in own) != (pair[1].relation in own):
            links.append(Link(*pair) if pair[0].relation in own else Link(pair[1], pair[0]))
        elif link := _by_path(condition, own):
            links.append(link)
        else:
            local.append(condition)
    return Unlinked(replace(inner, where=tuple(local)), tuple(links))


def _by_path(condition: Expr, own: set[int]) -> Link | None:
    """The link of an equality between the text at a path of an own document and an outer column."""
    sides = condition.args if isinstance(condition, Operator) and condition.name == "=" else ()
    for key, outer in permutations(sides, 2):
        is_own_text = certain_type(key) is TEXT and free_relations(key) <= own
        type_ = outer.type if isinstance(outer, Ref) and outer.relation not in own else None
        if is_own_text and type_ and type_.equates(TEXT):
            return Link(key, outer)
    return None


@dataclass(frozen=True, slots=True)
class _Decorrelation:
    select: Select
    is_wanted: Callable[[Select], bool]
    ids: Iterator[int]
    by_domain: ByDomain | None

    def value(self, subquery: Subquery, outer: Outer, *, is_filter: bool) -> _AsJoin | None:
        """A join that gives a subquery's value. `is_filter`: it or its negation is a whole condition."""
        if not isinstance(inner := subquery.query, Select) or not self.is_wanted(inner):
            return None
        if not subquery.keyword:
            return self._scalar(inner, outer)
        is_hard = not is_plain(inner) or (self.by_domain and not is_filter and _has_two_bounds(inner))
        if subquery.keyword != "EXISTS" or not (is_hard and _has_own_rows(inner)) or inner.tail.limit:
            return None
        joined = self._scalar(replace(inner, outputs=(_ONE,), tail=Tail(limit=_ONE), is_set=False), outer)
        return joined and joined._replace(values=(Construct(Syntax.IS_NOT_NULL, joined.values),))

    def _scalar(self, inner: Select, outer: Outer) -> _AsJoin | None:
        if _is_one_row(inner):
            return self._as_join(_one_row_each, inner, outer, next(self.ids))
        keys = {link.key for link in by_equality(inner).links}
        is_one_group = inner.group_by and set(inner.group_by) <= keys
        is_by_key = isinstance(inner.source, Scan) and inner.source.table.is_unique(
            {x.name for x in keys if isinstance(x, Ref)}
        )
        if _has_own_rows(inner) and (inner.tail.limit == _ONE or is_one_group or (is_by_key and is_plain(inner))):
            return self._as_join(_rows_for_each, inner, outer, next(self.ids))
        return None

    def in_joins(self, relation: Relation, conditions: tuple[Expr, ...]) -> Relation:
        """Decorrelate the LATERAL subselects and the ONs of a FROM clause. `conditions` filter its rows."""
        if not isinstance(relation, Join) or relation.kind is JoinKind.FULL:
            return relation
        left, right = self.in_joins(relation.left, conditions), self.in_joins(relation.right, ())
        join = self._in_condition(replace(relation, left=left, right=right))
        left, right = join.left, join.right
        if not (isinstance(right, Derived) and is_lateral(right, left) and isinstance(inner := right.query, Select)):
            return join
        farther = {leaf.id for leaf in leaves(self.select.source)} - {leaf.id for leaf in leaves(left)}
        if free_relations(right) & farther or not self.is_wanted(inner):
            return join
        outer = Outer(left, conditions)
        if _is_one_row(inner) and (joined := self._as_join(_one_row_each, inner, outer, next(self.ids))):
            groups = Join(JoinKind.LEFT, left, joined.derived, joined.on)
            return replace(join, left=groups, right=replace(right, query=Select(joined.values)))
        shows_order = inner.tail.order_by and inner.tail.limit != _ONE and not hides_input_order(self.select)
        if (
            _has_own_rows(inner)
            and not shows_order
            and (joined := self._as_join(_rows_for_each, inner, outer, right.id))
        ):
            return replace(join, right=joined.derived, on=(*joined.on, *join.on))
        return join

    def _in_condition(self, join: Join) -> Join:
        """Join each scalar subquery in an ON to the one side that it reads."""
        sides = [join.left, join.right]

        def as_join(node: Node) -> Node | None:
            if not isinstance(node, Subquery) or node.keyword:
                return node if isinstance(node, Query) else None
            for at, side in enumerate(sides):
                if not free_relations(side, node) and (made := self.value(node, Outer(side, ()), is_filter=False)):
                    sides[at] = Join(JoinKind.LEFT, side, made.derived, made.on)
                    return made.values[0]
            return node

        on = tuple(rebuild(condition, as_join) for condition in join.on)
        return Join(join.kind, sides[0], sides[1], on)

    def _as_join(self, form: _Form, inner: Select, outer: Outer, id_: int) -> _AsJoin | None:
        def attempt(unlinked: Unlinked | None) -> _AsJoin | None:
            joined = form(unlinked, id_) if unlinked and (unlinked.links or form is _one_row_each) else None
            return None if joined is None or free_relations(joined.derived) else joined

        return attempt(by_equality(inner)) or attempt(self.by_domain(inner, outer) if self.by_domain else None)


def _has_two_bounds(inner: Select) -> bool:
    """Whether more than one of a subquery's conditions reads outer rows other than by `=`."""
    own = {leaf.id for leaf in leaves(inner.source)}
    return sum(bool(free_relations(each) - own) for each in by_equality(inner).select.where) > 1


def _is_one_row(inner: Select) -> bool:
    """Whether a select has one row of aggregates, each of which is a count or is NULL of no rows."""
    if not is_aggregation(inner) or inner.group_by or inner.having or has_windows(inner):
        return False
    are_known = all(each.call.name in ("count", *_NULL_IF_EMPTY) for each in aggregates(inner))
    return are_known and inner.tail in (Tail(), Tail(limit=_ONE)) and all(map(can_move, inner.outputs))


def _one_row_each(unlinked: Unlinked, id_: int) -> _AsJoin:
    """Group a correlated aggregate by its keys, for a LEFT join.

    Condition: `_is_one_row`.
    Example: `(SELECT count(*) FROM b WHERE b.k = a.k)` becomes `coalesce(g.n, 0)`, over
    `a LEFT JOIN (SELECT k, count(*) AS n FROM b GROUP BY k) g ON g.k = a.k`.
    Near miss: `(SELECT count(*) FROM b WHERE b.k = a.k HAVING count(*) < 5)` is 0 or NULL where g has no row.
    """
    inner, links = unlinked
    keys, measures = tuple(link.key for link in links), list(dict.fromkeys(aggregates(inner)))
    columns: dict[Expr, Expr] = {link.key: link.outer for link in links}
    for number, each in enumerate(measures, len(keys) + 1):
        column = Ref(id_, position(number), certain_type(each))
        columns[each] = Construct(Syntax.COALESCE, (column, Number("0"))) if each.call.name == "count" else column
    grouped = Select((*keys, *measures), inner.source, inner.where, keys)
    on = tuple(link.on(Ref(id_, position(number))) for number, link in enumerate(links, 1))
    return _AsJoin(
        Derived(id_, grouped, len(grouped.outputs)), on, tuple(substitute(x, columns) for x in inner.outputs)
    )


def _has_own_rows(inner: Select) -> bool:
    """Whether a select has no row if its FROM has none, and no DISTINCT, OFFSET or window. A LIMIT is a literal."""
    tail = inner.tail
    if (is_aggregation(inner) and not inner.group_by) or has_grouping_sets(inner) or has_windows(inner):
        return False
    if inner.source is None or inner.distinct is not None or tail.offset or tail.with_ties:
        return False
    is_determined = bool(tail.order_by) or (tail.limit == _ONE and all(map(is_constant, inner.outputs)))
    return not tail.limit or (is_determined and isinstance(tail.limit, Number) and tail.limit.text.isdigit())


def _rows_for_each(unlinked: Unlinked, id_: int) -> _AsJoin:
    """Turn a correlated subselect into a join, and its LIMIT into a condition on a row's number within its keys.

    Condition: `_has_own_rows`.
    Example: `(SELECT x FROM b WHERE b.k = a.k ORDER BY t LIMIT 3)` joins on `k` and on
    `row_number() OVER (PARTITION BY k ORDER BY t) <= 3`.
    Near miss: `(SELECT max(x) FROM b WHERE b.k = a.k)` has a row even for a key that b lacks.
    """
    inner, links = unlinked
    keys, width = tuple(link.key for link in links), len(inner.outputs)
    on = tuple(link.on(Ref(id_, position(number))) for number, link in enumerate(links, width + 1))
    group_by = tuple(dict.fromkeys((*keys, *inner.group_by))) if inner.group_by else ()
    rows = Select((*inner.outputs, *keys), inner.source, inner.where, group_by, having=inner.having)
    if extremes := _as_extremes(inner):
        rows = replace(rows, outputs=(*extremes, *keys), group_by=keys)
    elif limit := inner.tail.limit:
        order = [replace(key, expr=meant(key.expr, inner)) for key in inner.tail.order_by]
        rows = replace(rows, outputs=(*rows.outputs, numbering(keys, order)))
        on = (*on, builtin_operator("<=", Ref(id_, position(len(rows.outputs))), limit))
    values = tuple(Ref(id_, position(n), certain_type(each)) for n, each in enumerate(inner.outputs, 1))
    return _AsJoin(Derived(id_, rows, len(rows.outputs)), on, values)


def _as_extremes(inner: Select) -> tuple[Expr, ...] | None:
    """The outputs of a select with LIMIT 1 as aggregates, if it shows only constants and its first sort key.

    So `SELECT t ... ORDER BY t LIMIT 1` is `min(t)`. Near miss: with DESC, a NULL comes first, which `max` would skip.
    """
    if inner.tail.limit != _ONE or inner.group_by:
        return None
    extremes: dict[Expr, Expr] = {}
    for key in inner.tail.order_by[:1]:
        value, descends = meant(key.expr, inner), "DESC" in key.direction
        extreme = Aggregate(builtin("max" if descends else "min", value))
        nulls_last = "LAST" in key.direction or not (descends or key.direction)
        is_present = value in never_null(inner.where) or value in never_null_columns(inner.source)
        is_own = free_relations(value) <= {leaf.id for leaf in leaves(inner.source)} and not is_constant(value)
        if is_own and certain_type(extreme) and (nulls_last or is_present):
            extremes[value] = extreme
    is_enough = all(each in extremes or is_constant(each) for each in inner.outputs)
    return tuple(extremes.get(each, each) for each in inner.outputs) if is_enough else None
