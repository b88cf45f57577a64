"""Eager aggregation within the engine: grouping the facts before a range join, which would else test or repeat each.

Condition: the query groups, its last joins are to listed rows or have no equality, and its filter and its measures read
nothing of those. The facts are then grouped by all that the rest reads. A time that is compared with listed ones is
first rounded to the coarsest grid that has them all, which changes no comparison:

    SELECT m.c1, sum(x) FROM wide JOIN m ON at >= m.c1 AND at < m.c2 GROUP BY 1
    SELECT m.c1, sum(s) FROM (SELECT day(at) AS d, sum(x) AS s FROM wide GROUP BY 1)
        JOIN m ON d >= m.c1 AND d < m.c2 GROUP BY 1

Near miss: a percentile needs the rows themselves.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import cast

from catalog.types import TIMES, TIMESTAMP, Kind
from rewriter.lowering.relation import nest
from rewriter.physical import calendar
from rewriter.physical.nodes import (
    BOOLEAN,
    MIRRORED,
    EngineQuery,
    Inexact,
    Joined,
    Joining,
    Listed,
    Measure,
    Op,
    Operation,
    Output,
    Scalar,
    Stored,
    Value,
    columns_of,
    has_equality,
    replaced,
    terms_of,
)
from rewriter.physical.parameters import decided_by_rows, derived_from_rows

_FROM_BELOW, _FROM_ABOVE = (Op.GREATER_OR_EQUAL, Op.LESS), (Op.GREATER, Op.LESS_OR_EQUAL)
_COMBINED_BY = {Op.COUNT: Op.TOTAL, Op.SUM: Op.SUM, Op.MIN: Op.MIN, Op.MAX: Op.MAX}
_AT = {Op.AT_MIN: Op.MIN, Op.AT_MAX: Op.MAX}

_Lists = Mapping[str, list[Value]]  # The values of listed columns, less their NULLs.


def preaggregated(query: EngineQuery) -> EngineQuery:
    """The query, with that done in each part of it where it applies."""
    query = query.with_nested(preaggregated) if query.nested or query.appended else query
    first = len(query.joins)
    while first and _is_range_join(query.joins[first - 1]):
        first -= 1
    if not (joins := query.joins[first:]):
        return query
    outer = {join.nested.column_name(n) for join in joins for n in range(len(join.nested.query.outputs))}
    tables = [table for join in joins if isinstance(table := join.nested.query.table, Listed)]
    on = [term for join in joins if join.kind is Joining.INNER for term in terms_of(join.on)]

    def bounds(given: Mapping[Listed, Listed]) -> Scalar:
        lists = _lists(joins, given)
        return Operation(Op.AND, tuple(bound for term in on for bound in _bounds(term, outer, lists)), BOOLEAN)

    def rounded(given: Mapping[Listed, Listed]) -> tuple[tuple[Scalar, ...], ...]:
        return tuple(replaced(each.on, partial(_rounded, outer=outer, lists=_lists(joins, given))) for each in joins)

    query = replace(query, filter=(*query.filter, *terms_of([derived_from_rows(joins, tables, bounds)])))
    are_combined = all(each.op in (*_COMBINED_BY, *_AT, Op.COUNT_DISTINCT) for each in query.measures)
    if not (query.grouped and are_combined) or _reads(outer, *query.filter, *query.measures):
        return query
    on_grid = (replace(each, on=on) for each, on in zip(joins, decided_by_rows(joins, tables, rounded), strict=True))
    return _in_two_steps(replace(query, joins=query.joins[:first]), tuple(on_grid), outer) or query


def _in_two_steps(query: EngineQuery, joins: tuple[Joined, ...], outer: set[str]) -> EngineQuery | None:
    alias, below = f"{joins[0].nested.alias}g", list[Output]()

    def column(output: Output) -> Stored:
        below.append(_plain(output) if isinstance(output, Measure) else output)
        return nest(alias, query, below)[1][-1]

    def key(scalar: Scalar) -> Scalar | None:
        return column(scalar) if columns_of(scalar) and not _reads(outer, scalar) else None

    def combined(output: Output) -> Output:
        if not isinstance(output, Measure) or output.op is Op.COUNT_DISTINCT:
            return replaced(output, key)
        if output.op in _AT:
            value = output.args[1]
            extreme = Measure(_AT[output.op], (value,), output.filter, value.physical)
            return replace(output, args=(column(output), column(extreme)), filter=None)
        return Measure(_COMBINED_BY[output.op], (column(output),), None, output.physical)

    joins = tuple(replace(join, on=replaced(join.on, key)) for join in joins)
    outputs, split_by = tuple(map(combined, query.outputs)), replaced(query.split_by, key)
    groups = nest(alias, replace(query, split_by=(), top=None, appended=()), below)[0]
    if not groups.query.keys:  # It would have a row even if there were no facts.
        return None
    return replace(query, table=groups, outputs=outputs, filter=(), joins=joins, split_by=split_by)


def _plain(measure: Measure) -> Measure:
    return replace(measure, physical=replace(measure.physical, shown_scale=None))


def _is_range_join(join: Joined) -> bool:
    is_listed = isinstance(join.nested.query.table, Listed)
    return join.kind in (Joining.INNER, Joining.LEFT) and (is_listed or (bool(join.on) and not has_equality(join.on)))


def _reads(names: set[str], *outputs: Output) -> bool:
    return any(column.name in names for column in columns_of(*outputs))


def _lists(joins: Iterable[Joined], given: Mapping[Listed, Listed]) -> _Lists:
    """The listed columns that some joins bring, where their tables have the values of the `given` ones."""
    lists = {}
    for nested in (join.nested for join in joins if not join.nested.query.appended):
        for index, output in enumerate(nested.query.outputs):
            if isinstance(table := nested.query.table, Listed) and output in table.columns:
                values = given[table].values[table.columns.index(output)]
                lists[nested.column_name(index)] = [Value(each, output.physical) for each in values if each is not None]
    return lists


def _comparison(term: Scalar, outer: set[str], lists: _Lists) -> tuple[Op, Scalar, Scalar, Sequence[Value]] | None:
    """A term as a comparison of a fact's value with a listed column, or with a cast of one. It gives that list too."""
    if not (isinstance(term, Operation) and term.op in (Op.EQUAL, *MIRRORED)):
        return None
    op, (own, other) = term.op, term.args
    if _reads(outer, own):
        op, own, other = MIRRORED.get(op, op), other, own
    column = other
    while isinstance(column, Operation) and column.op is Op.CAST and column.physical.kind is not Kind.FLOAT:
        column = column.args[0]
    dates = [each for each in columns_of(other) if each.physical.kind is Kind.DATE and each.physical.years]
    if dates and other.physical.kind is Kind.TIMESTAMP and other == _midnight(dates[0]):
        values = [Value(int(each.value or 0) * calendar.DAY, other.physical) for each in lists.get(dates[0].name, ())]
    elif isinstance(column, Stored) and (column is other or column.physical.kind not in TIMES):
        values = lists.get(column.name, [])
    else:
        return None
    return (op, own, other, values) if values and not _reads(outer, own) else None


