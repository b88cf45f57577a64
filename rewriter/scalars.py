"""The language of engine queries: a short list of typed operations, none of which can fail.

An engine that offers an operation must give PostgreSQL's result for it, on the forms it is given.
Operands are already of one form, and no result can overflow its own.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Enum, auto
from typing import Any, TypeAlias

from catalog.types import BOOL, INT2, INT8, INTEGER_MAX, Kind, Type


class Op(Enum):
    AND = auto()
    OR = auto()
    NOT = auto()
    IS_NULL = auto()
    IS_TRUE = auto()
    IS_DISTINCT = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_OR_EQUAL = auto()
    GREATER = auto()
    GREATER_OR_EQUAL = auto()
    IN = auto()  # A value, then constants.
    LIKE = auto()  # The only special character in the pattern is %.
    CAST = auto()  # To a form that holds the value exactly, or from an integer to a double.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # Integers, by a positive constant, towards zero.
    MODULO = auto()
    GREATEST = auto()
    CASE = auto()
    # Aggregates. Like PostgreSQL's, they skip NULLs.
    COUNT = auto()
    SUM = auto()
    MIN = auto()
    MAX = auto()
    AT_MIN = auto()  # The first argument, from a row where the second is least.
    AT_MAX = auto()


# On the values of constants. Python orders strings by code point, which is the bytewise order of UTF-8.
COMPARE: dict[Op, Callable[[Any, Any], bool]] = {
    Op.EQUAL: operator.eq,
    Op.NOT_EQUAL: operator.ne,
    Op.LESS: operator.lt,
    Op.LESS_OR_EQUAL: operator.le,
    Op.GREATER: operator.gt,
    Op.GREATER_OR_EQUAL: operator.ge,
}


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What one engine does exactly."""

    operations: frozenset[Op]
    decimal_digits: int


@dataclass(frozen=True, slots=True)
class Form:
    """How the engine holds values of a PostgreSQL type."""

    type: Type
    as_text: bool = False  # Some value does not fit the engine's own type, so all are kept as text.
    scale: int = 0
    bound: int = 0  # Of a number: no value, times 10 ** scale, is larger in magnitude.
    shown_scale: Scalar | None = None  # Where it varies by row: 1.5 and 1.50 are equal but print apart.

    @property
    def kind(self) -> Kind:
        return Kind.OPAQUE if self.as_text else self.type.kind

    @property
    def digits(self) -> int:
        return max(len(str(self.bound)), self.scale + 1)


BOOLEAN = Form(BOOL)
SCALE = Form(INT2, bound=1000)
COUNT = Form(INT8, bound=INTEGER_MAX[INT8.oid])


@dataclass(frozen=True, slots=True)
class Stored:
    name: str
    form: Form


@dataclass(frozen=True, slots=True)
class Value:
    """Dates count days and timestamps microseconds from 2000-01-01, or are infinite floats."""

    value: bool | int | Decimal | float | str | None
    form: Form


@dataclass(frozen=True, slots=True)
class Operation:
    op: Op
    args: tuple[Scalar, ...]
    form: Form


@dataclass(frozen=True, slots=True)
class OneOf:
    """True where the column has one of these values, given as the text that the engine returned for them."""

    column: Stored
    texts: tuple[str | None, ...]
    form: Form = BOOLEAN


Scalar: TypeAlias = Stored | Value | Operation | OneOf


@dataclass(frozen=True, slots=True)
class Measure:
    op: Op
    args: tuple[Scalar, ...]
    filter: Scalar | None
    form: Form


@dataclass(frozen=True, slots=True)
class EngineQuery:
    """Returns each output as text that PostgreSQL reads back exactly. No group is empty."""

    table: str
    outputs: tuple[Scalar | Measure, ...]
    filter: tuple[Scalar, ...] = ()
    grouped: bool = True  # By all the outputs that are not measures.


def all_of(terms: tuple[Scalar, ...]) -> Scalar:
    return terms[0] if len(terms) == 1 else Operation(Op.AND, terms, BOOLEAN)


def only_where(guard: tuple[Scalar, ...], value: Scalar, form: Form) -> Scalar:
    """`value`, held as `form`, where every term of the guard is true; NULL elsewhere."""
    if not guard:
        return value if value.form.type.oid == form.type.oid else Operation(Op.CAST, (value,), form)
    args = (all_of(guard), only_where((), value, form), Value(None, replace(form, shown_scale=None)))
    return Operation(Op.CASE, args, form)
