"""Common subexpressions, computed once for each row. DuckDB finds none inside a CASE, and binds each copy anew.

Condition: the query has a costly operation, and some part is repeated that it evaluates for every row that it keeps.
Example: `sum(a / b), count(a / b)` reads a column that holds `a / b`.
Near miss: `sum(CASE WHEN b > 0 THEN a / b END), max(CASE WHEN b < 0 THEN a / b END)`, as b may be zero.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from rewriter.physical.cardinality import distinct
from rewriter.physical.nodes import (
    MAX_ROWS,
    EngineQuery,
    Measure,
    Op,
    Operation,
    Output,
    Scalar,
    Stored,
    Value,
    Window,
    may_raise,
    operands,
)
from rewriter.physical.operations import TEXTUAL

Layer = dict[Stored, Scalar]  # More columns, which read those of the layers before.

COSTLY = TEXTUAL | {Op.QUOTIENT, Op.QUOTIENT_SCALE, Op.DECIMAL}
_LAZY = (Op.CASE, Op.AND, Op.OR, Op.JSONB_ANY)  # Only the first operand is sure to be evaluated.
_LEAST_SIZE = 3  # In operations, of a cheap part that is worth a column.


class _Rewritten(NamedTuple):
    scalar: Scalar
    layers: int  # That it reads.
    size: int


def shared(query: EngineQuery) -> tuple[list[Layer], EngineQuery]:
    """The columns to add to a query's rows once they are joined and filtered, and the rest of it, which reads them."""
    rest, graph = replace(query, filter=(), joins=()), _Graph()
    for output in (*query.outputs, *query.split_by, *(query.top.scalars if query.top else ())):
        graph.add(output)
    if not graph.is_costly:
        return [], query
    rest = rest.with_scalars(lambda each: None if isinstance(each, Window) else graph.rewritten(each).scalar)
    return graph.layers, replace(rest, filter=query.filter, joins=query.joins)


class _Graph:
    """A query's scalars, with one number for all that are alike. Their trees may be exponentially larger."""

    def __init__(self) -> None:
        self.is_costly = False
        self.layers: list[Layer] = []
        self._by_id: dict[int, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._uses: Counter[int] = Counter()
        self._sure: set[int] = set()
        self._done: dict[int, _Rewritten] = {}

    def add(self, output: Output) -> None:
        measure = output.function if isinstance(output, Window) else output
        is_guarded = isinstance(measure, Measure) and measure.filter and may_raise(*measure.args)
        for scalar in operands(output) if isinstance(output, Measure | Window) else (output,):
            self._uses[self._number(scalar)] += 1
            if not (is_guarded and any(scalar is arg for arg in operands(measure)[:-1])):
                self._make_sure(scalar)

    def rewritten(self, scalar: Scalar) -> _Rewritten:
        if not isinstance(scalar, Operation):
            return _Rewritten(scalar, 0, 0)
        if (number := self._number(scalar)) not in self._done:
            args, depths, sizes = zip(*map(self.rewritten, scalar.args), strict=True)
            size = sum(sizes) + (_LEAST_SIZE if scalar.op in COSTLY else 1)
            made = _Rewritten(replace(scalar, args=args), max(depths), size)
            if self._uses[number] > 1 and number in self._sure and size >= _LEAST_SIZE:
                column = Stored(f"#shared{number}", scalar.physical, distinct=int(min(distinct(made.scalar), MAX_ROWS)))
                self.layers += [{}] * (made.layers == len(self.layers))
                self.layers[made.layers][column] = made.scalar
                made = _Rewritten(column, made.layers + 1, 0)
            self._done[number] = made
        return self._done[number]

    def _number(self, scalar: Scalar) -> int:
        if id(scalar) not in self._by_id:
            own: Hashable = repr(scalar.value) if isinstance(scalar, Value) else scalar  # Zero is not minus zero.
            own, args = (
                (scalar.op, tuple(map(self._number, scalar.args))) if isinstance(scalar, Operation) else (own, ())
            )
            if (key := (own, args, replace(scalar.physical, shown_scale=None))) not in self._numbers:
                self._numbers[key] = len(self._numbers)
                self._uses.update(args)
                self.is_costly |= own in COSTLY
            self._by_id[id(scalar)] = self._numbers[key]
        return self._by_id[id(scalar)]

    def _make_sure(self, scalar: Scalar) -> None:
        if isinstance(scalar, Operation) and (number := self._number(scalar)) not in self._sure:
            self._sure.add(number)
            for arg in scalar.args[:1] if scalar.op in _LAZY else scalar.args:
                self._make_sure(arg)
