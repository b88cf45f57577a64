"""A scalar subquery that aggregates, as a LEFT join to its groups. It then runs once, not once for each row."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from rewriter.flatten import can_move
from rewriter.joins import equated
from rewriter.tree import (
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
    Select,
    Subquery,
    Syntax,
    Tail,
    aggregates,
    free_relations,
    has_windows,
    is_aggregation,
    leaves,
    position,
    rebuild,
    substitute,
)

_NULL_IF_EMPTY = ("sum", "avg", "min", "max", "bool_and", "bool_or")


def decorrelated(select: Select, is_wanted: Callable[[Select], bool], ids: Iterator[int]) -> Select:
    """Of the subqueries that are evaluated for each row, those that are wanted and correlated by `=` alone."""
    source = select.source

    def as_join(node: Node) -> Node | None:
        nonlocal source
        match node:
            case Subquery("", Select() as inner) if source and is_wanted(inner):
                if joined := _grouped(inner, next(ids)):
                    derived, on, value = joined
                    source = Join(JoinKind.LEFT, source, derived, on)
                    return value
        return node if isinstance(node, Query) else None

    where = tuple(rebuild(condition, as_join) for condition in select.where)
    can_change_outputs = not (is_aggregation(select) or has_windows(select) or select.distinct is not None)
    outputs = tuple(rebuild(output, as_join) for output in select.outputs) if can_change_outputs else select.outputs
    return select if source is select.source else replace(select, source=source, where=where, outputs=outputs)


def _grouped(inner: Select, id_: int) -> tuple[Derived, tuple[Expr, ...], Expr] | None:
    (output,) = inner.outputs
    if not is_aggregation(inner) or has_windows(inner) or inner.tail not in (Tail(), Tail(limit=Number("1"))):
        return None
    own = {leaf.id for leaf in leaves(inner.source)}
    links: list[tuple[Ref, Ref]] = []
    local = []
    for condition in inner.where:
        if (pair := equated(condition)) and (pair[0].relation in own) != (pair[1].relation in own):
            links.append(pair if pair[0].relation in own else (pair[1], pair[0]))
        else:
            local.append(condition)
    keys = tuple(key for key, _ in links)
    on = tuple(Operator("=", (Ref(id_, position(n), key.type), outer)) for n, (key, outer) in enumerate(links, 1))

    measures: list[Expr] = [output] if inner.group_by else list(dict.fromkeys(aggregates(inner)))
    columns: dict[Expr, Expr] = {each: Ref(id_, position(n)) for n, each in enumerate(measures, len(keys) + 1)}
    if inner.group_by:  # With no rows it has no group, and so is NULL as a whole.
        if not set(inner.group_by) <= set(keys):
            return None
    elif inner.having or not can_move(output):
        return None
    for each in measures if not inner.group_by else ():
        assert isinstance(each, Aggregate)
        if each.call.name == "count":
            columns[each] = Construct(Syntax.COALESCE, (columns[each], Number("0")))
        elif each.call.name not in _NULL_IF_EMPTY:
            return None
    grouped = Select((*keys, *measures), inner.source, tuple(local), keys, having=inner.having)
    if free_relations(grouped):
        return None
    return Derived(id_, grouped, len(grouped.outputs)), on, substitute(output, columns)
