"""A cache as a Parquet file, for other tools. It has the definition's columns, and is replaced whole and atomically."""

import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import pyarrow
import pyarrow.parquet

from catalog.tables import quote_identifier
from catalog.types import FLOAT8, INT8, Kind
from rewriter.logical.nodes import Aggregate, Call, Cast, Construct, Expr, Parameter, Syntax
from rewriter.logical.trees import builtin
from rewriter.lowering.aggregates import ROW_COUNT, whole_measure
from rewriter.matching.rollup_match import rolled_up
from rewriter.physical.nodes import EngineQuery, Form, Nested, Output, PhysicalType, Stored
from store.engine.dialect import scalar_sql, to_text, type_sql
from store.engine.results import VECTOR_ROWS
from store.engine.standard_sql import NARROW_DIGITS
from store.schema.backend_session import BackendSession
from store.schema.layout import Layout
from store.schema.version import CacheVersion

_DIRECTORY, _FILE = "parquet", "data.parquet"
_GROUP_ROWS, _GROUP_BYTES = 65_536, 32 << 20


@dataclass(frozen=True, slots=True)
class _Column:
    name: str
    physical: PhysicalType
    parts: tuple[Output, ...] = ()  # One value, or the sum and the count of an average.
    keys: tuple[Expr, ...] | None = None  # It is NULL in a grouping set that has none of these.
    bits: tuple[Expr, ...] | None = None  # It says which of these a grouping set lacks.


def file_of(data_directory: Path, cache: str) -> Path:
    return data_directory / _DIRECTORY / quote(cache, safe="").replace(".", "%2E") / _FILE


def files_in(data_directory: Path) -> list[Path]:
    return list(data_directory.glob(f"{_DIRECTORY}/*/{_FILE}"))


def delete_file(data_directory: Path, cache: str) -> None:
    shutil.rmtree(file_of(data_directory, cache).parent, ignore_errors=True)


def column_names(layout: Layout) -> tuple[str, ...]:
    return tuple(column.name for column in _columns(layout))


def differences(layout: Layout) -> list[str]:
    """How the file differs from the definition's result, as sentences."""
    lacking = [(name, expr) for name, expr in layout.schema.outputs if not _column(layout, name, expr)]
    keys = [name for name, expr in lacking if expr in _all_keys(layout)]
    others = [name for name, _ in lacking if name not in keys]
    return [
        *[f"The file lacks what only PostgreSQL can compute: {', '.join(others)}."] * bool(others),
        *[f"Its rows are grouped more finely, by the operands of {', '.join(keys)}."] * bool(keys),
    ]


