"""Lowering of the tests of jsonb: containment, keys, equality and types.

Each becomes tests of what is at some paths, so `data @> '{"a": {"b": 1}}'` reads only `data -> 'a' -> 'b'`.
"""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from catalog.types import JSONB
from rewriter.logical.nodes import Expr, String
from rewriter.logical.trees import is_constant
from rewriter.lowering.context import Context
from rewriter.lowering.text.paths import jsonb, member
from rewriter.lowering.text.strings import NOT_CONSTANT, constant, in_default_collation, operation, ordinal, text, texts
from rewriter.physical.documents import emptied
from rewriter.physical.nodes import BOOLEAN, Inexact, Op, Scalar, Value, all_of, found, is_present, require

_MOST_CHARACTERS, _MOST_VALUES = 2_000, 30
_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
_NO_CHARACTER = re.compile(r"[\0\ud800-\udfff]")  # Python takes their escapes, and jsonb does not.
_NOT_JSONB = "the constant is no jsonb"


def function(lowering: Context, name: str, args: Sequence[Expr]) -> Scalar:
    match name, args:
        case "jsonb_typeof", (arg,):
            return in_default_collation(lowering, _type(jsonb(lowering, arg)))
        case "jsonb_array_length", (arg,):
            return operation(Op.JSONB_LENGTH, jsonb(lowering, arg))
        case ("@>", (arg, wanted)) | ("<@", (wanted, arg)):
            return _contains(jsonb(lowering, arg), _parsed(lowering, wanted))
        case "?" | "jsonb_exists", (arg, key):
            return _has(jsonb(lowering, arg), str(constant(lowering, key)))
        case "?|" | "?&", (arg, keys):
            value = jsonb(lowering, arg)
            return operation(Op.OR if name == "?|" else Op.AND, *(_has(value, key) for key in texts(lowering, keys)))
    raise Inexact


def equals(lowering: Context, subject: Expr, other: Expr) -> Scalar:
    value, wanted = jsonb(lowering, subject), _parsed(lowering, other)
    require(not (wanted and isinstance(wanted, dict | list)), "the engine compares no array or object with members")
    return _is(value, wanted)


def _has(value: Scalar, key: str) -> Scalar:
    """Whether an object has this key, an array has it as an element, or a string is it."""
    return operation(Op.OR, is_present(member(value, key)), _contains(value, key))


def _contains(value: Scalar, wanted: Any) -> Scalar:
    """Only at the top does an array contain its scalars."""
    outline = emptied(value)
    if isinstance(wanted, dict | list):
        test = _holds(value, wanted, 0)
    else:
        test = operation(Op.OR, _is(outline, wanted), _holds(outline, [wanted], 0))
    return operation(Op.CASE, is_present(outline), operation(Op.IS_TRUE, test), Value(None, BOOLEAN))


def _holds(value: Scalar, wanted: Any, depth: int) -> Scalar:
    """A test that is true just where the value is of the wanted one's kind, and has all that it has."""
    if not isinstance(wanted, dict | list):
        return _is(value, wanted)
    if not wanted:
        return operation(Op.EQUAL, _type(value), text("object" if isinstance(wanted, dict) else "array"))
    if isinstance(wanted, dict):
        return all_of(tuple(_holds(member(value, key), each, depth) for key, each in wanted.items()))
    return all_of(tuple(_has_element(value, each, depth) for each in wanted))


def _has_element(array: Scalar, wanted: Any, depth: int) -> Scalar:
    element = operation(Op.JSONB_ELEMENT, ordinal(depth))
    test = operation(Op.JSONB_ANY, array, element, _holds(element, wanted, depth + 1))
    if not isinstance(wanted, str):
        return test
    is_mentioned = operation(Op.GREATER, operation(Op.POSITION, array, _printed(wanted)), ordinal(0))
    return operation(Op.CASE, is_mentioned, test, Value(False, BOOLEAN))  # Most arrays are then not parsed.


def _is(value: Scalar, wanted: Any) -> Scalar:
    """Equality with a scalar, or with an empty array or object. Only a number has several spellings."""
    if not isinstance(wanted, Decimal):
        return operation(Op.EQUAL, value, _printed(wanted))
    whole, _, fraction = f"{wanted if wanted else Decimal(0):f}".partition(".")
    zeros = rf"\.{fraction.rstrip('0')}0*" if fraction.strip("0") else r"(\.0+)?"
    return operation(Op.PRINTS_AS, value, text(whole + zeros))


def _type(value: Scalar) -> Scalar:
    return operation(Op.JSONB_TYPE, emptied(value))


def _printed(scalar: Any) -> Value:
    """Python escapes the characters that PostgreSQL does, and in the same way."""
    return text(json.dumps(scalar, ensure_ascii=False))


def _parsed(lowering: Context, expr: Expr) -> Any:
    """A constant document. PostgreSQL need not have seen a literal, so one that it would reject is not lowered."""
    if isinstance(expr, String):
        document = expr.value
    else:
        held = found(lowering.session_inputs.constants.get(expr) if is_constant(expr) else None, NOT_CONSTANT)
        require(held.type_oid == JSONB.oid, NOT_CONSTANT)
        document = found(held.data, NOT_CONSTANT)[1:].decode()  # After the format's version.
    require(len(document) <= _MOST_CHARACTERS, "the constant is too long")
    bare = _STRING.sub("", document)
    is_small = sum(map(bare.count, ",[{")) <= _MOST_VALUES and not re.search(r"\d[eE][+-]?\d{3}", bare)
    require(is_small, "the constant is too long")
    try:
        strings = "".join(map(json.loads, _STRING.findall(document)))
        require(not (_NO_CHARACTER.search(strings) or re.search("NaN|Infinity", bare)), _NOT_JSONB)
        return json.loads(document, parse_float=Decimal, parse_int=Decimal)
    except ValueError:
        raise Inexact(_NOT_JSONB) from None
