"""The set of caches: changing it durably, and choosing from it those that may answer a statement."""

import asyncio
import logging
import re
from collections.abc import Collection, Coroutine, Iterable, Iterator
from typing import Any

from catalog.definitions import DataDirectory, Definition
from catalog.tables import Table
from pgwire.errors import PgError, SqlState
from rewriter.refusal import Reason, Refusal
from rewriter.scalars import EngineQuery, Stored
from store.blueprint import parse_definition
from store.builder import Builder, Copy, Report
from store.cache import Cache, State
from store.engine import Engine, EngineError
from store.upstream import Snapshot, Upstream

log = logging.getLogger(__name__)

_MAX_DICTIONARY = 50_000
_REFUSALS = {
    State.DISABLED: (Reason.DISABLED, "is disabled", "ALTER CACHE ... ENABLE REWRITE."),
    State.STALE: (Reason.STALE, "is stale: its tables were written after it was built", "REFRESH CACHE."),
    State.BUILDING: (Reason.NOT_READY, "is being built", None),
    State.FAILED: (Reason.NOT_READY, "cannot be built or validated", "SHOW CACHES says why."),
}
_VALIDATING = (
    Reason.VALIDATING,
    "is being checked for changes, as something has committed",
    "Try again shortly.",
)


class Store:
    def __init__(self, directory: DataDirectory, upstream: Upstream, engine: Engine) -> None:
        self.upstream, self.engine = upstream, engine
        self.caches: dict[str, Cache] = {}
        self._directory = directory
        self._builder = Builder(upstream, engine, self._copies)
        engine.on_data_lost = self._on_data_lost
        self.creating: dict[str, Cache] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._mentions: dict[str, re.Pattern[bytes]] = {}
        self._other_tables: tuple[Snapshot | None, dict[int, Table]] = None, {}

    def start(self, definitions: Iterable[Definition]) -> None:
        """Bring back the caches of an earlier run, in the background."""
        for definition in definitions:
            self._adopt(cache := Cache(definition, self._builder, self._on_change))
            cache.ask_for_check()

    def named(self, name: str) -> Cache:
        if name not in self.caches:
            raise PgError(SqlState.UNDEFINED_OBJECT, f'cache "{name}" does not exist', hint="SHOW CACHES lists them.")
        return self.caches[name]

    async def create(self, definition: Definition, report: Report) -> Copy:
        """Nothing is recorded until the cache can serve, so a failure or a cancel leaves nothing."""
        name = definition.name
        if name in self.caches or name in self.creating:
            problem = "already exists" if name in self.caches else "is being created by another session"
            raise PgError(
                SqlState.DUPLICATE_OBJECT,
                f'cache "{name}" {problem}',
                hint="Choose another name, or DROP CACHE first.",
            )
        cache = self.creating[name] = Cache(definition, self._builder, self._on_change)
        try:
            copy = await cache.refresh(report)
            self._save(name, definition)
            self._adopt(cache)
            return copy
        finally:
            del self.creating[name]
            self._on_change()

    async def refresh(self, name: str, report: Report) -> Copy:
        try:
            return await self.named(name).refresh(report)
        finally:
            self._on_change()

    def drop(self, name: str) -> None:
        self.named(name)
        self._save(name, None)
        del self.caches[name]
        self._keepers.pop(name).cancel()
        self._on_change()

    def enable(self, name: str, enabled: bool) -> None:
        cache = self.named(name)
        definition = cache.definition.model_copy(update={"enabled": enabled})
        self._save(name, definition)
        cache.definition = definition
        cache.ask_for_check()

    def count_hit(self, name: str) -> None:
        if cache := self.caches.get(name):
            cache.hits += 1

    def mentioned_in(self, sql: bytes) -> list[Cache]:
        """The caches whose fact table's name occurs in the text. Cheap: every statement goes through it."""
        lowered = sql.lower()
        return [self.caches[name] for name, pattern in self._mentions.items() if pattern.search(lowered)]

    async def current(self, caches: list[Cache], snapshot: Snapshot, *, wait: bool) -> tuple[Snapshot, list[Copy]]:
        """The copies that are current for a statement with this snapshot, and the snapshot that they share.

        With `wait` that may be a later one, which PostgreSQL could just as well have taken.
        """
        states = [cache.state(snapshot) for cache in caches]
        proven = [cache for cache, state in zip(caches, states, strict=True) if state is State.READY]
        behind = [cache for cache in caches if cache not in proven]
        if wait and behind:
            checked = await asyncio.gather(*(cache.check_now() for cache in behind))
            proven = [c for c in proven if c.proven == snapshot] + [
                c for c, ok in zip(behind, checked, strict=True) if ok
            ]
        else:
            for cache in behind:
                cache.ask_for_check()
        shared = next((cache.proven for cache in reversed(proven) if cache.proven), None)
        if shared is None or not shared.same_server_run(snapshot):
            raise _not_current(caches, snapshot)
        return shared, [cache.copy for cache in proven if cache.copy and cache.proven == shared]

    async def tables(self, oids: Collection[int], snapshot: Snapshot, copies: list[Copy]) -> dict[int, Table]:
        """Tables outside the copies are read when first needed, at `snapshot` or later.

        If later, no finishing query can have that snapshot any more, and what was read goes unused.
        """
        if self._other_tables[0] != snapshot:
            self._other_tables = snapshot, {}
        others = self._other_tables[1]
        cached = {oid: copy.wide.catalog[oid] for copy in copies for oid in oids if oid in copy.wide.catalog}
        if missing := [oid for oid in oids if oid not in cached and oid not in others]:
            others.update(await self.upstream.tables(missing))
        return {oid: others[oid] for oid in oids if oid in others} | cached

    async def dictionary(self, copy: Copy, column: Stored) -> tuple[str | None, ...]:
        if column.name not in copy.dictionaries:
            (values,) = await self.engine.fetch(EngineQuery(copy.wide.table, (column,)), _MAX_DICTIONARY).result()
            copy.dictionaries[column.name] = values
        return copy.dictionaries[column.name]

    def _copies(self) -> Iterator[Copy]:
        return (cache.copy for cache in (self.caches | self.creating).values() if cache.copy)

    def _adopt(self, cache: Cache) -> None:
        name = cache.definition.name
        self.caches[name] = cache
        self._keepers[name] = self._spawn(cache.keep())
        self._on_change()

    def _save(self, name: str, definition: Definition | None) -> None:
        """Blocks for the write, so that no cancel can come between the file and the memory of it."""
        definitions = {key: cache.definition for key, cache in self.caches.items()} | {name: definition}
        try:
            self._directory.save(filter(None, definitions.values()))
        except OSError as error:
            raise PgError(SqlState.IO_ERROR, f"could not save the cache definitions: {error.strerror}") from error

    def _on_data_lost(self) -> None:
        log.warning("the engine failed and lost its data; rebuilding every cache")
        for cache in self.caches.values():
            cache.lose_copy()

    def _on_change(self) -> None:
        self._mentions = {name: _mention_pattern(cache) for name, cache in self.caches.items()}
        self._spawn(self._sweep())

    async def _sweep(self) -> None:
        try:
            await self._builder.sweep()
        except EngineError as error:
            log.warning("could not drop unused tables: %s", error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _not_current(caches: list[Cache], snapshot: Snapshot) -> Refusal:
    cache = min(caches, key=lambda each: list(State).index(each.state(snapshot)))
    reason, condition, hint = _REFUSALS.get(cache.state(snapshot), _VALIDATING)
    return Refusal(reason, f'Cache "{cache.definition.name}" {condition}.', hint)


def _mention_pattern(cache: Cache) -> re.Pattern[bytes]:
    if cache.copy:
        names = [cache.copy.wide.shape.roles[0].table.name.replace('"', '""')]
    else:  # Until it is built, any of its tables may turn out to be the fact.
        try:
            names = [name[1:-1].rpartition('"."')[2] for name in parse_definition(cache.definition).relations]
        except PgError:
            names = []
    choices = [re.escape(name.encode().lower()) for name in names]
    return re.compile(b"|".join(rb"%s(?<!\w%s)(?!\w)" % (choice, choice) for choice in choices) or b"(?!)")
