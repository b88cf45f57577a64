"""Lowering of the functions and operators on text that are more than one entry of the table of operations."""

import re
from collections.abc import Sequence
from dataclasses import replace

from catalog.collations import CASING, Casing
from catalog.types import BOOL, BUILTIN, INT4, JSON, JSONB, TEXT, VARCHAR, Collation, Kind, Type
from rewriter.logical.nodes import Expr, String
from rewriter.logical.trees import is_constant
from rewriter.lowering.constants import array_values, constant_value
from rewriter.lowering.context import Context
from rewriter.lowering.text_names import SYNONYMS
from rewriter.physical.calendar import integer
from rewriter.physical.nodes import Inexact, Op, Operation, PhysicalType, Scalar, Value, found, require

OTHER_TYPES = "the engine has no equivalent for operands of these types"
NOT_CONSTANT = "an operand is NULL or is not a constant"
FROM_NAME = "a constant may have the collation of a name"

_PLAIN_ARRAY = re.compile(r"\{[\w.%-]+(, *[\w.%-]+)*}", re.ASCII)
_MOST_ELEMENTS = 30


def function(lowering: Context, name: str, args: Sequence[Expr]) -> Scalar:
    match name, args:
        case "lower" | "upper", (arg,):
            return recased(lowering, name, _text_argument(lowering, arg))
        case "btrim" | "ltrim" | "rtrim", (arg,):
            args = arg, String(" ")
        case "substring" | "substr", (arg, *limits) if len(limits) in (1, 2):
            return _substring(_text_argument(lowering, arg), *map(lowering.scalar, limits))
        case "||", (_, _):
            values = [_literal_or_scalar(lowering, arg) for arg in args]
            require(any(each.physical.kind is Kind.TEXT for each in values), OTHER_TYPES)
            require(all(each.physical.kind is not Kind.OPAQUE for each in values), OTHER_TYPES)
            return operation(Op.CONCATENATE, *(as_text(lowering, each) for each in values))
        case "concat" | "concat_ws", _:
            values = [as_text(lowering, _literal_or_scalar(lowering, arg)) for arg in args]
            joined = operation(Op.JOIN_TEXTS, *[text("")] * (name == "concat"), *values)
            return joined if collation_of(values).name else in_default_collation(lowering, joined)
    return lowering.from_table(SYNONYMS.get(name, name), args)


def as_text(lowering: Context, value: Scalar) -> Scalar:
    """A cast to text, of a type that the engine prints as PostgreSQL does."""
    if (physical := value.physical).kind is Kind.TEXT:
        return value
    require(physical.kind in (Kind.INTEGER, Kind.UUID) or physical.type.oid in (JSON.oid, JSONB.oid), OTHER_TYPES)
    require_own_cast(lowering, value, TEXT)
    return operation(Op.AS_TEXT, value)


def as_varchar(lowering: Context, value: Scalar, length: int | None = None) -> Scalar:
    """A cast that is written out cuts a text to the length."""
    require(value.physical.kind is Kind.TEXT, OTHER_TYPES)
    physical = PhysicalType(replace(VARCHAR, collation=value.physical.type.collation))
    return Operation(Op.LEFT, (value, ordinal(length)), physical) if length else lowering.typed.cast(value, physical)


def element_of_split(lowering: Context, args: Sequence[Expr], place: Expr) -> Scalar:
    """`(string_to_array(text, separator))[place]`."""
    match [constant(lowering, each) for each in (*args[1:], place)]:
        case [str(separator), int(number)] if separator and number > 0:
            return operation(Op.SPLIT_ELEMENT, operand(lowering, args[0]), text(separator), integer(number))
    raise Inexact


def require_own_cast(lowering: Context, value: Scalar, to: Type) -> None:
    """PostgreSQL has no cast of its own from or to text, so a user may add one."""
    require((value.physical.type.oid, to.oid) not in lowering.session_inputs.user_casts, "the cast is a user's")


def recased(lowering: Context, name: str, value: Scalar, *, minds_sigmas: bool = True) -> Scalar:
    casing = casing_of(lowering, value)
    if name == "lower" and casing.has_final_sigma and minds_sigmas:
        value = operation(Op.FINAL_SIGMAS, value)
    return operation(Op[name.upper()], value, text(casing.tables[name]))


def casing_of(lowering: Context, value: Scalar) -> Casing:
    casing = lowering.session_inputs.trait(collation_of([value]), CASING)
    return found(casing if isinstance(casing, Casing) else None, "the engine changes case unlike this collation")


