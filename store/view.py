"""One statement's view of one cache."""

import asyncio

from rewriter.scalars import EngineQuery, Stored
from store.copy import Copy
from store.engine import Columns, Engine, Job, Rows
from store.snapshot import Snapshot
from store.upkeep.fold import Overlay, Unmerged

_MAX_DISTINCT_VALUES = 50_000


class View:
    """All its queries see `snapshot`. Close it, since a merge of anything later waits for it.

    `overlay` has the changes since the copy's own snapshot. If there are too many, the view is not `usable`.
    """

    def __init__(
        self, engine: Engine, copy: Copy, snapshot: Snapshot, overlay: Overlay | None = None, *, usable: bool = True
    ) -> None:
        self.copy, self.snapshot = copy, snapshot
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._engine, self._overlay, self._usable = engine, overlay, usable
        self._job: Job[Columns] | None = None

    def close(self) -> None:
        self._usable = False
        if not self.closed.done():
            self.closed.set_result(None)

    async def revoke(self) -> None:
        """Let the query that is running end, and allow no other."""
        self._usable = False
        if self._job:
            await self._job.ended()

    def folded(self, query: EngineQuery) -> Rows | None:
        """What the query reads, if not just the copy's table. Raises Unmerged."""
        if not self._usable:
            raise Unmerged
        return self._overlay.rows(query) if self._overlay else None

    def fetch(self, query: EngineQuery, max_rows: int, started: Job[Columns] | None = None) -> Job[Columns]:
        """`started` is this very query, begun early on this copy. It is used if nothing has to be folded in."""
        rows = self.folded(query)
        self._job = started if started and rows is None else self._engine.fetch(query, max_rows, rows)
        return self._job

    async def distinct_values(self, column: Stored, roles: frozenset[int]) -> tuple[str | None, ...]:
        query = EngineQuery(self.copy.layout.table, (column,), roles=roles)
        known = {} if self.folded(query) else self.copy.distinct_values
        if query not in known:
            known[query] = await self.fetch(query, _MAX_DISTINCT_VALUES).result()
        return known[query][0]

    @property
    def unmerged_changes(self) -> int:
        return sum(each.changes for each in self._overlay.transactions) if self._overlay else 0
