"""The kernel's column of the table of operations. A query with any other operation is DuckDB's.

A function here takes the `Operation` and its operands' vectors, which have no codes, and may be constants.
That of a strict operation ignores NULLs, and its caller puts them back. Unless the operation may raise, its function
also meets values that no row has, or that the query filters out, and must not fail on them.
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy

from catalog.types import FLOAT4, Kind
from rewriter.physical import networks
from rewriter.physical.nodes import COMPARE, Op, Operation, PhysicalType
from store.kernel import numbers, times
from store.kernel.vectors import Array, Unknown, Vector, any_null, family, fitting, nulls_of, spread

Function = Callable[..., Vector]

_FEW_ITEMS, _FEW_VALUES = 8, 500


def conversion(source: PhysicalType, target: PhysicalType) -> Callable[[Vector], Vector] | None:
    """The function for an `Op.CAST`, or None if both types hold a value alike."""
    match family(source), family(target):
        case Kind.INTEGER, Kind.INTEGER:
            return (
                partial(numbers.rescaled, digits=target.scale - source.scale) if source.scale != target.scale else None
            )
        case Kind.INTEGER, Kind.FLOAT if target.type.oid != FLOAT4.oid:
            return partial(numbers.as_double, scale=source.scale)
        case Kind.BOOLEAN, Kind.INTEGER if not target.scale:
            return lambda truths: Vector(fitting(truths.values, 1), None, 1)
        case Kind.DATE, Kind.TIMESTAMP:
            return times.midnight
        case old, new if old is new:
            is_narrower = target.kind is Kind.UUID or (new is Kind.FLOAT and target.type.oid == FLOAT4.oid)
            if not is_narrower or (source.kind, source.type.oid) == (target.kind, target.type.oid):
                return None
    raise Unknown(Op.CAST.name)


def among(items: Vector, subject: Vector) -> Array:
    """For each value of the subject, whether it is one of the items that are not NULL."""
    wanted, values = items.values if items.nulls is None else items.values[~items.nulls], subject.values
    if len(values) < _FEW_VALUES or object in (values.dtype, wanted.dtype):
        return numpy.fromiter(map(set(wanted.tolist()).__contains__, values.tolist()), numpy.bool_, len(values))
    found: Array = (wanted[:, None] == values).any(0) if len(wanted) <= _FEW_ITEMS else numpy.isin(values, wanted)
    return found


def is_in(items: Vector, subject: Vector) -> Vector:
    found = among(items, subject)
    return Vector(found, subject.nulls if items.nulls is None or not items.nulls.any() else ~found | nulls_of(subject))


def one_of(items: Vector, subject: Vector) -> Vector:
    found = among(items, subject)
    return Vector(found if subject.nulls is None else numpy.where(subject.nulls, items.nulls is not None, found))


def _connective(operation: Operation, *tests: Vector) -> Vector:
    """AND, which one false decides, or OR, which one true does."""
    decisive = operation.op is Op.OR
    decided = tests[0].holds(decisive)
    for test in tests[1:]:
        decided = decided | test.holds(decisive)
    nulls = any_null(tests)
    return Vector(decided if decisive else ~decided, None if nulls is None else nulls & ~decided)


def _case(_: Operation, *operands: Vector) -> Vector:
    results = (*operands[1::2], operands[-1])
    has_nulls = any(each.nulls is not None for each in results)
    values, nulls = operands[-1].values, nulls_of(operands[-1]) if has_nulls else None
    for when, then in reversed(list(zip(operands[:-1:2], operands[1::2], strict=True))):
        values = numpy.where(passes := when.holds(), then.values, values)
        nulls = None if nulls is None else numpy.where(passes, nulls_of(then), nulls)
    return Vector(values, nulls, max(each.bound for each in results))


def _is_distinct(_: Operation, left: Vector, right: Vector) -> Vector:
    differs, nulls = left.values != right.values, any_null((left, right))
    return Vector(differs if nulls is None else numpy.where(nulls, nulls_of(left) != nulls_of(right), differs))


def _plain(function: Callable[..., Array]) -> Function:
    """For an operation whose result is no whole number."""
    return lambda _, *operands: Vector(function(*[each.values for each in operands]))


def with_nulls(function: Function, *operands: Vector) -> Vector:
    result = function(*operands)
    return Vector(result.values, spread(any_null(operands), result.values), result.bound)


@lru_cache(256)
def _like(pattern: str) -> Callable[[str], object]:
    """Each part between two percent signs is taken where it first matches, so the search never goes back.

    Searching for one part is ten times as fast as skipping to it within one regular expression.
    """
    parts = pattern.split("%")
    first, *rest = (re.compile(".".join(map(re.escape, part.split("_"))), re.DOTALL) for part in parts)
    if not rest:
        return first.fullmatch
    *middle, last = rest

    def matches(text: str) -> object:
        found, end = first.match(text), len(text) - len(parts[-1])
        for part in middle:
            found = found and part.search(text, found.end())
        return found and found.end() <= end and last.match(text, end)

    return matches


# `expressions` compiles IN, SHIFT and CAST itself, as it prepares their constants and types just once.
ON_VECTORS: dict[Op, Function] = {
    Op.AND: _connective,
    Op.OR: _connective,
    Op.NOT: _plain(numpy.logical_not),
    Op.IS_TRUE: lambda _, test: Vector(test.holds()),
    Op.IS_NULL: lambda _, operand: Vector(nulls_of(operand)),
    Op.CASE: _case,
    **{op: _plain(compare) for op, compare in COMPARE.items()},
    Op.IS_DISTINCT: _is_distinct,
    Op.ADD: numbers.add,
    Op.SUBTRACT: numbers.add,
    Op.MULTIPLY: numbers.multiply,
    **dict.fromkeys((Op.DIVIDE, Op.MODULO, Op.WHOLE_QUOTIENT, Op.REMAINDER), numbers.divide),
    Op.NONZERO: numbers.nonzero,
    Op.CHECKED: numbers.checked,
    Op.LONG_DOUBLE: lambda operation, number: numbers.as_double(number, operation.args[0].physical.scale),
    **dict.fromkeys((Op.ROUND, Op.TRUNCATE, Op.FLOOR), numbers.rounded),
    Op.NEAREST: numbers.nearest,
    Op.CEILING: _plain(numpy.ceil),
    Op.WHOLE_PART: _plain(numpy.trunc),
    Op.ROUND_TO_EVEN: _plain(numpy.rint),
    Op.ABSOLUTE: _plain(numpy.abs),
    Op.GREATEST: numbers.greatest,
    Op.ORDINAL: times.ordinal,
    Op.MOMENT: times.moment,
    Op.MONTH_OF: times.month_of,
    Op.FIRST_DAY: times.first_day,
    Op.ADD_MONTHS: times.add_months,
    **dict.fromkeys((Op.UNITS, Op.QUANTITY), lambda _, count: count),
}

# NumPy has nothing for these. They take one row's values, never a NULL, and cost a hundred times as much.
ON_VALUES: dict[Op, Callable[..., Any]] = {
    Op.LIKE: lambda _, text, pattern: bool(_like(pattern)(text)),
    Op.QUOTIENT: numbers.quotient,
    Op.QUOTIENT_SCALE: numbers.quotient_scale,
    Op.DECIMAL: numbers.decimal,
    Op.LEAST_SCALE: numbers.least_scale,
    Op.SIGNED_TEXT: lambda _, number: repr(number),
    Op.HOST: lambda _, text: text.partition("/")[0],
    Op.FAMILY: lambda _, text: 6 if ":" in text else 4,
    Op.MASK_LENGTH: lambda _, text: networks.parsed(text).mask,
    Op.NETWORK: lambda _, text, mask: networks.ipv4_network(text, mask),
    Op.ADDRESS_KEY: lambda _, text: networks.sort_key(networks.parsed(text)),
    Op.PRINTS_AS: lambda _, text, pattern: re.fullmatch(pattern, text) is not None,
}
