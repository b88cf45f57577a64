"""Pending rows as the kernel's vectors. A value is parsed once, when a query first reads its column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy

from catalog.types import Kind
from rewriter.physical.nodes import PhysicalType, Stored
from rewriter.physical.parameters import Arguments
from store.kernel.texts import parsed
from store.kernel.vectors import Array, Batch, Vector, concatenated, family
from store.maintenance.decode import Row
from store.schema.column_profile import widened
from store.schema.layout import ColumnPart, Layout

Parts = tuple[Row | None, ...]  # For each role, its row if it matched.


class Misfit(Exception):
    """A value is outside the physical type that the query was planned for."""


class _Column(NamedTuple):
    vector: Vector  # With NULL for each misfit.
    misfits: list[int]


class PendingColumns:
    """The wide table's columns, for a list of rows that only grows."""

    def __init__(self, layout: Layout) -> None:
        self.rows: list[Parts] = []
        self.layout = layout
        self._columns: dict[Stored, _Column] = {}

    def batch(self, numbers: Sequence[int], columns: Sequence[Stored], arguments: Arguments) -> Batch:
        """These columns of these rows. Reading one raises Misfit if it has such a value."""
        rows, by_name = numpy.array(numbers, numpy.intp), {column.name: column for column in columns}
        return Batch(len(rows), lambda name: self._read(by_name[name], rows), arguments)

    def _read(self, column: Stored, rows: Array) -> Vector:
        known = self._columns.get(column)
        start = len(known.vector.values) if known else 0
        if not known or start < len(self.rows):
            texts = self._texts(column.name, self.rows[start:])
            unfit = _unfit(texts, column.physical)
            vector = parsed([None if text in unfit else text for text in texts] if unfit else texts, column.physical)
            misfits = [at for at, text in enumerate(texts, start) if text in unfit] if unfit else []
            known = (
                _Column(concatenated([known.vector, vector]), known.misfits + misfits)
                if known
                else _Column(vector, misfits)
            )
            self._columns[column] = known
        if known.misfits and numpy.isin(known.misfits, rows).any():
            raise Misfit
        return known.vector.take(rows)

    def _texts(self, name: str, rows: Sequence[Parts]) -> list[str | None]:
        _, role, source, part = self.layout.outputs[name]
        if source is None:
            return ["f" if parts[role] is None else "t" for parts in rows]
        at = list(self.layout.mirror(role).stored).index(source)
        texts: list[str | None] = [None if (row := parts[role]) is None else row[at] for parts in rows]  # type: ignore[misc]
        if part is ColumnPart.SCALE:
            return [None if text is None else str(len(text.partition(".")[2])) for text in texts]
        return texts


def _unfit(texts: Sequence[str | None], physical: PhysicalType) -> set[str]:
    """The texts that would make a merge widen the physical type."""
    if family(physical) in (Kind.TEXT, Kind.BOOLEAN):
        return set()
    zero = "0.0" if physical.kind is Kind.FLOAT else None  # As DuckDB prints it, in a row that was read from a mirror.
    distinct, fitting = [text for text in set(texts) if text is not None and text != zero], widened(physical, [])
    if widened(physical, distinct) == fitting:
        return set()
    return {text for text in distinct if widened(physical, [text]) != fitting}
