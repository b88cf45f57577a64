"""The two places where a select can run on the cache location's files. Either writes what the other can read.

A job on the cluster takes a good part of a second however little it reads, so small work stays in the proxy.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import pyarrow

from store.backends.spark import dialect
from store.backends.spark.arrow import BatchStream, for_spark
from store.backends.spark.cluster import SparkCall
from store.backends.spark.layers import FileViews
from store.backends.spark.location import ROW_GROUP_BYTES, Damaged, Files, Location
from store.engine import dialect as duckdb_dialect
from store.engine.errors import EngineError
from store.engine.results import MAX_RESULT_CHARACTERS
from store.engine.sessions import Session, registered
from store.engine.standard_sql import Dialect

_MOST_COLLECTED_BYTES = 4 * MAX_RESULT_CHARACTERS


class Site(Protocol):
    dialect: Dialect

    def rows(self, select: str, views: FileViews) -> list[tuple[Any, ...]]: ...

    def write(self, select: str, views: FileViews) -> Files: ...


class Remote:
    dialect: Dialect = dialect

    def __init__(self, call: SparkCall, location: Location, new_directory: Callable[[], str]) -> None:
        self.call, self._location, self._new_directory = call, location, new_directory

    def collect(self, select: str, views: FileViews) -> pyarrow.Table:
        return self.call.collect(select, views, _MOST_COLLECTED_BYTES)

    def rows(self, select: str, views: FileViews) -> list[tuple[Any, ...]]:
        return list(zip(*(each.to_pylist() for each in self.collect(select, views).columns), strict=True))

    def write(self, select: str, views: FileViews) -> Files:
        return _sealed(self._location, *self.call.write(select, views, self._new_directory))


class Local:
    """The proxy's DuckDB. Rows come and go a batch at a time. It sees a uuid as the text that the files hold."""

    dialect: Dialect = duckdb_dialect

    def __init__(self, session: Session, location: Location, new_directory: Callable[[], str]) -> None:
        self._session, self._location, self._new_directory = session, location, new_directory
        self._damage: Damaged | None = None

    def rows(self, select: str, views: FileViews) -> list[tuple[Any, ...]]:
        with self.reading(views):
            return self._session.execute(select).fetchall()

    def write(self, select: str, views: FileViews) -> Files:
        directory, written = self._new_directory(), 0
        with self.reading(views):
            rows = for_spark(self._session, select)
            with self._location.writer(directory, "part", rows.schema) as writer:
                for group in _row_groups(rows):
                    writer.write_table(group)
                    written += group.num_rows
        return _sealed(self._location, directory, written)

    @contextmanager
    def reading(self, views: FileViews) -> Iterator[None]:
        """Let DuckDB read these files by name. A damaged one raises Damaged, which DuckDB's own error would hide."""
        streams = {name: BatchStream(files[0].schema, partial(self._batches, files)) for name, files in views.items()}
        try:
            with registered(self._session, streams):
                yield
        except Exception as error:
            if self._damage:
                raise self._damage from error
            raise

    def _batches(self, sets: Sequence[Files]) -> Iterator[pyarrow.RecordBatch]:
        try:
            for files in sets:
                yield from self._location.batches(files)
        except Damaged as damage:
            self._damage = damage
            raise


def _row_groups(batches: Iterable[pyarrow.RecordBatch]) -> Iterator[pyarrow.Table]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        if (size := size + batch.nbytes) >= ROW_GROUP_BYTES:
            yield pyarrow.Table.from_batches(group)
            group, size = [], 0
    if group:
        yield pyarrow.Table.from_batches(group)


def _sealed(location: Location, directory: str, rows: int) -> Files:
    if (files := location.seal(directory)).rows != rows:
        raise EngineError(f"only {files.rows} of the {rows} rows that were written are in the cache location")
    return files
