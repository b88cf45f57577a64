"""A connection to DuckDB, and lending it tables that are held in memory. Calls block."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

import duckdb

Session: TypeAlias = duckdb.DuckDBPyConnection


def count(session: Session, sql: str) -> int:
    ((number,),) = session.execute(sql).fetchall()
    return int(number)


class Lent(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class _Loan:
    """A table that can be taken back early, as DuckDB holds whatever was registered until the transaction ends."""

    def __init__(self, table: Lent) -> None:
        self.table = table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)


@contextmanager
def registered(session: Session, tables: Mapping[str, Lent]) -> Iterator[None]:
    """Let the session read these tables by name. After an error the session is closed, and they go with it."""
    loans = {name: _Loan(table) for name, table in tables.items()}
    for name, loan in loans.items():
        session.register(name, loan)
    yield
    for name, loan in loans.items():
        session.unregister(name)
        del loan.table
