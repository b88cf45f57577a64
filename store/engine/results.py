"""Fetching a result from DuckDB as text, within limits on its rows and its length. Calls block."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import duckdb

from rewriter.physical.nodes import EngineQuery, Output
from store.engine.arrow_columns import ArrowColumn, record_batches, texts_of
from store.engine.dictionary import Coded
from store.engine.errors import ResultTooLarge
from store.engine.sessions import Session

Columns = Sequence[Sequence[str | None]]
_Tuples = list[tuple[Any, ...]]

MAX_RESULT_CHARACTERS = 16 << 20
VECTOR_ROWS = 2_048  # DuckDB works on so many rows at a time.
_BATCH_ROWS = 256


def fetch_rows(session: Session, max_rows: int, max_characters: int) -> tuple[_Tuples, int]:
    """The result of the last statement, which is all text, and its length."""
    rows: _Tuples = []
    size = 0
    for batch in _batches(session, max_rows):
        rows += batch
        if (size := size + _characters(batch)) > max_characters:
            raise ResultTooLarge
    return rows, size


def fetch_columns(session: Session, query: EngineQuery, max_rows: int) -> Columns:
    """The result of the last statement, by column, as text. Dictionary codes are replaced by their values."""
    columns: list[list[str | None]] = [[] for _ in query.outputs]
    size = 0
    for batch in _batches(session, max_rows):
        parts = [_decoded(*each) for each in zip(query.outputs, zip(*batch, strict=True), strict=True)]
        if (size := size + _characters(parts)) > MAX_RESULT_CHARACTERS:
            raise ResultTooLarge
        for column, part in zip(columns, parts, strict=True):
            column += part
    return list(map(tuple, columns))


def fetch_arrow_columns(relation: duckdb.DuckDBPyRelation, outputs: Sequence[Output], max_rows: int) -> Columns:
    """Like `fetch_columns`. It takes a relation, as a statement's result would be made whole before Arrow gets any."""
    columns: list[list[Any]] = [[] for _ in outputs]
    size = 0
    for batch in record_batches(relation, VECTOR_ROWS):
        for parts, texts in zip(columns, map(texts_of, outputs, batch.columns), strict=True):
            parts.append(texts)
            size += texts.nbytes - 4 * len(texts)  # Less the offsets.
        if (max_rows := max_rows - batch.num_rows) < 0 or size > MAX_RESULT_CHARACTERS:
            raise ResultTooLarge
    return list(map(ArrowColumn, outputs, columns))


def _batches(session: Session, max_rows: int) -> Iterator[_Tuples]:
    while batch := session.fetchmany(_BATCH_ROWS):
        if (max_rows := max_rows - len(batch)) < 0:
            raise ResultTooLarge
        yield batch


def _characters(cells: Iterable[Iterable[str | None]]) -> int:
    return sum(map(len, filter(None, chain.from_iterable(cells))))


def _decoded(output: Output, column: Sequence[Any]) -> Sequence[str | None]:
    if not isinstance(output, Coded):
        return column
    values = output.dictionary.values
    return [None if code is None else values[code] for code in column]
