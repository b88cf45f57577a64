"""The server's side of a session: its messages go to the client untouched, unless they answer ours.

The Relay owns the pipeline of unanswered requests, the server's reported settings and the cancel flag, all on the event
loop. `forward` notes each request, and `receive` routes each reply by that note: a Reply keeps it from the client, and
a Watcher sees it on its way. Only the session's one task waits, in `drain`, so injected statements never overlap.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from pgwire.backend import IDLE, ready_for_query
from pgwire.batch import OURS, Batch, Reply
from pgwire.encodings import codec_of
from pgwire.errors import PgError, SqlState
from pgwire.framing import CONTINUED, Piece, Splitter, frame
from pgwire.frontend import FLUSH, PORTAL, STATEMENT, SYNC, Execute, close
from pgwire.pipeline import Pipeline
from proxy.cancellation import Cancellation
from proxy.transport.endpoint import Endpoint

# Sees each reply to one of the client's requests on its way, and may return other bytes to send instead.
Watcher = Callable[[Piece], bytes | None]

# These shape how a statement's text is read. A prepared statement keeps the reading it got at Parse.
_READING_SETTINGS = {
    b"TimeZone",
    b"DateStyle",
    b"IntervalStyle",
    b"client_encoding",
    b"standard_conforming_strings",
}
_CANCELLED = f"\0C{SqlState.QUERY_CANCELED}\0".encode()


def _as_timeout(error: bytes) -> bytes:
    return frame(b"E", error[5:].replace(b"due to user request\0", b"due to statement timeout\0"))


class Timing:
    """A watcher that tells how many seconds each statement of a request took to succeed.

    One that is cancelled counts too: a panel that always times out is the one that most needs a cache.
    """

    __slots__ = ("_on_answered", "_started")

    def __init__(self, on_answered: Callable[[float], None], started: float | None = None) -> None:
        self._on_answered, self._started = on_answered, started or time.monotonic()

    def __call__(self, reply: Piece) -> None:
        if reply.tag in (b"C", b"s") or (reply.tag == b"E" and _CANCELLED in reply.data):
            started, self._started = self._started, time.monotonic()
            self._on_answered(self._started - started)


class Relay(Cancellation):
    def __init__(self, client: Endpoint, server: Endpoint, send_cancel: Callable[[bytes], Awaitable[None]]) -> None:
        super().__init__()
        self.client, self.server, self._send_cancel = client, server, send_cancel
        self.pipeline: Pipeline[Reply | Watcher] = Pipeline()
        self.settings: dict[bytes, bytes] = {}  # The settings as the server reports them.
        self.settings_version = 0  # Counts changes to the reading settings.
        self._reported: dict[bytes, bytes] = {}  # The last message that the client got of each.
        self._unreported: dict[bytes, bytes] = {}  # These wait for a ReadyForQuery that the client sees.
        self.cancel_key: bytes | None = None
        self._splitter = Splitter(bulk=b"Dd")
        self._outbox: list[bytes] = []
        self._sink: Reply | Watcher | None = None
        self._drained: asyncio.Future[None] | None = None
        self._has_ended = self._is_overdue = False
        self.on_cancel: Callable[[], None] | None = None  # While the worker has the statement.

    @property
    def in_transaction(self) -> bool:
        return self.pipeline.status != IDLE

    @property
    def is_between_messages(self) -> bool:
        return self._splitter.is_empty and not self._unreported

    @property
    def codec(self) -> str:
        return codec_of(self.settings.get(b"client_encoding", b"UTF8"))

    @property
    def reads_sql_as_we_do(self) -> bool:
        """Whether the session's SQL is UTF-8 with standard strings. SQL_ASCII passes the server's encoding through."""
        encoding = self.settings.get(b"client_encoding")
        spoken = self.settings.get(b"server_encoding") if encoding == b"SQL_ASCII" else encoding
        return spoken in (b"UTF8", b"SQL_ASCII") and self.settings.get(b"standard_conforming_strings") == b"on"

    def forward(self, message: bytes, note: Reply | Watcher | None = None, *, continued: bool = False) -> None:
        """Queue one message for the server, until `flush`."""
        if not continued:
            self.pipeline.sent(message[:1], note)
        self._outbox.append(message)

    def flush(self) -> None:
        self.server.write(b"".join(self._outbox))
        self._outbox.clear()

    def receive(self, chunk: bytes) -> None:
        relayed = []
        for piece in self._splitter.feed(chunk):
            tag, data = piece.tag, piece.data
            if tag in (b"S", b"A", b"K"):  # These belong to the session, whatever request is under way.
                self._sink = None
                relayed.append(self._session_message(piece))
                continue
            if tag != CONTINUED:
                self._sink = self.pipeline.received(piece)
            if isinstance(sink := self._sink, Reply):
                if tag == b"E" and (error := PgError.decode(piece.body)).severity != "ERROR":
                    relayed.append(error.encode())
                    self._has_ended = True
                else:
                    sink.add(piece)
                continue
            if sink and (replaced := sink(piece)) is not None:
                data = replaced
            if tag == b"Z":
                self._sink = None  # It may hold a long statement, for as long as the session is idle.
            elif tag == b"E" and self._is_overdue and piece.whole:
                data = _as_timeout(data)
            relayed.append(self._reports() + data if tag == b"Z" and data and self._unreported else data)
        self.client.write(b"".join(relayed))
        if self._drained and not self._drained.done() and self._has_no_more_to_say():
            self._drained.set_result(None)

    def _has_no_more_to_say(self) -> bool:
        """Whether waiting is over. A server that wants COPY data would wait for ever, behind the request held here."""
        self.pipeline.lost |= self.pipeline.awaits_copy_data
        return self.pipeline.drained or self.pipeline.lost

    async def drain(self) -> None:
        """Wait until the server has answered all that it is going to."""
        self._raise_if_ended()
        if not self._has_no_more_to_say():
            self._outbox.append(FLUSH)
            self.flush()
            self._drained = asyncio.get_running_loop().create_future()
            await self._drained

    async def finish_by(self, deadline: float | None) -> None:
        """Wait for the forwarded statement, and cancel it as timed out at the deadline, if there is one.

        PostgreSQL would give it a whole statement_timeout, though part of that has been spent here.
        """
        if deadline is None:
            return
        try:
            async with asyncio.timeout_at(deadline):
                await self.drain()
        except TimeoutError:
            self._is_overdue = True
            await self._send_cancel(self.cancel_key or b"")  # Nothing else is sent meanwhile, for it to strike.
            await self.drain()
            self._is_overdue = False

    async def exchange(self, batch: Batch) -> None:
        for message, reply in batch.requests:
            self.forward(message, reply)
        await self.drain()
        self._has_ended |= self.pipeline.lost
        self._raise_if_ended()

    def close(self) -> None:
        """Make later waits fail, as a library can swallow the cancel of the session's task."""
        self._has_ended = True

    def _raise_if_ended(self) -> None:
        if self._has_ended:
            raise ConnectionResetError("the session has ended")

    async def fail(self, error: PgError) -> None:
        """Send an error of ours, and put the server where its own would have: aborted, waiting for a Sync."""
        batch = Batch()
        batch.add(Execute(OURS + b"_aborts_this_statement").encode())
        await self.exchange(batch)
        self.tell(error)

    def end_query(self, answer: bytes = b"") -> None:
        """End a simple query that was answered here. It destroys the unnamed statement and portal, like any other."""
        self.forward(close(STATEMENT, b""), Reply())
        self.forward(close(PORTAL, b""), Reply())
        if answer:
            self.sync_at_once(answer)
        else:
            self.forward(SYNC)

    def sync_at_once(self, answer: bytes = b"") -> None:
        """Send a Sync, and its reply without waiting. There must be nothing to commit, so that the status is known."""
        self.client.write(answer + self._reports() + ready_for_query(self.pipeline.status))
        self.forward(SYNC, Reply())

    def tell(self, notice: PgError) -> None:
        self.client.write(notice.encode(self.codec))

    async def begin_statement(self, *, waits: bool = True) -> None:
        """Wait for this statement's turn, unless it may queue. A cancel request until then was for an earlier one."""
        if waits or self.pipeline.lost:
            await self.drain()
        self.is_cancelled = False

    def cancel(self) -> None:
        if self.on_cancel:
            self.on_cancel()
        super().cancel()

    def _session_message(self, piece: Piece) -> bytes:
        """Note a message that belongs to the session, and return what the client is to be sent now."""
        if piece.tag == b"K":
            self.cancel_key = piece.body
            return self._reports() + piece.data
        if piece.tag == b"S" and piece.whole:
            name, value, *_ = (*piece.body.split(b"\0"), b"")
            self.settings_version += name in _READING_SETTINGS
            self.settings[name], self._unreported[name] = value, piece.data
            return b""
        return piece.data

    def _reports(self) -> bytes:
        """The ParameterStatus messages that the client is owed. A change that was undone before its Sync has none."""
        changed = {name: data for name, data in self._unreported.items() if self._reported.get(name) != data}
        self._reported |= changed
        self._unreported.clear()
        return b"".join(changed.values())
