"""Set-returning functions in a select list. They move into FROM, so that no `Select` has one.

A rule may therefore take each output of a select for one value. The calls stay in a select list of their own, a
`Projection`, where PostgreSQL runs them in step just as it would have.
"""

from dataclasses import replace

from rewriter.binder.context import Context
from rewriter.logical.fences import in_place_of
from rewriter.logical.nodes import (
    Aggregate,
    Collate,
    Construct,
    Derived,
    Expr,
    Join,
    JoinKind,
    Literal,
    Node,
    Projection,
    Quantified,
    Query,
    Ref,
    Scan,
    Select,
    Series,
    SetCall,
    Subquery,
    Syntax,
    Tail,
    WindowCall,
)
from rewriter.logical.trees import (
    above_grouping,
    contains,
    has_grouping_sets,
    has_windows,
    is_aggregation,
    is_constant,
    leaves,
    meant,
    position,
    rebuild,
    rebuild_below,
    walk,
)
from rewriter.refusal import Refusal, unsupported


def without_set_calls(context: Context, select: Select) -> Select:
    """An equivalent select that has set-returning functions only in its FROM."""
    if not _has_set_call(*above_grouping(select), *select.group_by):
        return select
    if has_grouping_sets(select) or select.distinct:
        raise _unsupported()
    select = _without_slots(select)
    if _has_set_call(*select.group_by):
        return _joined_before_grouping(context, select)
    sort_keys = [meant(key.expr, select) for key in select.tail.order_by]
    reads_sorted = any(isinstance(leaf, Derived) and leaf.query.tail.order_by for leaf in leaves(select.source))
    is_listed = select.source and not any(isinstance(node, Scan) for node in walk(select.source))  # In a fixed order.
    keeps_order = (sort_keys or reads_sorted or is_listed) and not _has_set_call(*sort_keys)
    if is_aggregation(select) or has_windows(select) or keeps_order:
        return _projected(context, select)
    return _joined(context, select, select)


def _joined(context: Context, select: Select, within: Select) -> Select:
    """Join a select's FROM to the calls that are in `within`.

    Condition: the calls are made for each row of FROM, and nothing shows in which order their values come.
    Example: `SELECT id, unnest(tags) FROM t` becomes `SELECT id, s.c1 FROM t, LATERAL (SELECT unnest(tags)) s`.
    Near miss: under `ORDER BY id`, each row's tags come in the array's order, which a sort after the join would lose.
    """
    id_, columns = context.next_id(), dict[Expr, Ref]()

    def as_column(node: Node) -> Node | None:
        if isinstance(node, SetCall):
            return columns.setdefault(node, Ref(id_, position(len(columns) + 1)))
        return node if isinstance(node, Query) else None

    above = rebuild_below(replace(within, source=None), as_column)
    series = Series(id_, Projection(tuple(columns)), len(columns))
    context.made_of |= {column: (call,) for call, column in columns.items()}
    context.spelled_one_way.update(column for call, column in columns.items() if context.has_one_spelling(call))
    return replace(above, source=Join(JoinKind.INNER, select.source, series) if select.source else series)


def _joined_before_grouping(context: Context, select: Select) -> Select:
    """Make the calls in GROUP BY for each row of FROM.

    Condition: any other call is part of a repeated key.
    Example: `SELECT unnest(tags), count(*) FROM t GROUP BY 1`.
    Near miss: in `SELECT unnest(tags) FROM t GROUP BY tags, lower(unnest(tags))`, the output is made for each group.
    """
    rows = _joined(context, select, Select((), group_by=select.group_by))
    keys: dict[Node, Expr] = dict(zip(select.group_by, rows.group_by, strict=True))
    bare = replace(select, source=None, where=())
    above = rebuild_below(bare, lambda node: node if isinstance(node, Query | Aggregate) else keys.get(node))
    if _has_set_call(*above_grouping(above)):
        raise _unsupported()
    return replace(above, source=rows.source, where=select.where)


def _projected(context: Context, select: Select) -> Select:
    """Make the calls above a subselect that does the select's joins, grouping and windows.

    Example: `SELECT k, unnest(ARRAY[min(x), max(x)]) FROM t GROUP BY k` reads `SELECT k, min(x), max(x) ...`.
    """
    id_, tail = context.next_id(), select.tail
    columns = {key: Ref(id_, position(number)) for number, key in enumerate(dict.fromkeys(select.group_by), 1)}

    def as_column(node: Node) -> Node | None:
        if isinstance(node, Query):
            raise _unsupported()
        if not (isinstance(node, Expr) and (_needs_rows(node) or (node in columns and not is_constant(node)))):
            return None
        if _has_set_call(node) or contains(Collate, node):  # It would turn implicit.
            raise _unsupported()
        return columns.setdefault(node, Ref(id_, position(len(columns) + 1)))

    reads_tables = contains(Scan, select)
    if (tail.limit or tail.offset) and not (tail.order_by or is_aggregation(select)) and reads_tables:
        raise _unsupported()
    above = rebuild(Projection(select.outputs, None, select.distinct, Tail(tail.order_by)), as_column)
    below = Derived(id_, replace(select, outputs=tuple(columns), distinct=None, tail=Tail()), len(columns))
    projection = replace(above, source=below, tail=replace(tail, order_by=above.tail.order_by))
    fenced = in_place_of(select, Series(context.next_id(), projection, len(select.outputs)))
    for column, output in zip(fenced.outputs, select.outputs, strict=True):
        context.made_of[column] = (output,)
        context.spelled_one_way.update([column] if context.has_one_spelling(output) else ())
    return fenced


def _without_slots(select: Select) -> Select:
    """Fix the literals outside FROM and WHERE. Equal expressions become one, and other values could part them."""
    above = replace(select, source=None, where=())
    above = rebuild(above, lambda node: replace(node, slot=None) if isinstance(node, Literal) else None)
    return replace(above, source=select.source, where=select.where)


def _needs_rows(expr: Expr) -> bool:
    match expr:
        case Ref() | Aggregate() | WindowCall() | Subquery() | Construct(Syntax.GROUPING):
            return True
    return isinstance(expr, Quantified) and isinstance(expr.candidates, Query)


def _has_set_call(*roots: Node) -> bool:
    return any(isinstance(node, SetCall) for node in walk(*roots, subqueries=False))


def _unsupported() -> Refusal:
    return unsupported("A set-returning function in this place")
