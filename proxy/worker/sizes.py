"""The caches' sizes on disk. Measuring walks the engine's metadata, so it is done only for a reader, and seldom."""

import asyncio
import time
from contextlib import suppress
from operator import methodcaller

from store.caches.cache import Cache
from store.engine.errors import EngineError
from store.maintenance.backend import Backend
from store.schema.layout import Layout

_PATIENCE_SECONDS = 0.25
_LEAST_REST_SECONDS, _REST_PER_WORK = 10, 100


class Sizes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._known: dict[str, tuple[int | None, float]] = {}  # By wide table: its size, and until when that holds.
        self._measuring: asyncio.Task[None] | None = None

    def of(self, cache: Cache) -> int | None:
        return self._known.get(cache.version.layout.table, (None, 0))[0] if cache.version else None

    async def freshen(self, caches: list[Cache]) -> None:
        """Measure the caches that are due. If that takes long it goes on in the background, for the next reader."""
        if self._measuring is None or self._measuring.done():
            self._measuring = asyncio.create_task(
                self._measure([each.version.layout for each in caches if each.version])
            )
            await asyncio.wait([self._measuring], timeout=_PATIENCE_SECONDS)

    async def _measure(self, layouts: list[Layout]) -> None:
        self._known = {each.table: self._known.get(each.table, (None, 0)) for each in layouts}
        for layout in layouts:
            size, until = self._known[layout.table]
            if (started := time.monotonic()) >= until:
                with suppress(EngineError):  # One of its tables was replaced meanwhile.
                    size = await self._backend.read(methodcaller("bytes_used", layout.held_tables))
                rest = max(_REST_PER_WORK * (time.monotonic() - started), _LEAST_REST_SECONDS)
                self._known[layout.table] = size, time.monotonic() + rest
