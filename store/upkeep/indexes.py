"""The indexes of one follower. Those of dimensions outlive merges, and so spare its deltas most queries."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from store.copy import Copy
from store.engine import Engine, EngineError
from store.replication.spool import Transaction
from store.upkeep.delta import Delta
from store.upkeep.index import Index, Unindexed

_WARM_UP_REST_SECONDS = 30


class Indexes:
    def __init__(self, engine: Engine, copy: Copy) -> None:
        self._engine, self._mirrors, self._fact = engine, copy.layout.mirrors, copy.layout.mirror(0).table.oid
        self._indexes: dict[tuple[int, tuple[str, ...]], Index] = {}
        roles = (role for role in copy.layout.shape.roles if role.table.oid != self._fact)
        self._of_links = {self.get(role.table.oid, tuple(own.name for _, own in role.link)) for role in roles}
        self._cold = set(self._of_links)
        self._warming: asyncio.Task[None] | None = None
        self._rest_until = 0.0

    def get(self, table: int, columns: tuple[str, ...]) -> Index:
        if (table, columns) not in self._indexes:
            self._indexes[table, columns] = Index(self._engine, self._mirrors[table], columns)
        return self._indexes[table, columns]

    def warm_up(self, copy: Copy) -> None:
        """Load in the background each dimension that is small enough."""
        if self._cold and time.monotonic() >= self._rest_until:
            self._rest_until = time.monotonic() + _WARM_UP_REST_SECONDS
            self._warming = asyncio.create_task(self._load_all(copy))

    def forget(self, delta: Delta, merged: Sequence[Transaction]) -> None:
        """What these transactions changed. The delta knows which rows, if it got that far."""
        is_known = set(merged) <= set(delta.backlog[: delta.taken])
        leaves = {relation.oid for transaction in merged for relation in transaction.relations}
        for (table, _), index in self._indexes.items():
            is_changed = not leaves.isdisjoint(self._mirrors[table].table.members)
            if index.is_full or index not in self._of_links or (is_changed and not is_known):
                index.forget(None)
                self._cold |= self._of_links & {index}
            elif is_changed:
                index.forget(delta.tables[table].touched)

    def stop(self) -> None:
        if self._warming:
            self._warming.cancel()

    async def _load_all(self, copy: Copy) -> None:
        for index in list(self._cold):
            generation = index.generation
            with suppress(EngineError):  # A merge has overtaken the copy.
                with suppress(Unindexed):
                    await index.load_all(copy)
                if generation == index.generation:
                    self._cold.discard(index)
