"""Columns of values as the kernel holds them, and batches of such columns.

| Family    | Physical types                          | Held as                                                    |
|-----------|-----------------------------------------|------------------------------------------------------------|
| BOOLEAN   | Booleans                                | bool                                                       |
| INTEGER   | Integers, numerics and quantities       | A whole number: the value times 10 ** scale                |
| DATE      | Dates                                   | A whole number of days from 2000-01-01, or ±INFINITY       |
| TIMESTAMP | Timestamps, with or without a time zone | The same in microseconds                                   |
| FLOAT     | Floats                                  | float64, which holds every real too                        |
| TEXT      | All else                                | Python's str, whose order is the bytewise order of UTF-8   |

Whole numbers are int64 while their bound fits that, and Python's own integers past it. So none ever wraps around.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy
from numpy.typing import NDArray

from catalog.types import Kind
from rewriter.physical.nodes import PhysicalType
from rewriter.physical.parameters import Arguments

Array: TypeAlias = NDArray[Any]

INT64_MAX = INFINITY = 2**63 - 1

_FAMILIES = {each: each for each in (Kind.BOOLEAN, Kind.INTEGER, Kind.DATE, Kind.TIMESTAMP, Kind.FLOAT)}
_FAMILIES |= {Kind.NUMERIC: Kind.INTEGER, Kind.QUANTITY: Kind.INTEGER, Kind.TIMESTAMPTZ: Kind.TIMESTAMP}
_DTYPES = {Kind.BOOLEAN: numpy.bool_, Kind.FLOAT: numpy.float64, Kind.TEXT: numpy.object_}


class Unknown(Exception):
    """The query has a part that only DuckDB computes."""


@dataclass(slots=True)
class Vector:
    """A column's values. One value without codes is a constant, which stands for any number of rows."""

    values: Array
    nulls: Array | None = None  # Under a NULL lies some value of the right type.
    bound: int = 0  # Of whole numbers: no value is larger in magnitude, not even one under a NULL.
    codes: Array | None = None  # If given, the values are a dictionary, and this has each row's place in it.
    is_distinct: bool = False  # No value is in the dictionary twice.

    @property
    def is_constant(self) -> bool:
        return self.codes is None and len(self.values) == 1

    @property
    def dictionary(self) -> Vector:
        return self if self.codes is None else Vector(self.values, self.nulls, self.bound)

    def flat(self) -> Vector:
        return self if self.codes is None else self.dictionary.take(self.codes)

    def sized(self, size: int) -> Vector:
        """The vector, with so many rows if it is a constant."""
        if size == 1 or not self.is_constant:
            return self
        return Vector(self.values, self.nulls, self.bound, numpy.zeros(size, numpy.intp), True)

    def take(self, rows: Array) -> Vector:
        if self.codes is not None:
            return Vector(self.values, self.nulls, self.bound, self.codes.take(rows), self.is_distinct)
        return Vector(self.values.take(rows), None if self.nulls is None else self.nulls.take(rows), self.bound)

    def scattered(self, rows: Array, size: int) -> Vector:
        """A vector of this size that has these values in these rows, and NULL in the others."""
        own, nulls = self.flat(), numpy.ones(size, numpy.bool_)
        is_text = own.values.dtype == object and not own.bound
        values = numpy.full(size, "", object) if is_text else numpy.zeros(size, own.values.dtype)
        values[rows], nulls[rows] = own.values, False if own.nulls is None else own.nulls
        return Vector(values, nulls, own.bound)

    def holds(self, truth: bool = True) -> Array:
        """For each row of a boolean vector, whether it has this value."""
        passing = self.values if truth else ~self.values
        if self.nulls is not None:
            passing = passing & ~self.nulls
        return passing if self.codes is None else passing.take(self.codes)

    def items(self) -> list[Any]:
        """The values as Python's, without regard to the codes. NULL is None."""
        items: list[Any] = self.values.tolist()
        for at in () if self.nulls is None else self.nulls.nonzero()[0].tolist():
            items[at] = None
        return items


class Batch:
    """Some rows, and the arguments of the query that reads them. Each column is gathered when it is first read."""

    __slots__ = ("_columns", "_read", "arguments", "size")

    def __init__(self, size: int, read: Callable[[str], Vector], arguments: Arguments) -> None:
        self.size, self._read, self.arguments = size, read, arguments
        self._columns: dict[str, Vector] = {}

    def column(self, name: str) -> Vector:
        if name not in self._columns:
            self._columns[name] = self._read(name)
        return self._columns[name]

    def take(self, rows: Array) -> Batch:
        return Batch(len(rows), lambda name: self.column(name).take(rows), self.arguments)


def family(physical: PhysicalType) -> Kind:
    return _FAMILIES.get(physical.kind, Kind.TEXT)


def vector_of(items: Sequence[Any], kind: Kind) -> Vector:
    """A vector of this family, from values that are already as the kernel holds them. None is NULL."""
    nulls = None
    if None in items:
        nulls, filler = numpy.array([each is None for each in items]), "" if kind is Kind.TEXT else 0
        items = [filler if each is None else each for each in items]
    if kind in _DTYPES:
        return Vector(numpy.array(items, _DTYPES[kind]), nulls)
    bound = max(map(abs, items), default=0)
    return Vector(numpy.array(items, numpy.int64 if bound <= INT64_MAX else object), nulls, bound)


def whole(values: Array, bound: int) -> Vector:
    return Vector(fitting(values, bound), None, bound)


def measured(values: Array, nulls: Array | None = None) -> Vector:
    """A vector of whole numbers, with the least bound that they allow."""
    bound = max(int(values.max(initial=0)), -int(values.min(initial=0)))
    return Vector(fitting(values, bound), nulls, bound)


def fitting(values: Array, bound: int) -> Array:
    """Whole numbers in a type that has room for all up to this bound."""
    return values.astype(numpy.int64 if bound <= INT64_MAX else object, copy=False)


def clipped(vector: Vector, limit: int) -> Array:
    """Whole numbers as int64, for a function whose real operands are all within this limit."""
    return vector.values if vector.bound <= limit else vector.values.clip(-limit, limit).astype(numpy.int64)


def concatenated(vectors: Sequence[Vector]) -> Vector:
    """The rows of some vectors without codes, one after another."""
    if len(vectors) == 1:
        return vectors[0]
    nulls = None
    if any(each.nulls is not None for each in vectors):
        nulls = numpy.concatenate(list(map(nulls_of, vectors)))
    return Vector(numpy.concatenate([each.values for each in vectors]), nulls, max(each.bound for each in vectors))


def nulls_of(vector: Vector) -> Array:
    return numpy.zeros(len(vector.values), numpy.bool_) if vector.nulls is None else vector.nulls


def any_null(vectors: Sequence[Vector]) -> Array | None:
    """For each row of some vectors without codes, whether one has a NULL. None if none can."""
    nulls = None
    for each in vectors:
        if each.nulls is not None:
            nulls = each.nulls if nulls is None else nulls | each.nulls
    return nulls


def spread(flags: Array | None, values: Array) -> Array | None:
    """One flag for each value, where a constant's may have stood for all."""
    return flags if flags is None or len(flags) == len(values) else flags.repeat(len(values))
