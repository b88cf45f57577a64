"""Completing changed rows with their stored expressions, which the change stream does not carry.

PostgreSQL computes them from the streamed values, never from the table, so they belong to the same commit.
An expression that cannot be had for some row is left out of that batch's mirror, and the merge then drops it.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow

from catalog.introspect import Connection
from catalog.sources import Sources
from pgwire.errors import PgError, SqlState
from pgwire.replication import UNCHANGED
from store.engine.errors import EngineUnreachable
from store.maintenance.decode import Changes, Decoder, Images, Truncation
from store.postgres.connections import KeptConnection
from store.replication.spool import Transaction
from store.schema.computed_columns import is_fault_of_expression, row_sql
from store.schema.layout import Layout
from store.schema.mirror import ComputedColumn, Mirror, field_name

_ROWS_AT_ONCE = 5_000
_MOST_SECONDS = 30

_Operands = Sequence[str | None]  # Of one row.


class Uncomputable(Exception):
    """An expression raised an error, took too long, or reads a large value that the stream left out."""


class ComputingDecoder(Decoder):
    """A decoder whose rows have the mirror's computed columns too. Make it on the event loop."""

    def __init__(self, layout: Layout, sources: Sources, connection: KeptConnection) -> None:
        super().__init__(layout, sources)
        self._connection, self._loop = connection, asyncio.get_running_loop()

    def batches(self, layout: Layout, transactions: Iterable[Transaction]) -> Iterator[Changes | Truncation]:
        """Call in one of the engine's threads. Raises EngineUnreachable if PostgreSQL cannot be asked for now."""
        for batch in super().batches(layout, transactions):
            mirror = layout.mirrors[batch.mirror.table.oid] if isinstance(batch, Changes) else None
            yield self._completed(batch, mirror) if isinstance(batch, Changes) and mirror and mirror.computed else batch

    async def complete(self, mirror: Mirror, batches: Sequence[Images]) -> None:
        """Add the computed columns to a mirror's row images. Raises Uncomputable or PgError."""
        rows = [image.row for batch in batches for image in batch.images.values() if image.present]
        values = []
        for column in mirror.computed:
            places = [list(mirror.stored).index(name) for name in column.operands]
            operands = [[row[at] for at in places] for row in rows]
            if any(UNCHANGED in each for each in operands):
                raise Uncomputable
            values.append(await self._values(mirror, column, operands))  # type: ignore[arg-type]
        computed, blank = zip(*values, strict=True), (None,) * len(values)
        for batch in batches:
            batch.mirror = mirror
            for key, image in batch.images.items():
                batch.images[key] = image._replace(row=(*image.row, *(next(computed) if image.present else blank)))

    def _completed(self, changes: Changes, mirror: Mirror) -> Changes:
        rows = changes.rows
        for column in mirror.computed:
            try:
                rows = self._with_column(rows, mirror, column)
            except Uncomputable:
                mirror = mirror.without([column.name])
        return replace(changes, mirror=mirror, rows=rows)

    def _with_column(self, rows: pyarrow.Table, mirror: Mirror, column: ComputedColumn) -> pyarrow.Table:
        """The rows with one more column. Where all its operands are UNCHANGED, so is its value."""
        fields = [mirror.stored[name].name for name in column.operands]
        flags = [rows[flag].to_pylist() for field in fields if (flag := f"{field}_unchanged") in rows.column_names]
        unchanged = [sum(map(bool, each)) for each in zip(*flags, strict=True)] or [0] * rows.num_rows
        if not set(unchanged) <= {0, len(fields)}:
            raise Uncomputable
        has_values = [True] * rows.num_rows if mirror.is_bag else rows["present"].to_pylist()
        wanted = [at for at, has in enumerate(has_values) if has and not unchanged[at]]
        texts: list[str | None] = [None] * rows.num_rows
        for start in range(0, len(wanted), _ROWS_AT_ONCE):
            some = wanted[start : start + _ROWS_AT_ONCE]
            operands = list(zip(*(rows[field].take(some).to_pylist() for field in fields), strict=True))
            for at, text in zip(some, self._waited_for(mirror, column, operands), strict=True):
                texts[at] = text
        rows = rows.append_column(field_name(column), pyarrow.array(texts, pyarrow.string()))
        if any(unchanged):
            rows = rows.append_column(f"{field_name(column)}_unchanged", pyarrow.array(list(map(bool, unchanged))))
        return rows

    def _waited_for(self, mirror: Mirror, column: ComputedColumn, rows: Sequence[_Operands]) -> list[str | None]:
        asking = asyncio.run_coroutine_threadsafe(self._values(mirror, column, rows), self._loop)
        try:
            return asking.result(_MOST_SECONDS)
        except (PgError, TimeoutError) as error:
            raise EngineUnreachable("PostgreSQL is not computing the stored expressions") from error

    async def _values(self, mirror: Mirror, column: ComputedColumn, rows: Sequence[_Operands]) -> list[str | None]:
        if not rows:
            return []
        try:
            async with self._connection.held() as connection:
                return await _compute(connection, mirror, column, list(zip(*rows, strict=True)))
        except PgError as error:
            if is_fault_of_expression(error) or error.sqlstate == SqlState.QUERY_CANCELED:
                raise Uncomputable from None  # The error may quote a value.
            raise


async def _compute(
    connection: Connection, mirror: Mirror, column: ComputedColumn, operands: Sequence[Sequence[str | None]]
) -> list[str | None]:
    """A column's text for some rows, as COPY would print it. `operands` has the texts of each column that it reads."""
    fields = [f"f{number}" for number in range(len(operands))]
    arrays = ", ".join(f"${number}::text[]" for number in range(1, len(operands) + 1))
    row = row_sql(map(mirror.table.column, column.operands), fields)
    value = f"SELECT concat(v) FROM (SELECT {column.sql} FROM {row} OFFSET 0) AS value(v) WHERE v IS NOT NULL"
    rows = f"unnest({arrays}) WITH ORDINALITY AS u({', '.join(fields)}, n)"
    return list(await connection.fetchval(f"SELECT ARRAY(SELECT ({value}) FROM {rows} ORDER BY n)", *operands))