def operand(lowering: Context, expr: Expr) -> Scalar:
    value = _literal_or_scalar(lowering, expr)
    require(value.physical.kind is Kind.TEXT, OTHER_TYPES)
    return value


def unpadded(value: Scalar) -> Scalar:
    """A value as a function that takes text gets it: a char(n) loses its trailing spaces."""
    if value.physical.kind is not Kind.CHAR or isinstance(value, Value):
        return value
    physical = PhysicalType(replace(TEXT, collation=value.physical.type.collation))
    return Operation(Op.TRIM_RIGHT, (value, text(" ")), physical)


def constant(lowering: Context, expr: Expr) -> str | int:
    """The value of a constant text or integer."""
    value = constant_value(expr, lowering.session_inputs, TEXT) if is_constant(expr) else None
    if value and value.physical.kind in (Kind.TEXT, Kind.INTEGER) and isinstance(value.value, str | int):
        return value.value
    raise Inexact(NOT_CONSTANT)


def texts(lowering: Context, array: Expr) -> list[str]:
    """The elements of a constant array of texts, if it has some and none is NULL."""
    if isinstance(array, String):
        listed = re.split(", *", array.value[1:-1])
        require(_PLAIN_ARRAY.fullmatch(array.value) and "null" not in map(str.lower, listed), NOT_CONSTANT)
    else:
        values = array_values(array, lowering.session_inputs) or [None]
        listed = [x.value for x in values if x and x.physical.kind is Kind.TEXT and isinstance(x.value, str)]
        require(len(listed) == len(values), NOT_CONSTANT)
    require(len(listed) <= _MOST_ELEMENTS, "the array is too long")
    return listed


def in_default_collation(lowering: Context, value: Scalar) -> Scalar:
    """A text that is computed from something else, and so has the database's collation."""
    assert isinstance(value, Operation)
    return replace(value, physical=PhysicalType(replace(TEXT, collation=lowering.session_inputs.collation)))


def text(value: str) -> Value:
    return Value(value, PhysicalType(TEXT))


def ordinal(number: int) -> Value:
    return Value(number, PhysicalType(INT4, bound=number))


def operation(op: Op, *args: Scalar) -> Scalar:
    """An operation with its entry's result type. A text has the collation of the operands."""
    type_, collation = op.value.gives or BOOL, collation_of(args)
    physical = PhysicalType(replace(type_, collation=collation) if type_.collation else type_, bound=op.value.bound)
    return Operation(op, args, physical)


def collation_of(values: Sequence[Scalar]) -> Collation:
    """The collation that PostgreSQL derives for these operands: any other prevails over the database's default."""
    types = [each.physical.type for each in values if each.physical.kind is Kind.TEXT]
    collations = [type_.collation for type_ in types if type_.collation]
    require(len({each.name for each in collations} - {None}) < 2, "the operands have different collations")
    require(all(each.deterministic for each in collations), "the engine compares this collation differently")
    return max(collations, key=lambda each: (each.name is not None, each.bytewise), default=Collation())


def chosen_type(values: Sequence[Scalar]) -> PhysicalType:
    """The type of a choice among texts. Where text and varchar meet, it would depend on their order."""
    types = {each.physical.type.oid for each in values}
    require(len(types) == 1, "it chooses among values of different types")
    return PhysicalType(replace(BUILTIN[types.pop()], collation=collation_of(values)))


def _literal_or_scalar(lowering: Context, expr: Expr) -> Scalar:
    return text(expr.value) if isinstance(expr, String) else lowering.scalar(expr)


def _text_argument(lowering: Context, expr: Expr) -> Scalar:
    value = unpadded(_literal_or_scalar(lowering, expr))
    require(value.physical.kind is Kind.TEXT, OTHER_TYPES)
    return value


def _substring(value: Scalar, start: Scalar, length: Scalar | None = None) -> Scalar:
    require(all(each.physical.kind is Kind.INTEGER for each in (start, length) if each), OTHER_TYPES)
    if length:
        if not (isinstance(length, Value) and isinstance(length.value, int) and length.value >= 0):
            length = Operation(Op.NOT_NEGATIVE, (length,), PhysicalType(INT4, bound=length.physical.bound))
        value = operation(Op.BEFORE, value, start, length)
    return operation(Op.FROM, value, start)
