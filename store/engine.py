"""DuckDB, kept off the event loop. Cancelling a call interrupts its work, and returns once that has stopped."""

import asyncio
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

import duckdb
import pyarrow

from rewriter.render import quote_literal
from rewriter.scalars import EngineQuery
from store.dialect import CAPABILITIES, query_sql

Result = TypeVar("Result")
Columns = list[tuple[str | None, ...]]

MAX_RESULT_CHARACTERS = 16 << 20
_QUERY_THREADS = 4
_HAND_OVER_SECONDS = 0.0005
_BATCH_ROWS = 2_048
# Our queries are flat scans and key joins. Each further optimizer costs time and is a way to be wrong.
_OPTIMIZERS = (
    "expression_rewriter filter_pushdown unused_columns column_lifetime statistics_propagation in_clause "
    "compressed_materialization build_side_probe_side"
)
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
        optimizers = {name for (name,) in self._database.execute("FROM duckdb_optimizers()").fetchall()}
        self._database.execute(
            f"SET disabled_optimizers = '{','.join(optimizers.difference(_OPTIMIZERS.split()))}';"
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

    def fetch(self, query: EngineQuery, max_rows: int) -> "Job[Columns]":
        def run(connection: duckdb.DuckDBPyConnection) -> Columns:
            connection.execute(self._statement(query))
            rows: list[tuple[str | None, ...]] = []
            size = 0
            while batch := connection.fetchmany(_BATCH_ROWS):
                rows += batch
                size += sum(map(len, filter(None, chain.from_iterable(batch))))
                if len(rows) > max_rows or size > MAX_RESULT_CHARACTERS:
                    raise ResultTooLarge
            return list(zip(*rows, strict=True)) or [()] * len(query.outputs)

        has_idle_thread = bool(self._idle)
        job = Job(self._readers, self._connection, run)
        if has_idle_thread:  # Hand over the interpreter now, or the thread may not get it for a millisecond.
            job.started.wait(_HAND_OVER_SECONDS)
        return job

    async def execute(self, sql: str) -> list[tuple[Any, ...]]:
        return await Job(self._writer, self._connection, lambda session: session.execute(sql).fetchall()).result()

    async def append(self, sql: str, decode: Callable[[], pyarrow.Table]) -> int:
        """Run an INSERT that reads the view `batch`, and return its row count."""

        def run(connection: duckdb.DuckDBPyConnection) -> int:
            batch = decode()
            connection.register("batch", batch).execute(sql).unregister("batch")
            return batch.num_rows

        return await Job(self._writer, self._connection, run).result()

    def _parse(self, query: EngineQuery) -> duckdb.Statement:
        with self._database.cursor() as connection:
            return connection.extract_statements(query_sql(query))[0]

    @contextmanager
    def _connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """One whose work was cut short is closed, with whatever result it still holds."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._database.cursor().execute("USE store")
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)


class Job(Generic[Result]):
    """Work for one of the engine's threads. It starts at once, not when it is awaited."""

    def __init__(
        self,
        pool: ThreadPoolExecutor,
        connect: Callable[[], AbstractContextManager[duckdb.DuckDBPyConnection]],
        work: Callable[[duckdb.DuckDBPyConnection], Result],
    ) -> None:
        self._running: duckdb.DuckDBPyConnection | None = None
        self._lock = threading.Lock()  # So that an interrupt cannot reach the connection's next job.
        self.started = threading.Event()
        self._task = pool.submit(self._run, connect, work)
        self._outcome = asyncio.wrap_future(self._task)
        self._outcome.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def result(self) -> Result:
        try:
            return await asyncio.shield(self._outcome)
        except asyncio.CancelledError:
            self.stop()
            await asyncio.wait([self._outcome])
            raise

    def stop(self) -> None:
        if self._task.done() or self._task.cancel():
            return
        with self._lock:
            if self._running:
                self._running.interrupt()
        # An interrupt that comes before its statement starts is lost, so repeat it.
        self._outcome.get_loop().call_later(0.05, self.stop)

    def _run(
        self,
        connect: Callable[[], AbstractContextManager[duckdb.DuckDBPyConnection]],
        work: Callable[[duckdb.DuckDBPyConnection], Result],
    ) -> Result:
        try:
            with connect() as self._running:
                self.started.set()
                try:
                    return work(self._running)
                finally:
                    with self._lock:
                        self._running = None
        except (duckdb.Error, pyarrow.ArrowException) as error:
            raise EngineError(str(error).partition("\n")[0]) from error
