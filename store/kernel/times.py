"""The calendar on vectors. As in `rewriter.physical.calendar`, days and months count from 0001-01-01."""

import numpy

from rewriter.physical.calendar import DAY, POSTGRES_EPOCH, unit_of
from rewriter.physical.datums import UNIX_DAY
from rewriter.physical.nodes import Operation
from store.kernel.numbers import plus, sum_of
from store.kernel.vectors import INFINITY, Array, Vector, clipped, measured

_UNIX_MONTH = 1969 * 12
_MOST_DAYS = 10**7  # Far past the year 9999.


def ordinal(operation: Operation, time: Vector) -> Vector:
    return plus(time, POSTGRES_EPOCH // unit_of(operation.args[0].physical))


def moment(operation: Operation, count: Vector) -> Vector:
    return plus(count, -POSTGRES_EPOCH // unit_of(operation.physical))


def midnight(date: Vector) -> Vector:
    days = clipped(date, _MOST_DAYS)
    return measured(numpy.where(abs(days) == _MOST_DAYS, numpy.sign(days) * INFINITY, days * DAY))


def shift(steps: Vector, count: Vector) -> Vector:
    """`steps` has an offset, where the next starts, and so on."""
    offsets = steps.values[::2].take(steps.values[1::2].searchsorted(count.values, "right"))
    return sum_of(count, Vector(offsets, None, steps.bound))


def month_of(_: Operation, days: Vector) -> Vector:
    return measured(_months(clipped(days, _MOST_DAYS)))


def first_day(_: Operation, months: Vector) -> Vector:
    return measured(_days(clipped(months, _MOST_DAYS)))


def add_months(_: Operation, days: Vector, months: Vector) -> Vector:
    start = clipped(days, _MOST_DAYS)
    later = (month := _months(start)) + clipped(months, _MOST_DAYS)
    return measured(numpy.minimum(_days(later) + start - _days(month), _days(later + 1) - 1))


def _months(days: Array) -> Array:
    return (days - UNIX_DAY).view("datetime64[D]").astype("datetime64[M]").view(numpy.int64) + _UNIX_MONTH


def _days(months: Array) -> Array:
    return (months - _UNIX_MONTH).view("datetime64[M]").astype("datetime64[D]").view(numpy.int64) + UNIX_DAY
