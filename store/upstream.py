"""The service role's connections to PostgreSQL. They only ever read."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import asyncpg

from catalog.introspect import Connection, Names, read_routines, read_tables
from catalog.routines import Routine
from catalog.tables import Table
from pgwire.errors import PgError, SqlState

# pg_current_snapshot() changes whenever a transaction that wrote ends, anywhere in the cluster.
SNAPSHOT_SQL = (
    "pg_catalog.concat(pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time())::pg_catalog.int8, "
    "'/', pg_catalog.pg_current_snapshot())"
)

_OLDEST_SERVER = 14
_CATALOG_SECONDS = 10
_SETTINGS = {
    "application_name": "pgwide",
    "search_path": "pg_catalog",
    "default_transaction_read_only": "on",
    "row_security": "off",  # An error, rather than a silently filtered copy.
    "lock_timeout": "5s",
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "jit": "off",
    "standard_conforming_strings": "on",
    # Values printed like this are read back exactly under any client's settings.
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "3",
    "bytea_output": "hex",
}


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Two equal snapshots see the same rows. After a crash, transaction ids can be used a second time."""

    text: str  # From SNAPSHOT_SQL.
    epoch: int  # Counts the times that contact with the server was lost.

    def same_server_run(self, other: "Snapshot") -> bool:
        return self.epoch == other.epoch and self.text.partition("/")[0] == other.text.partition("/")[0]


@contextmanager
def as_pg_errors() -> Iterator[None]:
    try:
        yield
    except asyncpg.PostgresError as error:
        fields = error.as_dict()
        position = int(fields["position"]) if "position" in fields else None
        sqlstate, message = (
            fields.get("sqlstate", SqlState.CONNECTION_FAILURE),
            fields.get("message", str(error)),
        )
        raise PgError(
            sqlstate, message, detail=fields.get("detail"), hint=fields.get("hint"), position=position
        ) from error
    except (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
        reason = os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else str(error)
        raise PgError(SqlState.CONNECTION_FAILURE, f"no connection: {reason or 'timed out'}") from error


class Upstream:
    """Keeps one connection open, whose loss tells that the server may have crashed or been replaced."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._settings = dict(_SETTINGS)
        self._sentinel: Connection | None = None
        self._sentinel_lock = asyncio.Lock()
        self.epoch = 0
        self.role = self.database = self.lc_monetary = ""

    async def open(self) -> None:
        async with self._held() as connection:
            if (major := connection.get_server_version().major) < _OLDEST_SERVER:
                raise PgError(SqlState.FEATURE_NOT_SUPPORTED, f"PostgreSQL {major} is older than {_OLDEST_SERVER}")
            (row,) = await connection.fetch("SELECT session_user, current_database(), current_setting('lc_monetary')")
        self.role, self.database, self.lc_monetary = row
        self._settings["lc_monetary"] = self.lc_monetary

    def close(self) -> None:
        if self._sentinel:
            self._sentinel.terminate()

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[tuple[Connection, int]]:
        """A connection of its own, and the epoch to which its snapshots belong."""
        async with self._held():
            epoch = self.epoch
        with as_pg_errors():
            connection = await self._connect()
            try:
                yield connection, epoch
            finally:
                try:
                    await connection.close(timeout=2)  # Also sees a cancelled statement out.
                except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
                    connection.terminate()

    async def tables(self, oids: Iterable[int]) -> dict[int, Table]:
        async with self._held() as connection, connection.transaction(isolation="repeatable_read"):
            return await read_tables(connection, oids, follow_keys=False)

    async def routines(self, schemas: Names, functions: Names, operators: Names, cast_types: Names) -> list[Routine]:
        async with self._held() as connection:
            return await read_routines(connection, schemas, functions, operators, cast_types)

    @asynccontextmanager
    async def _held(self) -> AsyncIterator[Connection]:
        async with self._sentinel_lock:
            with as_pg_errors():
                if self._sentinel is None or self._sentinel.is_closed():
                    self._sentinel = await self._connect()
                    self._sentinel.add_termination_listener(self._on_lost)
                try:
                    async with asyncio.timeout(_CATALOG_SECONDS):
                        yield self._sentinel
                except TimeoutError:  # Clients are waiting, and the connection may be dead without a sign.
                    self._sentinel.terminate()
                    raise

    def _on_lost(self, _connection: object) -> None:
        self.epoch += 1

    async def _connect(self) -> Connection:
        return await asyncpg.connect(self._url, server_settings=self._settings, timeout=10)
