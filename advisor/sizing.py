"""Estimating how large a roll-up of a cache would be. Calls block."""

import math
from contextlib import suppress

import pyarrow

from advisor.design.demands import EXACT, Key
from rewriter.physical import calendar
from rewriter.physical.nodes import Inexact
from store.engine.sessions import registered
from store.schema.backend_session import BackendSession
from store.schema.layout import Layout
from store.schema.mirror import select_list

_SAMPLE_ROWS = 100_000


class GroupCounter:
    """Estimates group counts from a sample, which is drawn when first needed. `known` keeps them for later ones."""

    def __init__(self, txn: BackendSession, layout: Layout, keys: set[Key], known: dict[frozenset[Key], float]) -> None:
        self._txn, self._layout, self._known = txn, layout, known
        self._names = {key: f"k{number}" for number, key in enumerate(keys)}
        self._sample: pyarrow.Table | None = None

    def __call__(self, keys: frozenset[Key]) -> float:
        if keys not in self._known:
            self._known[keys] = self._estimate(keys) if keys else 1
        return self._known[keys]

    def _estimate(self, keys: frozenset[Key]) -> float:
        """Chao's estimate of the groups that the sample lacks, and of those, the share that the table's rows reach."""
        self._sample = self._draw() if self._sample is None else self._sample
        names = [self._names[key] for key in keys]
        with registered(self._txn.session, {"drawn": self._sample.select(names)}):
            ((seen, once, twice),) = self._txn.session.execute(
                "SELECT count(*), count(*) FILTER (n = 1), count(*) FILTER (n = 2) "
                f"FROM (SELECT count(*) AS n FROM drawn GROUP BY {', '.join(names)})"
            ).fetchall()
        unseen, drawn = once * (once - 1) / (2 * (twice + 1)), self._sample.num_rows
        rest = max(self._layout.rows - drawn, 0)
        return float(max(seen, 1) + (unseen and -unseen * math.expm1(-rest * once / (drawn * unseen))))

    def _draw(self) -> pyarrow.Table:
        layout, columns = self._layout, select_list({name: self._sql(key) for key, name in self._names.items()})
        is_drawn = layout.dialect.sample_sql(max(layout.rows // _SAMPLE_ROWS, 1))
        with self._txn.pulled(f"SELECT {columns} FROM {layout.table} WHERE {is_drawn}") as relation:
            hashes = select_list({name: f"hash({name})" for name in self._names.values()})
            return pyarrow.table(self._txn.session.sql(f"SELECT {hashes} FROM {relation}"))

    def _sql(self, key: Key) -> str:
        if (value := self._layout.wide.value(key.column)) is None:
            return "0"
        with suppress(Inexact):  # An infinite time has no bucket, and the roll-up would keep each time.
            value = value if key.grain == EXACT else calendar.Moment.of(value).whole(key.grain)
        return self._layout.dialect.key_sql(value)
