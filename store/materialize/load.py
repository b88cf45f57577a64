"""Copying a table into the engine: COPY's CSV in chunks, parsed by Arrow, one chunk in flight at a time."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow
import pyarrow.csv

from catalog.types import Kind
from store.postgres.scanner import Scanner
from store.schema.backend_session import BackendSession
from store.schema.mirror import Mirror, field_name, select_list

_CHUNK_BYTES = 16 << 20

Take = Callable[[Callable[[], pyarrow.Table]], Coroutine[Any, Any, int]]  # Decodes a chunk, and counts its rows.


def with_estimates(mirror: Mirror, txn: BackendSession) -> Mirror:
    estimates = "".join(f", approx_count_distinct({column.name})" for column in mirror.stored.values())
    _, *distinct = txn.counts(lambda _: f"SELECT count(*){estimates} FROM {mirror.name}")
    return replace(mirror, distinct=dict(zip(mirror.stored, distinct, strict=True)))


def converted_sql(mirror: Mirror) -> str:
    """The mirror's rows, from a `batch` that was read."""
    return f"SELECT {select_list(mirror.conversions() | {'present': 'TRUE'})} FROM batch"


def no_fields_sql(mirror: Mirror) -> str:
    """A select of an empty `batch`."""
    return f"SELECT {select_list(dict.fromkeys(_fields(mirror), 'NULL::VARCHAR'))} LIMIT 0"


def _fields(mirror: Mirror) -> dict[str, str]:
    """The fields that COPY sends. The first is a constant, so no line is empty or starts with a byte order mark."""
    fields = {"present": "true"}
    for column in mirror.columns:
        carrier = f"::{column.type.carrier}" if column.type.carrier else ""
        fields[field_name(column)] = column.sql + carrier
    return fields


async def read_rows(
    scanner: Scanner, mirror: Mirror, take: Take, progress: Callable[[int], None], pages: range | None = None
) -> int:
    """Copy the mirror's fields out of its table, and hand each chunk to `take`. Returns the number of rows."""
    fields = _fields(mirror)
    # Arrow reads integers several times faster than the engine casts them. A bag's digest is of the text.
    integers = {field_name(each) for each in mirror.columns if each.type.kind is Kind.INTEGER and not mirror.is_bag}
    types = {name: pyarrow.int64() if name in integers else pyarrow.string() for name in fields}
    chunk, rows = bytearray(), 0
    in_flight: asyncio.Task[int] | None = None

    async def hand_over() -> None:
        nonlocal chunk, rows, in_flight
        if in_flight:
            rows += await in_flight
        in_flight = asyncio.create_task(take(partial(_parse, chunk, types))) if chunk else None
        if in_flight:
            progress(rows)
        chunk = bytearray()

    try:
        async for whole_rows in scanner.copies(mirror.table, ", ".join(fields.values()), pages):
            chunk += whole_rows
            if len(chunk) >= _CHUNK_BYTES:
                await hand_over()
        while chunk or in_flight:
            await hand_over()
    finally:
        if in_flight:
            in_flight.cancel()
            await asyncio.gather(in_flight, return_exceptions=True)
    return rows


def _parse(chunk: bytearray, types: Mapping[str, pyarrow.DataType]) -> pyarrow.Table:
    """Parse COPY's CSV, where NULL is an empty field and an empty string is quoted."""
    return pyarrow.csv.read_csv(
        pyarrow.BufferReader(pyarrow.py_buffer(chunk)),  # type: ignore[arg-type]
        pyarrow.csv.ReadOptions(column_names=list(types), block_size=len(chunk) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict(types),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
