"""One cache's life: built, proven current, found stale, rebuilt.

A copy serves a snapshot only if it was built or validated under that very snapshot. Any commit in the
cluster makes a new one, so validation is asked for by queries, and spaced out to spare the server.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum, auto

from catalog.definitions import Definition
from pgwire.errors import PgError, SqlState
from store.builder import Builder, Copy, Report, Verdict
from store.upstream import Snapshot

log = logging.getLogger(__name__)

_REST_PER_WORK = 10  # Rest this many times as long as the last validation, or failed build, took.
_LEAST_REST_SECONDS = 0.25
_MOST_RETRY_SECONDS = 60
_ONLY_WAITED = (SqlState.LOCK_NOT_AVAILABLE, SqlState.CONNECTION_FAILURE)


class State(StrEnum):
    READY = auto()
    VALIDATING = auto()  # Something committed; it is not yet known whether in one of its tables.
    STALE = auto()
    BUILDING = auto()
    FAILED = auto()
    DISABLED = auto()


class Cache:
    def __init__(self, definition: Definition, builder: Builder, on_change: Callable[[], None]) -> None:
        self.definition = definition
        self.copy: Copy | None = None
        self.proven: Snapshot | None = None
        self.problem: PgError | None = None
        self.hits = 0
        self._builder, self._on_change = builder, on_change
        self._stale = False
        self._lock = asyncio.Lock()  # Held while the copy is being validated or replaced.
        self._wanted, self._urgent = asyncio.Event(), asyncio.Event()
        self._next_check: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._rest_until = 0.0
        self._failures = 0

    def state(self, snapshot: Snapshot) -> State:
        if not self.definition.enabled:
            return State.DISABLED
        if self.problem:
            return State.FAILED
        if self.copy is None or self.proven is None:
            return State.STALE if self._stale else State.BUILDING
        return State.READY if self.proven == snapshot else State.VALIDATING

    def ask_for_check(self) -> None:
        if not self._stale and self.definition.enabled:
            self._wanted.set()

    async def check_now(self) -> bool:
        """Wait for a check that starts after this call, and say whether it left the copy proven."""
        if self._stale or not self.definition.enabled or (self.problem and time.monotonic() < self._rest_until):
            return False
        self._wanted.set()
        self._urgent.set()
        await asyncio.shield(self._next_check)
        return self.proven is not None

    def lose_copy(self) -> None:
        self.copy, self.proven, self._stale = None, None, False
        self.ask_for_check()

    async def refresh(self, report: Report) -> Copy:
        """Build a new copy beside the old one, which stays if this fails."""
        async with self._lock:
            return await self._rebuild(report)

    async def keep(self) -> None:
        """Run the checks that are asked for, and retry after failures, until cancelled."""
        done = self._next_check
        try:
            while True:
                await self._until_due()
                async with self._lock:
                    done, self._next_check = self._next_check, asyncio.get_running_loop().create_future()
                    self._wanted.clear()
                    self._urgent.clear()
                    await self._check()
                done.set_result(None)
        finally:
            self.proven, self._stale = None, True
            for waiters in {done, self._next_check}:
                if not waiters.done():
                    waiters.set_result(None)

    async def _until_due(self) -> None:
        retry = min(2.0**self._failures, _MOST_RETRY_SECONDS) if self.problem else None
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wanted.wait(), retry)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._urgent.wait(), self._rest_until - time.monotonic())

    async def _check(self) -> None:
        started = time.monotonic()
        try:
            verdict, snapshot, work = Verdict.OUTDATED, None, 0.0
            if copy := self.copy:
                verdict, snapshot, work = await self._builder.validate(self.definition, copy)
            self.proven, self.problem = snapshot if verdict is Verdict.CURRENT else None, None
            if verdict is Verdict.OUTDATED or self.copy is not copy:
                await self._rebuild(lambda _: None)
            elif verdict is Verdict.ROWS_CHANGED:
                log.info('cache "%s" is stale: its tables were written', self.definition.name)
                self._stale = True
            self._failures = 0
            self._rest_until = time.monotonic() + max(_REST_PER_WORK * work, _LEAST_REST_SECONDS)
        except Exception as error:
            problem = error if isinstance(error, PgError) else PgError(SqlState.INTERNAL_ERROR, repr(error))
            log.warning('cache "%s" cannot serve: %s', self.definition.name, problem, exc_info=problem is not error)
            self.proven, self.problem, self._failures = None, problem, min(self._failures + 1, 10)
            work = 0 if problem.sqlstate in _ONLY_WAITED else time.monotonic() - started
            self._rest_until = time.monotonic() + _REST_PER_WORK * work
            self._on_change()

    async def _rebuild(self, report: Report) -> Copy:
        copy = self.copy = await self._builder.build(self.definition, report)
        self.proven, self.problem, self._stale, self._failures = copy.snapshot, None, False, 0
        self._rest_until = 0
        log.info('cache "%s" is ready, with %d rows', self.definition.name, copy.wide.rows)
        self._on_change()
        return copy
