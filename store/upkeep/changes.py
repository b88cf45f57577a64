"""From transactions to their net effect on each mirror."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, cast

import pyarrow

from catalog.sources import Sources
from pgwire.pgoutput import TRUNCATE, UNCHANGED, UPDATE, Cell, changed_relations, changed_rows
from store.layout import Layout
from store.mirror import LEAF, Mirror, field_name
from store.replication.spool import Transaction

Row = tuple[Cell, ...]  # A mirror's columns, in its order.

_BATCH_CHANGES = 50_000
_BATCH_BYTES = 16 << 20
_UNCHANGED = frozenset([UNCHANGED])  # Hashing each cell is much faster than comparing it.


class Change(NamedTuple):
    table: int
    old: Row | None  # Its key at least; None for an insert.
    new: Row | None


class Truncation(NamedTuple):
    table: int
    leaf: int


class Image(NamedTuple):
    row: Row
    present: bool
    origin: Row | None = None  # The key under which the mirror has the row's UNCHANGED values.


@dataclass(slots=True, eq=False)
class Changes:
    """For each key that was touched, its row or the fact that it is gone. For a bag, what came and went."""

    mirror: Mirror
    images: dict[Row | int, Image] = field(default_factory=dict)
    only_new: bool = True  # No row that was there before has changed.
    _key: Callable[[Sequence[Cell]], Row] = field(init=False)
    _key_only: Callable[[Sequence[Cell]], Row] = field(init=False)  # Of a row with a NULL appended.

    def __post_init__(self) -> None:
        names = [column.name for column in self.mirror.columns]
        key = self.mirror.key or ()
        self._key = picker(list(map(names.index, key)))
        self._key_only = picker([at if name in key else len(names) for at, name in enumerate(names)])

    def add(self, old: Row | None, new: Row | None) -> None:
        images, origin = self.images, None
        if is_partial := bool(old and new and not _UNCHANGED.isdisjoint(new)):
            new = filled(new or (), old or ())
        if self.mirror.is_bag:
            self.only_new = False
            for row, present in ((old, False), (new, True)):
                if row is not None:
                    images[len(images)] = Image(row, present)
            return
        if old:
            key = self._key(old)
            earlier = images.get(key)
            self.only_new &= earlier is not None
            if new and is_partial and UNCHANGED in new:
                new, origin = (filled(new, earlier.row), earlier.origin) if earlier else (new, key)
            if old is not new:  # Otherwise the key is the same, and the new row takes its place.
                images[key] = Image(self._key_only((*old, None)), False)
        if new:
            images[self._key(new)] = Image(new, True, origin)

    def columns(self) -> dict[str, Row]:
        rows = zip(*(image.row for image in self.images.values()), strict=True)
        return dict(zip((column.name for column in self.mirror.columns), rows, strict=True))

    def to_arrow(self, columns: dict[str, Row]) -> pyarrow.Table:
        """Its `columns()`, as `Mirror.conversions` reads them.

        One with UNCHANGED values has a flag beside it, and then each row has its origin's key too.
        """
        images = self.images.values()
        arrays: dict[str, pyarrow.Array[pyarrow.Scalar[pyarrow.DataType]]] = {
            "present": pyarrow.array([image.present for image in images], pyarrow.bool_())
        }
        has_origins = False
        for column in self.mirror.columns:
            cells = columns[column.name]
            if not _UNCHANGED.isdisjoint(cells):
                has_origins = True
                arrays[f"{field_name(column)}_unchanged"] = pyarrow.array([cell is UNCHANGED for cell in cells])
                cells = tuple(None if cell is UNCHANGED else cell for cell in cells)
            arrays[field_name(column)] = pyarrow.array(cells, pyarrow.string())
        for at, name in enumerate(self.mirror.identity if has_origins else ()):
            origins = [image.origin[at] if image.origin else None for image in images]
            arrays[f"{name}_origin"] = pyarrow.array(origins, pyarrow.string())
        return pyarrow.table(arrays)


class Decoder:
    """Picks each mirror's columns out of its leaves' rows, which need not have them in one order."""

    def __init__(self, layout: Layout, sources: Sources) -> None:
        self._targets: dict[int, list[tuple[int, Callable[[Sequence[Cell]], Row]]]] = {}
        for oid, mirror in layout.mirrors.items():
            for leaf in sources[oid].leaves:
                names = [*(name for name, _ in leaf.relation.columns), LEAF.name]
                pick = picker([names.index(column.name) for column in mirror.columns])
                self._targets.setdefault(leaf.oid, []).append((oid, pick))

    def changes(self, message: bytes) -> Iterator[Change | Truncation]:
        for leaf in changed_relations(message):
            for table, pick in self._targets.get(leaf, ()):
                if message[0] == TRUNCATE:
                    yield Truncation(table, leaf)
                    continue
                old, new = changed_rows(message)
                after = None if new is None else pick([*new, str(leaf)])
                before = pick([*old, str(leaf)]) if old is not None else after if message[0] == UPDATE else None
                yield Change(table, before, after)

    def batches(self, layout: Layout, transactions: Iterable[Transaction]) -> Iterator[Changes | Truncation]:
        """To be applied in order. Each is of bounded size."""
        batch: dict[int, Changes] = {}
        count = size = 0
        for message in (message for transaction in transactions for message in transaction.messages()):
            for change in self.changes(message):
                if isinstance(change, Truncation):
                    if change.table in batch:
                        yield batch.pop(change.table)
                    yield change
                    continue
                if change.table not in batch:
                    batch[change.table] = Changes(layout.mirrors[change.table])
                batch[change.table].add(change.old, change.new)
            count, size = count + 1, size + len(message)
            if count >= _BATCH_CHANGES or size >= _BATCH_BYTES:
                yield from batch.values()
                batch, count, size = {}, 0, 0
        yield from batch.values()


def distinct_texts(cells: Iterable[Cell]) -> list[str]:
    return cast(list[str], list(set(cells) - {None, UNCHANGED}))


def picker(positions: Sequence[int]) -> Callable[[Sequence[Cell]], Row]:
    if len(positions) == 1:
        (only,) = positions
        return lambda cells: (cells[only],)
    return itemgetter(*positions) if positions else lambda _: ()


def filled(row: Row, known: Row) -> Row:
    """A TOASTed value is never NULL, so a NULL in `known` is one that it does not know."""
    return tuple(
        cell if cell is not UNCHANGED or other is None else other for cell, other in zip(row, known, strict=True)
    )