def _midnight(date: Scalar) -> Scalar | None:
    with suppress(Inexact):
        return replace(calendar.Moment.of(date), type=TIMESTAMP).scalar()
    return None


def _bounds(term: Scalar, outer: set[str], lists: _Lists) -> Iterator[Scalar]:
    """The range of times that can match a term. As a filter, it lets clustering skip rows."""
    if (found := _comparison(term, outer, lists)) and found[1].physical.kind in TIMES:
        op, own, _, values = found
        first, last = (pick(values, key=lambda each: cast(float, each.value)) for pick in (min, max))
        limits = [(Op.GREATER_OR_EQUAL, first), (Op.LESS_OR_EQUAL, last)]
        if op is not Op.EQUAL:
            limits = [(op, first if op in (Op.GREATER, Op.GREATER_OR_EQUAL) else last)]
        for test in (Operation(each, (own, limit), BOOLEAN) for each, limit in limits):
            yield from terms_of([calendar.as_range(test) if isinstance(own, Operation) else test])


def _rounded(term: Scalar, outer: set[str], lists: _Lists) -> Scalar | None:
    """A comparison with its fact's value rounded, down for `>=` and `<`, and up for `>` and `<=`."""
    if not (found := _comparison(term, outer, lists)) or found[0] is Op.EQUAL:
        return None
    op, own, other, values = found
    physical, years = own.physical, own.physical.years
    if physical.kind in (Kind.NUMERIC, Kind.FLOAT):
        are_whole = all(Decimal(each.value or 0) == int(each.value or 0) for each in values)
        floor = Operation(Op.FLOOR, (own,), replace(physical, shown_scale=None))
        return Operation(op, (floor, other), BOOLEAN) if are_whole and op in _FROM_BELOW else None
    if physical.kind not in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ) or not years:
        return None
    counts = [calendar.ordinal(each) for each in values if isinstance(each.value, int)] or [0]
    step = math.gcd(calendar.DAY, *(each - counts[0] for each in counts))
    if step == 1 or years.start not in calendar.YEARS or years.stop not in calendar.YEARS:
        return None
    phase, count = counts[0] % step, calendar.Moment.of(own).count
    number = calendar.divide(calendar.add(count, (step - 1) * (op in _FROM_ABOVE) - phase), step)
    on_grid = calendar.add(calendar.multiply(number, step), phase)
    return Operation(op, (Operation(Op.MOMENT, (on_grid,), physical), other), BOOLEAN)
