"""Rough sizes, to choose among plans that are all right. Filters are ignored, so they err on the large side."""

import math
from collections.abc import Mapping

from catalog.types import Kind
from rewriter.moments import DAY, unit_of
from rewriter.scalars import ClassOf, EngineQuery, Joining, Nested, Op, Operation, Output, Stored, Value, core, operands

Sizes = Mapping[str, float]  # The rows of the engine's tables.


def distinct(value: Output) -> float:
    match value:
        case Stored():
            return value.distinct + 1
        case Value():
            return 1
        case ClassOf(numbers=numbers):
            return len(set(numbers))
        case Operation(Op.CASE, args):
            return sum(map(distinct, (*args[1::2], args[-1])))
        case Operation(_, args):
            return min(math.prod(map(distinct, args)), _extent(value) + 2)
    return math.prod(map(distinct, operands(value)))


def rows_in(table: str | Nested, sizes: Sizes) -> float:
    return sizes[table] if isinstance(table, str) else rows_out(table.query, sizes)


def rows_out(query: EngineQuery, sizes: Sizes) -> float:
    joined = (join.nested for join in query.joins if join.kind in (Joining.INNER, Joining.LEFT))
    rows = max(rows_in(each, sizes) for each in (query.table, *joined))
    if query.grouped:
        rows = min(rows, groups(query))
    return (min(rows, query.top.count) if query.top else rows) + sum(rows_out(each, sizes) for each in query.appended)


def groups(query: EngineQuery) -> float:
    return math.prod(map(distinct, set(map(core, query.keys))))


def rows_read(query: EngineQuery, sizes: Sizes) -> float:
    """A row counts once for each query that it passes through."""
    return sum(rows_in(each.table, sizes) for each in query.queries())


def _extent(value: Output) -> float:
    """How far apart its least and its greatest value are, in steps."""
    match value:
        case Operation(Op.ORDINAL, (time,)):
            return len(time.form.years or ()) * 366 * DAY / unit_of(time.form)
        case Operation(Op.DIVIDE, (inner, Value(int() as divisor))):
            return _extent(inner) / divisor
        case Operation(Op.MULTIPLY, (inner, Value(int() as factor))):
            return _extent(inner) * abs(factor)
        case Operation(Op.MONTH_OF, (days,)):
            return _extent(days) / 30
        case Operation(Op.FIRST_DAY, (months,)):
            return _extent(months) * 31
        case Operation(Op.ADD, (inner, Value())) | Operation(Op.SHIFT, (inner, *_)):
            return _extent(inner)
    return 1 if value.form.kind is Kind.BOOLEAN else 2 * value.form.bound or math.inf
