"""The roll-ups that are held in memory for the kernel: loading them, following merges, and keeping to a budget.

A *resident* is one roll-up in one sort order. The first query that could use it has it loaded, and DuckDB answers
until then. It serves only the cache version whose number it has. Each merge hands it a change, which it applies on a
thread, and DuckDB answers meanwhile too. Whenever it cannot follow, it is emptied, and a later query loads it again.

All of this lives on the event loop. Each resident has at most one task, which alone replaces its rows.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from rewriter.matching.cache_schema import Rollup
from rewriter.physical.nodes import EngineQuery
from rewriter.physical.parameters import Arguments
from store.engine.database import Engine
from store.engine.errors import EngineError, ResultTooLarge
from store.engine.jobs import Job
from store.engine.results import Columns
from store.engine.sessions import Session
from store.kernel.arrow import Unfit, read_table
from store.kernel.journal import Change, Journal
from store.kernel.packing import Outgrown
from store.kernel.scan import LOOP_SECONDS, Order, Scan, scan_of
from store.kernel.sorted_rollup import Selection, SortedRollup
from store.schema.version import CacheVersion

log = logging.getLogger(__name__)

_LEFT_TO_DUCKDB = 192 << 20  # Or half the engine's memory, if that is more.
_STEP_BYTES = 4 << 20  # DuckDB's limit moves in such steps, so what is under half of one needs no room.
_MOST_ORDERS = 4  # Of one roll-up.
_WORTH_AN_ORDER, _FEW_ROWS = 2, 5_000  # The factor and the rows by which another order must cut a query's reading.
_IN_USE_SECONDS = 60  # A resident that was read since then does not make way for a new one.
_REST_PER_LOAD, _UNFIT_SECONDS = 10, 3_600


@dataclass(slots=True, eq=False)
class _Resident:
    order: Order
    rows: SortedRollup | None = None
    number: int = 0  # Of the version that the rows are of.
    changes: deque[tuple[Change | None, int]] = field(default_factory=deque)  # Each with the count of groups after it.
    task: asyncio.Task[None] | None = None
    used_at: float = field(default_factory=time.monotonic)
    rests_until: float = 0
    sorting_bytes: int = 0  # While it is being loaded.
    evicted_bytes: int = 0  # Its size when it last had to make way, which is surer than an estimate.

    @property
    def bytes(self) -> int:
        return self.rows.bytes if self.rows else 0

    def empty(self) -> None:
        if self.task:
            self.task.cancel()
        self.rows, self.task, self.sorting_bytes = None, None, 0
        self.changes.clear()


class Finished:
    """A query that was run at once, in the place of its job."""

    def __init__(self, work: Callable[[], Columns]) -> None:
        self._outcome: Columns | Exception
        try:
            self._outcome = work()
        except (EngineError, ResultTooLarge) as error:
            self._outcome = error

    async def result(self) -> Columns:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def stop(self) -> None:
        """There is nothing left to stop."""


class Residents:
    def __init__(self, engine: Engine) -> None:
        self._engine, limit = engine, engine.memory_limit
        # Half of this is for the residents. The rest is for the one that is being sorted, as loads take turns.
        self._room = max(min(limit // 2, limit - _LEFT_TO_DUCKDB), _STEP_BYTES // 2)
        self._by_table: dict[str, dict[Order, _Resident]] = {}
        self._set_aside = 0
        self._accounting: asyncio.Task[None] | None = None

    def fetch(
        self, version: CacheVersion, query: EngineQuery, max_rows: int, arguments: Arguments
    ) -> Job[Columns] | Finished | None:
        """Start a query that the embedded engine could run in the kernel instead, if that can and would be faster."""
        if not ((scan := scan_of(query, version.wide)) and scan.may_be_small):
            return None
        resident = self._resident(scan, version)
        if not (resident and resident.rows and (selection := scan.select(resident.rows, arguments))):
            return None
        resident.used_at = time.monotonic()
        work = partial(_run, scan, selection, max_rows, arguments)
        if scan.seconds(selection.rows) < LOOP_SECONDS:
            return Finished(work)
        return self._engine.readers.admit(self._engine.connection, lambda _: work())

    def journal(self) -> Journal:
        return Journal(self._by_table)

    def follow(self, journal: Journal, version: CacheVersion) -> None:
        """Bring a cache's residents to the version that a merge has just made."""
        for table, orders in self._by_table.items():
            for resident in orders.values() if table.startswith(version.layout.table) else ():
                if table not in journal.entries or resident.number + len(resident.changes) + 1 != version.number:
                    resident.empty()
                elif resident.task or resident.rows:
                    resident.changes.append((journal.entries[table], version.groups[table]))
                    resident.task = resident.task or asyncio.create_task(self._tend(resident))
        self._account()

    def drop(self, is_unused: Callable[[str], bool]) -> None:
        for table in list(filter(is_unused, self._by_table)):
            for resident in self._by_table.pop(table).values():
                resident.empty()
        self._account()

    def _all(self) -> Iterator[_Resident]:
        return (resident for orders in self._by_table.values() for resident in orders.values())

    def _resident(self, scan: Scan, version: CacheVersion) -> _Resident | None:
        """The resident in which a query reads least. If none is good enough, one in the best order is loaded."""
        orders = self._by_table.get(scan.rollup.table, {})
        enough = _WORTH_AN_ORDER * scan.rows_read(scan.best_order) + _FEW_ROWS
        held = [
            orders[order] for order in sorted(orders, key=scan.rows_read) if orders[order].rows or orders[order].task
        ]
        if not held or (scan.rows_read(held[0].order) > enough and len(held) < _MOST_ORDERS):
            self._load(orders.get(scan.best_order) or _Resident(scan.best_order), scan.rollup, version)
        return next((each for each in held if each.rows and each.number == (version.number or 0)), None)

    def _load(self, resident: _Resident, rollup: Rollup, version: CacheVersion) -> None:
        now, groups = time.monotonic(), version.groups[rollup.table]
        held = resident.evicted_bytes or groups * (8 + 4 * len(rollup.measures))
        sorting = 8 * groups * (len(rollup.held) + 4)
        if now < resident.rests_until or sorting + sum(each.bytes for each in self._all()) > self._room:
            return
        if held + sum(each.bytes for each in self._all() if now < each.used_at + _IN_USE_SECONDS) > self._room / 2:
            return

        def read(session: Session) -> SortedRollup:
            started = time.monotonic()
            try:
                table = read_table(session, rollup.held, f"{rollup.table} WHERE {version.guard or 'TRUE'}")
                return SortedRollup.of(rollup, table, resident.order)
            finally:
                resident.rests_until = started + _REST_PER_LOAD * (time.monotonic() - started)

        self._by_table.setdefault(rollup.table, {})[resident.order] = resident
        resident.number, resident.used_at, resident.sorting_bytes = version.number or 0, now, sorting
        self._account()
        resident.task = asyncio.create_task(self._tend(resident, read))

    async def _tend(self, resident: _Resident, read: Callable[[Session], SortedRollup] | None = None) -> None:
        """Load the resident if told how, and apply its changes."""
        try:
            if read:
                resident.rows = await self._engine.load(read)
            while (rows := resident.rows) and resident.changes:
                change, groups = resident.changes[0]
                rows = await asyncio.to_thread(rows.changed, change) if change else rows
                if rows.rows != groups:
                    raise AssertionError("a roll-up in memory has lost count of its groups")
                resident.rows, resident.number = rows, resident.number + 1
                resident.changes.popleft()
                resident.rows = await asyncio.to_thread(rows.compacted) if change else rows
        except Exception as error:  # If the engine raised, most likely a merge has overtaken the version.
            resident.rows = None
            resident.changes.clear()
            if not isinstance(error, EngineError | Outgrown):
                resident.rests_until = time.monotonic() + _UNFIT_SECONDS
            if not isinstance(error, EngineError | Outgrown | Unfit):
                log.exception("could not hold a roll-up in memory")
        resident.task, resident.sorting_bytes = None, 0
        self._account()

    def _account(self) -> None:
        """Empty the least recently used residents that exceed their room, and leave DuckDB the rest of the memory."""
        held = sum(each.bytes for each in self._all())
        for resident in sorted(self._all(), key=lambda each: each.used_at):
            if held > self._room / 2:
                held, resident.evicted_bytes = held - resident.bytes, resident.bytes or resident.evicted_bytes
                resident.empty()
        sorting = max((each.sorting_bytes for each in self._all()), default=0)
        self._set_aside = round(min(held + sorting, self._room) / _STEP_BYTES) * _STEP_BYTES
        if self._set_aside != self._engine.set_aside and (not self._accounting or self._accounting.done()):
            self._accounting = asyncio.create_task(self._move_limit())

    async def _move_limit(self) -> None:
        with suppress(EngineError):  # DuckDB may be using that memory just now. The next change tries again.
            while self._set_aside != self._engine.set_aside:
                await self._engine.leave_room(self._set_aside)


def _run(scan: Scan, selection: Selection, max_rows: int, arguments: Arguments) -> Columns:
    try:
        return scan.program.run(selection.batch(arguments), max_rows)
    except ArithmeticError as error:
        raise EngineError(type(error).__name__) from None
