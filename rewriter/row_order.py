"""Values that show the order in which rows were read.

SQL leaves that order to the plan, but a table read in heap order gives the same values day after day,
and users rely on it. A wide table is sorted differently.
"""

from rewriter.refusal import Reason, Refusal
from rewriter.tree import Aggregate, Node, Select, Subquery, WindowCall, has_windows, is_aggregation

_COLLECTORS = ("array_agg", "string_agg", "xmlagg", "any_value", "json")
_POSITIONAL = ("row_number", "ntile", "lag", "lead", "first_value", "last_value", "nth_value")


def depends_on_row_order(node: Node) -> bool:
    match node:
        case Aggregate(call, distinct=False, order_by=()):
            return call.name.startswith(_COLLECTORS)
        case WindowCall(call, order_by=(), frame=frame):
            return call.name.startswith(_COLLECTORS + _POSITIONAL) or frame.startswith("ROWS")
        case Subquery("ARRAY", query):
            return not query.tail.order_by
    return False


def hides_input_order(select: Select) -> bool:
    """Otherwise a subselect's ORDER BY shows in its result."""
    if is_aggregation(select) or select.is_set:
        return True
    return bool(select.tail.order_by) and not (select.distinct or has_windows(select))


def order_dependent() -> Refusal:
    return Refusal(
        Reason.ORDER_DEPENDENT, "The result depends on the order in which rows are read.", "Add an ORDER BY."
    )
