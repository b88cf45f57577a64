"""Values on the wire: binary ones in, since no session setting shapes them, and array literals out."""

import struct
from collections.abc import Sequence
from decimal import Decimal

from pgwire.framing import ProtocolError, Reader

_NUMERIC_SIGNS = {0x0000: "", 0x4000: "-"}
_NUMERIC_SPECIALS = {0xC000: "NaN", 0xD000: "Infinity", 0xF000: "-Infinity"}


def decode_integer(data: bytes) -> int:
    """Decode an integer, or a date (days) or a timestamp (microseconds) counted from 2000-01-01."""
    return int.from_bytes(data, "big", signed=True)


def decode_float(data: bytes) -> float:
    if len(data) not in (4, 8):
        raise ProtocolError("invalid length of a float")
    return float(struct.unpack("!f" if len(data) == 4 else "!d", data)[0])


def decode_numeric(data: bytes) -> Decimal:
    """Decode a numeric exactly, with its display scale: 1.50 stays 1.50."""
    reader = Reader(data)
    count, weight, sign, scale = struct.unpack("!HhHH", reader.take(8))
    if sign in _NUMERIC_SPECIALS:
        return Decimal(_NUMERIC_SPECIALS[sign])
    if sign not in _NUMERIC_SIGNS:
        raise ProtocolError("invalid sign of a numeric")
    digits = "".join(f"{group:04}" for group in struct.unpack(f"!{count}H", reader.take(2 * count)))
    missing = 4 * (weight + 1 - count) + scale
    digits = digits + "0" * missing if missing >= 0 else digits[:missing]
    return Decimal(f"{_NUMERIC_SIGNS[sign]}0{digits}E-{scale}")


def decode_array(data: bytes) -> tuple[int, list[bytes | None]]:
    """The element type and the elements, in storage order."""
    reader = Reader(data)
    dimensions, _, element_type = reader.unsigned(4), reader.unsigned(4), reader.unsigned(4)
    reader.take(8 * dimensions)
    elements = []
    while not reader.exhausted:
        elements.append(reader.value())
    return element_type, elements


class Elements(Sequence[str | None]):
    """An array's elements, from a source that has made their `array_literal` already."""

    literal: bytes


def array_literal(elements: Sequence[str | None]) -> bytes:
    """The text form of a one-dimensional array. Every element is quoted, so none can be misread.

    No text holds a NUL, so it can separate the elements while they are escaped all at once.
    """
    if isinstance(elements, Elements):
        return elements.literal
    if not elements:
        return b"{}"
    joined = "\0".join([element or "" for element in elements])
    escaped = joined.replace("\\", "\\\\").replace('"', '\\"')
    if None not in elements:
        return ('{"' + escaped.replace("\0", '","') + '"}').encode()
    pairs = zip(elements, escaped.split("\0"), strict=True)
    return ("{" + ",".join("NULL" if element is None else f'"{text}"' for element, text in pairs) + "}").encode()
