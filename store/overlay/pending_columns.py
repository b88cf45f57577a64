"""Pending rows as the kernel's vectors. A value is parsed once, when a query first reads its column."""

from collections.abc import Sequence

import numpy

from catalog.types import Kind
from rewriter.physical.nodes import PhysicalType, Stored
from rewriter.physical.parameters import Arguments
from store.kernel.texts import parsed
from store.kernel.vectors import Batch, Vector, concatenated, family
from store.maintenance.decode import Row
from store.schema.column_profile import widened
from store.schema.layout import ColumnPart, Layout

Parts = tuple[Row | None, ...]  # For each role, its row if it matched.


class Misfit(Exception):
    """A value is outside the physical type that the query was planned for."""


class PendingColumns:
    """The wide table's columns, for a list of rows that only grows."""

    def __init__(self, layout: Layout) -> None:
        self.rows: list[Parts] = []
        self.layout = layout
        self._vectors: dict[Stored, Vector] = {}
        self._misfits: set[Stored] = set()

    def batch(self, numbers: Sequence[int], columns: Sequence[Stored], arguments: Arguments) -> Batch:
        """These columns of these rows. Reading one raises Misfit if any pending row has such a value in it."""
        rows, by_name = numpy.array(numbers, numpy.intp), {column.name: column for column in columns}
        return Batch(len(rows), lambda name: self._vector(by_name[name]).take(rows), arguments)

    def _vector(self, column: Stored) -> Vector:
        known = self._vectors.get(column)
        start = len(known.values) if known else 0
        if not known or start < len(self.rows):
            texts = None if column in self._misfits else self._texts(column.name, self.rows[start:])
            if texts is None or not _fit(texts, column.physical):
                self._misfits.add(column)
                raise Misfit
            added = parsed(texts, column.physical)
            known = self._vectors[column] = concatenated([known, added]) if known else added
        return known

    def _texts(self, name: str, rows: Sequence[Parts]) -> list[str | None]:
        _, role, source, part = self.layout.outputs[name]
        if source is None:
            return ["f" if parts[role] is None else "t" for parts in rows]
        at = list(self.layout.mirror(role).stored).index(source)
        texts: list[str | None] = [None if (row := parts[role]) is None else row[at] for parts in rows]  # type: ignore[misc]
        if part is ColumnPart.SCALE:
            return [None if text is None else str(len(text.partition(".")[2])) for text in texts]
        return texts


def _fit(texts: Sequence[str | None], physical: PhysicalType) -> bool:
    """Whether a merge of these texts would leave the physical type as it is."""
    if family(physical) in (Kind.TEXT, Kind.BOOLEAN):
        return True
    zero = "0.0" if physical.kind is Kind.FLOAT else None  # As DuckDB prints it, in a row that was read from a mirror.
    distinct = [text for text in set(texts) if text is not None and text != zero]
    return widened(physical, distinct) == widened(physical, [])
