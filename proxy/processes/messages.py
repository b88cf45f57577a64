"""What the processes ask and tell each other. No message may hold a type whose module loads a parser or an engine."""

from typing import NamedTuple

from accelerator.interface import Request
from pgwire.batch import Batch, Reply
from pgwire.errors import PgError
from pgwire.framing import Piece
from rewriter.refusal import Reason

# Notes from the worker.


class CachesChanged(NamedTuple):
    """The worker's first message on a link, which it sends again whenever a cache or a roll-up comes or goes."""

    mentions: bytes  # A pattern that finds any cache's fact, or a view or function over it, in lower-case SQL.


# Notes to the worker.


class Timed(NamedTuple):
    """PostgreSQL has answered the statement that the worker last passed through for this session."""

    session: int
    seconds: float


class Relayed(NamedTuple):
    """PostgreSQL has answered a select that the worker was not offered."""

    sql: bytes
    user: str
    reason: Reason
    seconds: float


class Closed(NamedTuple):
    session: int


# Calls that need no session.


class Split(NamedTuple):
    """Asks for the `Part`s of a query string."""

    sql: bytes
    in_transaction: bool


class Unwrap(NamedTuple):
    """Asks for the select inside a DECLARE or a COPY, as an `Unwrapped` or None."""

    sql: bytes


class ParseCommands(NamedTuple):
    """Asks for the `Verb` of each cache command in a text."""

    sql: bytes


class DescribeStore(NamedTuple):
    """Asks for a `StoreReport`."""


class CancelSession(NamedTuple):
    """Asks another relay to cancel its part of a session's statement, if it has that session."""

    key: bytes


# Calls during which the worker uses a client's connection.


class RunCommand(NamedTuple):
    """Asks for the `Result` of one of the cache commands in a text."""

    sql: bytes
    place: int | None  # None if the text may have only one.
    codec: str
    reads_sql_as_we_do: bool
    is_on_cached_database: bool
    is_repeated: bool = False  # An earlier worker may have carried it out just before it ended.


class OnSession(NamedTuple):
    """A Request asks for an `Answer` or a `PassThrough`.

    Until that comes, the worker may send the requests of a batch, which get `Replies`, or a notice for the client.
    The relay may send a `Cancel`.
    """

    session: int
    in_transaction: bool
    request: Request | RunCommand


class Cancel(NamedTuple):
    """The client has sent a cancel request."""


_PackedReply = tuple[list[tuple[bytes, bytes, bool]], PgError | None, bool, int]


class Replies(NamedTuple):
    in_transaction: bool
    packed: list[_PackedReply]

    @classmethod
    def of(cls, replies: list[Reply], in_transaction: bool) -> "Replies":
        """Pack replies as plain tuples, which are pickled several times faster than objects."""
        packed = [([(x.tag, x.data, x.whole) for x in r.pieces], r.error, r.noticed, r.size) for r in replies]
        return cls(in_transaction, packed)

    def fill_in(self, batch: Batch) -> None:
        for (_, reply), (pieces, error, noticed, size) in zip(batch.requests, self.packed, strict=True):
            reply.error, reply.noticed, reply.size = error, noticed, size
            reply.pieces = [Piece(*each) for each in pieces]
