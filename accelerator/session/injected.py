"""Injected statements: our own, run on a client's connection, which is left as if they had not been run.

No Sync is sent unless one fails, so they all share one transaction: one `now()`, and the locks that
the probe took. Inside the client's own transaction, a savepoint contains a failure. The task of the client's statement
owns the `InjectedSession` and the connection until it concludes or abandons them.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from accelerator.interface import ClientConnection
from catalog.durations import parse_duration
from pgwire.batch import OURS, Batch
from pgwire.errors import PgError, SqlState
from pgwire.frontend import SYNC
from rewriter.refusal import Reason, Refusal

# The statement has waited as long as it may, or was told to stop. Sending it again would defy that.
_FINAL = {
    SqlState.QUERY_CANCELED,
    SqlState.LOCK_NOT_AVAILABLE,
    SqlState.DEADLOCK_DETECTED,
    SqlState.SERIALIZATION_FAILURE,
}
_NOTICEABLE = 0.02


class InjectedSession:
    def __init__(self, client: ClientConnection, load: float = 1) -> None:
        """Under `load`, everything takes that many times as long, in PostgreSQL too. So every budget is stretched."""
        self.client, self.load = client, load
        self.role: str | None = None  # The session's current one, once it has been asked.
        self._started = time.monotonic()  # The event loop has the same clock, in whole milliseconds.
        self._deadline: float | None = None  # By statement_timeout.
        self._budget_ends: float | None = None  # Then the attempt gives way to the original.
        self._cut_off_at: float | None = None  # PostgreSQL has been told to cancel the next batch no sooner.
        self.next_batch = Batch()  # Holds what must be undone before anything else runs.
        self._is_in_transaction = client.in_transaction
        self._savepoint = self._used = self.has_failed = False
        self.next_batch.tidy()  # A cancel can strike between our Parse and its Close.
        self.resume()

    def resume(self) -> None:
        """Have a savepoint around what follows, even if the last batch was meant to be the last."""
        if self._is_in_transaction and not self._savepoint:
            self.next_batch.run(b"SAVEPOINT " + OURS)
            self._savepoint = True

    def start_over(self) -> None:
        """Make ready to begin again, with no round trip of its own. What is queued and was never begun is dropped."""
        self._deadline = self._budget_ends = self._cut_off_at = None
        if self.has_failed or not self._used:
            self.next_batch, self._savepoint = Batch(), self._savepoint and self._used
        if self.has_failed:
            self.next_batch.add(SYNC)
        self.next_batch.tidy()
        if self.has_failed and self._savepoint:
            self.next_batch.run(b"ROLLBACK TO " + OURS)
            self.next_batch.add(SYNC)  # Or the last status that the server reported would be that of an abort.
        self.has_failed = False
        self.resume()

    async def send(self, *, last: bool = False) -> None:
        """Send `next_batch`. Raises Refusal if the original should be sent instead, and PgError if not."""
        self.raise_if_interrupted()
        batch, self.next_batch = self.next_batch, Batch()
        if last and self._savepoint:
            batch.run(b"RELEASE " + OURS)
        self._used = True
        await self.client.exchange(batch)
        cut_off_at, self._cut_off_at = self._cut_off_at, None
        if error := batch.error:
            self.has_failed = True
            if error.sqlstate == SqlState.QUERY_CANCELED and cut_off_at and time.monotonic() >= cut_off_at:
                raise out_of_time() from error
            if error.sqlstate in _FINAL:
                raise error
            raise Refusal(Reason.ERROR, f"PostgreSQL raised an error: {error.message}.") from error
        self._savepoint &= not last
        if batch.noticed:
            raise Refusal(Reason.SESSION_SETTING, "PostgreSQL sends notices about this statement.")

    async def conclude(self) -> None:
        """Send what is left, if anything is."""
        if self.next_batch.requests or self._savepoint:
            await self.send(last=True)

    async def abandon(self) -> None:
        """Make way for the original, unless it has been cancelled or is out of time."""
        batch = self.next_batch
        if self.has_failed:
            batch = Batch()
            batch.add(SYNC)
        batch.tidy()
        if self._savepoint:
            batch.run(b"ROLLBACK TO " + OURS)
            batch.run(b"RELEASE " + OURS)
        if self._used:
            await self.client.exchange(batch)
            if batch.error:
                raise batch.error
        self.raise_if_interrupted()

    def limit_time(self, statement_timeout: str) -> None:
        self._deadline = deadline(self._started, statement_timeout)

    def limit_attempt(self, seconds: float | None) -> None:
        """Have every wait outside PostgreSQL end in a Refusal, once this much time has gone by since the start."""
        self._budget_ends = None if seconds is None else self._started + seconds * self.load

    def timeout_for_postgres(self, seconds: float) -> str | None:
        """A statement_timeout for the next batch that ends the attempt, unless the session's own would come first."""
        cut_off_at = time.monotonic() + (seconds := seconds * self.load)
        if self._deadline and self._deadline <= cut_off_at:
            return None
        self._cut_off_at = cut_off_at
        return str(math.ceil(seconds * 1000))

    @property
    def seconds_spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float | None:
        """Of the attempt's budget, if it has one."""
        return self._budget_ends and self._budget_ends - asyncio.get_running_loop().time()

    @property
    def shortened_deadline(self) -> float | None:
        """The statement's deadline, if a noticeable part of its time has been spent here."""
        spent = self.seconds_spent
        return self._deadline if self._deadline and spent > _NOTICEABLE * (self._deadline - self._started) else None

    def raise_if_interrupted(self) -> None:
        self.client.raise_if_cancelled()
        if self._deadline is not None and asyncio.get_running_loop().time() >= self._deadline:
            raise _timed_out()

    def interruptible(self) -> AbstractAsyncContextManager[None]:
        if self._budget_ends and not (self._deadline and self._deadline <= self._budget_ends):
            return _timed(self.client, self._budget_ends, out_of_time)
        return interruptible(self.client, self._deadline)


def deadline(started: float, statement_timeout: str) -> float | None:
    return started + seconds if (seconds := parse_duration(statement_timeout)) else None


def interruptible(client: ClientConnection, until: float | None) -> AbstractAsyncContextManager[None]:
    """Let a cancel request or statement_timeout stop work outside PostgreSQL, which neither would reach."""
    return client.cancellable() if until is None else _timed(client, until, _timed_out)


@asynccontextmanager
async def _timed(client: ClientConnection, until: float, failure: Callable[[], Exception]) -> AsyncIterator[None]:
    try:
        async with client.cancellable(), asyncio.timeout_at(until):
            yield
    except TimeoutError as error:
        raise failure() from error


def out_of_time() -> Refusal:
    detail = "The attempt used up its share of the time that PostgreSQL takes. It is tried again later."
    return Refusal(Reason.OUT_OF_TIME, detail, "SET pgwide.mode = force to wait for the cache.")


def _timed_out() -> PgError:
    return PgError(SqlState.QUERY_CANCELED, "canceling statement due to statement timeout")
