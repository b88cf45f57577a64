"""DuckDB, kept off the event loop. Cancelling a call interrupts its work, and returns once that has stopped.

The event loop submits each piece of work as a Job to one of three thread pools: for queries, loading and maintenance.
The job's thread borrows a connection and gives it back. The Engine owns the database and the idle connections, under
`_lock`. The thread that finds the file damaged discards it and tells the event loop, and the next job opens a new one.
"""

import asyncio
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow

from rewriter.logical.deparse import quote_literal
from rewriter.physical.clustering import BLOCK_ROWS
from rewriter.physical.nodes import EngineQuery
from rewriter.physical.parameters import Arguments
from store.engine.errors import EngineError
from store.engine.jobs import Job, QueryPool, Result, in_transaction
from store.engine.results import (
    Columns,
    fetch_arrow_columns,
    fetch_columns,
)
from store.engine.sessions import Session, registered
from store.engine.templates import bound_sql

_VECTORS_IN_MEMORY = 16  # Each thread of each statement holds several copies of one.
_FILES_PREFIX = "pgwide-engine-"
_QUERY_THREADS = 8  # More than the cores, so that a few heavy queries leave room for light ones.
_HAND_OVER_SECONDS = 0.0005
_IDLE_WAIT_SECONDS = 1
_FEW_ROWS = 1_000  # Up to here, making a string of each cell costs less than the second binding that Arrow needs.
# Our queries are flat scans and key joins. Each further optimizer costs time and is a way to be wrong.
_OPTIMIZERS = (
    "expression_rewriter filter_pushdown unused_columns column_lifetime statistics_propagation in_clause "
    "join_order build_side_probe_side join_filter_pushdown top_n common_subexpressions"
)
_MAINTENANCE_THREADS = 4
_DAMAGE = re.compile("corrupt|could not read", re.IGNORECASE)
_SPILLED = re.compile("temporary file|duckdb_temp_")  # Such a file belongs to one query.
_DIRECTLY_ADDRESSED_BITS = 15  # Grouping keys that fit in these need no hashing, which halves the time.
_KEPT_STATEMENTS = 256  # Parsing is a tenth of a short query.


class Rows(NamedTuple):
    """A relation to read in place of a table, and the tables in memory that its SQL names."""

    sql: str
    inputs: Mapping[str, pyarrow.Table]


