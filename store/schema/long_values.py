"""Keeping the engine's vectors within a number of bytes, by leaving out the columns whose values are too long.

DuckDB unpacks, joins and compresses 2,048 rows at a time, whatever their length, and partly outside its memory limit.
No setting changes that. So a cache may hold only columns of which any 2,048 rows fit in an allowance.

Sorting can bring any rows together, so a column of the fact counts with its 2,048 longest values. A join repeats a
dimension's rows, so a dimension's column counts with its longest value, 2,048 times. Calls block.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow
import pyarrow.compute as pc

from store.engine.dialect import type_sql
from store.engine.errors import EngineError
from store.engine.results import VECTOR_ROWS
from store.engine.sessions import Session
from store.schema.mirror import Mirror

TableColumn = tuple[int, str]  # A table's OID, and a column's name or a stored expression's SQL.

_SHORT = 128  # So many bytes of each value are not counted, which spares most tables any measuring.
_SLACK = 0.25  # Of the allowance. Without it, a cache that is nearly full would be measured at each merge.


class TooLong(EngineError):
    """These columns must go for the others to fit."""

    def __init__(self, columns: Mapping[TableColumn, str]) -> None:
        super().__init__(f"the values of {', '.join(columns.values())} are too long for the engine's memory")
        self.columns = frozenset(columns)


@dataclass(frozen=True, slots=True)
class Headroom:
    """How many more bytes a cache's fullest vector can surely take. It is measured again when they are used up.

    A new value can only displace one that is counted, so it adds at most its excess over the shortest of those.
    """

    bytes: float = 0
    shortest: Mapping[TableColumn, int] = field(default_factory=dict)

    def less(self, mirror: Mirror, rows: pyarrow.Table, allowance: int, *, is_dimension: bool) -> Self:
        """The headroom once the mirror has these rows. Raises TooLong for a value that would not fit by itself."""
        left, shortest = self.bytes, dict(self.shortest)
        for column, name in _texts(mirror):
            lengths: Any = pc.binary_length(rows[name])
            longest, least = pc.max(lengths).as_py() or 0, shortest.get(column, _SHORT)
            if longest > allowance:
                raise TooLong({column: _label(mirror, column)})
            if longest > least and is_dimension:
                left, shortest[column] = left - VECTOR_ROWS * (longest - least), longest
            elif longest > least:
                left -= pc.sum(pc.subtract(pc.max_element_wise(lengths, least), least)).as_py()
        return replace(self, bytes=left, shortest=shortest)


def measure(session: Session, mirrors: Iterable[Mirror], dimensions: Collection[int], allowance: int) -> Headroom:
    """The headroom of a cache with these mirrors, of which `dimensions` has some tables' OIDs. Raises TooLong."""
    sizes, shortest, labels = {}, {}, {}
    for mirror in mirrors:
        for column, lengths in _longest(session, mirror, is_dimension=mirror.table.oid in dimensions):
            sizes[column], labels[column] = sum(lengths) - _SHORT * len(lengths), _label(mirror, column)
            shortest[column] = lengths[-1] if len(lengths) == VECTOR_ROWS else _SHORT
    left_out = {}
    while sum(sizes.values()) > allowance:
        del sizes[largest := max(sizes, key=sizes.__getitem__)]
        left_out[largest] = labels[largest]
    if left_out:
        raise TooLong(left_out)
    return Headroom((1 + _SLACK) * allowance - sum(sizes.values()), shortest)


def _longest(session: Session, mirror: Mirror, *, is_dimension: bool) -> Iterator[tuple[TableColumn, list[int]]]:
    """For each column with long values, the lengths of those in its fullest vector, longest first."""
    if not (texts := list(_texts(mirror))):
        return
    listed = ", ".join(f"coalesce(max(strlen({name})), 0)" for _, name in texts)
    (maxima,) = session.execute(f"SELECT {listed} FROM {mirror.name}").fetchall()
    for (column, name), longest in zip(texts, maxima, strict=True):
        if longest > _SHORT and is_dimension:
            yield column, [longest] * VECTOR_ROWS
        elif longest > _SHORT:
            sql = f"SELECT max(strlen({name}), {VECTOR_ROWS}) FROM {mirror.name} WHERE strlen({name}) > {_SHORT}"
            yield column, session.execute(sql).fetchall()[0][0]


def _texts(mirror: Mirror) -> Iterator[tuple[TableColumn, str]]:
    """The columns that the engine holds as text, each with its name there."""
    for name, stored in mirror.stored.items():
        if type_sql(stored.physical) == "VARCHAR":
            yield (mirror.table.oid, name), stored.name


def _label(mirror: Mirror, column: TableColumn) -> str:
    return f"{mirror.table.name}.{column[1]}"
