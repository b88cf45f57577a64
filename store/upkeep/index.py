"""Finding a mirror's rows by some of their columns. What the engine has answered once is kept in memory."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from decimal import Decimal
from functools import partial

from catalog.types import Kind
from rewriter.render import quote_literal
from rewriter.scalars import Stored
from store.copy import Copy
from store.dialect import type_sql
from store.engine import Engine, ResultTooLarge, Session, fetch_rows
from store.mirror import Mirror
from store.upkeep.changes import Row

Key = tuple[Hashable, ...]

_MAX_FETCHED_ROWS = 10_000
_MAX_KEPT_CELLS = 4_000_000  # At 20 to 70 bytes each.
_MAX_KEPT_CHARACTERS = 64 << 20
# Equal values can print apart: 1 and 1.0, 'a' and 'a ', and what DuckDB and PostgreSQL each make of a value.
_CANONICAL: dict[Kind, Callable[[str], Hashable]] = {
    Kind.NUMERIC: lambda text: text if text == "NaN" else Decimal(text),
    Kind.CHAR: lambda text: text.rstrip(" "),
    Kind.BOOLEAN: lambda text: text[0],
}


class Unindexed(Exception):
    """These rows cannot be found, or are too many to hold."""


class Index:
    """Holds rows as the copy stores them. Whoever merges must say which of them have changed."""

    def __init__(self, engine: Engine, mirror: Mirror, columns: tuple[str, ...]) -> None:
        self.rows: dict[Key, tuple[Row, ...]] = {}
        self._during_fetches: dict[int, list[set[Key | None] | None]] = {}  # What each has been overtaken by.
        self._engine, self._table, self._columns = engine, mirror.table.oid, columns
        self._positions = list(map(list(mirror.stored).index, columns))
        self._canonical = [_CANONICAL.get(mirror.stored[name].form.type.kind, str) for name in columns]
        self._max_rows = _MAX_KEPT_CELLS // len(mirror.columns)
        self._size = 0

    def key(self, values: Row) -> Key | None:
        """Of these values of its columns, or of columns that are joined to them. None if one is NULL."""
        key = tuple([text if text is None else each(str(text)) for each, text in zip(self._canonical, values)])  # noqa: B905
        return None if None in key else key

    def values(self, row: Row) -> Row:
        return tuple([row[at] for at in self._positions])

    async def load(self, copy: Copy, wanted: Iterable[Row]) -> None:
        """Afterwards `rows` has the key of each of these values."""
        missing = {key: values for values in wanted if (key := self.key(values)) and key not in self.rows}
        if missing:
            mirror = copy.layout.mirrors[self._table]
            columns = map(mirror.stored.__getitem__, self._columns)
            tests = list(map(_may_be_among, columns, zip(*missing.values(), strict=True)))
            found = await self._fetch(copy, tests, _MAX_FETCHED_ROWS)
            self.rows.update((key, found.get(key, ())) for key in missing)

    async def load_all(self, copy: Copy) -> None:
        """Spares a query for each new fact. Raises Unindexed if the table is too large."""
        found = await self._fetch(copy, [], self._max_rows)
        self.rows |= found

    def forget(self, rows: Iterable[Row] | None) -> None:
        """The keys of these rows, or all of them."""
        keys = None if rows is None else {self.key(self.values(row)) for row in rows}
        for changes in self._during_fetches.values():
            changes.append(keys)
        if keys is None:
            self.rows, self._size = {}, 0
        for key in filter(None, keys or ()):
            self.rows.pop(key, None)

    @property
    def is_full(self) -> bool:
        return len(self.rows) > 2 * self._max_rows or self._size > 2 * _MAX_KEPT_CHARACTERS

    async def _fetch(self, copy: Copy, tests: list[str], max_rows: int) -> dict[Key, tuple[Row, ...]]:
        mirror = copy.layout.mirrors[self._table]
        rows = f"FROM {mirror.name} WHERE {' AND '.join([copy.guard or 'TRUE', *tests])}"
        select = f"SELECT {', '.join(mirror.printed().values())} {rows}"
        changes: list[set[Key | None] | None] = []
        self._during_fetches[id(changes)] = changes
        try:
            found, size = await self._engine.read(partial(self._grouped, select, None if tests else rows, max_rows))
        except ResultTooLarge as error:
            raise Unindexed from error
        finally:
            del self._during_fetches[id(changes)]
        for keys in changes:
            if keys is None or tests:
                raise Unindexed
            for key in filter(None, keys):
                found.pop(key, None)
        self._size += size
        return found

    def _grouped(
        self, select: str, whole: str | None, max_rows: int, session: Session
    ) -> tuple[dict[Key, tuple[Row, ...]], int]:
        if whole and session.execute(f"SELECT count(*) {whole}").fetchall()[0][0] > max_rows:
            raise ResultTooLarge
        rows, size = fetch_rows(session.execute(select), max_rows, _MAX_KEPT_CHARACTERS)
        groups: dict[Key | None, list[Row]] = {}
        shared: dict[str | None, str | None] = {}  # Most of a dimension's values repeat.
        for row in rows:
            groups.setdefault(self.key(self.values(row)), []).append(tuple(map(shared.setdefault, row, row)))
        return {key: tuple(group) for key, group in groups.items() if key}, size


def _may_be_among(column: Stored, texts: Sequence[object]) -> str:
    """True of every row that equals one of these texts, which may be of a wider column. Keys settle the rest."""
    form, kind = column.form, column.form.type.kind
    if kind is Kind.FLOAT or (kind is Kind.NUMERIC and form.as_text):
        raise Unindexed
    if kind is Kind.CHAR:
        return f"rtrim({column.name}, ' ') IN ({', '.join(quote_literal(str(t).rstrip(' ')) for t in set(texts))})"
    zone = "+00" if form.kind is Kind.TIMESTAMPTZ else ""
    values = (f"TRY_CAST({quote_literal(str(text).removesuffix(zone))} AS {type_sql(form)})" for text in set(texts))
    return f"{column.name} IN ({', '.join(values)})"
