"""Connections to something that is taken down on purpose. Losing one at any other time is an error."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import psycopg

from bench.peers import Postgres, configure, connect

_LOST_CONNECTION = ("08", "57P")  # Prefixes of SQLSTATEs. An error that libpq itself raises has none.


class Unreachable(Exception):
    """The endpoint is down on purpose, or has been since the connection was made."""


class Endpoint:
    def __init__(self, url: Callable[[], str], timeout_seconds: int) -> None:
        self.url, self.timeout_seconds = url, timeout_seconds
        self.outages_begun = self.outages_ended = 0

    @contextmanager
    def outage(self) -> Iterator[None]:
        self.outages_begun += 1
        yield
        self.outages_ended += 1


class Session:
    """One thread's connection, made again after each outage."""

    def __init__(self, endpoint: Endpoint, settings: Mapping[str, str] = {}) -> None:
        self._endpoint = endpoint
        self._settings = {"statement_timeout": f"{endpoint.timeout_seconds}s", **settings}
        self._connection: Postgres | None = None
        self._outages = 0  # That were over when the connection was made.

    @contextmanager
    def connection(self) -> Iterator[Postgres]:
        if self._is_outdated:
            self.close()
            self._outages = self._endpoint.outages_ended
            if self._is_outdated:
                raise Unreachable
        try:
            if self._connection is None:
                self._connection = connect(self._endpoint.url())
                configure(self._connection, self._settings)
            yield self._connection
        except psycopg.Error as error:
            self.close()
            if self._is_outdated and _is_lost_connection(error):
                raise Unreachable from error
            raise

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    @property
    def _is_outdated(self) -> bool:
        return self._endpoint.outages_begun > self._outages


def _is_lost_connection(error: psycopg.Error) -> bool:
    return isinstance(error, psycopg.OperationalError) and (
        error.sqlstate is None or error.sqlstate.startswith(_LOST_CONNECTION)
    )
