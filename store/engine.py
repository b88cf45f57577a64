"""DuckDB, kept off the event loop. Cancelling a call interrupts its work, and returns once that has stopped."""

import asyncio
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow

from rewriter.render import quote_literal
from rewriter.scalars import EngineQuery
from store.dialect import CAPABILITIES, query_sql

Result = TypeVar("Result")
Columns = list[tuple[str | None, ...]]

MAX_RESULT_CHARACTERS = 16 << 20
_QUERY_THREADS = 4
_KEPT_STATEMENTS = 256  # Parsing is a tenth of a short query.
_ROW_GROUP_SIZE = 16_384  # Far below the default: a filter on clustered columns skips finer.


class EngineError(Exception):
    pass


class ResultTooLarge(Exception):
    pass


class Engine:
    """Its directory holds only what can be rebuilt, and is emptied at start."""

    capabilities = CAPABILITIES

    def __init__(self, directory: Path, memory_limit: int) -> None:
        self._directory = directory
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(mode=0o700)
        self._database = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "memory_limit": f"{memory_limit}B",
                "temp_directory": str(directory / "spill"),
            }
        )
        file = quote_literal(str(directory / "store.duckdb"))
        self._database.execute(
            f"ATTACH {file} AS store (ROW_GROUP_SIZE {_ROW_GROUP_SIZE}, STORAGE_VERSION 'latest');"
            "SET enable_external_access = false; SET lock_configuration = true"
        )
        self._idle: list[duckdb.DuckDBPyConnection] = []
        self._statement = lru_cache(_KEPT_STATEMENTS)(self._parse)
        # Loading has a thread of its own, so it never waits behind queries, nor they behind it.
        self._readers = ThreadPoolExecutor(_QUERY_THREADS, "engine-query")
        self._writer = ThreadPoolExecutor(1, "engine-load")

    def close(self) -> None:
        for pool in (self._readers, self._writer):
            pool.shutdown(cancel_futures=True)
        self._database.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def explain(self, query: EngineQuery) -> str:
        return query_sql(query)

    async def fetch(self, query: EngineQuery, max_rows: int) -> Columns:
        def run(connection: duckdb.DuckDBPyConnection) -> Columns:
            connection.execute(self._statement(query, max_rows + 1))
            rows: list[tuple[str | None, ...]] = []
            size = 0
            while batch := connection.fetchmany(1024):
                rows += batch
                size += sum(len(cell) for row in batch for cell in row if cell)
                if len(rows) > max_rows or size > MAX_RESULT_CHARACTERS:
                    raise ResultTooLarge
            return list(zip(*rows, strict=True)) or [()] * len(query.outputs)

        return await self._call(self._readers, run)

    async def execute(self, sql: str) -> list[tuple[Any, ...]]:
        return await self._call(self._writer, lambda connection: connection.execute(sql).fetchall())

    async def append(self, sql: str, decode: Callable[[], pyarrow.Table]) -> int:
        """Run an INSERT that reads the view `batch`, and return its row count."""

        def run(connection: duckdb.DuckDBPyConnection) -> int:
            batch = decode()
            connection.register("batch", batch)
            try:
                connection.execute(sql)
            finally:
                connection.unregister("batch")
            return batch.num_rows

        return await self._call(self._writer, run)

    async def _call(self, pool: ThreadPoolExecutor, work: Callable[[duckdb.DuckDBPyConnection], Result]) -> Result:
        running: list[duckdb.DuckDBPyConnection] = []

        def run() -> Result:
            try:
                running.append(self._connection())
                return work(running[0])
            except (duckdb.Error, pyarrow.ArrowException) as error:
                raise EngineError(str(error).partition("\n")[0]) from error

        task = pool.submit(run)
        result = asyncio.wrap_future(task)
        try:
            return await asyncio.shield(result)
        finally:
            # An interrupt that comes before its statement starts is lost, so repeat it.
            while not (task.done() or task.cancel()):
                for connection in running:
                    connection.interrupt()
                await asyncio.wait([result], timeout=0.05)
            result.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._idle += running

    def _parse(self, query: EngineQuery, limit: int) -> duckdb.Statement:
        with self._database.cursor() as connection:
            return connection.extract_statements(f"{query_sql(query)} LIMIT {limit}")[0]

    def _connection(self) -> duckdb.DuckDBPyConnection:
        try:
            return self._idle.pop()
        except IndexError:
            return self._database.cursor().execute("USE store")
