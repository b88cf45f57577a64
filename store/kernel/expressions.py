"""Compiling a scalar into a function from a batch to a vector.

An operation on one column that has a dictionary is done once for each value in that. One that may raise sees exactly
the rows that PostgreSQL would give it, and raises an ArithmeticError.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy

from catalog.types import FLOAT8, Kind
from rewriter.physical.nodes import (
    COMPARE,
    OneOf,
    Op,
    Operation,
    PhysicalType,
    Scalar,
    Stored,
    Value,
    may_raise,
    parts,
)
from rewriter.physical.parameters import Parameter
from store.kernel import times
from store.kernel.operations import ON_VALUES, ON_VECTORS, Function, conversion, is_in, one_of, with_nulls
from store.kernel.texts import constant, parsed
from store.kernel.vectors import Array, Batch, Unknown, Vector, any_null, concatenated, family, vector_of

Evaluator = Callable[[Batch], Vector]

_COMPARING = (*COMPARE, Op.IS_DISTINCT, Op.IN)
_OF_ONE_TYPE = (Op.ADD, Op.SUBTRACT, Op.DIVIDE, Op.MODULO, Op.WHOLE_QUOTIENT, Op.REMAINDER, Op.GREATEST, Op.CHECKED)
_MOST_ITEMS = 1_000  # Of an IN. Each is compiled and evaluated on the event loop, where DuckDB has a thread.
_NO_COLUMNS = Batch(1, dict[str, Vector]().__getitem__, ())


def compiled(scalar: Scalar) -> Evaluator:
    """Raises Unknown if the kernel lacks a part of the scalar."""
    match scalar:
        case Stored(name):
            return lambda batch: batch.column(name)
        case Parameter(number=number, physical=physical):
            return lambda batch: constant(batch.arguments[number], physical)
        case Value(value, physical):
            vector = constant(value, physical)
            return lambda _: vector
        case OneOf(subject, texts):
            return _applied(partial(one_of, parsed(texts, subject.physical)), [compiled(subject)])
        case Operation(Op.CAST, (operand,), physical):
            convert = conversion(operand.physical, physical)
            return _applied(partial(with_nulls, convert), [compiled(operand)]) if convert else compiled(operand)
        case Operation():
            return _operation(replace(scalar, args=_aligned(scalar)))
    raise Unknown(type(scalar).__name__)


def held_as(scalar: Scalar, physical: PhysicalType) -> Scalar:
    """The scalar, with the cast that DuckDB would add of its own accord."""
    if (family(scalar.physical), scalar.physical.scale) == (family(physical), physical.scale):
        return scalar
    is_null = type(scalar) is Value and scalar.value is None
    return Value(None, physical) if is_null else Operation(Op.CAST, (scalar,), physical)


def _aligned(operation: Operation) -> tuple[Scalar, ...]:
    op, args, physical = operation.op, operation.args, operation.physical
    if op is Op.CASE:
        return tuple(held_as(arg, physical) if at % 2 or at == len(args) - 1 else arg for at, arg in enumerate(args))
    if op in _COMPARING:
        physical = max((arg.physical for arg in args), key=lambda each: (family(each) is Kind.TIMESTAMP, each.scale))
        if any(arg.physical.kind is Kind.FLOAT for arg in args):
            physical = PhysicalType(FLOAT8)
    elif op not in _OF_ONE_TYPE and not (op is Op.MULTIPLY and physical.kind is Kind.FLOAT):
        return args
    return tuple(held_as(arg, physical) for arg in args)


def _operation(operation: Operation) -> Evaluator:
    op, entry = operation.op, operation.op.value
    if op in (Op.IN, Op.SHIFT):
        return _with_list(operation)
    if op not in ON_VECTORS and op not in ON_VALUES:
        raise Unknown(op.name)
    operands = list(map(compiled, operation.args))
    function: Function = partial(ON_VECTORS.get(op, _by_value), operation)
    if entry.may_raise:
        return lambda batch: _where_present(function, *[each(batch).sized(batch.size).flat() for each in operands])
    if op in ON_VALUES:
        return _applied(partial(_where_present, function), operands)
    if op in (Op.CASE, Op.AND, Op.OR):
        return partial(_in_order, op, function, operands) if may_raise(operation) else _applied(function, operands)
    return _applied(partial(with_nulls, function) if entry.is_strict else function, operands)


def _with_list(operation: Operation) -> Evaluator:
    """An operation whose operands after the first are constants, which it takes as one vector."""
    subject, *constants = operation.args
    if operation.op is Op.IN and len(constants) > _MOST_ITEMS:
        raise Unknown("a long list")
    if not all(isinstance(part, Value | Operation) for part in parts(constants)) or may_raise(*constants):
        raise Unknown(operation.op.name)
    operand, items = compiled(subject), list(map(compiled, constants))

    def function(batch: Batch) -> Function:
        listed = concatenated([each(batch) for each in items])
        return partial(is_in, listed) if operation.op is Op.IN else partial(with_nulls, partial(times.shift, listed))

    if any(isinstance(part, Parameter) for part in parts(constants)):
        return lambda batch: _apply(function(batch), [operand(batch)])
    return _applied(function(_NO_COLUMNS), [operand])


def _applied(function: Function, operands: Sequence[Evaluator]) -> Evaluator:
    return lambda batch: _apply(function, [each(batch) for each in operands])


def _apply(function: Function, operands: Sequence[Vector]) -> Vector:
    """Apply a function to the operands' one dictionary, if they have one that is no longer than they are."""
    codes = None
    for each in operands:
        if each.codes is not None and (codes is None or codes is each.codes) and len(each.values) <= len(each.codes):
            codes = each.codes
        elif not each.is_constant:
            return function(*[each.flat() for each in operands])
    if codes is None:
        return function(*operands)
    result = function(*[each.dictionary for each in operands])
    return Vector(result.values, result.nulls, result.bound, codes)


def _where_present(function: Function, *operands: Vector) -> Vector:
    """Apply a strict function to just the rows in which no operand is NULL."""
    size = next((len(each.values) for each in operands if not each.is_constant), 1)
    operands = tuple(each.sized(size).flat() for each in operands)
    if (nulls := any_null(operands)) is None:
        return function(*operands)
    rows = (~nulls).nonzero()[0]
    return function(*[each.take(rows) for each in operands]).scattered(rows, size)


def _by_value(operation: Operation, *operands: Vector) -> Vector:
    results = map(partial(ON_VALUES[operation.op], operation), *[each.values.tolist() for each in operands])
    return vector_of(list(results), family(operation.physical))


def _in_order(op: Op, function: Function, operands: Sequence[Evaluator], batch: Batch) -> Vector:
    """CASE, AND or OR from left to right. An operand is evaluated only where it matters, and is NULL elsewhere."""

    def only_where(operand: Evaluator, matters: Array) -> Vector:
        rows = matters.nonzero()[0]
        return operand(batch.take(rows)).scattered(rows, batch.size)

    is_open, vectors = numpy.ones(batch.size, numpy.bool_), list[Vector]()
    for at, operand in enumerate(operands):
        is_branch = op is Op.CASE and at % 2
        vectors.append(only_where(operand, vectors[-1].holds() if is_branch else is_open))
        if not is_branch and at < len(operands) - 1:
            is_open = is_open & ~vectors[-1].holds(op is not Op.AND)
    return function(*vectors)
