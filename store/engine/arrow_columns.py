"""A large result's columns, which stay in Arrow until they are array literals. No cell becomes a Python string."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import duckdb
import pyarrow
import pyarrow.compute as pc

from catalog.types import Kind
from pgwire.values import Elements
from rewriter.physical.nodes import Output
from store.engine.dictionary import Coded

_UNQUOTED = (Kind.INTEGER, Kind.NUMERIC, Kind.FLOAT, Kind.BOOLEAN, Kind.DATE, Kind.UUID)
_QUOTE, _NOTHING, _COMMA, _NULL = (pyarrow.scalar(each, pyarrow.string()) for each in ('"', "", ",", "NULL"))
_ERRORS: dict[str, type[duckdb.Error]] = {
    "Out of Range Error": duckdb.OutOfRangeException,
    "Out of Memory Error": duckdb.OutOfMemoryException,
    "IO Error": duckdb.IOException,
    "DataCorruption Error": duckdb.Error,
}


class ArrowColumn(Elements):
    def __init__(self, output: Output, parts: list[Any]) -> None:
        self._texts: Any = pyarrow.chunked_array(parts, pyarrow.string()).combine_chunks()
        self.literal = _literal(self._texts, is_quoted=output.physical.kind not in _UNQUOTED)

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        return self._cells[index]

    def __iter__(self) -> Iterator[str | None]:
        return iter(self._cells)

    @cached_property
    def _cells(self) -> list[str | None]:
        return list(self._texts.to_pylist())


def record_batches(relation: duckdb.DuckDBPyRelation, rows: int) -> Iterator[pyarrow.RecordBatch]:
    """A relation's rows, as they come. An error after the first gets back the class that Arrow drops."""
    try:
        yield from relation.to_arrow_reader(rows)
    except OSError as error:
        raise _ERRORS.get(str(error).partition(":")[0], duckdb.InvalidInputException)(str(error)) from None


def texts_of(output: Output, column: Any) -> Any:
    """An output's column, with a dictionary's values in place of its codes."""
    return output.dictionary.array.take(column) if isinstance(output, Coded) else column.cast(pyarrow.string())


def _literal(texts: Any, *, is_quoted: bool) -> bytes:
    if is_quoted:
        escaped = pc.replace_substring(pc.replace_substring(texts, "\\", "\\\\"), '"', '\\"')
        texts = pc.binary_join_element_wise(_QUOTE, escaped, _QUOTE, _NOTHING)
    bounds: Any = pyarrow.array([0, len(texts)], pyarrow.int32())
    listed: Any = pyarrow.ListArray.from_arrays(bounds, texts.fill_null(_NULL))
    joined: Any = pc.binary_join(listed, _COMMA)
    return b"{%b}" % joined[0].as_buffer().to_pybytes()
