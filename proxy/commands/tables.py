"""The columns that each command returns, and its rows on their way to the client."""

from collections import deque
from collections.abc import Iterable
from functools import partial

from catalog.types import INT8, TEXT
from pgwire.backend import Field, command_complete, data_row
from pgwire.framing import frame
from pgwire.frontend import BINARY, each_format
from proxy.commands.verbs import Verb

Cell = str | int | None

_COLUMNS = {
    Verb.SHOW_CACHES: (
        "name",
        "state",
        "rows",
        "hits",
        "fact",
        "tables",
        "clustered_by",
        "built_at",
        "refresh",
        "detail",
    ),
    Verb.SHOW_MISSES: ("total_ms", "calls", "reason", "statement", "detail", "hint"),
    Verb.SHOW_ADVICE: ("statement", "gain", "size", "reason"),
    Verb.VERIFY: ("part", "outcome", "rows", "detail"),
    Verb.SHOW_HELP: ("command", "description"),
    Verb.EXPLAIN: ("step", "detail"),
    Verb.SHOW_ROUTE: ("pgwide.last_route",),
    Verb.SHOW_MODE: ("pgwide.mode",),
    Verb.SHOW_STALENESS: ("pgwide.max_staleness",),
}
_COUNTS = ("rows", "hits", "total_ms", "calls")


def fields_of(verb: Verb) -> list[Field]:
    return [
        Field(name.encode(), type_oid=INT8.oid, size=8) if name in _COUNTS else Field(name.encode())
        for name in _COLUMNS.get(verb, ())
    ]


def stand_in(verb: Verb) -> bytes:
    """A statement that does nothing, and that PostgreSQL describes as the command should be described."""
    columns = [f'NULL::{(INT8 if name in _COUNTS else TEXT).name} AS "{name}"' for name in _COLUMNS.get(verb, ())]
    return f"SELECT {', '.join(columns)} WHERE false".encode() if columns else b""


class Result:
    def __init__(self, tag: str, rows: Iterable[tuple[Cell, ...]] = ()) -> None:
        # A member of an enum would make a relay import the worker's modules.
        plain = (tuple(str(cell) if isinstance(cell, str) else cell for cell in row) for row in rows)
        self._tag, self._rows = tag, deque(plain)

    def take(self, max_rows: int, formats: tuple[int, ...], codec: str) -> bytes:
        """The reply to one Execute."""
        count = min(max_rows, len(self._rows)) if max_rows > 0 else len(self._rows)
        rows = (self._rows.popleft() for _ in range(count))
        encode = partial(_encode, codec)
        data = b"".join(data_row(tuple(map(encode, row, each_format(formats, len(row))))) for row in rows)
        return data + (frame(b"s") if self._rows else command_complete(self._tag))


def _encode(codec: str, cell: Cell, format_: int) -> bytes | None:
    if isinstance(cell, int) and format_ == BINARY:
        return cell.to_bytes(8, "big", signed=True)
    return None if cell is None else str(cell).encode(codec, "replace")
