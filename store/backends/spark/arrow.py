"""Rows on their way between DuckDB and Spark. DuckDB's timestamps have no zone, and Spark's are instants in UTC."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow

from store.backends.spark.location import BATCH_ROWS
from store.engine.errors import EngineError, Overflow
from store.engine.sessions import Session

_SPARK_TYPES = {"int16": "SMALLINT", "int32": "INTEGER", "int64": "BIGINT", "bool": "BOOLEAN", "date32[day]": "DATE"}


@dataclass(frozen=True, slots=True)
class BatchStream:
    """Arrow batches that DuckDB can read any number of times."""

    schema: pyarrow.Schema
    batches: Callable[[], Iterable[pyarrow.RecordBatch]]

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object:
        schema = _in_zone(self.schema, None)
        reader = pyarrow.RecordBatchReader.from_batches(schema, (each.cast(schema) for each in self.batches()))
        return reader.__arrow_c_stream__(requested_schema)  # type: ignore[no-untyped-call]


def for_spark(session: Session, select: str) -> pyarrow.RecordBatchReader:
    """The result of a select in DuckDB. It must be read before the session runs another."""
    rows = session.sql(select).to_arrow_reader(BATCH_ROWS)
    schema = _in_zone(rows.schema, "UTC")

    def batches() -> Iterator[pyarrow.RecordBatch]:
        try:
            yield from (each.cast(schema) for each in rows)
        except OSError as error:  # Arrow's wrapping of any late error of DuckDB's, whose text may quote a value.
            kind = str(error).partition(":")[0]
            raise Overflow() if kind == "Out of Range Error" else EngineError(kind) from error

    return pyarrow.RecordBatchReader.from_batches(schema, batches())


def type_sql(type_: pyarrow.DataType) -> str:
    """An Arrow type's name in Spark, spelled so that DuckDB knows it too."""
    if isinstance(type_, pyarrow.Decimal128Type):
        return f"DECIMAL({type_.precision}, {type_.scale})"
    return "TIMESTAMP" if pyarrow.types.is_timestamp(type_) else _SPARK_TYPES.get(str(type_), str(type_).upper())


def _in_zone(schema: pyarrow.Schema, zone: str | None) -> pyarrow.Schema:
    timestamp = pyarrow.timestamp("us", zone)
    return pyarrow.schema(
        pyarrow.field(each.name, timestamp if pyarrow.types.is_timestamp(each.type) else each.type) for each in schema
    )
