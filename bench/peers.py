"""The systems being compared, behind one interface: SQL in, rows and elapsed time out."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import psycopg
from duckdb import DuckDBPyConnection

from bench.workload import Row

Postgres = psycopg.Connection[Row]


@dataclass(frozen=True)
class Timed:
    rows: list[Row]
    seconds: float


def connect(url: str) -> Postgres:
    """Connect to PostgreSQL or the proxy. Like psql, this sends simple queries and prepares nothing."""
    return psycopg.connect(url, autocommit=True, prepare_threshold=None)


def configure(connection: Postgres, settings: Mapping[str, str]) -> None:
    for name, value in settings.items():
        connection.execute("SELECT set_config(%s, %s, false)", (name, value))


def timed(peer: Postgres | DuckDBPyConnection, sql: str) -> Timed:
    """The clock runs from sending the text until every row is a Python tuple."""
    started = time.perf_counter()
    rows = peer.execute(sql).fetchall()
    return Timed(rows, time.perf_counter() - started)


def scalar(peer: Postgres | DuckDBPyConnection, sql: str) -> object:
    [(value,)] = peer.execute(sql).fetchall()
    return value


def integer(peer: Postgres, sql: str) -> int:
    value = scalar(peer, sql)
    assert isinstance(value, int)
    return value


def last_route(proxy: Postgres) -> str:
    return str(scalar(proxy, "SHOW pgwide.last_route"))


def is_cached(route: str) -> bool:
    return route.startswith("cache:")
