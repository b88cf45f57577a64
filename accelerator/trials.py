"""Trials: timing a plan's engine queries with no client waiting, after they have outlasted a statement's budget.

A plan that is three times as fast as PostgreSQL does not fit the budget of one that is unproven. Its trial proves it,
or shows that it is slower. Trials run one at a time, in a lull if one comes, and their rows are thrown away.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from accelerator.routing import RouteTimes
from accelerator.session.injected import out_of_time
from rewriter import cost
from rewriter.matching.cache_schema import WideTable
from rewriter.physical.nodes import EngineQuery
from rewriter.physical.parameters import Arguments
from rewriter.refusal import Refusal
from store.caches.registry import Store
from store.engine.errors import EngineBusy, EngineError, ResultTooLarge
from store.overlay.pending_rows import Unmerged
from store.overlay.read_view import Overtaken, fetch

_LULL_SECONDS, _MOST_DELAY_SECONDS = 0.5, 30
_MOST_SECONDS = 60
_MOST_WAITING = 64


class Trial(NamedTuple):
    record: RouteTimes
    caches: Sequence[WideTable]
    queries: Sequence[tuple[EngineQuery, Arguments]]
    max_rows: int


class Overrun(Refusal):
    """The budget ended while the engine was at work."""

    def __init__(self, trial: Trial) -> None:
        refusal = out_of_time()
        super().__init__(refusal.reason, refusal.detail, refusal.hint)
        self.trial = trial


class Trials:
    """The trials that wait, on the event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: deque[tuple[Trial, float]] = deque(maxlen=_MOST_WAITING)  # Each with its latest start.
        self._busy_until = 0.0
        self._task: asyncio.Task[None] | None = None

    def note_statement(self, seconds: float = 0) -> None:
        """Note that a client is at work, and is expected to be for so long."""
        self._busy_until = time.monotonic() + seconds + _LULL_SECONDS

    def add(self, trial: Trial) -> None:
        if all(trial.record is not each.record for each, _ in self._waiting):
            self._waiting.append((trial, time.monotonic() + _MOST_DELAY_SECONDS))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_all())

    async def _run_all(self) -> None:
        while self._waiting:
            while time.monotonic() < min(self._busy_until, self._waiting[0][1]):
                await asyncio.sleep(_LULL_SECONDS / 2)
            trial, _ = self._waiting.popleft()
            with suppress(EngineBusy, EngineError, Overtaken, Unmerged):
                await self._run(trial)

    async def _run(self, trial: Trial) -> None:
        caches = [self._store.caches[each.name] for each in trial.caches if each.name in self._store.caches]
        if not ((views := self._store.freshness.latest(caches)) and views.by_table.keys() >= set(trial.caches)):
            return
        started, rows = time.monotonic(), 0
        try:
            async with asyncio.timeout(min(trial.record.postgres_seconds, _MOST_SECONDS)):
                for query, arguments in trial.queries:
                    fetching = await fetch(views.by_table.values(), query, trial.max_rows, arguments)
                    rows += len((await fetching.result())[0])
        except (TimeoutError, ResultTooLarge):
            trial.record.tried(None)
        else:
            trial.record.tried(time.monotonic() - started + rows * cost.PARTIAL_ROW)
