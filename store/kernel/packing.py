"""A roll-up's keys packed into one integer for each row, and finding the integers that a filter lets through.

Each key is a field of bits, which holds its value's code. The integers sort by the first key, then by the second, and
so on. So the rows that pass tests of the leading keys are a few ranges, whose ends a binary search finds.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy

from rewriter.cost import KERNEL_SEARCH_ROWS
from store.kernel.arrow import MOST_OBJECTS, Unfit
from store.kernel.vectors import Array, Vector, concatenated

_BITS = 62  # The end of the last range must fit an int64 too.
_EVERYTHING = numpy.array([0, 1 << _BITS])
_NO = numpy.zeros(1, numpy.bool_)


class Outgrown(Exception):
    """A key has more values than its field has room for."""


@dataclass(frozen=True, slots=True)
class Field:
    """One key. Values that arrive later take the next codes, so a code never changes its meaning."""

    name: str
    shift: int
    bits: int
    values: Vector  # By code, with NULL among them if a row has had it.
    codes: dict[Hashable, int]  # By value. Later versions of the field add to it, and no query reads it.

    def codes_in(self, packed: Array) -> Array:
        return (packed >> self.shift) & ((1 << self.bits) - 1)

    def column(self, packed: Array) -> Vector:
        return Vector(self.values.values, self.values.nulls, self.values.bound, self.codes_in(packed), True)

    def encoded(self, column: Vector) -> tuple[Self, Array]:
        """The field with any new values of a column that has a dictionary, and that column's share of the integers."""
        known, assigned = len(self.codes), self.codes
        codes = numpy.array([assigned.setdefault(item, len(assigned)) for item in column.items()], numpy.int64)
        if len(assigned) > min(1 << self.bits, MOST_OBJECTS):
            raise Outgrown
        assert column.codes is not None
        field, share = self, (codes << self.shift).take(column.codes)
        if len(assigned) > known:
            new = column.dictionary.take((codes >= known).nonzero()[0])
            field = replace(self, values=concatenated([self.values, new]))
        return field, share


class Search(NamedTuple):
    edges: Array  # Where each range of integers starts and stops, in turn and ascending.
    rest: list[tuple[Field, Array]]  # The tests that the rows in those must still pass: a verdict for each code.


def empty_fields(columns: Mapping[str, Vector]) -> list[Field]:
    """Fields for these columns' dictionaries, in this order. They share the bits that are left over, to grow into."""
    needed = [len(column.values).bit_length() for column in columns.values()]
    if sum(needed) > _BITS:
        raise Unfit
    fields, shift = [], _BITS
    for (name, column), least in zip(columns.items(), needed, strict=True):
        shift -= (bits := least + (_BITS - sum(needed)) // len(needed))
        fields.append(Field(name, shift, bits, Vector(column.values[:0], None, column.bound), {}))
    return fields


def search(fields: Sequence[Field], verdicts: Mapping[str, Array], rows: int) -> Search:
    """Find the ranges for as many leading keys as pays. An untested key among those multiplies them by its values."""
    depth, edges, least, prefixes, wanted = 0, _EVERYTHING, float(rows), 1, float(rows)
    for at, field in enumerate(fields, 1):
        if KERNEL_SEARCH_ROWS * prefixes >= least:
            break
        passing = count = len(field.values.values)
        if field.name in verdicts:
            padded = numpy.concatenate((_NO, verdicts[field.name], _NO))
            own, passing = (padded[1:] != padded[:-1]).nonzero()[0], int(numpy.count_nonzero(padded))
            wanted *= passing / count
            if (cost := wanted + KERNEL_SEARCH_ROWS * prefixes * len(own) / 2) < least:
                depth, edges, least = at, own << field.shift, cost
        prefixes *= passing
    for field in reversed(fields[: max(depth - 1, 0)]):
        codes = verdicts[field.name].nonzero()[0] if field.name in verdicts else numpy.arange(len(field.values.values))
        edges = ((codes << field.shift)[:, None] + edges).ravel()
    return Search(edges, [(field, verdicts[field.name]) for field in fields[depth:] if field.name in verdicts])
