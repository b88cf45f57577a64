"""One version of a roll-up, as sorted arrays. It never changes, so any thread may read it.

It is a few sorted runs: a base, and far smaller ones from later merges. Each lists its rows that a later merge has
replaced or removed. A change thus costs what it touches, and a row is copied once each time its run grows eightfold.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy
import pyarrow

from rewriter.matching.cache_schema import Rollup
from rewriter.physical.parameters import Arguments
from store.kernel.arrow import plain, with_dictionary
from store.kernel.journal import Change
from store.kernel.packing import Field, empty_fields, search
from store.kernel.vectors import Array, Batch, Vector, concatenated

_GROWTH, _SMALL_RUN = 8, 4_096
_BYTES_PER_CODE, _SAMPLED_OBJECTS = 100, 100
_NONE = numpy.zeros(0, numpy.intp)


@dataclass(frozen=True, slots=True)
class _Run:
    packed: Array  # The keys, ascending.
    measures: Mapping[str, Vector]  # Whole numbers are in the narrowest type that holds them.
    gone: Array  # Places, ascending.

    @classmethod
    def of(cls, packed: Array, measures: Mapping[str, Vector]) -> Self:
        order = packed.argsort()
        return cls(packed.take(order), {name: each.take(order) for name, each in measures.items()}, _NONE)

    def without(self, packed: Array) -> Self:
        places = self.packed.searchsorted(packed)
        places = places[self.packed.searchsorted(packed, "right") > places]
        places = places[self.gone.searchsorted(places, "right") == self.gone.searchsorted(places)]
        return replace(self, gone=numpy.insert(self.gone, self.gone.searchsorted(places), places))

    def ranges(self, edges: Array) -> tuple[Array, Array]:
        """The starts and the stops of the rows between these edges, leaving out those that are gone."""
        places = self.packed.searchsorted(edges)
        starts, stops = places[::2], places[1::2]
        if len(self.gone) and len(gone := self.gone.take(_between(*self.gone.searchsorted((starts, stops))))):
            return numpy.sort(numpy.concatenate((starts, gone + 1))), numpy.sort(numpy.concatenate((stops, gone)))
        return starts, stops

    def measure(self, name: str, places: Array) -> Vector:
        vector = self.measures[name].take(places)
        if vector.values.dtype.kind == "i":
            vector.values = vector.values.astype(numpy.int64, copy=False)
        return vector


class Selection(NamedTuple):
    """The ranges of rows that a search has found, before any row is read."""

    fields: Mapping[str, Field]
    ranges: list[tuple[_Run, Array, Array]]
    tests: list[tuple[Field, Array]]
    rows: int

    def batch(self, arguments: Arguments) -> Batch:
        """The rows that pass the remaining tests."""
        found, keys = [], []
        for run, starts, stops in self.ranges:
            places = _between(starts, stops)
            packed = run.packed.take(places)
            for field, verdicts in self.tests:
                passing = verdicts.take(field.codes_in(packed)).nonzero()[0]
                places, packed = places.take(passing), packed.take(passing)
            found.append((run, places))
            keys.append(packed)
        packed = keys[0] if len(keys) == 1 else numpy.concatenate(keys)

        def read(name: str) -> Vector:
            if name in self.fields:
                return self.fields[name].column(packed)
            return concatenated([run.measure(name, places) for run, places in found])

        return Batch(len(packed), read, arguments)


@dataclass(frozen=True)
class SortedRollup:
    fields: Mapping[str, Field]  # In sort order.
    runs: tuple[_Run, ...]  # Oldest first.

    @classmethod
    def of(cls, rollup: Rollup, table: pyarrow.Table, order: Sequence[str]) -> Self:
        """Sort a roll-up's rows by the keys of these names. Raises Unfit."""
        keys = {column.name: column for column in rollup.keys.values()}
        columns = {name: with_dictionary(table, keys[name]) for name in order}
        fields, packed = {}, numpy.zeros(table.num_rows, numpy.int64)
        for field in empty_fields(columns):
            fields[field.name], share = field.encoded(columns.pop(field.name))
            packed |= share
        return cls(fields, (_Run.of(packed, _measures(rollup, table)),))

    @cached_property
    def rows(self) -> int:
        return sum(len(run.packed) - len(run.gone) for run in self.runs)

    @cached_property
    def bytes(self) -> int:
        keys = sum(_bytes(each.values) + _BYTES_PER_CODE * len(each.values.values) for each in self.fields.values())
        return keys + sum(
            run.packed.nbytes + run.gone.nbytes + sum(map(_bytes, run.measures.values())) for run in self.runs
        )

    def select(self, verdicts: Mapping[str, Array]) -> Selection:
        """Search for the rows whose keys pass. A key that is tested has a verdict for each of its values."""
        edges, tests = search(tuple(self.fields.values()), verdicts, self.rows)
        ranges = [(run, *run.ranges(edges)) for run in self.runs]
        return Selection(self.fields, ranges, tests, sum(int((stops - starts).sum()) for _, starts, stops in ranges))

    def changed(self, change: Change) -> Self:
        """The next version, of which there can be only one. Raises Outgrown or Unfit."""
        fields = dict(self.fields)

        def packed(table: pyarrow.Table) -> Array:
            total = numpy.zeros(table.num_rows, numpy.int64)
            for column in change.rollup.keys.values():
                fields[column.name], share = fields[column.name].encoded(with_dictionary(table, column))
                total |= share
            return total

        touched = numpy.sort(packed(change.touched))
        added = _Run.of(packed(change.regrouped), _measures(change.rollup, change.regrouped))
        return type(self)(fields, (*(run.without(touched) for run in self.runs), added))

    def compacted(self) -> Self:
        """The same rows, with the newest runs made one, as far back as one is small beside those after it."""
        first, later = len(self.runs), 0
        for at, run in reversed(list(enumerate(self.runs))):
            is_small = at < len(self.runs) - 1 and len(run.packed) < _SMALL_RUN
            if is_small or _GROWTH * (later + len(run.gone)) > len(run.packed):
                first = at
            later += len(run.packed)
        if first == len(self.runs):
            return self
        kept = [(run, numpy.delete(numpy.arange(len(run.packed)), run.gone)) for run in self.runs[first:]]
        measures = {
            name: concatenated([run.measures[name].take(places) for run, places in kept])
            for name in self.runs[0].measures
        }
        merged = _Run.of(numpy.concatenate([run.packed.take(places) for run, places in kept]), measures)
        return type(self)(self.fields, (*self.runs[:first], merged))


def _measures(rollup: Rollup, table: pyarrow.Table) -> dict[str, Vector]:
    return {column.name: _narrowed(plain(table, column)) for column in rollup.measures.values()}


def _narrowed(vector: Vector) -> Vector:
    if vector.values.dtype != numpy.int64:
        return vector
    return replace(vector, values=vector.values.astype(numpy.min_scalar_type(-vector.bound - 1), copy=False))


def _between(starts: Array, stops: Array) -> Array:
    """The numbers in each of these ranges."""
    if len(starts) == 1:
        return numpy.arange(starts[0], stops[0])
    lengths = stops - starts
    places: Array = (stops - lengths.cumsum()).repeat(lengths)
    return places + numpy.arange(len(places))


def _bytes(vector: Vector) -> int:
    values = vector.values
    size = values.nbytes + (0 if vector.nulls is None else vector.nulls.nbytes)
    if values.dtype == object and len(sample := values[:: len(values) // _SAMPLED_OBJECTS + 1]):
        size += sum(map(sys.getsizeof, sample)) * len(values) // len(sample)
    return size
