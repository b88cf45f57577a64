"""Making a cache's copy of the data from one snapshot, and telling later whether it is still current."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum, auto

from catalog.definitions import Definition
from catalog.introspect import Connection
from catalog.tables import Column, Table
from pgwire.errors import PgError, SqlState, notice
from rewriter.wide_table import Shape, WideTable
from store.blueprint import Blueprint, draw, evaluate_constants
from store.derive import derive
from store.engine import Engine, EngineError
from store.mirror import Mirror, load_mirror
from store.survey import Checksum, checksum
from store.upstream import SNAPSHOT_SQL, Snapshot, Upstream

Report = Callable[[PgError], None]

_PROGRESS_SECONDS = 2
_LOCK_ATTEMPTS = 3


@dataclass(frozen=True, slots=True, eq=False)
class Copy:
    wide: WideTable
    blueprint: Blueprint
    mirrors: tuple[Mirror, ...]
    snapshot: Snapshot
    built_at: datetime
    notes: tuple[str, ...]
    dictionaries: dict[str, tuple[str | None, ...]] = field(default_factory=dict)  # A column's distinct values.


class Verdict(Enum):
    CURRENT = auto()
    ROWS_CHANGED = auto()
    OUTDATED = auto()  # The catalog changed, or the server may have: checksums say nothing.


class Builder:
    """Builds one copy at a time. `copies` are those in use, whose tables are kept and mirrors reused."""

    def __init__(self, upstream: Upstream, engine: Engine, copies: Callable[[], Iterable[Copy]]) -> None:
        self._upstream, self._engine, self._copies = upstream, engine, copies
        self._building = asyncio.Lock()
        self._validating = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._checksums: tuple[Snapshot | None, dict[int, Checksum]] = None, {}

    async def build(self, definition: Definition, report: Report) -> Copy:
        """The caller must put the copy among `copies` before it next awaits, or its tables may be swept."""
        async with self._building:
            try:
                return await self._build(definition, report)
            except EngineError as error:
                raise PgError(
                    SqlState.INSUFFICIENT_RESOURCES,
                    f'could not build cache "{definition.name}"',
                    detail=str(error),
                    hint="Check the free space in the data directory, and the engine-memory setting.",
                ) from error

    async def validate(self, definition: Definition, copy: Copy) -> tuple[Verdict, Snapshot, float]:
        """Also says for how many seconds the server scanned, as opposed to waiting for locks."""
        async with self._validating, self._frozen(definition) as (connection, snapshot, blueprint):
            if not (snapshot.same_server_run(copy.snapshot) and blueprint.same_catalog(copy.blueprint)):
                return Verdict.OUTDATED, snapshot, 0
            started = time.monotonic()
            for mirror in sorted(copy.mirrors, key=lambda each: each.checksum.rows):
                table = blueprint.catalog[mirror.table.oid]
                if await self._checksum(connection, snapshot, table) != mirror.checksum:
                    return Verdict.ROWS_CHANGED, snapshot, 0
            return Verdict.CURRENT, snapshot, time.monotonic() - started

    async def sweep(self) -> None:
        """Drop the tables of copies that were replaced, dropped or never finished."""
        async with self._building:
            kept = {name for copy in self._copies() for name in (copy.wide.table, *(m.name for m in copy.mirrors))}
            for (name,) in await self._engine.execute("SHOW TABLES"):
                if name not in kept:
                    await self._engine.execute(f"DROP TABLE {name}")
            for (name,) in await self._engine.execute("SELECT type_name FROM duckdb_types() WHERE NOT internal"):
                if name.rpartition("_")[0] not in kept:  # A dictionary, named after its wide table.
                    await self._engine.execute(f"DROP TYPE {name}")

    async def _build(self, definition: Definition, report: Report) -> Copy:
        # The transaction ends with the copying: it holds back VACUUM and DDL, and joining needs neither.
        async with self._frozen(definition) as (connection, snapshot, blueprint):
            built_at = datetime.now(UTC)
            answers = await evaluate_constants(connection, definition, blueprint.shape)
            mirrors = {
                table.oid: await self._mirror(connection, snapshot, table, _columns(blueprint.shape, table), report)
                for table in blueprint.tables
            }
        order = ", ".join(map(blueprint.shape.describe, blueprint.shape.cluster_by))
        report(notice("building the wide table" + (f", clustered by {order}" if order else "")))
        table_name = f"wide_{next(self._numbers)}"
        wide, notes = await derive(self._engine, definition.name, table_name, blueprint, mirrors, answers)
        return Copy(wide, blueprint, tuple(mirrors.values()), snapshot, built_at, (*blueprint.notes, *notes))

    async def _mirror(
        self, connection: Connection, snapshot: Snapshot, table: Table, columns: list[Column], report: Report
    ) -> Mirror:
        current = await self._checksum(connection, snapshot, table)
        for mirror in (mirror for copy in self._copies() for mirror in copy.mirrors):
            if mirror.holds(table, columns, snapshot, current):
                return mirror
        reported = time.monotonic()

        def progress(rows: int) -> None:
            nonlocal reported
            if time.monotonic() - reported >= _PROGRESS_SECONDS and rows < current.rows:
                reported = time.monotonic()
                report(notice(f"copying {table.name}: {rows:,} of {current.rows:,} rows"))

        empty = Mirror(f"mirror_{next(self._numbers)}", table, snapshot, current, {}, {})
        mirror = await load_mirror(connection, self._engine, empty, columns, progress)
        report(notice(f"copied {table.name}: {current.rows:,} rows"))
        return mirror

    async def _checksum(self, connection: Connection, snapshot: Snapshot, table: Table) -> Checksum:
        """Caches that share a table share its scan, as long as nothing commits in between."""
        if self._checksums[0] != snapshot:
            self._checksums = snapshot, {}
        known = self._checksums[1]
        if table.oid not in known:
            known[table.oid] = await checksum(connection, table)
        return known[table.oid]

    @asynccontextmanager
    async def _frozen(self, definition: Definition) -> AsyncIterator[tuple[Connection, Snapshot, Blueprint]]:
        """One snapshot, taken after the tables are locked: TRUNCATE and rewrites do not respect snapshots."""
        async with self._upstream.connection() as (connection, epoch):
            locked: set[str] = set()
            for _ in range(_LOCK_ATTEMPTS):
                await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
                if locked:
                    await connection.execute(f"LOCK TABLE {', '.join(sorted(locked))} IN ACCESS SHARE MODE")
                text, in_recovery = (await connection.fetch(f"SELECT {SNAPSHOT_SQL}, pg_is_in_recovery()"))[0]
                if in_recovery:
                    raise PgError(
                        SqlState.OBJECT_NOT_IN_PREREQUISITE_STATE,
                        "cannot cache the tables of a standby",
                        detail="A standby's snapshots do not show whether rows have changed.",
                        hint="Point pgwide at the primary.",
                    )
                blueprint = await draw(connection, definition)
                if (needed := {table.qualified_name for table in blueprint.tables}) <= locked:
                    yield connection, Snapshot(text, epoch), blueprint
                    await connection.execute("COMMIT")
                    return
                locked = needed
                await connection.execute("ROLLBACK")
        raise PgError(SqlState.LOCK_NOT_AVAILABLE, "the cache's tables keep changing", hint="Try again.")


def _columns(shape: Shape, table: Table) -> list[Column]:
    used = (*shape.columns, *(own for role in shape.roles for _, own in role.link))
    used += tuple(source for role in shape.roles for source, _ in role.link)
    names = {column.name for column in used if shape.roles[column.relation].table == table}
    return [column for column in table.columns if column.name in names]
