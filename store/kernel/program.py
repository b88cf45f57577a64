"""An engine query, compiled for the kernel: one table, filtered and grouped, perhaps under further such queries."""

from collections.abc import Callable, Sequence

import numpy

from rewriter.physical.nodes import (
    EngineQuery,
    Listed,
    Measure,
    Nested,
    Op,
    Scalar,
    all_of,
    may_raise,
)
from store.engine.errors import ResultTooLarge
from store.engine.results import MAX_RESULT_CHARACTERS, Columns
from store.kernel.expressions import Evaluator, compiled, held_as
from store.kernel.grouping import AGGREGATES, COUNTS, Groups, by_value, first_rows, grouped
from store.kernel.texts import printed
from store.kernel.vectors import Array, Batch, Unknown, Vector, any_null, family, vector_of

_Aggregator = Callable[[Batch, Groups], Vector]


class Program:
    """Compiling raises Unknown if the kernel lacks a part of the query. Running may raise an ArithmeticError."""

    def __init__(self, query: EngineQuery, *, is_nested: bool = False) -> None:
        table, top = query.table, query.top
        if query.joins or query.appended or isinstance(table, Listed) or (top and (top.partition or top.spared)):
            raise Unknown("joins, unions and partitions")
        self._query, self._always_has_a_row = query, is_nested and query.grouped and not query.keys
        self._inner = Program(table.query, is_nested=True) if isinstance(table, Nested) else None
        raising = tuple(filter(may_raise, query.filter))
        stages = tuple(term for term in query.filter if not may_raise(term)), raising
        self._tests = [compiled(all_of(terms)) for terms in stages if terms]
        self._keys = list(map(compiled, query.keys))
        self._measures = list(map(_aggregator, query.measures))
        self._order = list(map(compiled, top.keys)) if top else []

    @numpy.errstate(all="ignore")  # What lies under a NULL may be divided by zero.
    def passing(self, batch: Batch) -> Array:
        """The rows that pass the query's own filter."""
        rows = numpy.arange(batch.size)
        for test in self._tests:
            rows = rows.take(_passing(test, batch.take(rows)))
        return rows

    @numpy.errstate(all="ignore")
    def run(self, batch: Batch, max_rows: float = numpy.inf) -> Columns:
        """The query's result on these rows of its table, as DuckDB would give it. Raises ResultTooLarge."""
        size, vectors = self._reduced(batch)
        if size > max_rows:
            raise ResultTooLarge
        columns = [printed(vector, each.physical) for vector, each in zip(vectors, self._query.outputs, strict=True)]
        texts = (column for column, vector in zip(columns, vectors, strict=True) if vector.values.dtype == object)
        if max_rows < numpy.inf and sum(sum(map(len, filter(None, each))) for each in texts) > MAX_RESULT_CHARACTERS:
            raise ResultTooLarge
        return columns

    def _reduced(self, batch: Batch) -> tuple[int, list[Vector]]:
        query = self._query
        if self._inner and isinstance(query.table, Nested):
            size, vectors = self._inner._reduced(batch)
            columns = {query.table.column_name(number): each for number, each in enumerate(vectors)}
            batch = Batch(size, columns.__getitem__, batch.arguments)
        for test in self._tests:
            batch = batch.take(_passing(test, batch))
        if query.top:
            batch = batch.take(first_rows(query.top, _evaluated(self._order, batch), batch.size))
        keys = _evaluated(self._keys, batch)
        if not query.grouped:
            return batch.size, keys
        groups, members = grouped(map(by_value, keys), batch.size)
        if self._always_has_a_row:
            groups = Groups(groups.numbers, 1)
        own, measures = iter(keys), iter(self._measures)
        return groups.count, [
            next(measures)(batch, groups) if isinstance(output, Measure) else next(own).take(members)
            for output in query.outputs
        ]


def _evaluated(evaluators: Sequence[Evaluator], batch: Batch) -> list[Vector]:
    return [each(batch).sized(batch.size) for each in evaluators]


def _passing(test: Evaluator, batch: Batch) -> Array:
    return test(batch).sized(batch.size).holds().nonzero()[0]


def _aggregator(measure: Measure) -> _Aggregator:
    if not (aggregate := AGGREGATES.get(measure.op)):
        raise Unknown(measure.op.name)
    args: tuple[Scalar, ...] = measure.args
    if measure.op not in (Op.COUNT, Op.COUNT_DISTINCT):
        args = (held_as(args[0], measure.physical), *args[1:])
    evaluators, test = list(map(compiled, args)), compiled(measure.filter) if measure.filter else None
    is_count, skips_nulls = measure.op in COUNTS, measure.op is not Op.COUNT_DISTINCT or len(args) == 1
    nothing = vector_of([None], family(measure.physical))

    def aggregated(batch: Batch, groups: Groups) -> Vector:
        numbers = groups.numbers
        if test:
            batch, numbers = batch.take(rows := _passing(test, batch)), numbers.take(rows)
        operands = _evaluated(evaluators, batch)
        if (
            skips_nulls
            and (nulls := any_null([each.flat() for each in operands if each.nulls is not None])) is not None
        ):
            rows = (~nulls).nonzero()[0]
            operands, numbers = [each.take(rows) for each in operands], numbers.take(rows)
        if not (is_count or len(numbers)):
            return nothing.sized(groups.count)
        result = aggregate(own := Groups(numbers, groups.count), *operands)
        if is_count or len(numbers) == len(groups.numbers):
            return result
        return Vector(result.values, own.sizes() == 0, result.bound)

    return aggregated
