"""Guessing a constant from how it is spelled, so that the engine can start before PostgreSQL has evaluated it.

No answer rests on a guess: PostgreSQL evaluates each constant all the same, and a wrong guess costs a round trip.
So this reads only the common spellings, and need not know where Python and PostgreSQL would differ.
"""

import csv
import struct
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from accelerator.session.probe import Probe
from catalog.types import BUILTIN, BUILTIN_BY_NAME, FIRST_USER_OID, FLOAT4, INT2, INT4, INTERVAL, Kind
from pgwire.framing import ProtocolError
from pgwire.frontend import BINARY, Bind, each_format
from pgwire.values import decode_float, decode_integer, decode_numeric
from rewriter.logical.nodes import Call, Cast, Construct, Expr, Number, Operator, Parameter, String, Syntax
from rewriter.logical.open_literals import OpenLiteral, literal_of
from rewriter.lowering.session_inputs import Constant

_EPOCH = datetime(2000, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MOST_DIGITS = 100
_SECONDS = {"second": 1, "sec": 1, "minute": 60, "min": 60, "hour": 3_600, "day": 86_400, "week": 604_800}
_ELEMENTS = {1000: 16, 1005: 21, 1007: 23, 1009: 25, 1015: 1043, 1016: 20, 1182: 1082, 2951: 2950}  # By array type.


class _Sent(NamedTuple):
    """A parameter in binary."""

    type_oid: int
    data: bytes


def guessed(expr: Expr, type_oid: int, literals: Sequence[bytes], bind: Bind, probe: Probe) -> Constant | None:
    """The likely value of a literal or a parameter, perhaps cast or moved by an interval, given its last type."""
    try:
        value, zone = _value(expr, literals, bind, probe), probe.settings["TimeZone"]
        if isinstance(value, _Sent) and value.type_oid == type_oid:
            return Constant(type_oid, value.data)
        return Constant(type_oid, None if value is None else _encoded(value, type_oid, zone))
    except (ValueError, LookupError, ArithmeticError, TypeError, OSError, struct.error, csv.Error, ProtocolError):
        return None


def _value(expr: Expr, literals: Sequence[bytes], bind: Bind, probe: Probe) -> Any:
    match literal_of(literals[expr.slot]) if isinstance(expr, OpenLiteral) else expr:
        case String(text) | Number(text):
            return text
        case Parameter(number):
            type_oid, data = probe.parameter_types[number - 1], bind.values[number - 1]
            if data is not None and each_format(bind.formats, len(bind.values))[number - 1] == BINARY:
                return _Sent(type_oid, data)
            return data if data is None else _converted(data.decode(), type_oid, probe.settings["TimeZone"])
        case Cast(arg, name):
            value = _value(arg, literals, bind, probe)
            type_ = BUILTIN_BY_NAME.get(name)
            return _converted(value, type_.oid, probe.settings["TimeZone"]) if type_ and value is not None else value
        case Call("to_timestamp", (seconds,)):
            return datetime.fromtimestamp(float(_decoded(_value(seconds, literals, bind, probe))), UTC)
        case Operator("+" | "-" as sign, (time, Cast(length, INTERVAL.name))):
            count, unit = str(_decoded(_value(length, literals, bind, probe))).split()
            step = timedelta(seconds=float(sign + count) * _SECONDS[unit.lower().removesuffix("s")])
            start = _value(time, literals, bind, probe)
            has_days = unit[0] in "dw"  # Those keep the clock's time.
            if not isinstance(start, datetime):
                raise TypeError
            zone = ZoneInfo(probe.settings["TimeZone"]) if has_days else UTC
            return (start.astimezone(zone) if start.tzinfo else start) + step
        case Construct(Syntax.IS_NULL | Syntax.IS_NOT_NULL as syntax, (arg,)):
            return (_value(arg, literals, bind, probe) is None) == (syntax is Syntax.IS_NULL)
        case Construct(Syntax.ARRAY, items):
            return [_value(each, literals, bind, probe) for each in items]
    raise ValueError


def _decoded(value: Any) -> Any:
    if not isinstance(value, _Sent):
        return value
    match BUILTIN[value.type_oid].kind:
        case Kind.INTEGER:
            return decode_integer(value.data)
        case Kind.NUMERIC:
            return decode_numeric(value.data)
        case Kind.FLOAT:
            return decode_float(value.data)
        case Kind.DATE:
            return _EPOCH + timedelta(decode_integer(value.data))
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ as kind:
            time = _EPOCH + decode_integer(value.data) * _MICROSECOND
            return time.replace(tzinfo=UTC) if kind is Kind.TIMESTAMPTZ else time
        case Kind.UUID:
            return value.data.hex()
    return value.data.decode()


def _converted(value: Any, type_oid: int, zone: str) -> Any:
    """A value in another type. Only a time changes on the way: all else is read once its last type is known."""
    kind = BUILTIN[type_oid].kind if type_oid in BUILTIN else None
    if kind not in (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        return value
    value = _decoded(value)
    time = datetime.fromisoformat(value) if isinstance(value, str) else value
    if not isinstance(time, datetime):
        raise TypeError
    if kind is Kind.TIMESTAMPTZ:
        return time if time.tzinfo else time.replace(tzinfo=ZoneInfo(zone))
    shown = time.astimezone(ZoneInfo(zone)) if time.tzinfo and not isinstance(value, str) else time
    return datetime(shown.year, shown.month, shown.day) if kind is Kind.DATE else shown.replace(tzinfo=None)


def _encoded(value: Any, type_oid: int, zone: str) -> bytes:
    value = _decoded(_converted(value, type_oid, zone))
    if element := _ELEMENTS.get(type_oid):
        items = next(csv.reader([value[1:-1]], escapechar="\\")) if isinstance(value, str) else value
        cells = [_encoded(each, element, zone) for each in items]
        return struct.pack("!5i", 1, 0, element, len(cells), 1) + b"".join(len(x).to_bytes(4) + x for x in cells)
    match Kind.ENUM if type_oid >= FIRST_USER_OID else BUILTIN[type_oid].kind:
        case Kind.BOOLEAN:
            return bytes([str(value).lower() in ("t", "true", "1")])
        case Kind.INTEGER:
            return int(value).to_bytes({INT2.oid: 2, INT4.oid: 4}.get(type_oid, 8), signed=True)
        case Kind.NUMERIC:
            return _numeric(Decimal(value))
        case Kind.FLOAT:
            return struct.pack("!f" if type_oid == FLOAT4.oid else "!d", float(value))
        case Kind.DATE:
            return struct.pack("!i", (value - _EPOCH).days)
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            return struct.pack("!q", (value - _EPOCH.replace(tzinfo=value.tzinfo and UTC)) // _MICROSECOND)
        case Kind.UUID:
            return uuid.UUID(str(value)).bytes
    return str(value).encode()


def _numeric(number: Decimal) -> bytes:
    """A number in groups of four digits from its point, without the groups of zeros at its ends."""
    if not number.is_finite() or abs(number.adjusted()) > _MOST_DIGITS or len(number.as_tuple().digits) > _MOST_DIGITS:
        raise ValueError
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    digits = "0" * (-len(whole) % 4) + whole + fraction + "0" * (-len(fraction) % 4)
    groups = [int(digits[at : at + 4]) for at in range(0, len(digits), 4)]
    used = [at for at, group in enumerate(groups) if group]
    kept, weight = (groups[used[0] : used[-1] + 1], (len(whole) - 1) // 4 - used[0]) if used else ([], 0)
    return struct.pack(f"!HhHH{len(kept)}H", len(kept), weight, 0x4000 * (number < 0), len(fraction), *kept)
