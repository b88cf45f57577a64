"""Copying a table into the engine: COPY's CSV in chunks, parsed by Arrow, one chunk in flight at a time."""

import asyncio
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow
import pyarrow.csv

from catalog.introspect import Connection
from catalog.tables import Column, Table, quote_identifier
from rewriter.scalars import SCALE, Stored
from store.dialect import from_text, type_sql
from store.engine import Engine, EngineError
from store.survey import Checksum, Profile, profile
from store.upstream import Snapshot

_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Mirror:
    """Some columns of one table, as one snapshot saw them. Caches that see the same rows share it."""

    name: str
    table: Table
    snapshot: Snapshot
    checksum: Checksum
    stored: Mapping[str, Stored]  # By the table's column name.
    distinct: Mapping[str, int]  # Likewise; an estimate.

    def holds(self, table: Table, columns: Sequence[Column], snapshot: Snapshot, checksum: Checksum) -> bool:
        mirrored = {(c.name, c.number, c.type) for c in self.table.columns if c.name in self.stored}
        return (
            self.snapshot.same_server_run(snapshot)
            and (self.table.oid, self.table.files, self.checksum) == (table.oid, table.files, checksum)
            and all((column.name, column.number, column.type) in mirrored for column in columns)
        )


async def load_mirror(
    connection: Connection,
    engine: Engine,
    empty: Mirror,
    columns: Sequence[Column],
    progress: Callable[[int], None],
) -> Mirror:
    """Fill in a mirror that has no columns yet. The connection is inside its snapshot."""
    profiles = await profile(connection, empty.table, columns, engine.capabilities.decimal_digits)
    stored = {column.name: _stored(column, each) for column, each in zip(columns, profiles, strict=True)}

    # The first field is a constant, so that no line is empty or starts with a byte order mark.
    fields, definitions, conversions = ["1"], ["present BOOLEAN"], ["TRUE"]
    for index, column in enumerate(columns, 1):
        carrier = f"::{column.type.carrier}" if column.type.carrier else ""
        fields.append(quote_identifier(column.name) + carrier)
        target = stored[column.name]
        definitions.append(f"{target.name} {type_sql(target.form)}")
        conversions.append(from_text(f"f{index}", target.form))
        if isinstance(scale := target.form.shown_scale, Stored):
            definitions.append(f"{scale.name} {type_sql(SCALE)}")
            conversions.append(f"length(split_part(f{index}, '.', 2))")
    await engine.execute(f"CREATE TABLE {empty.name} ({', '.join(definitions)})")

    insert = f"INSERT INTO {empty.name} SELECT {', '.join(conversions)} FROM batch"
    rows = await _copy(
        connection,
        engine,
        f"SELECT {', '.join(fields)} FROM {empty.table.qualified_name}",
        insert,
        len(fields),
        progress,
    )
    if rows != empty.checksum.rows:
        raise EngineError(f"copied {rows} of the {empty.checksum.rows} rows of {empty.table.qualified_name}")

    estimates = "".join(f", approx_count_distinct({column.name})" for column in stored.values())
    ((_, *distinct),) = await engine.execute(f"SELECT count(*){estimates} FROM {empty.name}")
    return replace(empty, stored=stored, distinct=dict(zip(stored, distinct, strict=True)))


async def _copy(
    connection: Connection,
    engine: Engine,
    select: str,
    insert: str,
    width: int,
    progress: Callable[[int], None],
) -> int:
    chunk, rows = bytearray(), 0
    in_flight: asyncio.Task[int] | None = None

    async def hand_over() -> None:
        nonlocal chunk, rows, in_flight
        if in_flight:
            rows += await in_flight
            progress(rows)
        in_flight = asyncio.create_task(engine.append(insert, partial(_parse, chunk, width))) if chunk else None
        chunk = bytearray()

    async def receive(whole_rows: bytes) -> None:
        chunk.extend(whole_rows)
        if len(chunk) >= _CHUNK_BYTES:
            await hand_over()

    try:
        await connection.copy_from_query(select, output=receive, format="csv")
        while chunk or in_flight:
            await hand_over()
    finally:
        if in_flight:
            in_flight.cancel()
            await asyncio.gather(in_flight, return_exceptions=True)
    return rows


def _parse(chunk: bytearray, width: int) -> pyarrow.Table:
    """Every field stays text. NULL is an empty field; an empty string is quoted."""
    names = [f"f{index}" for index in range(width)]
    return pyarrow.csv.read_csv(
        io.BytesIO(chunk),
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(chunk) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pyarrow.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )


def _stored(column: Column, surveyed: Profile) -> Stored:
    name = f"c{column.number}"
    shown_scale = Stored(f"{name}_scale", SCALE) if surveyed.scale_varies else None
    return Stored(name, replace(surveyed.form, shown_scale=shown_scale))
