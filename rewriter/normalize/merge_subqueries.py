"""Rules that merge a subselect, a CTE, a view or a scalar subquery into the select that reads it."""

from collections import Counter
from dataclasses import replace
from typing import TypeGuard

from rewriter.logical.nodes import (
    Collate,
    Construct,
    Derived,
    Expr,
    Join,
    JoinKind,
    Node,
    Number,
    Query,
    Ref,
    Relation,
    Select,
    String,
    Subquery,
    Syntax,
    Token,
)
from rewriter.logical.nullability import nullifying
from rewriter.logical.row_order import hides_input_order
from rewriter.logical.trees import (
    above_grouping,
    contains,
    free_relations,
    group_keys,
    has_grouping_sets,
    has_windows,
    is_aggregation,
    is_plain,
    is_row_local,
    leaves,
    nodes_of,
    position,
    refs,
    size_of,
    substitute,
    walk,
)
from rewriter.normalize.context import Context

_MOST_NODES = 600  # That one merge may copy. Fields computed from computed fields grow exponentially.


def unshare_cte(node: Node, context: Context) -> Node:
    """Make a CTE an ordinary subselect, which later rules may prune and merge.

    Condition: one relation reads it.
    Example: `WITH c AS (SELECT k, sum(x) FROM t GROUP BY k) SELECT k FROM c` reads that select in its FROM.
    Near miss: in `WITH c AS (SELECT k FROM t LIMIT 5) SELECT * FROM c a, c b`, both must get the same five rows.
    """
    is_alone = isinstance(node, Derived) and node.shared and context.cte_uses[node.query] == 1
    return replace(node, shared=False) if isinstance(node, Derived) and is_alone else node


def unwrap_scalar_subquery(node: Node, context: Context) -> Node:
    """Replace a scalar subquery by its value.

    Condition: it has no aggregate or window, and no clause but a FROM of one such row. Its value `can_move`, and the
    statement has no grouping sets.
    Example: `(SELECT t.x + 1)` and `(SELECT y FROM (SELECT t.x + 1 AS y) s)` become `t.x + 1`.
    Near miss: `(SELECT t.x WHERE t.y > 0)` is NULL where the condition fails.
    """
    match node:
        case Subquery("", Select((value,), source) as inner) if inner == Select((value,), source):
            if isinstance(source, Derived) and _is_one_row(row := source.query) and not source.sealed:
                columns = {Ref(source.id, position(n)): _as_value(each) for n, each in enumerate(row.outputs, 1)}
                value, source = substitute(value, columns), None
            if not (source or is_aggregation(inner) or has_windows(inner) or context.has_grouping_sets):
                return _as_value(value) if can_move(value) else node
    return node


def merge_subqueries(select: Select, context: Context) -> Select:
    """Merge the subselects in a FROM into their reader: their tables, their conditions and their outputs.

    Condition: the subselect only joins, filters and computes, or is one row with no FROM. It is neither shared nor
    sealed, and each output that is read means the same in its new place (`_can_merge`).
    Example: `SELECT sum(y) FROM (SELECT x * 2 AS y FROM t WHERE p) s` becomes `SELECT sum(x * 2) FROM t WHERE p`.
    Near miss: in `a LEFT JOIN (SELECT k, 1 AS found FROM b) s USING (k)`, found is NULL where nothing matched.
    """
    return merged(select)


def merged(select: Select) -> Select:
    """`merge_subqueries`, for after another rewrite."""
    if not any(isinstance(leaf, Derived) for leaf in leaves(select.source)):
        return select
    assert select.source is not None
    merger = _Merger(select)
    source, conditions = merger.merged(select.source, nullable=False, can_filter=True)
    return substitute(replace(select, source=source, where=(*conditions, *select.where)), merger.columns)


