"""Copying a table into the location: ranges of its pages, by several connections that share one snapshot."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import asyncpg
import pyarrow
import pyarrow.parquet

from catalog.introspect import Connection
from pgwire.errors import PgError
from store.engine import Engine, Session, registered
from store.loading import converted_sql, no_fields_sql, read_rows
from store.mirror import Mirror
from store.spark.arrow import for_spark
from store.spark.location import Location
from store.upstream import Upstream

_CONNECTIONS = min(max(os.cpu_count() or 1, 2), 4)  # Each holds a few chunks in memory.
_LEAST_PAGES, _MOST_PAGES = 64, 1 << 17  # In a range, which becomes a file.
_PAGES_SQL = "SELECT max(pg_relation_size(oid)) / current_setting('block_size')::int FROM unnest($1::oid[]) AS oid"


class Export:
    def __init__(self, engine: Engine, location: Location, mirror: Mirror, directory: str) -> None:
        self._engine, self._location, self._mirror, self._directory = engine, location, mirror, directory
        self._copied: dict[int, int] = {}  # By range.

    async def run(self, leader: Connection, upstream: Upstream, progress: Callable[[int], None]) -> None:
        """The leader is inside the snapshot, and has locked the table."""
        pages = await leader.fetchval(_PAGES_SQL, self._mirror.table.members) or 0
        step = min(max(-(-pages // _CONNECTIONS), _LEAST_PAGES), _MOST_PAGES)
        waiting = list(range(0, max(pages, 1), step))
        snapshot = await leader.fetchval("SELECT pg_export_snapshot()")

        async def work(connection: Connection) -> None:
            while waiting:
                start = waiting.pop(0)
                end = f" AND ctid < '({start + step},0)'" * (start + step < pages)
                await self._copy(connection, start, f" WHERE ctid >= '({start},0)'{end}", progress)

        async def assist() -> None:
            """The others do without one that is refused, or that would queue behind DDL which awaits the leader."""
            async with AsyncExitStack() as stack:
                try:
                    connection, _ = await stack.enter_async_context(upstream.connection())
                    await connection.execute(
                        f"BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{snapshot}';"
                        f"LOCK TABLE {self._mirror.table.qualified_name} IN ACCESS SHARE MODE NOWAIT"
                    )
                except (PgError, asyncpg.LockNotAvailableError):
                    return
                await work(connection)

        tasks = [work(leader), *(assist() for _ in range(min(len(waiting), _CONNECTIONS) - 1))]
        await _all_or_none([asyncio.create_task(each) for each in tasks])

    async def _copy(self, connection: Connection, start: int, where: str, progress: Callable[[int], None]) -> None:
        select = converted_sql(self._mirror)

        def open_file(session: Session) -> pyarrow.parquet.ParquetWriter:
            schema = for_spark(session, f"WITH batch AS ({no_fields_sql(self._mirror)}) {select}").read_all().schema
            return stack.enter_context(self._location.writer(self._directory, f"part-{start:010}", schema))

        def append(decode: Callable[[], pyarrow.Table], session: Session) -> int:
            with registered(session, {"batch": decode()}):
                writer.write_table(rows := for_spark(session, select).read_all())
            return rows.num_rows

        async def take(decode: Callable[[], pyarrow.Table]) -> int:
            return await self._engine.read(partial(append, decode))

        def note(rows: int) -> None:
            self._copied[start] = rows
            progress(sum(self._copied.values()))

        with ExitStack() as stack:
            writer = await self._engine.read(open_file)
            self._copied[start] = await read_rows(connection, self._mirror, take, note, where)
            await self._engine.read(lambda _: stack.close())


async def _all_or_none(tasks: list[asyncio.Task[None]]) -> None:
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
