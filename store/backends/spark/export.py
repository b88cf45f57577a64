"""Copying a table into the location: ranges of its pages, by several connections that share one snapshot."""

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack, aclosing
from functools import partial

import pyarrow
import pyarrow.parquet

from pgwire.errors import PgError
from store.backends.spark.arrow import for_spark
from store.backends.spark.location import Location
from store.engine.database import Engine
from store.engine.sessions import Session, registered
from store.materialize.load import converted_sql, no_fields_sql, read_rows
from store.postgres.scanner import Scanner
from store.schema.mirror import Mirror

_CONNECTIONS = min(max(os.cpu_count() or 1, 2), 4)  # Each holds a few chunks in memory.
_LEAST_PAGES, _MOST_PAGES = 64, 1 << 17  # In a range, which becomes a file.


class Export:
    def __init__(self, engine: Engine, location: Location, mirror: Mirror, directory: str) -> None:
        self._engine, self._location, self._mirror, self._directory = engine, location, mirror, directory
        self._copied: dict[int, int] = {}  # By range.

    async def run(self, leader: Scanner, progress: Callable[[int], None]) -> None:
        pages = await leader.pages(self._mirror.table)
        step = min(max(-(-len(pages) // _CONNECTIONS), _LEAST_PAGES), _MOST_PAGES)
        waiting = [pages[start : start + step] for start in pages[::step]] or [pages]

        async def work(scanner: Scanner) -> None:
            while waiting:
                await self._copy(scanner, waiting.pop(0), progress)

        async def assist() -> None:
            """Copy ranges on one more connection. If it is refused, the others do without it."""
            async with aclosing(Scanner(leader.held)) as scanner:
                try:
                    await scanner.session.connection()
                except PgError:
                    return
                await work(scanner)

        tasks = [work(leader), *(assist() for _ in range(min(len(waiting), _CONNECTIONS) - 1))]
        await _all_or_none([asyncio.create_task(each) for each in tasks])

    async def _copy(self, scanner: Scanner, pages: range, progress: Callable[[int], None]) -> None:
        start = pages.start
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
            self._copied[start] = await read_rows(scanner, self._mirror, take, note, pages)
            await self._engine.read(lambda _: stack.close())


async def _all_or_none(tasks: list[asyncio.Task[None]]) -> None:
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
