"""Values that show the order in which rows were read.

SQL leaves that order to the plan, but a table read in heap order gives the same values day after day,
and users rely on it. A wide table is sorted differently.
"""

from catalog.types import Kind
from rewriter.logical.nodes import Aggregate, Derived, Expr, Node, Query, Ref, Scan, Select, Subquery, WindowCall
from rewriter.logical.trees import (
    aggregates,
    contains,
    has_grouping_sets,
    has_windows,
    is_aggregation,
    is_plain,
    position,
    walk,
)
from rewriter.logical.types import has_one_spelling, likely_type

_COLLECTORS = ("array_agg", "string_agg", "xmlagg", "any_value", "json")
_POSITIONAL = ("row_number", "ntile", "lag", "lead", "first_value", "last_value", "nth_value")


def depends_on_row_order(node: Node) -> bool:
    """Whether a node's value shows the order of its input, as `array_agg(x)` does with no ORDER BY."""
    match node:
        case Select():
            return bool(_collectors(node)) and not _reads_in_order(node)
        case WindowCall(call, order_by=(), frame=frame):
            return call.name.startswith(_COLLECTORS + _POSITIONAL) or frame.startswith("ROWS")
        case Subquery("ARRAY", query):
            return not query.tail.order_by
    return False


def hides_input_order(select: Select) -> bool:
    """Whether a select's result is the same in whatever order its subselects return their rows."""
    if is_aggregation(select) or select.is_set:
        return not _collectors(select)
    return bool(select.tail.order_by) and not (select.distinct or has_windows(select))


def _collectors(select: Select) -> list[Aggregate]:
    """The aggregates of a select that gather values in the order in which they come."""
    return [
        each
        for each in aggregates(select)
        if each.call.name.startswith(_COLLECTORS)
        and not (each.distinct or each.order_by or _has_unique_keys(each, select))
    ]


def numbers_sorted_rows(select: Select) -> bool:
    """Whether a select's windows all take the rows of a sorted subselect as they come, as `OVER ()` does."""
    windows = (each for each in walk(select, subqueries=False) if isinstance(each, WindowCall))
    if is_aggregation(select) or any(each.partition_by or each.order_by for each in windows):
        return False
    return isinstance(select.source, Derived) and bool(select.source.query.tail.order_by) and _reads_in_order(select)


def _reads_in_order(select: Select) -> bool:
    """Whether a select takes one subselect's rows in a fixed order, and makes no more than one group of them.

    The finish keeps both selects as they are. A subquery for each row might become a join, and lose the order.
    """
    if not isinstance(source := select.source, Derived) or select.group_by:
        return False
    if _is_one_group(inner := source.query):
        return True
    per_row = aggregates(select) if is_aggregation(select) else select.outputs
    is_joined = any(isinstance(node, Query) for node in walk(*select.where)) or any(map(_has_scans, per_row))
    is_passed_on = isinstance(inner, Select) and is_plain(inner) and _reads_in_order(inner)
    return not is_joined and (bool(inner.tail.order_by) or is_passed_on)


def _is_one_group(query: Query) -> bool:
    return isinstance(query, Select) and is_aggregation(query) and not query.group_by


def _has_scans(node: Node) -> bool:
    return contains(Scan, node)


def _has_unique_keys(aggregate: Aggregate, select: Select) -> bool:
    """Whether an aggregate is a `jsonb_object_agg` in which no key can repeat.

    A jsonb object sorts its keys, so the order of rows shows only in which value a repeated key keeps.
    """
    source = select.source
    if aggregate.call.name != "jsonb_object_agg" or not isinstance(source, Derived) or has_grouping_sets(select):
        return False
    if not isinstance(inner := source.query, Select) or not inner.group_by or has_grouping_sets(inner):
        return False
    columns: dict[Node, Expr] = {Ref(source.id, position(n)): each for n, each in enumerate(inner.outputs, 1)}
    if (key := columns.get(aggregate.call.args[0])) is None:
        return False
    type_ = likely_type(key)
    prints_apart = has_one_spelling(key) or (type_ is not None and type_.kind not in (Kind.FLOAT, Kind.OPAQUE))
    return prints_apart and set(inner.group_by) <= {key, *map(columns.get, select.group_by)}
