"""DuckDB, kept off the event loop. Cancelling a call interrupts its work, and returns once that has stopped."""

import asyncio
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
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
_FILES_PREFIX = "pgwide-engine-"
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
    """Its files hold only what can be rebuilt. They are deleted at start, and after a fatal error."""

    capabilities = CAPABILITIES

    def __init__(self, directory: Path, memory_limit: int) -> None:
        self.on_data_lost: Callable[[], None] = lambda: None
        self._directory, self._memory_limit = directory, memory_limit
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()  # Guards the next two.
        self._database: duckdb.DuckDBPyConnection | None = None
        self._idle: list[duckdb.DuckDBPyConnection] = []
        self._statements: dict[EngineQuery, duckdb.Statement] = {}
        # Loading has a thread of its own, so it never waits behind queries, nor they behind it.
        self._readers = ThreadPoolExecutor(_QUERY_THREADS, "engine-query")
        self._writer = ThreadPoolExecutor(1, "engine-load")

    def close(self) -> None:
        for pool in (self._readers, self._writer):
            pool.shutdown(cancel_futures=True)
        if self._database:
            self._database.close()
        self._delete_files()

    def explain(self, query: EngineQuery) -> str:
        return query_sql(query)

    def fetch(self, query: EngineQuery, max_rows: int) -> "Job[Columns]":
        def run(connection: duckdb.DuckDBPyConnection) -> Columns:
            connection.execute(self._parsed(query, connection))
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

    def _parsed(self, query: EngineQuery, connection: duckdb.DuckDBPyConnection) -> duckdb.Statement:
        if (statement := self._statements.get(query)) is None:
            if len(self._statements) >= _KEPT_STATEMENTS:
                self._statements = {}
            statement = self._statements[query] = connection.extract_statements(query_sql(query))[0]
        return statement

    @contextmanager
    def _connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """One whose work was cut short is closed, with whatever result it still holds."""
        with self._lock:
            database = self._database = self._database or self._open()
            idle = self._idle
            connection = idle.pop() if idle else None
        try:
            connection = connection or database.cursor().execute("USE store")
            yield connection
        except BaseException as error:
            if connection:
                connection.close()
            with self._lock:
                # As after a failed checkpoint: DuckDB refuses all further work on this file.
                if isinstance(error, duckdb.FatalException) and self._database is database:
                    self._database, self._idle = None, []
                    self._loop.call_soon_threadsafe(self.on_data_lost)
            raise
        idle.append(connection)

    def _open(self) -> duckdb.DuckDBPyConnection:
        self._delete_files()
        files = Path(tempfile.mkdtemp(prefix=_FILES_PREFIX, dir=self._directory))
        database = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "memory_limit": f"{self._memory_limit}B",
                "temp_directory": str(files / "spill"),
            }
        )
        optimizers = {name for (name,) in database.execute("FROM duckdb_optimizers()").fetchall()}
        return database.execute(
            f"SET disabled_optimizers = '{','.join(optimizers.difference(_OPTIMIZERS.split()))}';"
            f"ATTACH {quote_literal(str(files / 'store.duckdb'))} AS store"
            f" (ROW_GROUP_SIZE {_ROW_GROUP_SIZE}, STORAGE_VERSION 'latest');"
            "SET enable_external_access = false; SET lock_configuration = true"
        )

    def _delete_files(self) -> None:
        for files in self._directory.glob(f"{_FILES_PREFIX}*"):
            shutil.rmtree(files, ignore_errors=True)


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
        except (duckdb.Error, pyarrow.ArrowException, OSError) as error:
            raise EngineError(str(error).partition("\n")[0]) from error
