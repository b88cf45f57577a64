"""Consulting the worker about one statement, while it runs statements of its own on the client's connection.

The relay sees all that the worker does there. So if the worker ends or stalls half-way, the relay undoes that by
itself, and the client's statement goes to PostgreSQL as if nothing had been tried.
"""

import asyncio
from itertools import count
from typing import Any

from accelerator.interface import Cursor, Request
from pgwire.batch import OURS, Batch, Reply
from pgwire.errors import PgError, SqlState
from pgwire.frontend import PORTAL, SYNC, close
from proxy.processes.link import Unanswered
from proxy.processes.messages import Cancel, Closed, OnSession, Replies, RunCommand, Timed
from proxy.processes.worker_link import WorkerLink
from proxy.relay.relay import Relay

# For how long the worker's event loop may stand still before a statement does without it.
PATIENCE_SECONDS, FORCED_PATIENCE_SECONDS = 0.25, 3

_SAVEPOINTS = {b"SAVEPOINT\0": 1, b"RELEASE\0": -1}  # By the tag of a completed command.
_sessions = count()


class Skipped(Exception):
    """A Parse of the client's has failed meanwhile, so PostgreSQL skips everything up to the client's Sync."""


class Consultant:
    """The worker, as one session uses it."""

    def __init__(self, relay: Relay, worker: WorkerLink) -> None:
        self._relay, self._worker, self._session = relay, worker, next(_sessions)
        self._is_known = False  # To a worker.

    async def consult(self, request: Request | RunCommand, patience: float) -> tuple[Any, bytes]:
        """Return the worker's result, and the rows that it fetched for the client, which never leave this process.

        Raises Unanswered or Skipped with the connection as it was, or PgError if the statement has failed for good.
        """
        relay, traces = self._relay, _Traces(self._relay, request)
        relay.raise_if_cancelled()
        try:
            with self._worker.call(OnSession(self._session, relay.in_transaction, request), patience) as call:
                self._is_known, relay.on_cancel = True, lambda: call.send(Cancel())
                while (message := await call.receive()) is not None:
                    if isinstance(message, PgError):
                        relay.tell(message)
                        continue
                    batch = Batch()
                    batch.requests = [(data, Reply(drops_rows=drops_rows)) for data, drops_rows in message]
                    await relay.exchange(batch)
                    if relay.pipeline.skipping and not batch.error:
                        raise Skipped
                    traces.note(batch)
                    call.send(Replies.of([reply for _, reply in batch.requests], relay.in_transaction))
                return call.result, traces.rows
        except Unanswered:
            await traces.undo()
            relay.raise_if_cancelled()
            raise
        finally:
            relay.on_cancel = None

    async def ask(self, request: object, patience: float) -> Any:
        """Ask the worker about a text. Raises Unanswered, or PgError if the client cancels."""
        async with self._relay.cancellable():
            return await self._worker.ask(request, patience)

    async def wait_for_worker(self, seconds: float) -> None:
        """Wait until a worker is running, unless the client cancels. Raises Unanswered."""
        try:
            async with self._relay.cancellable(), asyncio.timeout(seconds):
                while not self._worker.responds(PATIENCE_SECONDS):
                    await asyncio.sleep(PATIENCE_SECONDS / 10)
        except TimeoutError:
            raise Unanswered from None

    def report_time(self, seconds: float) -> None:
        """Tell the worker how long PostgreSQL took over the statement that it passed through."""
        self._worker.notify(Timed(self._session, seconds))

    def close(self) -> None:
        if self._is_known:
            self._worker.notify(Closed(self._session))


class _Traces:
    """What the worker's batches have left on a connection."""

    def __init__(self, relay: Relay, request: Request | RunCommand) -> None:
        self.rows = b""
        self._relay = relay
        self._may_sync = relay.in_transaction or relay.pipeline.will_be_between_statements(if_parsed=True)
        self._was_in_transaction = relay.in_transaction
        self._portal = request.bind.portal + b"\0" if isinstance(request, Request) else None
        self._wrapping = request.wrapping if isinstance(request, Request) else None
        self._last: Batch | None = None
        self._savepoints = 0
        self._opened: set[bytes] = set()  # The client's portal and cursor, once they hold the finish.

    def note(self, batch: Batch) -> None:
        """Note what a batch did, and take the client's rows out of its replies."""
        self._last = batch
        for message, reply in batch.requests:
            if not reply.pieces or (tag := message[:1]) not in b"BE":
                continue
            is_clients = self._portal and message.startswith(self._portal, 5)
            if tag == b"B":
                if self._portal and is_clients:
                    self._opened.add(self._portal[:-1])
                continue
            completion = reply.pieces[-1].data[5:] if reply.is_complete else b""
            self._savepoints += _SAVEPOINTS.get(completion, 0)
            if is_clients:
                self.rows = b"".join(piece.data for piece in reply.pieces[:-1])
                del reply.pieces[:-1]
                if completion and isinstance(self._wrapping, Cursor):
                    self._opened.add(self._wrapping.name)

    async def undo(self) -> None:
        """Undo it all. Raises the error of the last batch if that is the statement's end."""
        if self._last is None:
            return
        batch, error = Batch(), self._last.error
        if error:
            is_contained = self._savepoints if self._was_in_transaction else self._may_sync
            if not is_contained or (error.sqlstate == SqlState.QUERY_CANCELED and not _is_trial(self._last)):
                raise error
            batch.add(SYNC)
        batch.tidy()
        for name in self._opened:
            batch.add(close(PORTAL, name))
        for _ in range(self._savepoints):
            batch.run(b"ROLLBACK TO " + OURS)
            batch.run(b"RELEASE " + OURS)
        if self._may_sync:  # Outside a transaction block, this ends what the worker has set locally.
            batch.add(SYNC)
        await self._relay.exchange(batch)
        if batch.error:
            raise batch.error


def _is_trial(batch: Batch) -> bool:
    """Whether it uses a portal of --verify-sample, which runs under a timeout that is not the client's."""
    return any(message.startswith(OURS + b"_", 5) for message, _ in batch.requests)
