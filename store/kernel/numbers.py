"""Arithmetic on vectors. Each result's bound follows from its operands', and decides its type before it is computed."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy

from catalog.types import Kind
from rewriter.physical import doubles
from rewriter.physical.datums import BASE_DIGITS, QUOTIENT_DIGITS
from rewriter.physical.nodes import Op, Operation
from store.kernel.vectors import INT64_MAX, Array, Vector, fitting, measured, nulls_of, spread, whole

_EXACT_DOUBLES, _EXACT_POWERS = 2**53, 22  # The whole numbers and the powers of ten that a double holds.


def sum_of(left: Vector, right: Vector, combine: Callable[[Array, Array], Array] = numpy.add) -> Vector:
    bound = left.bound + right.bound
    return Vector(combine(fitting(left.values, bound), right.values), None, bound)


def plus(vector: Vector, number: int) -> Vector:
    bound = vector.bound + abs(number)
    return Vector(fitting(vector.values, bound) + number, None, bound)


def rescaled(vector: Vector, digits: int, op: Op = Op.ROUND) -> Vector:
    """Whole numbers times 10 ** digits. `op` says how to round if that is negative."""
    if not digits:
        return Vector(vector.values, None, vector.bound)
    unit = 10 ** abs(digits)
    if digits > 0:
        bound = max(vector.bound, 1) * unit
        return Vector(fitting(vector.values, bound) * unit, None, bound)
    values, bound = fitting(vector.values, vector.bound + unit), vector.bound // unit + 1
    if op is Op.FLOOR:
        return whole(values // unit, bound)
    magnitudes = (abs(values) + (unit // 2 if op is Op.ROUND else 0)) // unit
    return whole(numpy.where(values < 0, -magnitudes, magnitudes), bound)


def as_double(vector: Vector, scale: int) -> Vector:
    """The nearest doubles. Python divides its own integers with one rounding, as the processor does exact doubles."""
    is_exact = vector.bound < _EXACT_DOUBLES and scale <= _EXACT_POWERS
    if not scale:
        return Vector(vector.values.astype(numpy.float64))
    if is_exact:
        return Vector(vector.values / float(10**scale))
    return Vector((vector.values.astype(object) / 10**scale).astype(numpy.float64))


def multiply(operation: Operation, left: Vector, right: Vector) -> Vector:
    bound = max(left.bound, 1) * max(right.bound, 1)
    if operation.physical.kind is Kind.FLOAT:
        return Vector(left.values * right.values)
    product = Vector(fitting(left.values, bound) * right.values, None, bound)
    return rescaled(product, operation.physical.scale - sum(arg.physical.scale for arg in operation.args))


def add(operation: Operation, left: Vector, right: Vector) -> Vector:
    combine = numpy.add if operation.op is Op.ADD else numpy.subtract
    is_float = operation.physical.kind is Kind.FLOAT
    return Vector(combine(left.values, right.values)) if is_float else sum_of(left, right, combine)


def divide(operation: Operation, dividend: Vector, divisor: Vector) -> Vector:
    """A quotient or a remainder. That of whole numbers is rounded towards zero."""
    if operation.physical.kind is Kind.FLOAT:
        return Vector(dividend.values / divisor.values)
    if operation.op.value.may_raise:
        nonzero(operation, divisor)
    a, b = dividend.values, divisor.values
    if operation.op in (Op.MODULO, Op.REMAINDER):
        rest = abs(a) % abs(b)
        return whole(numpy.where(a < 0, -rest, rest), min(dividend.bound, divisor.bound))
    least, quotient = max(abs(int(b[0])), 1) if len(b) == 1 else 1, abs(a) // abs(b)
    return whole(numpy.where((a < 0) != (b < 0), -quotient, quotient), dividend.bound // least)


def nonzero(_: Operation, divisor: Vector) -> Vector:
    if (divisor.values == 0).any():
        raise ZeroDivisionError
    return Vector(divisor.values)


def checked(operation: Operation, number: Vector) -> Vector:
    if (result := measured(number.values)).bound > operation.physical.bound:
        raise OverflowError
    return result


def rounded(operation: Operation, number: Vector, places: Vector | None = None) -> Vector:
    if operation.physical.kind is Kind.FLOAT:
        return Vector(numpy.floor(number.values))
    kept = int(places.values[0]) if places else 0
    shortened = rescaled(number, kept - operation.args[0].physical.scale, operation.op)
    return rescaled(shortened, operation.physical.scale - kept)


def nearest(_: Operation, number: Vector) -> Vector:
    values = numpy.rint(numpy.where(numpy.isfinite(number.values), number.values, 0))  # A NULL may hide a NaN.
    bound = int(abs(values).max(initial=0))
    return whole(values if bound <= INT64_MAX else numpy.array(list(map(int, values)), object), bound)


def greatest(_: Operation, *operands: Vector) -> Vector:
    bound = max(each.bound for each in operands)
    values, nulls = fitting(operands[0].values, bound), nulls_of(operands[0])
    for each in operands[1:]:
        values = numpy.where(nulls | ((each.values > values) & ~nulls_of(each)), each.values, values)
        nulls = nulls & nulls_of(each)
    return Vector(values, spread(nulls, values), bound)


def quotient(operation: Operation, dividend: int, divisor: int, places: int) -> int:
    scale, (a, b, _) = operation.physical.scale, (arg.physical.scale for arg in operation.args)
    if dividend and places > scale:
        raise OverflowError
    above, below = abs(dividend) * 10 ** (b + places), abs(divisor) * 10**a
    magnitude = (2 * above + below) // (2 * below) * 10 ** max(scale - places, 0)
    return _within_bound(operation, -magnitude if (dividend < 0) != (divisor < 0) else magnitude)


def quotient_scale(operation: Operation, *operands: int) -> int:
    scales = (arg.physical.scale for arg in operation.args)
    (a_weight, a_first), (b_weight, b_first) = map(_leading_digit, operands, scales)
    return QUOTIENT_DIGITS - BASE_DIGITS * (a_weight - b_weight - (a_first <= b_first))


def least_scale(operation: Operation, number: int) -> int:
    digits = str(number)
    return max(operation.args[0].physical.scale - len(digits) + len(digits.rstrip("0")), 0) if number else 0


def decimal(operation: Operation, number: float) -> int:
    above, below = Decimal(f"{number:.{doubles.printed_digits(operation.args[0].physical)}g}").as_integer_ratio()
    scaled, rest = divmod(above * 10**operation.physical.scale, below)
    if rest:
        raise OverflowError
    return _within_bound(operation, scaled)


def _leading_digit(number: int, scale: int) -> tuple[int, int]:
    """The weight and the value of a number's first digit in base 10,000. Those of zero are zero."""
    if not number:
        return 0, 0
    digits = str(abs(number))
    weight, extra = divmod(len(digits) - 1 - scale, BASE_DIGITS)
    return weight, int(digits.ljust(BASE_DIGITS, "0")[: extra + 1])


def _within_bound(operation: Operation, number: Any) -> int:
    if abs(number) > operation.physical.bound:
        raise OverflowError
    return int(number)
