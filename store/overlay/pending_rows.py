"""The wide rows that a backlog adds to a cache version and takes from it, worked out in memory.

Like PostgreSQL's own rows, each is stamped with the transactions that made and ended it, so one set of pending rows
serves every snapshot.

The maintainer owns the backlog and appends to it. One task on the event loop takes it in order, a transaction at a
time, and is the only writer of the rows; statements wait in `reach` until it has taken what their snapshot sees. At a
change that only a merge can apply, it is stuck for good. Each merge stops the old PendingRows and makes new ones.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import length_hint

from pgwire.errors import PgError
from pgwire.framing import ProtocolError
from rewriter.logical.nodes import Ref
from store.engine.errors import EngineError
from store.maintenance.computing import ComputingDecoder, Uncomputable
from store.maintenance.decode import Images, Row, filled
from store.maintenance.widen import may_reach_old_facts
from store.overlay.key_cache import Index, Key, Unindexed
from store.overlay.patched import Pairs, Patched
from store.overlay.pending_columns import Parts, PendingColumns
from store.postgres.snapshot import Snapshot
from store.replication.spool import Transaction
from store.schema.version import CacheVersion

# Past these a merge is cheaper, and the event loop would be held up.
MAX_CHANGES = 8_000
_MAX_BYTES = 4 << 20
_MAX_WIDE_ROWS, _MAX_WIDE_CHARACTERS = 30_000, 32 << 20
_MAX_REACHED_ROWS = 1_000  # Rows that one transaction's dimension rows may reach. A merge must find them all again.
_ROWS_PER_TURN = 250


class Unmerged(Exception):
    """The query cannot be answered until the changes have been merged."""


@dataclass(slots=True)
class _Version:
    made_by: int | None  # None for a row that the cache version stores.
    ended_by: int | None = None


class PendingRows:
    """The pending rows of one cache version, taken from `backlog` in order as it grows.

    It calls `on_due` when it meets what only a merge can apply, or statements have spent `allowance` seconds on it.
    """

    def __init__(
        self,
        version: CacheVersion,
        backlog: list[Transaction],
        decoder: ComputingDecoder,
        index: Callable[[int, tuple[str, ...]], Index],
        allowance: float,
        on_due: Callable[[], None],
    ) -> None:
        self.version, self.backlog = version, backlog
        self.taken = 0  # How many of the backlog's transactions have been taken.
        self.is_stuck = False  # No more will be taken.
        self.behind_since: float | None = None  # When the oldest transaction that it has not taken arrived.
        self.tables = {oid: Patched(version, mirror, index) for oid, mirror in version.layout.mirrors.items()}
        self._decoder, self._allowance, self._on_due = decoder, allowance, on_due
        self._schema = version.layout.schema
        self._by_role = [self.tables[role.table.oid] for role in self._schema.roles]
        self.columns = PendingColumns(version.layout)
        self._versions: list[_Version] = []  # One for each of its rows.
        self._current: dict[Key, list[_Version]] = {}  # By fact.
        self._moves_dimensions: set[int] = set()  # The transactions that changed a dimension.
        self._changes = self._size = self._wide_characters = 0
        self._task: asyncio.Task[None] | None = None
        self._progress = asyncio.Event()

    def advance(self) -> None:
        if not self.is_stuck and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._take_all())

    def charge(self, seconds: float) -> None:
        self._allowance -= seconds
        if self._allowance < 0 and not self.is_stuck:
            self._on_due()

    def stop(self) -> None:
        self.is_stuck = True
        self._progress.set()
        if self._task:
            self._task.cancel()

    async def reach(self, snapshot: Snapshot) -> int:
        """Wait until all that the snapshot sees is taken, and return its end in the backlog. Raises Unmerged."""
        backlog = self.backlog
        end = next((at + 1 for at in reversed(range(len(backlog))) if snapshot.sees(backlog[at].xid)), 0)
        while self.taken < end:
            if self.is_stuck:
                raise Unmerged
            self.advance()
            self._progress.clear()
            await self._progress.wait()
        return end

    async def rows(self, snapshot: Snapshot) -> tuple[list[int], list[int]]:
        """The numbers of the rows that this snapshot has and the version lacks, and the reverse. Raises Unmerged."""
        backlog, end = self.backlog, await self.reach(snapshot)
        seen = {each.xid for each in backlog[:end] if each.xid < snapshot.xmax} - snapshot.running
        if len(seen) < end:  # Commits can become visible out of order. Only those of facts alone commute.
            first = next(at for at, each in enumerate(backlog) if each.xid not in seen)
            if any(each.xid in self._moves_dimensions for each in backlog[first:end]):
                raise Unmerged
        added = [at for at, each in enumerate(self._versions) if each.made_by in seen and each.ended_by not in seen]
        return added, [at for at, each in enumerate(self._versions) if each.made_by is None and each.ended_by in seen]

    async def moves_dimensions(self, snapshot: Snapshot) -> bool:
        """Whether the dimensions' mirrors may differ from what this snapshot has. Raises Unmerged."""
        return any(each.xid in self._moves_dimensions for each in self.backlog[: await self.reach(snapshot)])

    async def _take_all(self) -> None:
        try:
            arrived = time.monotonic()
            while waiting := self.backlog[self.taken :]:
                self.behind_since, arrived = arrived, time.monotonic()
                self._changes += sum(each.changes for each in waiting)
                self._size += sum(each.size for each in waiting)
                if self._changes > MAX_CHANGES or self._size > _MAX_BYTES:
                    raise Unmerged
                decoded = [self._decode(each) for each in waiting]
                if (fact := self._by_role[0].mirror).computed:
                    oid = fact.table.oid
                    await self._decoder.complete(fact, [batches[oid] for batches in decoded if oid in batches])
                await self._prefetch([batch for batches in decoded for batch in batches.values()])
                for transaction, batches in zip(waiting, decoded, strict=True):
                    await self._take(transaction.xid, batches)
                    self.taken += 1
                    self._progress.set()
        except (Unmerged, Unindexed, Uncomputable, EngineError, PgError, ProtocolError):
            self._on_due()
        finally:
            self.behind_since = None
            self.is_stuck |= self.taken < len(self.backlog)
            self._progress.set()

    def _decode(self, transaction: Transaction) -> dict[int, Images]:
        batches = self._decoder.images(self.version.layout, transaction)
        if batches is None or any(each.mirror.is_bag and not self._only_adds_facts(each) for each in batches.values()):
            raise Unmerged
        return batches

    def _only_adds_facts(self, batch: Images) -> bool:
        is_dimension = any(role.table == batch.mirror.table for role in self._schema.roles[1:])
        return not is_dimension and all(image.present for image in batch.images.values())

    async def _prefetch(self, batches: list[Images]) -> None:
        """Load the rows that the waiting transactions replace, and those that their facts link to, all at once."""
        facts: list[Row] = []
        for table in self.tables.values():
            own = [batch for batch in batches if batch.mirror is table.mirror]
            replacing = [image.row for batch in own if not batch.only_new for image in batch.images.values()]
            if replacing and not table.mirror.is_bag:
                await table.load(table.identity, replacing)
                if table is self._by_role[0]:
                    facts += filter(None, (table.identified(table.key_of(row)) for row in replacing))
        if len(batches) > 1:
            new = (batch.images.values() for batch in batches if batch.mirror is self._by_role[0].mirror)
            facts += (image.row for images in new for image in images if image.present and not image.origin)
            for number, role in enumerate(self._schema.roles):
                if {source.relation for source, _ in role.link} == {0}:
                    sources, owns = zip(*role.link, strict=True)
                    link = self._by_role[0].index(_names(sources)).values
                    await self._by_role[number].index(_names(owns)).load(self.version, map(link, facts))

    async def _take(self, xid: int, batches: dict[int, Images]) -> None:
        """End the affected facts' rows as they were, patch the mirrors, and join those facts again."""
        fact = self._by_role[0]
        appended = [image.row for batch in batches.values() if batch.mirror.is_bag for image in batch.images.values()]
        changes = {oid: self._old_and_new(batch) for oid, batch in batches.items() if not batch.mirror.is_bag}
        before = await self._affected(xid, changes)
        if len(self._versions) + 2 * len(before) > _MAX_WIDE_ROWS:
            raise Unmerged
        self._add(await self._join([row for key, row in before.items() if row and key not in self._current]), None)
        for key in before:
            for version in self._current.get(key, ()):
                version.ended_by = xid
            self._current[key] = []
        for oid, pairs in changes.items():
            self.tables[oid].patch(pairs)
        now = [row for key, old in before.items() if (row := fact.patches.get(key, old))]
        self._add(await self._join(now + appended), xid)

    async def _affected(self, xid: int, changes: dict[int, Pairs]) -> dict[Key, Row | None]:
        """The facts that changed or that reach a changed dimension row, as they were."""
        fact, layout = self._by_role[0], self.version.layout
        if any(join_stats.unreferenced == 0 for join_stats in layout.join_stats):  # Only a merge counts these.
            raise Unmerged
        before = {key: old for key, (old, _) in changes.get(fact.mirror.table.oid, {}).items()}
        for role in range(1, len(self._by_role)):
            if pairs := changes.get(self._schema.roles[role].table.oid, {}).values():
                self._moves_dimensions.add(xid)
                if may_reach_old_facts(layout, role, only_new=not any(old for old, _ in pairs)):
                    reached = await self._facts_reaching(role, [row for pair in pairs for row in pair if row])
                    before |= {fact.key_of(row): row for row in reached}
        return before

    def _old_and_new(self, batch: Images) -> Pairs:
        table, pairs = self.tables[batch.mirror.table.oid], {}
        for row, present, origin in sorted(batch.images.values(), key=lambda image: image.present):
            old = None if batch.only_new else table.identified(table.key_of(row))
            if origin and (source := table.identified(table.identity.key(origin) or ())):
                row = filled(row, source)
            pairs[table.key_of(row)] = old, row if present else None
        if not all(table.identified(table.identity.key(key) or ()) for key in batch.existed):
            raise Unmerged  # See `Changes.check_growth`.
        return {key: (old, new) for key, (old, new) in pairs.items() if old != new}

    async def _facts_reaching(self, role: int, rows: list[Row]) -> list[Row]:
        """The facts that reach these rows of a role.

        Of a link to several roles only the last is followed, finding more.
        """
        while role:
            link = self._schema.roles[role].link
            parent = max(source.relation for source, _ in link)
            sources, owns = zip(*(pair for pair in link if pair[0].relation == parent), strict=True)
            table, wanted = self._by_role[parent], set(map(self._by_role[role].index(_names(owns)).values, rows))
            index = table.index(_names(sources))
            distinct = max(table.mirror.distinct[name] for name in _names(sources))
            seems_few = 2 * len(wanted) * self.version.rows < distinct * _MAX_REACHED_ROWS  # Then counting is a waste.
            await index.load(self.version, wanted, at_most=None if seems_few else _MAX_REACHED_ROWS)
            role, rows = parent, [row for key in set(map(index.key, wanted)) for row in table.matching(index, key)]
        if self._by_role[0].mirror.is_bag and (rows or self._versions):  # Neither kind can be found again by key.
            raise Unmerged
        return rows

    async def _join(self, facts: list[Row]) -> list[Parts]:
        joined: list[Parts] = [(fact,) for fact in facts]
        for number in range(1, len(self._by_role) if facts else 0):
            if len(joined := await self._join_role(number, joined)) > _MAX_WIDE_ROWS:
                raise Unmerged
        required = [number for number, role in enumerate(self._schema.roles) if role.required]
        return [parts for parts in joined if all(parts[number] is not None for number in required)]

    async def _join_role(self, number: int, rows: list[Parts]) -> list[Parts]:
        """LEFT JOIN one role. Plans trust the join statistics, so a row that belies them must be merged first."""
        role, table = self._schema.roles[number], self._by_role[number]
        join_stats = self.version.layout.join_stats[number]
        own = _names(column for _, column in role.link)
        index = table.index(own)
        cells = [(source.relation, self._by_role[source.relation].position(source.name)) for source, _ in role.link]
        wanted = [tuple([row[at] if (row := parts[parent]) else None for parent, at in cells]) for parts in rows]
        await index.load(self.version, wanted)
        joined: list[Parts] = []
        for count, (parts, values) in enumerate(zip(rows, wanted, strict=True), 1):
            if matches := table.matching(index, key := index.key(values)):
                if len(matches) > 1 and not join_stats.repeated:
                    raise Unmerged
                joined += [(*parts, match) for match in matches]
            elif all(parts[parent] for parent, _ in cells) and not (
                join_stats.orphans if key else join_stats.unmatched
            ):
                raise Unmerged
            else:
                joined.append((*parts, None))
            if count % _ROWS_PER_TURN == 0:
                await asyncio.sleep(0)
        return joined

    def _add(self, rows: Sequence[Parts], made_by: int | None) -> None:
        fact = self._by_role[0]
        self._wide_characters += sum(sum(map(length_hint, row)) for parts in rows for row in parts if row)
        if self._wide_characters > _MAX_WIDE_CHARACTERS:
            raise Unmerged
        self.columns.rows += rows
        for parts in rows:
            self._versions.append(version := _Version(made_by))
            if parts[0] and not fact.mirror.is_bag:
                self._current.setdefault(fact.key_of(parts[0]), []).append(version)


def _names(columns: Iterable[Ref]) -> tuple[str, ...]:
    return tuple(column.name for column in columns)
