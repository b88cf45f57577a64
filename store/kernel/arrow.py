"""Reading a roll-up's columns out of DuckDB, by way of Arrow. Calls block."""

from collections.abc import Iterable
from typing import Any

import numpy
import pyarrow
import pyarrow.compute

from catalog.types import Kind
from rewriter.physical.nodes import Stored
from store.engine.dialect import key_sql, type_sql
from store.engine.dictionary import Coded
from store.engine.sessions import Session
from store.kernel.texts import unix_offset
from store.kernel.vectors import INFINITY, Array, Vector, family, measured

MOST_OBJECTS = 250_000  # In one column. Python's own values are large, and copying many would hold up the event loop.
_MOST_CHARACTERS = 32 << 20
_OBJECTS_AT_A_TIME = 10_000


class Unfit(Exception):
    """The roll-up cannot be held as sorted arrays."""


def read_table(session: Session, columns: Iterable[Stored], rest: str) -> pyarrow.Table:
    """Select these columns. `rest` is all that follows FROM."""

    def typed(column: Stored) -> str:
        type_ = "VARCHAR" if family(column.physical) is Kind.TEXT else type_sql(column.physical)
        return key_sql(column) if isinstance(column, Coded) else f"{key_sql(column)}::{type_} AS {key_sql(column)}"

    listed = ", ".join(dict.fromkeys(map(typed, columns))) or "TRUE"
    table: pyarrow.Table = session.sql(f"SELECT {listed} FROM {rest}").to_arrow_table()
    return table


def with_dictionary(table: pyarrow.Table, column: Stored) -> Vector:
    """A column as its distinct values, in the engine's order, and each row's place among them."""
    encoded: Any = table[column.name].combine_chunks().dictionary_encode("encode")
    if len(encoded.dictionary) > MOST_OBJECTS:
        raise Unfit
    order = pyarrow.compute.sort_indices(encoded.dictionary)
    values = _vector(encoded.dictionary.take(order), column)
    return Vector(
        values.values,
        values.nulls,
        values.bound,
        order.to_numpy().argsort().astype(numpy.int32).take(encoded.indices.to_numpy()),
    )


def plain(table: pyarrow.Table, column: Stored) -> Vector:
    return _vector(table[column.name].combine_chunks(), column)


def _vector(array: Any, column: Stored) -> Vector:
    nulls = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    if isinstance(column, Coded):
        return Vector(numpy.array(column.dictionary.values, object).take(array.fill_null(0).to_numpy()), nulls)
    match family(column.physical):
        case Kind.TEXT:
            if array.nbytes > _MOST_CHARACTERS:
                raise Unfit
            return Vector(_objects(array.fill_null("")), nulls)
        case Kind.BOOLEAN:
            return Vector(array.fill_null(False).to_numpy(zero_copy_only=False), nulls)
        case Kind.FLOAT:
            return Vector(array.fill_null(0).to_numpy().astype(numpy.float64), nulls)
        case Kind.INTEGER if column.physical.kind is Kind.NUMERIC:
            return measured(_unscaled(array.fill_null(0)), nulls)
        case Kind.INTEGER:
            return measured(array.fill_null(0).to_numpy(), nulls)
    counts = array.view(f"int{array.type.bit_width}").fill_null(0).to_numpy()
    is_infinite, counts = abs(counts) == numpy.iinfo(counts.dtype).max, counts.astype(numpy.int64)
    return measured(
        numpy.where(is_infinite, numpy.sign(counts) * INFINITY, counts - unix_offset(column.physical)), nulls
    )


def _unscaled(decimals: Any) -> Array:
    """The whole numbers that 128-bit decimals are held as."""
    words = numpy.frombuffer(decimals.buffers()[1] or b"", "<i8", 2 * len(decimals), 16 * decimals.offset)
    low, high = words[::2], words[1::2]
    if (high == low >> 63).all():
        return low.copy()
    if len(decimals) > MOST_OBJECTS:
        raise Unfit
    numbers: Array = (high.astype(object) << 64) + low.astype(numpy.uint64).astype(object)
    return numbers


def _objects(texts: Any) -> Array:
    if len(texts) > MOST_OBJECTS:
        raise Unfit
    objects = numpy.empty(len(texts), object)
    for start in range(0, len(texts), _OBJECTS_AT_A_TIME):
        part = slice(start, start + _OBJECTS_AT_A_TIME)
        objects[part] = texts[part].to_numpy(zero_copy_only=False)
    return objects
