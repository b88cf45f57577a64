"""Requests of the proxy's own, sent together on a client's connection, and the replies to them."""

import secrets
from dataclasses import dataclass, field

from pgwire.backend import Field, Row, decode_fields, decode_rows
from pgwire.errors import PgError
from pgwire.framing import Piece, Reader
from pgwire.frontend import NO_VALUES, PORTAL, STATEMENT, Bind, Execute, Parse, close, describe

# The name of our statement and portal. The client's unnamed ones must survive, so ours have a name.
# It is drawn before the supervisor forks, and so is the same in every process.
OURS = b"pgwide_" + secrets.token_hex(6).encode()
MAX_REPLY_BYTES = 64 << 20
CLOSE_STATEMENT, CLOSE_PORTAL = close(STATEMENT, OURS), close(PORTAL, OURS)
_EXECUTE = Execute(OURS).encode()


@dataclass(slots=True)
class Reply:
    """The server's answer to one request. Past MAX_REPLY_BYTES it is dropped and marked `overflowed`."""

    pieces: list[Piece] = field(default_factory=list)
    error: PgError | None = None
    noticed: bool = False
    size: int = 0
    drops_rows: bool = False  # Only its last piece is wanted.

    def add(self, piece: Piece) -> None:
        self.size += len(piece.data)
        if piece.tag == b"E":
            self.error = PgError.decode(piece.body)
        elif piece.tag == b"N":
            self.noticed = True
        elif self.overflowed:
            self.pieces.clear()
        elif self.drops_rows:
            self.pieces = [piece]
        else:
            self.pieces.append(piece)

    @property
    def overflowed(self) -> bool:
        return self.size > MAX_REPLY_BYTES

    @property
    def data(self) -> bytes:
        return b"".join(piece.data for piece in self.pieces)

    @property
    def is_complete(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].tag == b"C"

    @property
    def suspended(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].tag == b"s"

    @property
    def rows(self) -> list[Row]:
        return decode_rows(b"".join(piece.data for piece in self.pieces[:-1]))

    @property
    def fields(self) -> tuple[Field, ...]:
        return decode_fields(self.pieces[-1].body) if self.pieces[-1].tag == b"T" else ()

    @property
    def parameter_types(self) -> tuple[int, ...]:
        return Reader(self.pieces[0].body).counted(4)


class Batch:
    """A list of our requests. Each method queues some, and returns a Reply that is filled in once they are sent.

    Our statement is parsed anew for every use: a client could replace a kept one under its name.
    """

    def __init__(self) -> None:
        self.requests: list[tuple[bytes, Reply]] = []

    def add(self, message: bytes, *, drops_rows: bool = False) -> Reply:
        self.requests.append((message, Reply(drops_rows=drops_rows)))
        return self.requests[-1][1]

    def run(self, sql: bytes, types: tuple[int, ...] = (), bind: Bind = NO_VALUES) -> Reply:
        return self.query(sql, types, bind, described=False)[1]

    def query(self, sql: bytes, types: tuple[int, ...], bind: Bind, *, described: bool = True) -> tuple[Reply, Reply]:
        """Run `sql` with the values and formats of `bind`: its row description, and its rows."""
        self.add(Parse(OURS, sql, types).encode())
        self.add(Bind(OURS, OURS, bind.formats, bind.values, bind.result_formats).encode())
        self.add(CLOSE_STATEMENT)
        description = self.add(describe(PORTAL, OURS)) if described else Reply()
        rows = self.add(_EXECUTE)
        self.add(CLOSE_PORTAL)
        return description, rows

    def describe(self, sql: bytes, types: tuple[int, ...]) -> Reply:
        self.add(Parse(OURS, sql, types).encode())
        description = self.add(describe(STATEMENT, OURS))
        self.add(CLOSE_STATEMENT)
        return description

    def tidy(self) -> None:
        """Close what a failed batch left open."""
        self.add(CLOSE_PORTAL)
        self.add(CLOSE_STATEMENT)

    @property
    def error(self) -> PgError | None:
        return next((reply.error for _, reply in self.requests if reply.error), None)

    @property
    def noticed(self) -> bool:
        return any(reply.noticed for _, reply in self.requests)