def write_file(version: CacheVersion, path: Path, txn: BackendSession) -> None:
    """Write the version to a scratch file, and move that into place. Call inside a transaction. It blocks."""
    columns, grouping = list(_columns(version.layout)), version.layout.schema.grouping
    txn.expect(version.guard)
    path.parent.parent.mkdir(mode=0o700, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    scratch, writer = path.with_name(".data.new"), None
    try:
        for keys in grouping.sets if grouping else [None]:
            listed, nested = _select(version.layout, columns, keys)
            with txn.evaluated(nested) as relation:
                batches = txn.session.sql(f"SELECT {listed} FROM {relation}").to_arrow_reader(VECTOR_ROWS)
                schema = pyarrow.schema(map(_field, batches.schema, columns))
                writer = writer or pyarrow.parquet.ParquetWriter(scratch, schema, compression="zstd")
                for group in _row_groups(batches):
                    writer.write_table(group.cast(schema))
    finally:
        if writer:
            writer.close()
    with scratch.open("rb") as file:
        os.fsync(file.fileno())
    scratch.replace(path)


def _row_groups(batches: Iterable[pyarrow.RecordBatch]) -> Iterator[pyarrow.Table]:
    held, rows, size = [], 0, 0
    for batch in batches:
        held.append(batch)
        rows, size = rows + batch.num_rows, size + batch.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield pyarrow.Table.from_batches(held)
            held, rows, size = [], 0, 0
    if held:
        yield pyarrow.Table.from_batches(held)


def _columns(layout: Layout) -> Iterator[_Column]:
    """The file's columns. A key that only PostgreSQL can compute is replaced by its operands, under other names."""
    schema, taken = layout.schema, set()
    named = schema.outputs or [(schema.describe(column).replace(".", "_"), column) for column in schema.columns]
    keys = _all_keys(layout)
    for name, expr in named:
        found = [_column(layout, name, expr)]
        if not found[0] and expr in keys:
            found = [
                _Column(f"{name}_operand", value.physical, (value,), keys=(expr,))
                for value in layout.source_input.operands(expr).values()
            ]
        for column in filter(None, found):
            name = column.name
            while name.lower() in taken:
                name += "_"
            taken.add(name.lower())
            yield replace(column, name=name)


def _column(layout: Layout, name: str, expr: Expr) -> _Column | None:
    source, keys = layout.source_input, _all_keys(layout)
    match expr:
        case Cast(Parameter()):  # GROUPING_ID().
            return _Column("grouping_id" if name == "int8" else name, PhysicalType(INT8), bits=keys)
        case Construct(Syntax.GROUPING, args):
            return _Column(name, PhysicalType(INT8), bits=args)
        case Aggregate(Call("avg", args), distinct=False):
            parts = [whole_measure(replace(expr, call=builtin(each, *args)), source) for each in ("sum", "count")]
            are_numbers = all(part and not part.physical.form for part in parts)
            return _Column(name, PhysicalType(FLOAT8), tuple(filter(None, parts))) if are_numbers else None
        case Aggregate():
            measure = whole_measure(expr, source)
            is_printed = measure and measure.physical.form is not Form.LENGTH
            return _Column(name, measure.physical, (measure,)) if measure and is_printed else None
    value = source.lowering.lower(expr) if expr in keys or not layout.schema.grouping else None
    return _Column(name, value.physical, (value,), keys=(expr,)) if value else None


def _select(layout: Layout, columns: list[_Column], keys: tuple[Expr, ...] | None) -> tuple[str, Nested]:
    """A select list, and the query that it reads."""
    present = [c for c in columns if keys is None or c.keys is None or c.keys[0] in keys]
    outputs = list(dict.fromkeys(part for column in present for part in column.parts))
    split_by = tuple(value for key in keys or () for value in layout.source_input.operands(key).values())
    query = EngineQuery(layout.table, tuple(outputs), grouped=keys is not None, split_by=split_by)
    if query.grouped:
        query = replace(query, outputs=(*outputs, ROW_COUNT))
    nested = Nested("p", rolled_up(query, [layout.wide]))

    def read(part: Output) -> str:
        name = nested.column_name(at := outputs.index(part))
        run = nested.query.outputs[at]
        sql = scalar_sql(replace(run, name=name) if isinstance(run, Stored) else Stored(name, part.physical))
        return to_text(sql, part.physical) if part.physical.form else sql

    def value(column: _Column) -> str:
        if column.bits is not None:
            return str(sum((key not in (keys or ())) << bit for bit, key in enumerate(reversed(column.bits))))
        return " / ".join(map(read, column.parts)) if column in present else "NULL"

    listed = ", ".join(f"({value(c)})::{_type_sql(c.physical)} AS {quote_identifier(c.name)}" for c in columns)
    return listed, nested


def _type_sql(physical: PhysicalType) -> str:
    """A column's type in the file. It ignores the values' bound, so that the file keeps its schema."""
    return type_sql(replace(physical, bound=10**NARROW_DIGITS, form=None))


def _field(field: "pyarrow.Field[pyarrow.DataType]", column: _Column) -> "pyarrow.Field[pyarrow.DataType]":
    return field.with_type(pyarrow.timestamp("us", "UTC")) if column.physical.kind is Kind.TIMESTAMPTZ else field


def _all_keys(layout: Layout) -> tuple[Expr, ...]:
    grouping = layout.schema.grouping
    return grouping.keys if grouping else ()
