"""One statement's view of one cache."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rewriter.scalars import EngineQuery, Stored
from store.copy import Copy
from store.engine import Columns, Engine, EngineError, Job
from store.snapshot import Snapshot
from store.upkeep.delta import Delta, Unmerged
from store.upkeep.fold import Fold

_MAX_DISTINCT_VALUES = 50_000


class Overtaken(Exception):
    """A merge has committed since the view was taken. A new view will do."""

    def __init__(self, copy: Copy) -> None:
        self.wide = copy.wide


@dataclass(slots=True)
class Fetch:
    """An engine query under way, and the partial rows to add to its own."""

    copy: Copy
    job: Job[Columns]
    extra: list[tuple[str | None, ...]] = field(default_factory=list)

    async def result(self) -> Columns:
        try:
            columns = await self.job.result()
        except EngineError as error:
            if self.copy.is_overtaken(error):
                raise Overtaken(self.copy) from error
            raise
        return [a + b for a, b in zip(columns, zip(*self.extra, strict=True), strict=True)] if self.extra else columns


@dataclass(frozen=True, slots=True)
class View:
    """All its queries see `snapshot`, or raise Overtaken or Unmerged. It holds nothing, and delays no one."""

    engine: Engine
    copy: Copy
    snapshot: Snapshot
    latest: Callable[[], Copy | None]  # The cache's copy by now.
    delta: Delta | None = None

    async def fold(self, query: EngineQuery) -> Fold | None:
        try:
            added, removed = await self.delta.rows(self.snapshot) if self.delta else ([], [])
        except Unmerged:
            if (latest := self.latest()) and latest.version != self.copy.version:
                raise Overtaken(self.copy) from None
            raise
        return Fold(self.copy.layout, query, added, removed) if added or removed else None

    async def fetch(self, query: EngineQuery, max_rows: int, started: Job[Columns] | None = None) -> Fetch:
        """`started` is this very query, begun early on this copy. It is used if no row that it reads is gone."""
        began, fold = time.thread_time(), await self.fold(query)
        rows = fold.stored_rows() if fold else None
        if started and rows:
            started.stop()
        job = started if started and not rows else self.engine.fetch(query, max_rows, self.copy.guard, rows)
        try:
            return Fetch(self.copy, job, fold.partial_rows() if fold else [])
        except BaseException:
            job.stop()
            raise
        finally:
            if self.delta and fold:
                self.delta.charge(time.thread_time() - began)

    async def distinct_values(self, column: Stored) -> tuple[str | None, ...]:
        """They may include those of rows that the latest commits have deleted."""
        query, known = EngineQuery(self.copy.layout.table, (column,)), self.copy.distinct_values
        if query not in known:
            job = self.engine.fetch(query, _MAX_DISTINCT_VALUES, self.copy.guard)
            known[query] = await Fetch(self.copy, job).result()
        fold = await self.fold(query)
        return tuple(dict.fromkeys([*known[query][0], *(text for (text,) in (fold.partial_rows() if fold else ()))]))
