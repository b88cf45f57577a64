"""The messages that a server sends, under the manual's names."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pgwire.framing import ProtocolError, Reader, frame, values

IDLE, IN_TRANSACTION, FAILED = b"I", b"T", b"E"

Row = tuple[bytes | None, ...]

_FIELD = struct.Struct("!IhIhih")
_ROW_HEADER, _VALUE_SIZE = struct.Struct("!xiH").unpack_from, struct.Struct("!i").unpack_from


class Field(NamedTuple):
    """One column of a RowDescription."""

    name: bytes
    table_oid: int = 0
    column_number: int = 0
    type_oid: int = 25
    size: int = -1
    typmod: int = -1
    format: int = 0


def row_description(fields: Sequence[Field]) -> bytes:
    body = b"".join(field.name + b"\0" + _FIELD.pack(*field[1:]) for field in fields)
    return frame(b"T", struct.pack("!H", len(fields)) + body)


@lru_cache  # Each answer from a cache waits for two of these, and a dashboard has few.
def decode_fields(body: bytes) -> tuple[Field, ...]:
    reader = Reader(body)
    return tuple(Field(reader.string(), *_FIELD.unpack(reader.take(18))) for _ in range(reader.unsigned(2)))


def data_row(row: Row) -> bytes:
    return frame(b"D", values(row))


def decode_rows(messages: bytes) -> list[Row]:
    """Decode a run of DataRow messages. A lookup returns thousands, so this does without a Reader."""
    rows, at = [], 0
    try:
        while at < len(messages):
            length, count = _ROW_HEADER(messages, at)
            end, row = at + 1 + length, []
            at += 7
            for _ in range(count):
                (size,) = _VALUE_SIZE(messages, at)
                if size < -1:
                    raise ProtocolError(f"invalid length {size} of a value")
                start, at = at + 4, at + 4 + max(size, 0)
                row.append(None if size == -1 else messages[start:at])
            if not at == end <= len(messages):
                raise ProtocolError("a row is not as long as its values")
            rows.append(tuple(row))
    except struct.error as error:
        raise ProtocolError("message is shorter than its fields") from error
    return rows


def command_complete(tag: str) -> bytes:
    return frame(b"C", tag.encode() + b"\0")


def ready_for_query(status: bytes) -> bytes:
    return frame(b"Z", status)