class Engine:
    """The embedded DuckDB. Its files can be rebuilt, so they are deleted when damaged, or when DuckDB gives them up."""

    def __init__(self, directory: Path, memory_limit: int) -> None:
        self.on_data_lost: Callable[[], None] = lambda: None
        self.on_open: Callable[[Session], None] = lambda _: None  # Lets a backend create tables of its own.
        self.keeps_files = True  # Whether the files stay after `close`.
        self.vector_bytes = memory_limit // _VECTORS_IN_MEMORY  # What a table's values may take in one vector.
        self.set_aside = 0  # The bytes of the limit that are not DuckDB's to use.
        self._directory, self.memory_limit = directory, memory_limit
        pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # Arrow's own keeps a heap for each thread.
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Condition()  # Guards the next three.
        self._database: Session | None = None
        self._idle: list[Session] = []
        self._lent = 0
        self._statements: dict[str, duckdb.Statement] = {}
        self._long_results: set[int] = set()  # Hashes of the outputs whose last result had more than _FEW_ROWS.
        # Queries, loading and maintenance have threads of their own, so that none waits behind another.
        self.readers = QueryPool(_QUERY_THREADS, "engine-query")
        self.loader = ThreadPoolExecutor(1, "engine-load")
        self.keepers = ThreadPoolExecutor(_MAINTENANCE_THREADS, "engine-upkeep")

    def close(self) -> None:
        for pool in (self.readers, self.loader, self.keepers):
            pool.shutdown(cancel_futures=True)
        if self._database:
            self._database.close()
        if not self.keeps_files:
            delete_files(self._directory)

    def fetch(
        self,
        query: EngineQuery,
        max_rows: int,
        guard: str | None = None,
        sources: Mapping[str, Rows] = {},
        arguments: Arguments = (),
    ) -> "Job[Columns]":
        def run(session: Session) -> Columns:
            with registered(session, {name: each for rows in sources.values() for name, each in rows.inputs.items()}):
                sql = bound_sql(query, guard, tuple((name, rows.sql) for name, rows in sources.items()), arguments)
                return self._columns(session, self._parsed(sql, session), query, max_rows)

        has_idle_thread = self.readers.has_idle_thread and bool(self._idle)
        job = self.readers.admit(self.connection, run)
        if has_idle_thread:  # Hand over the interpreter now, or the thread may not get it for a millisecond.
            job.started.wait(_HAND_OVER_SECONDS)
        return job

    async def read(self, work: Callable[[Session], Result]) -> Result:
        return await Job(self.readers, self.connection, work).result()

    async def load(self, work: Callable[[Session], Result]) -> Result:
        """Run long work on the one loader thread, where it takes turns."""
        return await Job(self.loader, self.connection, work).result()

    async def keep(self, work: Callable[[Session], Result]) -> Result:
        """Run maintenance, which statements may be waiting for, in one transaction."""
        return await Job(self.keepers, self.connection, in_transaction(work)).result()

    async def execute(self, sql: str) -> list[tuple[Any, ...]]:
        return await self.load(lambda session: session.execute(sql).fetchall())

    async def checkpoint(self) -> None:
        """Compress what was loaded. If a merge is writing, a later commit does it."""

        def run(session: Session) -> None:
            with suppress(duckdb.TransactionException):
                session.execute("CHECKPOINT store")

        await self.load(run)

    async def leave_room(self, size: int) -> None:
        """Keep DuckDB so many bytes under the memory limit."""
        await self.execute(f"SET memory_limit = '{self.memory_limit - size}B'")
        self.set_aside = size

    async def reopen(self) -> None:
        """Close the file and open it again, if no one uses it at some moment soon. Later work waits for that."""
        await self._loop.run_in_executor(self.loader, self._reopen)

    async def release_memory(self) -> None:
        """Give the system what finished work has freed, and the C library would keep."""
        await self._loop.run_in_executor(self.loader, pyarrow.system_memory_pool().release_unused)

    def _columns(self, session: Session, statement: duckdb.Statement, query: EngineQuery, max_rows: int) -> Columns:
        """Run a query, through Arrow if the last one with these outputs had many rows."""
        if (key := hash(query.outputs)) in self._long_results:
            columns = fetch_arrow_columns(session.sql(statement), query.outputs, max_rows)
        else:
            columns = fetch_columns(session.execute(statement), query, max_rows)
        if len(columns[0]) <= _FEW_ROWS:
            self._long_results.discard(key)
        else:
            self._long_results = {key, *(self._long_results if len(self._long_results) < _KEPT_STATEMENTS else ())}
        return columns

    def _parsed(self, sql: str, session: Session) -> duckdb.Statement:
        if (statement := self._statements.get(sql)) is None:
            if len(self._statements) >= _KEPT_STATEMENTS:
                self._statements = {}
            statement = self._statements[sql] = session.extract_statements(sql)[0]
        return statement

    @contextmanager
    def connection(self) -> Iterator[Session]:
        """Lend a connection. One whose work was cut short is closed, with whatever result it still holds."""
        with self._lock:
            database = self._database = self._database or self._open()
            idle = self._idle
            connection = idle.pop() if idle else None
            self._lent += 1
        try:
            connection = connection or database.cursor().execute("USE store")
            yield connection
        except BaseException as error:
            if connection:
                connection.close()
            with self._lock:
                if self._database is database and (_is_damage(error) or _is_invalidated(database, error)):
                    self._discard()
            raise
        else:
            idle.append(connection)
        finally:
            with self._lock:
                self._lent -= 1
                self._lock.notify()

    def _reopen(self) -> None:
        with self._lock:
            if self._lock.wait_for(lambda: not self._lent, _IDLE_WAIT_SECONDS) and self._database:
                try:
                    self._database.close()  # This closes its idle connections too.
                    (files,) = _folders(self._directory)
                    self._database, self._idle = self._attach(files), []
                except (duckdb.Error, ValueError) as error:
                    self._discard()
                    raise EngineError("its file could not be opened again") from error

    def _discard(self) -> None:
        self._database, self._idle = None, []
        delete_files(self._directory)
        self._loop.call_soon_threadsafe(self.on_data_lost)

    def _open(self) -> Session:
        if len(left := _folders(self._directory)) == 1:
            with suppress(duckdb.Error, UnicodeError):
                return self._attach(left[0])
        delete_files(self._directory)
        # Under a new name, as DuckDB may still hold the damaged file open.
        return self._attach(Path(tempfile.mkdtemp(prefix=_FILES_PREFIX, dir=self._directory)))

    def _attach(self, files: Path) -> Session:
        shutil.rmtree(files / "spill", ignore_errors=True)
        database = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "perfect_ht_threshold": _DIRECTLY_ADDRESSED_BITS,
                # Freed pages do not count against the limit, and without these two they would stay resident.
                "allocator_background_threads": True,
                "allocator_bulk_deallocation_flush_threshold": "32MiB",
                "memory_limit": f"{self.memory_limit - self.set_aside}B",
                "temp_directory": str(files / "spill"),
            }
        )
        optimizers = {name for (name,) in database.execute("FROM duckdb_optimizers()").fetchall()}
        database.execute(
            f"SET disabled_optimizers = '{','.join(optimizers.difference(_OPTIMIZERS.split()))}';"
            f"ATTACH {quote_literal(str(files / 'store.duckdb'))} AS store"
            f" (ROW_GROUP_SIZE {BLOCK_ROWS}, STORAGE_VERSION 'latest');"
            "CREATE TABLE IF NOT EXISTS store.manifests (name VARCHAR, json VARCHAR);"
            "SET enable_external_access = false; SET allowed_configs = ['memory_limit']; SET lock_configuration = true"
        )
        with database.cursor() as session:
            self.on_open(session.execute("USE store"))
        return database


def delete_files(directory: Path) -> bool:
    """Delete the engine's files, and return whether there were any."""
    found = _folders(directory)
    for files in found:
        shutil.rmtree(files, ignore_errors=True)
    return bool(found)


def _folders(directory: Path) -> list[Path]:
    return list(directory.glob(f"{_FILES_PREFIX}*"))


def _is_damage(error: BaseException) -> bool:
    """Whether a block of the file is missing or wrong. A bad checksum has no exception class of its own."""
    if type(error) not in (duckdb.Error, duckdb.IOException):
        return False
    message = str(error).partition("\n")[0]  # Further lines quote the statement.
    return bool(_DAMAGE.search(message)) and not _SPILLED.search(message)


def _is_invalidated(database: Session, error: BaseException) -> bool:
    """Whether DuckDB refuses all further work on the file after this error.

    The error's class does not tell. A failed checkpoint is an I/O error like any other, and an internal error is fatal
    only in some phases of a statement.
    """
    if not isinstance(error, duckdb.Error):
        return False
    try:
        with database.cursor() as session:
            session.execute("FROM store.manifests LIMIT 0")
    except duckdb.Error as refusal:
        return isinstance(refusal, duckdb.FatalException) or "has been invalidated" in str(refusal)
    return False
