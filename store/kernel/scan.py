"""An engine query on one roll-up, compiled for its sorted arrays."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy

from rewriter import cost
from rewriter.matching.cache_schema import Rollup, WideTable
from rewriter.physical.cardinality import rows_out
from rewriter.physical.clustering import BOUND_SHARE, rows_scanned, shares_of
from rewriter.physical.nodes import (
    EngineQuery,
    Nested,
    Operation,
    Output,
    Scalar,
    Value,
    all_of,
    columns_of,
    may_raise,
    parts,
    terms_of,
)
from rewriter.physical.parameters import Arguments
from store.kernel.expressions import compiled
from store.kernel.operations import ON_VALUES
from store.kernel.program import Program
from store.kernel.sorted_rollup import Selection, SortedRollup
from store.kernel.vectors import Batch, Unknown

Order = tuple[str, ...]  # The names of a roll-up's keys.

LOOP_SECONDS = 0.001  # For how long a query may hold up the event loop.
_OPERATION_SECONDS, _OBJECT_SECONDS, _BY_VALUE_SECONDS = 1e-9, 3e-8, 5e-7  # For each value.


class Scan:
    """Tests of a single key are made on its distinct values, and steer the search. A `Program` does the rest."""

    def __init__(self, query: EngineQuery, rollup: Rollup) -> None:
        self.rollup = rollup
        innermost = list(query.queries())[-1]
        tests: dict[str, list[Scalar]] = {}
        others = []
        for term in terms_of(innermost.filter):
            if len(columns := columns_of(term)) == 1 and columns[0] in rollup.keys.values() and not may_raise(term):
                tests.setdefault(columns[0].name, []).append(term)
            else:
                others.append(term)
        query = _with_filter(query, tuple(others))
        self.program = Program(query)
        self._tests = {name: compiled(all_of(tuple(terms))) for name, terms in tests.items()}
        self._test_seconds = {name: _seconds_per_value(terms) for name, terms in tests.items()}
        self._row_seconds = cost.KERNEL_ROW + _seconds_per_value([*(x for q in query.queries() for x in _roots(q))])
        self._most_groups, self._outputs = rows_out(query, {rollup.table: rollup.rows}), len(query.outputs)
        self._shares = dict.fromkeys(tests, BOUND_SHARE) | shares_of(innermost.filter)
        self._values = {column.name: column.distinct + 1 for column in rollup.keys.values()}
        self._rows_read: dict[Order, float] = {}
        # Each value that passes splits the search on the keys after it, so the tested keys with fewest come first.
        passing = {name: self._shares[name] * self._values[name] for name in tests}
        self.best_order: Order = tuple(sorted(self._values, key=lambda name: passing.get(name, math.inf)))

    @property
    def may_be_small(self) -> bool:
        """Whether it might read few enough rows for the kernel."""
        return bool(self._tests) or self.suits(self.rollup.rows)

    def suits(self, rows: int) -> bool:
        """Whether the kernel would be done with so many rows before DuckDB."""
        return rows * self._row_seconds < cost.QUERY - cost.KERNEL_QUERY + rows * cost.ENGINE_ROW

    def seconds(self, rows: int) -> float:
        return rows * self._row_seconds + min(rows, self._most_groups) * self._outputs * cost.KERNEL_CELL

    def rows_read(self, order: Order) -> float:
        """Estimate how many rows it reads in a copy of this order."""
        if order not in self._rows_read:
            levels = [(name, self._values[name]) for name in order]
            self._rows_read[order] = rows_scanned(self.rollup.rows, levels, self._shares, cost.KERNEL_SEARCH_ROWS)
        return self._rows_read[order]

    @numpy.errstate(all="ignore")
    def select(self, rows: SortedRollup, arguments: Arguments) -> Selection | None:
        """Search for its rows. None if there are too many of those, or of the tested keys' values."""
        verdicts, seconds = {}, 0.0
        for name, test in self._tests.items():
            values = rows.fields[name].values
            each = self._test_seconds[name] + _OBJECT_SECONDS * (values.values.dtype == object)
            if (seconds := seconds + each * len(values.values)) > LOOP_SECONDS:
                return None
            verdicts[name] = test(Batch(len(values.values), {name: values}.__getitem__, arguments)).holds()
        selection = rows.select(verdicts)
        return selection if self.suits(selection.rows) else None


@lru_cache(1024)
def scan_of(query: EngineQuery, wide: WideTable) -> Scan | None:
    """The query compiled, if it reads just one of the cache's roll-ups and the kernel has all its parts."""
    rollup = next((each for each in wide.rollups if query.tables == {each.table}), None)
    if rollup is None or any(each.joins or each.appended for each in query.queries()):
        return None
    try:
        return Scan(query, rollup)
    except Unknown:
        return None


def _with_filter(query: EngineQuery, terms: tuple[Scalar, ...]) -> EngineQuery:
    """The query with another filter on its innermost table."""
    if isinstance(query.table, Nested):
        return query.with_nested(lambda inner: _with_filter(inner, terms))
    return replace(query, filter=terms)


def _roots(query: EngineQuery) -> tuple[Output, ...]:
    return (*query.outputs, *query.filter, *query.split_by, *(query.top.keys if query.top else ()))


def _seconds_per_value(roots: Sequence[Output]) -> float:
    steps = (part for part in parts(roots) if not isinstance(part, Value))
    return sum(
        _BY_VALUE_SECONDS if isinstance(each, Operation) and each.op in ON_VALUES else _OPERATION_SECONDS
        for each in steps
    )
