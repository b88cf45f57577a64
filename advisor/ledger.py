"""What the advisor keeps track of for each cache: its size, when it and its roll-ups were used, how often it merges."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import methodcaller

from advisor.design.demands import Key
from store.caches.cache import Cache
from store.maintenance.backend import Backend
from store.schema.version import CacheVersion

_LEAST_WATCH_SECONDS = 30
_DRIFT = 0.1  # A cache is measured again once its row count has moved by this share.


@dataclass(slots=True, eq=False)
class Account:
    """The measurements of one build of a cache."""

    table: str
    opened_at: float
    first_number: int
    rows: int = -1  # The row count when the next two were measured.
    size: int = 0  # In bytes, without the roll-ups.
    added: set[str] = field(default_factory=set)  # The roll-ups that were advised for it.
    groups: dict[frozenset[Key], float] = field(default_factory=dict)

    def merges_per_second(self, version: CacheVersion) -> float:
        merges = (version.number or 0) - self.first_number
        return merges / max(time.monotonic() - self.opened_at, _LEAST_WATCH_SECONDS)


class Ledger:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._accounts: dict[Cache, Account] = {}
        self._used: dict[tuple[Cache, str | None], tuple[int, float]] = {}  # Its hits, and since when it has had them.
        self._updated_at = time.monotonic()
        self._idle_before: dict[tuple[str, str | None], float] = {}  # Until the last restart.

    def resume(self, idle: Iterable[tuple[str, str | None, float]], most_seconds: float) -> None:
        self._idle_before = {(cache, rollup): min(seconds, most_seconds) for cache, rollup, seconds in idle}

    def idle(self) -> list[tuple[str, str | None, float]]:
        """Each cache and roll-up, with the seconds since it was used."""
        return [(cache.definition.name, rollup, self.idle_seconds(cache, rollup)) for cache, rollup in self._used]

    def update(self, caches: list[Cache]) -> None:
        now, hits = time.monotonic(), dict[tuple[Cache, str | None], int]()
        for cache in caches:
            hits |= {(cache, None): cache.hits} | {(cache, n): cache.rollup_hits[n] for n in cache.definition.rollups}
        # A cache that is being built cannot be used, so that time does not count as idle.
        building, passed = {each for each in caches if not (each.version or each.problem)}, now - self._updated_at
        old = {key: (n, since + passed * (key[0] in building)) for key, (n, since) in self._used.items()}
        before = ((key, self._idle_before.get((key[0].definition.name, key[1]))) for key in hits)
        old |= {key: (0, now - seconds) for key, seconds in before if seconds}
        self._updated_at, self._idle_before = now, {}
        self._used = {key: old[key] if key in old and old[key][0] == n else (n, now) for key, n in hits.items()}
        self._accounts = {cache: account for cache, account in self._accounts.items() if cache in caches}

    def idle_seconds(self, cache: Cache, rollup: str | None = None) -> float:
        used = self._used.get((cache, rollup))
        return self._updated_at - used[1] if used else 0

    def size(self, cache: Cache) -> int:
        return self._accounts[cache].size if cache in self._accounts else 0

    async def account(self, cache: Cache, version: CacheVersion) -> Account:
        layout, account = version.layout, self._accounts.get(cache)
        if account is None or account.table != layout.table:
            account = self._accounts[cache] = Account(layout.table, time.monotonic(), version.number or 0)
        if abs(version.rows - account.rows) > _DRIFT * account.rows:
            tables = [layout.table, *(mirror.name for mirror in layout.mirrors.values())]
            account.size = await self._backend.read(methodcaller("bytes_used", tables))
            account.rows, account.groups = version.rows, {}
        return account
