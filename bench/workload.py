"""What a benchmark is made of, and when two answers to one of its queries agree."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from duckdb import DuckDBPyConnection

Row = tuple[object, ...]


@dataclass(frozen=True)
class Query:
    name: str
    sql: str
    ordered_by: tuple[int, ...] = ()  # Positions of the ORDER BY columns in the result, from 0.

    def same_answer(self, left: Sequence[Row], right: Sequence[Row]) -> bool:
        """The same rows in the same order, except among rows that tie in ORDER BY."""
        return Counter(left) == Counter(right) and self._sort_keys(left) == self._sort_keys(right)

    def _sort_keys(self, rows: Sequence[Row]) -> list[Row]:
        return [tuple(row[position] for position in self.ordered_by) for row in rows]


@dataclass(frozen=True)
class Table:
    name: str
    columns: str  # In SQL that both PostgreSQL and DuckDB accept.


@dataclass(frozen=True)
class Dimension:
    name: str
    key: str  # Numbered from 1, with no gaps.
    attributes: str  # The columns that queries filter and group by.


@dataclass(frozen=True)
class Writes:
    """Where the benchmarks that write may do so."""

    fact: str
    key: tuple[str, ...]  # The first column is an integer below a billion.
    measure: str  # An integer column that queries add up.
    dimensions: tuple[Dimension, ...]


@dataclass(frozen=True)
class Workload:
    title: str  # Identifies the data, scale included.
    tables: tuple[Table, ...]
    generate: Callable[[DuckDBPyConnection], None]  # Fills the empty tables, the same way every time.
    keys: tuple[str, ...]  # Constraints and indexes, for PostgreSQL, once the rows are in.
    queries: tuple[Query, ...]
    writes: Writes
    create_cache: str
    megabytes: float  # Roughly, of the largest table in PostgreSQL.