class _Merger:
    def __init__(self, select: Select) -> None:
        self.columns: dict[Ref, Expr] = {}
        self._used = Counter(nodes_of(Ref, select))
        self._siblings = {leaf.id for leaf in leaves(select.source)}
        self._aggregates = is_aggregation(select)
        self._collects = self._aggregates and not hides_input_order(select)
        nested = (node for node in walk(*above_grouping(select)) if isinstance(node, Query))
        self._read_per_group = refs(*nested) if self._aggregates else set()
        self._rolled_up = refs(*group_keys(select.group_by)) if has_grouping_sets(select) else set()

    def merged(
        self, relation: Relation, *, nullable: bool, can_filter: bool, beside: Relation | None = None
    ) -> tuple[Relation, tuple[Expr, ...]]:
        """The relation with its subselects merged, and their conditions, which rise to the next ON or WHERE.

        `beside` is what it is joined to, and so all that this ON may read of a LATERAL subselect's surroundings.
        """
        if isinstance(relation, Derived) and isinstance(inner := relation.query, Select) and inner.source:
            is_apt = is_plain(inner) and not relation.shared and (can_filter or not inner.where)
            is_tied = isinstance(inner.source, Join) and free_relations(inner.source) & self._siblings
            reaches_far = free_relations(inner) & self._siblings - {leaf.id for leaf in leaves(beside)}
            if is_apt and not (is_tied or reaches_far) and self._merge(relation, inner, nullable):
                return inner.source, inner.where
        if not isinstance(relation, Join):
            return relation, ()
        takes_row = relation.kind is JoinKind.INNER and can_filter
        if takes_row and self._merge_row(relation.left, nullable):
            right, on = self.merged(relation.right, nullable=nullable, can_filter=True)
            return right, (*on, *relation.on)
        is_full, is_inner = relation.kind is JoinKind.FULL, relation.kind is JoinKind.INNER
        left, above = self.merged(relation.left, nullable=nullable or is_full, can_filter=can_filter and not is_full)
        if takes_row and self._merge_row(relation.right, nullable):
            return left, (*above, *relation.on)
        is_padded = nullable or not is_inner
        right, on = self.merged(relation.right, nullable=is_padded, can_filter=not is_full, beside=relation.left)
        return Join(relation.kind, left, right, relation.on + on), above

    def _merge_row(self, relation: Relation, nullable: bool) -> bool:
        """Merge one row with no FROM, as a report's parameters are often written, or a LATERAL's named values."""
        if isinstance(relation, Derived) and _is_one_row(row := relation.query):
            return self._merge(relation, row, nullable)
        return False

    def _merge(self, derived: Derived, inner: Select, nullable: bool) -> bool:
        columns = {Ref(derived.id, position(n)): output for n, output in enumerate(inner.outputs, 1)}
        columns = {ref: substitute(output, self.columns) for ref, output in columns.items() if ref in self._used}
        if derived.sealed or not self._can_merge(inner, columns, nullable):
            return False
        self.columns |= {column: _as_value(output) for column, output in columns.items()}
        return True

    def _can_merge(self, inner: Select, columns: dict[Ref, Expr], nullable: bool) -> bool:
        if inner.tail.order_by and (self._collects or not self._aggregates):
            return False
        if sum(self._used[column] * size_of(output) for column, output in columns.items()) > _MOST_NODES:
            return False
        if not all(map(can_move, columns.values())):
            return False
        if any(not isinstance(columns[column], Ref) for column in self._read_per_group & columns.keys()):
            return False  # A subquery can read a grouped column, but not a grouped expression.
        own = {leaf.id for leaf in leaves(inner.source)}
        outer = free_relations(*columns.values()) - own
        if (outer and self._rolled_up) or (outer - self._siblings and self._aggregates):
            return False  # An aggregate of an outer select's columns would belong to that select.
        if nullable and not all(any(ref.relation in own for ref in nullifying(each)) for each in columns.values()):
            return False
        # A grouping set blanks a key by what it is, so no key may become a part of another expression.
        for column in self._rolled_up & columns.keys():
            key = columns[column]
            others = (output for other, output in columns.items() if other != column)
            if not refs(key) or any(refs(key) & refs(output) for output in others):
                return False
        return True


def _is_one_row(query: Query) -> TypeGuard[Select]:
    return isinstance(query, Select) and query == Select(tuple(filter(is_row_local, query.outputs)))


def can_move(output: Expr) -> bool:
    """Whether a subselect's output may be put into its reader's expressions.

    There, a collation would become explicit, a row would compare field by field, and a subquery might be repeated.
    """
    return not (contains(Query | Collate, output) or any(x.syntax is Syntax.ROW for x in nodes_of(Construct, output)))


def _as_value(output: Expr) -> Expr:
    """Wrap a bare literal, which would take its type from its new place, or be read as a position."""
    return Construct(Syntax.COALESCE, (output,)) if isinstance(output, Number | String | Token) else output
