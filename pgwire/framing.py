"""Cutting a byte stream into messages, in constant memory."""

import struct
from dataclasses import dataclass

MAX_WHOLE = 1 << 20  # A longer message is passed along in parts, never held.
CONTINUED = b""  # The tag of every part of such a message but its first.

_LENGTH = struct.Struct("!i")


class ProtocolError(Exception):
    """The peer sent bytes that are not PostgreSQL's protocol."""


@dataclass(slots=True)
class Piece:
    """One message, a run of bulk messages, or a part of a long one. `data` includes the headers."""

    tag: bytes
    data: bytes
    whole: bool = True

    @property
    def body(self) -> bytes:
        return self.data[5:]


def frame(tag: bytes, body: bytes = b"") -> bytes:
    return tag + _LENGTH.pack(len(body) + 4) + body


class Splitter:
    """Splits one direction of a connection. The pieces, joined, are exactly the bytes fed in.

    Adjacent messages with the same one of the `bulk` tags come as one piece, so that a million rows cost a million
    length reads and nothing more.
    """

    __slots__ = ("_bulk", "_held", "_owed")

    def __init__(self, bulk: bytes) -> None:
        self._bulk = bulk
        self._held = b""
        self._owed = 0  # Bytes still to come of a message whose first part is out.

    @property
    def is_empty(self) -> bool:
        return not (self._held or self._owed)

    def feed(self, chunk: bytes) -> list[Piece]:
        data = self._held + chunk
        pieces, size, bulk, read_length = [], len(data), self._bulk, _LENGTH.unpack_from
        at = 0
        if self._owed and data:
            self._owed -= (at := min(self._owed, size))
            pieces.append(Piece(CONTINUED, data[:at], whole=False))
        while size - at >= 5:
            start = at
            (length,) = read_length(data, at + 1)
            if length < 4:
                raise ProtocolError(f"invalid length {length} for message type {data[at : at + 1]!r}")
            if at + 1 + length > size:
                if size - at >= MAX_WHOLE:
                    self._owed = at + 1 + length - size
                    pieces.append(Piece(data[at : at + 1], data[at:], whole=False))
                    at = size
                break
            at += 1 + length
            if (tag := data[start]) in bulk:
                while size - at >= 5 and data[at] == tag:
                    end = at + 1 + read_length(data, at + 1)[0]
                    if not at + 5 <= end <= size:
                        break
                    at = end
            pieces.append(Piece(data[start : start + 1], data[start:at]))
        self._held = data[at:]
        return pieces


class Reader:
    """Reads the fields of a message body in order. Any overrun is a ProtocolError."""

    __slots__ = ("_at", "_data")

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    @property
    def exhausted(self) -> bool:
        return self._at == len(self._data)

    def take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._data) - self._at:
            raise ProtocolError("message is shorter than its fields")
        self._at += size
        return self._data[self._at - size : self._at]

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "big")

    def signed(self, size: int) -> int:
        return int.from_bytes(self.take(size), "big", signed=True)

    def string(self) -> bytes:
        if (end := self._data.find(b"\0", self._at)) < 0:
            raise ProtocolError("a string has no end")
        return self.take(end + 1 - self._at)[:-1]

    def value(self) -> bytes | None:
        size = self.signed(4)
        return None if size == -1 else self.take(size)

    def counted(self, size: int) -> tuple[int, ...]:
        """A 16-bit count, then that many unsigned integers."""
        return tuple(self.unsigned(size) for _ in range(self.unsigned(2)))

    def values(self) -> tuple[bytes | None, ...]:
        return tuple(self.value() for _ in range(self.unsigned(2)))

    def end(self) -> None:
        if not self.exhausted:
            raise ProtocolError("message is longer than its fields")


def counted(code: str, numbers: tuple[int, ...]) -> bytes:
    return struct.pack(f"!H{len(numbers)}{code}", len(numbers), *numbers)


def values(items: tuple[bytes | None, ...]) -> bytes:
    cells = (_LENGTH.pack(-1) if item is None else _LENGTH.pack(len(item)) + item for item in items)
    return struct.pack("!H", len(items)) + b"".join(cells)
