"""Calendar arithmetic, as integer arithmetic on counts of days and microseconds.

An engine needs no time zone rules and no date functions of its own, only months. A zone is the few offsets that it
has in the years of the data, as PostgreSQL reported them. Adding an interval and changing zones both shift a
time by an offset that depends on the time, so any number of them compose into one `SHIFT`.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal

from catalog.types import INT8, Kind, Type
from rewriter.physical.datums import UNIX_DAY, add_months, days_before, months_before
from rewriter.physical.nodes import (
    BOOLEAN,
    MIRRORED,
    Inexact,
    Op,
    Operation,
    PhysicalType,
    Scalar,
    Value,
    found,
    require,
)

SECOND = 1_000_000
MINUTE, HOUR, DAY = 60 * SECOND, 3_600 * SECOND, 86_400 * SECOND
UNIX_EPOCH, POSTGRES_EPOCH = UNIX_DAY * DAY, 730_119 * DAY
YEARS = range(100, 9_900)  # Far enough from both ends for any shift.

_MARGIN = 2  # Years before and after the data, which zones must cover too.
_MEAN_MONTH, _MONTHS_DRIFT = 146_097 * DAY // 4_800, 10 * DAY  # No run of months is further from its mean length.
_LAST_DAY = date.max.toordinal() - 1

Steps = tuple[tuple[int, int], ...]  # From each start on, its offset holds. The first also holds before its start.


@dataclass(frozen=True, slots=True)
class Zone:
    years: range
    to_local: Steps

    @property
    def to_utc(self) -> Steps:
        """The offsets back to UTC. A skipped local time takes the earlier offset, and a repeated one the later."""
        return tuple((start + offset, -offset) for start, offset in self.to_local)


@dataclass(frozen=True, slots=True)
class Moment:
    """A date or a timestamp that is being computed.

    It is `count` times `unit` microseconds, which is between `low` and `high`, plus the offset that `steps` has there.
    """

    type: Type
    count: Scalar
    unit: int
    years: range  # That its zones must cover.
    low: int
    high: int
    steps: Steps = ((0, 0),)
    days: Scalar | None = None  # A simpler way to the whole days in `count`.

    @classmethod
    def of(cls, time: Scalar) -> Moment:
        years = found(time.physical.years, "some dates may be infinite or very distant") or range(2000, 2001)
        require(years.start in YEARS and years.stop in YEARS)
        unit, low, high = unit_of(time.physical), year_start(years.start), year_start(years.stop)
        count = Operation(Op.ORDINAL, (time,), PhysicalType(INT8, bound=high // unit))
        return cls(time.physical.type, count, unit, range(years.start - _MARGIN, years.stop + _MARGIN), low, high)

    @property
    def span(self) -> tuple[int, int]:
        offsets = [offset for _, offset in self.steps]
        return self.low + min(offsets), self.high + max(offsets)

    @property
    def is_midnight(self) -> bool:
        return self.unit % DAY == 0 and all(offset % DAY == 0 for _, offset in self.steps)

    def scalar(self) -> Scalar:
        physical = PhysicalType(self.type, years=self.years)
        match count := self.whole(unit_of(physical)):
            case Operation(Op.ORDINAL, (time,)) if time.physical.type.oid == self.type.oid:
                return time
        return Operation(Op.MOMENT, (count,), physical)

    def whole(self, unit: int) -> Scalar:
        """The number of whole units since 0001-01-01."""
        (_, offset), *later = self.steps
        if self.days and unit == DAY and not later and offset % DAY == 0:
            return add(self.days, offset // DAY)
        if later:
            steps = [offset, *(number for step in later for number in step)]
            args = (multiply(self.count, self.unit), *map(integer, steps))
            return divide(Operation(Op.SHIFT, args, PhysicalType(INT8, bound=self.span[1])), unit)
        if offset % self.unit == 0 and unit % self.unit == 0:
            return divide(add(self.count, offset // self.unit), unit // self.unit)
        return divide(add(multiply(self.count, self.unit), offset), unit)

    def plus(self, microseconds: int) -> Moment:
        return self.shifted(((0, microseconds),))

    def later_by(self, microseconds: Scalar) -> Moment:
        (low, high), most = self.span, microseconds.physical.bound
        years = range(self.years.start - (more := most // (365 * DAY) + 1), self.years.stop + more)
        require(years.start in YEARS and years.stop in YEARS)
        count = Operation(Op.ADD, (self.whole(1), microseconds), PhysicalType(INT8, bound=high + most))
        return Moment(self.type, count, 1, years, low - most, high + most)._checked()

    def plus_months(self, months: int) -> Moment:
        years = range(self.years.start + min(months // 12, 0), self.years.stop + max(-(-months // 12), 0))
        require(years.start in YEARS and years.stop in YEARS)
        (low, high), moved = self.span, _months_later(self.whole(DAY), months)
        mean = months * _MEAN_MONTH
        low, high = low + mean - _MONTHS_DRIFT, high + mean + _MONTHS_DRIFT
        if self.is_midnight:
            return Moment(self.type, moved, DAY, years, low, high)._checked()
        count = Operation(Op.ADD, (multiply(moved, DAY), modulo(self.whole(1), DAY)), PhysicalType(INT8, bound=high))
        return Moment(self.type, count, 1, years, low, high, days=moved)._checked()

    def shifted(self, steps: Steps) -> Moment:
        starts = {start for start, _ in self.steps} | {s - offset for s, _ in steps for _, offset in set(self.steps)}
        first, *rest = sorted({-(-max(start, self.low) // self.unit) * self.unit for start in {self.low, *starts}})
        composed: list[tuple[int, int]] = []
        for start in (first, *(start for start in rest if start <= self.high)):
            offset = shift(shift(start, self.steps), steps) - start
            if not composed or offset != composed[-1][1]:
                composed.append((start, offset))
        return replace(self, steps=tuple(composed))._checked()

    def binned(self, stride: int, origin: int = 0) -> Moment:
        phase = origin % stride
        moved = self.plus(-phase)
        count = divide(moved.whole(DAY), stride // DAY) if stride % DAY == 0 else moved.whole(stride)
        return moved._floored(count, stride, stride).plus(phase)

    def binned_by_months(self, months: int) -> Moment:
        first = multiply(divide(month_of(self.whole(DAY)), months), months)
        return self._floored(first_day(first), DAY, 31 * DAY * months)

    def _floored(self, count: Scalar, unit: int, most: int) -> Moment:
        low, high = self.span
        return Moment(self.type, count, unit, self.years, low - most, high)._checked()

    def _checked(self) -> Moment:
        low, high = self.span
        require(year_start(self.years.start) + 2 * DAY < low and high < year_start(self.years.stop) - 2 * DAY)
        return self


def field_of(moment: Moment, field: str) -> Scalar:
    """What `extract` gives, for the fields that are whole numbers."""
    days = moment.whole(DAY)
    months, thursday = month_of(days), add(multiply(divide(days, 7), 7), 3)
    match field:
        case "year":
            return add(divide(months, 12), 1)
        case "quarter":
            return add(modulo(divide(months, 3), 4), 1)
        case "month":
            return add(modulo(months, 12), 1)
        case "day":
            return add(days_into(days, 1), 1)
        case "doy":
            return add(days_into(days, 12), 1)
        case "dow":
            return modulo(add(days, 1), 7)
        case "isodow":
            return add(modulo(days, 7), 1)
        case "isoyear":
            return add(divide(month_of(thursday), 12), 1)
        case "week":
            return add(divide(days_into(thursday, 12), 7), 1)
        case "hour":
            return modulo(moment.whole(HOUR), 24)
        case "minute":
            return modulo(moment.whole(MINUTE), 60)
    raise Inexact("the engine does not extract this field")


def months_between(later: Moment, earlier: Moment) -> Scalar:
    """The months in `age(later, earlier)`, of either sign, if the clock cannot run backwards between the two."""
    first, second = (  # Were every month 32 days long.
        Operation(Op.ADD, (start := multiply(month, 32 * DAY), rest), add(start, 32 * DAY).physical)
        for month, rest in map(_into_month, (later, earlier))
    )
    return divide(difference(first, second, 2 * farthest(later, earlier) + 32 * DAY), 32 * DAY)


def months_and_rest(later: Moment, earlier: Moment) -> tuple[Scalar, Scalar]:
    """The months in `age(later, earlier)` and its microseconds besides. A borrowed month is as long as the earlier."""
    (late_month, late_rest), (early_month, early_rest) = map(_into_month, (later, earlier))
    months = difference(late_month, early_month, farthest(later, earlier) // (28 * DAY) + 2)
    rest = difference(late_rest, early_rest, 31 * DAY)
    length = multiply(difference(first_day(add(early_month, 1)), first_day(early_month), 31), DAY)
    borrows = Operation(Op.LESS, (rest, integer(0)), BOOLEAN)
    with_loan = Operation(Op.ADD, (rest, length), rest.physical)
    return (
        Operation(Op.CASE, (borrows, add(months, -1), months), months.physical),
        Operation(Op.CASE, (borrows, with_loan, rest), rest.physical),
    )


def farthest(a: Moment, b: Moment) -> int:
    return max(a.span[1], b.span[1]) - min(a.span[0], b.span[0])


def difference(left: Scalar, right: Scalar, bound: int) -> Scalar:
    return Operation(Op.SUBTRACT, (left, right), PhysicalType(INT8, bound=bound))


def integer(number: int) -> Value:
    return Value(number, PhysicalType(INT8, bound=abs(number)))


def add(count: Scalar, number: int) -> Scalar:
    return _with(Op.ADD, count, number, count.physical.bound + abs(number)) if number else count


def multiply(count: Scalar, number: int) -> Scalar:
    return _with(Op.MULTIPLY, count, number, count.physical.bound * number) if number != 1 else count


def divide(count: Scalar, number: int) -> Scalar:
    return _with(Op.DIVIDE, count, number, count.physical.bound // number) if number != 1 else count


def modulo(count: Scalar, number: int) -> Scalar:
    return _with(Op.MODULO, count, number, number)


def month_of(days: Scalar) -> Scalar:
    match days:
        case Operation(Op.FIRST_DAY, (months,)):
            return months
        case Operation(Op.ADD_MONTHS, (earlier, Value(int() as number))):
            return add(month_of(earlier), number)
    return Operation(Op.MONTH_OF, (days,), PhysicalType(INT8, bound=days.physical.bound // 30))


def first_day(months: Scalar) -> Scalar:
    return Operation(Op.FIRST_DAY, (months,), PhysicalType(INT8, bound=months.physical.bound * 31))


def with_years(time: Scalar) -> Scalar:
    """A date or a timestamp, with its year in its physical type if it is a finite constant."""
    if not (isinstance(time, Value) and isinstance(time.value, int)):
        return time
    year = months_before(ordinal(time) * unit_of(time.physical) // DAY) // 12 + 1
    return replace(time, physical=replace(time.physical, years=range(year, year + 1)))


def unit_of(physical: PhysicalType) -> int:
    return DAY if physical.kind is Kind.DATE else 1


def year_start(year: int) -> int:
    return days_before(12 * (year - 1)) * DAY


def shift(count: int, steps: Steps) -> int:
    return count + steps[max(bisect_right(steps, count, key=lambda step: step[0]) - 1, 0)][1]


def steps_of(constants: Sequence[Scalar]) -> Steps:
    numbers = [0, *map(_whole_number, constants)]
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def as_range(test: Operation) -> Scalar:
    """A comparison of a calendar value with a constant, as one of its column. Then clustering can skip rows."""
    value, constant = test.args
    with suppress(Inexact):
        if isinstance(value, Operation) and value.op is Op.SUBTRACT and value.physical.type is INT8:
            return _without_difference(test, *value.args)
        is_time = isinstance(value, Operation) and value.op is Op.MOMENT
        number = ordinal(constant) if is_time else _whole_number(constant)
        match test.op:
            case Op.GREATER_OR_EQUAL | Op.LESS:
                return _bound(test.op, value, number)
            case Op.GREATER | Op.LESS_OR_EQUAL:
                return _bound(Op.GREATER_OR_EQUAL if test.op is Op.GREATER else Op.LESS, value, number + 1)
            case Op.EQUAL:
                bounds = _bound(Op.GREATER_OR_EQUAL, value, number), _bound(Op.LESS, value, number + 1)
                return Operation(Op.AND, bounds, BOOLEAN)
    return test


def on_bucket(test: Operation, bucket: Scalar) -> Operation:
    """A bound on a column, as one on a bucket of it. Raises Inexact if the bound would cut a bucket."""
    require(test.op in (Op.GREATER_OR_EQUAL, Op.LESS, Op.GREATER, Op.LESS_OR_EQUAL))
    column, constant = test.args
    first = ordinal(constant) + (test.op in (Op.GREATER, Op.LESS_OR_EQUAL))
    number = _evaluated(bucket, first)
    require(_least(bucket, number) == (column, first))
    op = Op.GREATER_OR_EQUAL if test.op in (Op.GREATER, Op.GREATER_OR_EQUAL) else Op.LESS
    return Operation(op, (bucket, integer(number)), BOOLEAN)


def is_bucket(key: Scalar) -> bool:
    """Whether a key numbers ranges of a time, as a day does and an hour of the day does not."""
    match key:
        case Operation(Op.SHIFT | Op.MONTH_OF | Op.ADD | Op.MULTIPLY | Op.DIVIDE, (inner, *constants)):
            return all(isinstance(each, Value) for each in constants) and is_bucket(inner)
    return isinstance(key, Operation) and key.op is Op.ORDINAL


def cut_bucket(test: Operation, bucket: Scalar) -> Operation:
    """The test of being in the bucket that a bound on a column cuts. Raises Inexact if it cuts none."""
    column, constant = test.args
    first = ordinal(constant) + (test.op in (Op.GREATER, Op.LESS_OR_EQUAL))
    number = _evaluated(bucket, first)
    (time, start), (_, stop) = _least(bucket, number), _least(bucket, number + 1)
    require(time == column and start < first < stop)
    ends = _bound(Op.GREATER_OR_EQUAL, bucket, number), _bound(Op.LESS, bucket, number + 1)
    return Operation(Op.AND, ends, BOOLEAN)


def grain_of(value: Scalar) -> tuple[Scalar, int] | None:
    """The count of a timestamp that `value` is a bucket of, and a part of a day in which `value` stands still.

    So an hour of UTC decides the day in Berlin, and half an hour that in Kolkata.
    """
    if not (isinstance(value, Operation) and value.op is Op.DIVIDE):
        return None
    count, constants = value.args[0], value.args[1:]
    if isinstance(count, Operation) and count.op in (Op.ADD, Op.SHIFT):
        constants += count.args[1:]
        count = count.args[0]
    numbers = [each.value for each in constants if isinstance(each, Value) and isinstance(each.value, int)]
    # A count that could be negative would be rounded the other way.
    is_plain = len(numbers) == len(constants) and min(numbers) > -year_start(YEARS.start)
    match count:
        case Operation(Op.ORDINAL, (time,)) if is_plain and unit_of(time.physical) == 1:
            return count, math.gcd(DAY, *numbers)
    return None


def ordinal(constant: Scalar) -> int:
    require(constant.physical.kind in (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ))
    return _whole_number(constant) + POSTGRES_EPOCH // unit_of(constant.physical)


def _without_difference(test: Operation, later: Scalar, earlier: Scalar) -> Scalar:
    """A comparison of `later - earlier` with a constant, where one of the two is a constant time too."""
    length = _whole_number(test.args[1])
    match later, earlier:
        case Operation(Op.ORDINAL, (Value() as time,)), _:
            op, args = MIRRORED.get(test.op, test.op), (earlier, integer(ordinal(time) - length))
        case _, Operation(Op.ORDINAL, (Value() as time,)):
            op, args = test.op, (later, integer(ordinal(time) + length))
        case _:
            raise Inexact
    require(abs(_whole_number(args[1])) < 1 << 63)
    return as_range(Operation(op, args, BOOLEAN))


def _bound(op: Op, value: Scalar, number: int) -> Scalar:
    column, least = _least(value, number)
    unit = unit_of(column.physical)
    require(0 <= least * unit < _LAST_DAY * DAY)
    return Operation(op, (column, Value(least - POSTGRES_EPOCH // unit, PhysicalType(column.physical.type))), BOOLEAN)


def _least(value: Scalar, number: int) -> tuple[Scalar, int]:
    """The time that `value` is computed from, and the count from which on, and only there, it reaches `number`."""
    match value:
        case Operation(Op.ORDINAL, (time,)):
            return time, number
        case Operation(Op.MOMENT, (inner,)) | Operation(
            Op.CAST, (inner,), PhysicalType(Type(kind=Kind.INTEGER | Kind.NUMERIC))
        ):
            return _least(inner, number)
        case Operation(Op.ADD, (inner, constant)):
            return _least(inner, number - _whole_number(constant))
        case Operation(Op.MULTIPLY, (inner, constant)) if _whole_number(constant) > 0:
            return _least(inner, -(-number // _whole_number(constant)))
        case Operation(Op.DIVIDE, (inner, constant), physical) if number > 0 and physical.kind is Kind.INTEGER:
            return _least(inner, number * _whole_number(constant))
        case Operation(Op.MONTH_OF, (days,)) if 0 < number < 12 * YEARS.stop:
            return _least(days, days_before(number))
        case Operation(Op.FIRST_DAY, (months,)) if 0 < number < _LAST_DAY:
            return _least(months, months_before(number - 1) + 1)
        case Operation(Op.ADD_MONTHS, (days, Value(int() as months))) if 0 < number < _LAST_DAY:
            require(0 < months_before(number) - months < 12 * YEARS.stop and number < days_before(12 * YEARS.stop))
            earlier = add_months(number, -months)
            return _least(days, earlier + (add_months(earlier, months) < number))
        case Operation(Op.SHIFT, (inner, *constants)):
            steps = steps_of(constants)
            edges = sorted({edge for start, offset in steps for edge in (start, number - offset)})
            passing = [shift(edge, steps) >= number for edge in edges]
            require(passing == sorted(passing) and not passing[0])
            return _least(inner, edges[passing.index(True)])
    raise Inexact


def _evaluated(value: Scalar, count: int) -> int:
    match value:
        case Operation(Op.ORDINAL):
            return count
        case Operation(Op.SHIFT, (inner, *constants)):
            return shift(_evaluated(inner, count), steps_of(constants))
        case Operation(Op.MONTH_OF, (inner,)) if 0 <= (days := _evaluated(inner, count)) < _LAST_DAY:
            return months_before(days)
        case Operation(Op.ADD | Op.MULTIPLY | Op.DIVIDE as op, (inner, constant)):
            a, b = _evaluated(inner, count), _whole_number(constant)
            return a + b if op is Op.ADD else a * b if op is Op.MULTIPLY else a // b
    raise Inexact


def _whole_number(constant: Scalar) -> int:
    match constant:
        case Value(int() | Decimal() as number) if number == int(number):
            return int(number)
    raise Inexact


def _into_month(moment: Moment) -> tuple[Scalar, Scalar]:
    """A time's month, and how many microseconds it is into that."""
    days = moment.whole(DAY)
    rest = multiply(days_into(days, 1), DAY)
    if not moment.is_midnight:
        rest = Operation(Op.ADD, (rest, modulo(moment.whole(1), DAY)), rest.physical)
    return month_of(days), rest


def _months_later(days: Scalar, months: int) -> Scalar:
    match days:
        case Operation(Op.FIRST_DAY, (month,)):
            return first_day(add(month, months))
    return _with(Op.ADD_MONTHS, days, months, days.physical.bound + 31 * abs(months))


def days_into(days: Scalar, months: int) -> Scalar:
    start = first_day(multiply(divide(month_of(days), months), months))
    return Operation(Op.SUBTRACT, (days, start), PhysicalType(INT8, bound=31 * months))


def _with(op: Op, count: Scalar, number: int, bound: int) -> Scalar:
    require(bound < 1 << 63)
    return Operation(op, (count, integer(number)), PhysicalType(INT8, bound=bound))
