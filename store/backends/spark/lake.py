"""A backend session whose tables are layers of Parquet files. Calls block.

Spark builds them and answers queries. A step of maintenance runs in the proxy instead if all that it reads is small.
"""

import logging
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import pyarrow

from catalog.tables import quote_identifier
from catalog.types import Kind
from rewriter.matching.cache_schema import Rollup
from rewriter.physical.nodes import Nested, Stored
from store.backends.spark import dialect
from store.backends.spark.arrow import BatchStream, type_sql
from store.backends.spark.cluster import SparkCall
from store.backends.spark.layers import (
    NUMBER,
    FileViews,
    Layer,
    add_layer,
    all_layers,
    layers_of,
    merged_sql,
    next_number,
    view_name,
)
from store.backends.spark.location import Files, Location
from store.backends.spark.sites import Local, Remote, Site
from store.engine.errors import EngineError, ResultTooLarge
from store.engine.sessions import Session, registered
from store.engine.standard_sql import Portable
from store.materialize.rollups import order_by_keys
from store.schema.backend_session import BackendSession
from store.schema.join_sql import Joins
from store.schema.layout import Layout
from store.schema.mirror import Mirror, select_list

log = logging.getLogger(__name__)

REPLICA_ROWS = 1_000_000  # A roll-up is in the embedded engine too if, and only if, its count is at most this.

_TABLE = re.compile(r"\b(?:wide|mirror)_[0-9a-f]{12}(?:_rollup\w+)?\b")


