"""Estimates of row counts, to choose among correct plans. They ignore tables' filters, and so err high."""

import math
from collections.abc import Iterable, Mapping

from catalog.types import Kind
from rewriter.physical.calendar import DAY, unit_of
from rewriter.physical.datums import QUOTIENT_DIGITS
from rewriter.physical.nodes import (
    PICKS,
    SCALE,
    EngineQuery,
    Joining,
    Listed,
    Lookup,
    Measure,
    Nested,
    Op,
    Operation,
    Output,
    Scalar,
    Stored,
    Value,
    Window,
    columns_of,
    core,
    has_equality,
    operands,
    summary_of,
    terms_of,
)
from rewriter.physical.operations import TEXTUAL

Sizes = Mapping[str, float]  # The rows of the engine's tables.

_MANY = 1 << 30
_MOST_BINS = 400  # That a query is taken to round a continuous value to.
_MOST_PARTS = 10_000  # That a part of a text or a document is taken to have: too many for the finish to be sure of.
_SHARE = 0.9  # Nor has it quite as many as the whole.
_ROUNDINGS = (Op.FLOOR, Op.CEILING, Op.WHOLE_PART, Op.ROUND_TO_EVEN, Op.NEAREST, Op.ROUND, Op.TRUNCATE)
_IN_RANGE = 50  # Rows that one row is compared with, in a join on a range.


def distinct(value: Output) -> float:
    match value:
        case Stored():
            return value.distinct + 1
        case Value():
            return 1
        case Lookup(_, lookup_query):
            return 2 if lookup_query.is_test else math.sqrt(lookup_query.size)
        case Window(Measure(Op.NTILE, (Value(int() as tiles),))):
            return tiles
        case Window(Measure(Op.FIRST_VALUE, (inner, *_)), partition, frame=""):
            return min(distinct(inner), math.prod(map(distinct, partition)))
        case Window(Measure(op, (inner, *_))) if op in (*PICKS, Op.MIN, Op.MAX):
            return distinct(inner)
        case Window() | Measure(Op.SUM):
            return _MANY
        case Measure(Op.COUNT | Op.COUNT_DISTINCT, args):  # Counts that add up to n have under sqrt(2 n) values.
            return math.sqrt(math.prod(map(distinct, args)))
        case Operation(op, (inner, *_)) if op in _ROUNDINGS and _is_continuous(inner):
            return min(math.sqrt(distinct(inner)), _extent(value) + 2, _MOST_BINS)
        case Operation(Op.NETWORK, (address, _)):
            return math.sqrt(distinct(address))
        case Operation(Op.UNRANKED):
            return 2
        case Operation(op, args) if op in TEXTUAL:
            return min(math.prod(map(distinct, args)) * _SHARE, _MOST_PARTS, _extent(value) + 2)
        case Operation(Op.CASE, args):
            return sum(map(distinct, (*args[1::2], args[-1])))
        case Operation(_, args):
            return min(math.prod(map(distinct, args)), _extent(value) + 2)
    return math.prod(map(distinct, operands(value)))


def rows_in(table: str | Nested | Listed, sizes: Sizes) -> float:
    if isinstance(table, Listed):
        return table.rows
    return sizes[table] if isinstance(table, str) else rows_out(table.query, sizes)


def rows_out(query: EngineQuery, sizes: Sizes) -> float:
    joined = (join.nested for join in query.joins if join.kind not in (Joining.SEMI, Joining.ANTI))
    rows = max(rows_in(each, sizes) for each in (query.table, *joined)) * query.share
    if query.filter and isinstance(query.table, Nested):  # So that it pays to hand a filter to the engine.
        rows /= 2
    if query.grouped:
        rows = min(rows / 4 if _folds_well(query) else rows, groups(query))
    if top := query.top:
        rows = min(rows, top.count * math.prod(map(distinct, top.partition)))
    return rows + sum(rows_out(each, sizes) for each in query.appended)


def pairs_compared(query: EngineQuery, sizes: Sizes) -> float:
    """How many pairs of rows a query's joins test by an inequality. Two bounds are taken to be a narrow range."""
    pairs = 0.0
    for join in query.joins:
        terms = list(terms_of(join.on))
        keys = [term for term in terms if has_equality([term])]
        if len(keys) < len(terms) and join.kind in (Joining.INNER, Joining.LEFT):
            fewer, more = sorted(rows_in(each, sizes) for each in (query.table, join.nested))
            values = math.prod(max(map(distinct, columns_of(key)), default=1) for key in keys)
            pairs += more * (min(fewer, _IN_RANGE) if len(terms) > 1 and not keys else fewer / values)
    return pairs


def groups(query: EngineQuery) -> float:
    keys = {(key.lookup_query if isinstance(key, Lookup) else key): key for key in map(core, query.keys)}
    count = math.prod(map(distinct, keys.values()))
    return min(count, math.prod(map(distinct, columns_of(*query.keys))) * _SHARE) if _has_parts(query.keys) else count


def tests_in(query: EngineQuery) -> int:
    """How many of a query's measures choose, row by row, what to take."""
    return sum(
        bool(each.filter and each.physical != SCALE)
        or any(isinstance(a, Operation) and a.op is Op.CASE for a in each.args)
        for each in query.measures
    )


def _folds_well(query: EngineQuery) -> bool:
    """Whether a grouping is taken to fold rows whatever its keys' values.

    It reads parts of texts or a window, or it counts distinct values, as no one does in groups of one row.
    """
    if any(each.op is Op.COUNT_DISTINCT for each in query.measures):
        return True
    below = (each for nested in query.nested for inner in nested.query.queries() for each in inner.outputs)
    return any(isinstance(each, Window) for each in below) or _has_parts(query.outputs)


def _has_parts(outputs: Iterable[Output]) -> bool:
    return any(not summary_of(each).operations.isdisjoint(TEXTUAL) for each in outputs)


def _is_continuous(value: Scalar) -> bool:
    """Whether a number is a float or a quotient, whose bound says little of how many values it rounds to."""
    return value.physical.kind is Kind.FLOAT or value.physical.scale >= QUOTIENT_DIGITS


def _extent(value: Output) -> float:
    """How far apart a scalar's least and greatest values are, in steps."""
    match value:
        case Operation(Op.ORDINAL, (time,)):
            return len(time.physical.years or ()) * 366 * DAY / unit_of(time.physical)
        case Operation(Op.DIVIDE, (inner, Value(int() as divisor))):
            return _extent(inner) / divisor
        case Operation(Op.MULTIPLY, (inner, Value(int() as factor))):
            return _extent(inner) * abs(factor)
        case Operation(Op.MONTH_OF, (days,)):
            return _extent(days) / 30
        case Operation(Op.FIRST_DAY, (months,)):
            return _extent(months) * 31
        case Operation(Op.ADD | Op.ADD_MONTHS, (inner, Value())) | Operation(Op.SHIFT, (inner, *_)):
            return _extent(inner)
    return 1 if value.physical.kind is Kind.BOOLEAN else 2 * value.physical.bound or math.inf
