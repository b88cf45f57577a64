"""The logical replication stream: the walsender's envelope, and version 1 of pgoutput inside it.

Transactions arrive whole, in commit order, with values as text. A row change is decoded only when it is
applied; until then, `changed_relations` says whose it is. A malformed message is a ProtocolError.
"""

import struct
from dataclasses import dataclass
from enum import Enum
from typing import Final, NamedTuple, Self, TypeAlias

from pgwire.framing import ProtocolError, Reader

KEEPALIVE = ord("k")
BEGIN, COMMIT, RELATION, INSERT, UPDATE, DELETE, TRUNCATE = b"BCRIUDT"
CHANGES = frozenset((INSERT, UPDATE, DELETE, TRUNCATE))
WAL_DATA_HEADER = 25  # The tag, two positions and a clock.
FIRST_ROW = 5  # Where its tag is in a change: after the change's own, and the relation.
NEW_ROW, TEXT_VALUE, NULL_VALUE, _TOAST = b"Ntnu"
_OLD_ROWS = b"KO"  # Only its key, or all of it.

_UINT16, _UINT32, _UINT64 = struct.Struct("!H"), struct.Struct("!I"), struct.Struct("!Q")
_KEEPALIVE, _STATUS = struct.Struct("!xQ8x?"), struct.Struct("!cQQQq?")


class Lsn(int):
    """A position in the write-ahead log."""

    @classmethod
    def parse(cls, text: str) -> Self:
        high, low = text.split("/")
        return cls(int(high, 16) << 32 | int(low, 16))

    def __str__(self) -> str:
        return f"{self >> 32:X}/{self & 0xFFFFFFFF:X}"


class Unchanged(Enum):
    """A TOASTed value that an UPDATE left alone, and that the server therefore does not send."""

    UNCHANGED = 0


UNCHANGED: Final = Unchanged.UNCHANGED
Cell: TypeAlias = str | Unchanged | None


class Keepalive(NamedTuple):
    position: Lsn
    wants_reply: bool

    @classmethod
    def decode(cls, data: bytes) -> Self:
        position, wants_reply = _unpack(_KEEPALIVE, data)
        return cls(Lsn(position), bool(wants_reply))


@dataclass(frozen=True, slots=True)
class Relation:
    """How the changes that follow lay out a table's rows."""

    oid: int
    columns: tuple[tuple[str, int], ...]  # Name and type.
    identity: tuple[str, ...]  # The columns that an old row has: all, for REPLICA IDENTITY FULL.

    @classmethod
    def decode(cls, message: bytes) -> Self:
        reader = Reader(message[1:])
        oid, _schema, _name, _setting = reader.unsigned(4), reader.string(), reader.string(), reader.take(1)
        try:
            fields = [
                (reader.unsigned(1), reader.string().decode(), reader.unsigned(4), reader.signed(4))
                for _ in range(reader.unsigned(2))
            ]
        except UnicodeError as error:
            raise ProtocolError("a column's name is not UTF-8") from error
        columns = tuple((name, type_oid) for _, name, type_oid, _ in fields)
        return cls(oid, columns, tuple(name for flags, name, _, _ in fields if flags & 1))


def status_update(flushed: Lsn, *, wants_reply: bool = False) -> bytes:
    return _STATUS.pack(b"r", flushed, flushed, flushed, 0, wants_reply)


def begin_xid(message: bytes) -> int:
    """Only its low 32 bits."""
    return int(_unpack(_UINT32, message, 17)[0])


def commit_end(message: bytes) -> Lsn:
    return Lsn(_unpack(_UINT64, message, 10)[0])


def changed_relations(message: bytes) -> tuple[int, ...]:
    try:
        (first,) = oids = _UINT32.unpack_from(message, 1)
        return struct.unpack_from(f"!{first}I", message, 6) if message[0] == TRUNCATE else oids
    except struct.error as error:
        raise ProtocolError("a change is shorter than its fields") from error


def changed_rows(message: bytes) -> tuple[list[Cell] | None, list[Cell] | None]:
    """The old row and the new. An UPDATE has an old one only if its identity changed, or is FULL."""
    old = new = None
    try:
        kind, at = message[0], FIRST_ROW
        if kind != INSERT and message[at] in _OLD_ROWS:
            old, at = _row(message, at + 1)
        if kind != DELETE and message[at] == NEW_ROW:
            new, at = _row(message, at + 1)
    except (IndexError, struct.error, UnicodeError) as error:
        raise ProtocolError("a row is cut short, or is not UTF-8") from error
    if at != len(message) or (old if kind == DELETE else new) is None:
        raise ProtocolError("a change does not consist of the rows that its kind has")
    return old, new


def _unpack(layout: struct.Struct, message: bytes, at: int = 0) -> tuple[int, ...]:
    if len(message) < at + layout.size:
        raise ProtocolError("message is shorter than its fields")
    return layout.unpack_from(message, at)


def _row(message: bytes, at: int) -> tuple[list[Cell], int]:
    (count,) = _UINT16.unpack_from(message, at)
    at += 2
    cells: list[Cell] = []
    read_length = _UINT32.unpack_from
    for _ in range(count):
        kind = message[at]
        if kind == TEXT_VALUE:
            start = at + 5
            at = start + read_length(message, at + 1)[0]
            cells.append(message[start:at].decode())
        elif kind in (NULL_VALUE, _TOAST):
            cells.append(None if kind == NULL_VALUE else UNCHANGED)
            at += 1
        else:
            raise ProtocolError(f"invalid kind of value {chr(kind)!r} in a row")
    return cells, at