class Lake(BackendSession):
    """One job's session. `pin` keeps a directory from being collected until it ends. Up to `local_rows` are small."""

    def __init__(
        self, session: Session, call: SparkCall, location: Location, pin: Callable[[str], None], local_rows: int
    ) -> None:
        def new_directory() -> str:
            pin(directory := location.new_directory())
            return directory

        super().__init__(session)
        self.local, self.remote = Local(session, location, new_directory), Remote(call, location, new_directory)
        self._pin, self._local_rows = pin, local_rows
        self._views: dict[str, Sequence[Files]] = {}

    def begin(self) -> None:
        """Begin a transaction and pin every file of its manifest, which it sees however long it takes."""
        super().begin()
        for layers in all_layers(self.session).values():
            self._pinned(layers)

    def interrupt(self) -> None:
        self.remote.call.stop()
        super().interrupt()

    def counts(self, select: Portable) -> tuple[int, ...]:
        site = self._site_for(select)
        (row,) = site.rows(*self._resolved(select(site.dialect)))
        return row

    def pulled(self, select: str) -> AbstractContextManager[str]:
        """A select's rows, which Spark writes to files and DuckDB reads a batch at a time."""
        return self.lent(self.write(select, site=self.remote))

    @contextmanager
    def collected(self, select: str, limit: int) -> Iterator[str]:
        """Like `pulled`, for a few rows. Raises ResultTooLarge if they exceed the limit."""
        table = self.remote.collect(*self._resolved(f"SELECT * FROM ({select}) LIMIT {limit + 1}"))
        if table.num_rows > limit:
            raise ResultTooLarge
        with registered(self.session, {(name := _new_name()): BatchStream(table.schema, table.to_batches)}):
            yield name

    @contextmanager
    def matching(self, mirror: Mirror, test: Portable, limit: int, *, is_likely_more: bool) -> Iterator[str]:
        if self.is_small(self.files(mirror.name)):
            with self.opened(mirror.name, mirror.stored.values()) as relation:
                yield f"(FROM {relation} WHERE {test(self.local.dialect)})"
        else:
            with self.collected(f"SELECT * FROM {mirror.name} WHERE {test(dialect)}", limit) as relation:
                yield relation

    def evaluated(self, nested: Nested) -> AbstractContextManager[str]:
        if nested.query.tables.issubset(self.replicas()):
            return nullcontext(self.local.dialect.nested_sql(nested))
        return self.pulled(f"SELECT * FROM {dialect.nested_sql(nested)}")

    def create(self, table: str, select: str, order: Sequence[str] = ()) -> int:
        rows = self.write(select, order, self.remote)
        add_layer(self.session, Layer(table, 0, next_number(self.session), rows, order=tuple(order)))
        return rows.rows

    def create_wide(self, layout: Layout) -> int:
        order = [layout.wide.stored[column].name for column in layout.schema.cluster_by]
        return self.create(layout.table, Joins(layout).wide_rows(), order)

    def create_rollup(self, rollup: Rollup, select: str) -> int:
        rows = self.create(rollup.table, select, [key.name for key in rollup.keys.values()])
        self.session.execute(f"DROP TABLE IF EXISTS {rollup.table}")
        if rows <= REPLICA_ROWS:
            self.download(f"TABLE {rollup.table}", self._base(rollup.table), rollup.held, order_by_keys(rollup))
        return rows

    def replicas(self) -> Collection[str]:
        return {name for (name,) in self.session.execute("SHOW TABLES").fetchall()}

    def bytes_used(self, tables: Iterable[str]) -> int:
        return sum(files.size for table in tables for files in self.files(table))

    def layers(self, table: str) -> list[Layer]:
        layers = layers_of(self.session, table)
        if not layers or layers[0].first:
            raise EngineError(f"{table} does not exist")
        return self._pinned(layers)

    def files(self, table: str) -> list[Files]:
        return [files for layer in self.layers(table) for files in layer.files]

    def is_small(self, sets: Iterable[Files]) -> bool:
        return _rows(sets) <= self._local_rows

    def relation(self, table: str, layers: Sequence[Layer] | None = None) -> str:
        """The SQL of a table as it is now, or of some of its layers alone. Later changes do not affect it."""
        current = self.layers(table)
        return self._merged(current[0], current if layers is None else layers)

    def view(self, *files: Files) -> str:
        self._views[name := view_name(files)] = files
        return name

    def write(self, select: str | Portable, order: Sequence[str] = (), site: Site | None = None) -> Files:
        """Write a select's rows to new files. Without a site, a text must be one that both engines read alike.

        Spark splits sorted rows into files by ranges, which readers skip by their statistics.
        """
        portable = _portable(select)
        site = site or self._site_for(portable)
        sql = portable(site.dialect)
        if order:
            sql = f"SELECT * FROM ({sql}) ORDER BY {', '.join(map(quote_identifier, order))}"
        return site.write(*self._resolved(sql))

    def write_delta(
        self,
        table: str,
        select: str | Portable,
        number: int,
        columns: Iterable[str] | None = None,
        site: Site | None = None,
    ) -> Files:
        """Write a layer's rows, or with `columns` its deletes, in the types of the table's base."""
        base = self._base(table).schema
        fields = map(base.field, base.names if columns is None else columns)
        casts = {each.name: f"CAST({quote_identifier(each.name)} AS {type_sql(each.type)})" for each in fields}
        listed = select_list(casts | {NUMBER: f"CAST({number} AS BIGINT)"})
        return self.write(lambda spoken: f"SELECT {listed} FROM ({_portable(select)(spoken)})", site=site)

    def add_delta(self, table: str, number: int, rows: Files | None, deletes: Files | None) -> Layer:
        rows, deletes = (each if each and each.rows else None for each in (rows, deletes))
        layer = Layer(table, number, number, rows, deletes)
        if layer.files:
            add_layer(self.session, layer)
        return layer

    @contextmanager
    def lent(self, files: Files) -> Iterator[str]:
        """The files as a relation that DuckDB can read."""
        with self.local.reading({(name := _new_name()): [files]}):
            yield name

    @contextmanager
    def opened(self, table: str, columns: Iterable[Stored]) -> Iterator[str]:
        """A whole table as a relation that DuckDB can read, in DuckDB's own types."""
        layers = self.layers(table)
        merged, views = merged_sql(schema := layers[0].files[0].schema, layers)
        with self.local.reading(views):
            yield f"(SELECT {_in_duckdb(schema, columns)} FROM {merged})"

    def download(self, target: str, files: Files, columns: Iterable[Stored], order_by: str = "") -> None:
        """Copy the files' rows into a table of the embedded engine."""
        with self.lent(files) as relation:
            select = f"SELECT {_in_duckdb(files.schema, columns)} FROM {relation}{order_by}"
            self.session.execute(f"CREATE OR REPLACE {target} AS {select}")

    def with_inputs(self, select: str, inputs: Mapping[str, pyarrow.Table]) -> str:
        """The select with these tables, which are all text, written into it."""
        named = (f"{name} AS {dialect.texts_sql(table.to_pydict())}" for name, table in inputs.items())
        return f"WITH {', '.join(named)} {select}" if inputs else select

    def _site_for(self, select: Portable) -> Site:
        _, views = self._resolved(select(dialect))
        is_local = self.is_small(read := {files for sets in views.values() for files in sets})
        log.debug("a step that reads %d rows runs %s", _rows(read), "in the proxy" if is_local else "on Spark")
        return self.local if is_local else self.remote

    def _resolved(self, select: str) -> tuple[str, FileViews]:
        """The select with each table that it names defined, and the files that it reads.

        A name in a literal is no harm, as it need not exist.
        """
        tables = {name: self._pinned(layers_of(self.session, name)) for name in sorted(set(_TABLE.findall(select)))}
        if named := [f"{name} AS {self._merged(layers[0], layers)}" for name, layers in tables.items() if layers]:
            select = f"WITH {', '.join(named)} SELECT * FROM ({select})"
        return select, {name: files for name, files in self._views.items() if name in select}

    def _merged(self, base: Layer, layers: Sequence[Layer]) -> str:
        if base.first:
            raise EngineError(f"{base.table} does not exist")
        sql, views = merged_sql(base.files[0].schema, layers)
        self._views |= views
        return sql

    def _base(self, table: str) -> Files:
        return self.layers(table)[0].files[0]

    def _pinned(self, layers: list[Layer]) -> list[Layer]:
        for files in (files for layer in layers for files in layer.files):
            self._pin(files.directory)
        return layers


def _rows(sets: Iterable[Files]) -> int:
    return sum(files.rows for files in sets)


def _portable(select: str | Portable) -> Portable:
    return (lambda _: select) if isinstance(select, str) else select


def _new_name() -> str:
    return f"pulled_{secrets.token_hex(4)}"


def _in_duckdb(schema: pyarrow.Schema, columns: Iterable[Stored]) -> str:
    """A select list. Spark holds a uuid as text, and `columns` says which those are."""
    uuids = {each.name for each in columns if each.physical.kind is Kind.UUID}
    names = [name for name in schema.names if name != NUMBER]
    return select_list({name: quote_identifier(name) + "::UUID" * (name in uuids) for name in names}) or "1"
