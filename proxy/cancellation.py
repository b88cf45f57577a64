"""A client's cancel request, as it bears on the work that pgwide itself does for a statement."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pgwire.errors import PgError, SqlState


class Cancellation:
    """Whether a session's current statement has been cancelled, and the task that must then stop waiting."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._waiting: asyncio.Task[object] | None = None

    def cancel(self) -> None:
        if self._waiting and not self.is_cancelled:
            self._waiting.cancel()
        self.is_cancelled = True

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise PgError(SqlState.QUERY_CANCELED, "canceling statement due to user request")

    @asynccontextmanager
    async def cancellable(self) -> AsyncIterator[None]:
        self.raise_if_cancelled()
        task = self._waiting = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            if self.is_cancelled and task and task.uncancel() == 0:
                self.raise_if_cancelled()
            raise
        finally:
            self._waiting = None
