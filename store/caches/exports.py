"""Keeping the file of each cache that is USING parquet close behind the cache's current version.

The `run` task and the commands that build or drop a cache share one lock, so one file changes at a time.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from pgwire.errors import PgError, SqlState
from store.caches.cache import Cache
from store.engine.errors import EngineError
from store.engine.jobs import in_transaction
from store.maintenance.backend import Backend
from store.materialize.parquet import column_names, delete_file, file_of, write_file
from store.schema.version import CacheVersion

log = logging.getLogger(__name__)

_LOOK_SECONDS, _OVERTAKEN_SECONDS = 0.5, 0.02
_REST_PER_WRITE = 10  # Rest this many times as long as the last write took.
_RETRY_SECONDS = 30


class Exports:
    def __init__(self, backend: Backend, directory: Path, caches: Mapping[str, Cache]) -> None:
        self._backend, self._directory, self._caches = backend, directory, caches
        self._written: dict[str, CacheVersion] = {}
        self.problems: dict[str, PgError] = {}  # Why a cache has no file.
        self._rest_until: dict[str, float] = {}
        self._lock = asyncio.Lock()

    def file_of(self, name: str) -> Path:
        return file_of(self._directory, name)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            for name, cache in list(self._caches.items()):
                if time.monotonic() >= self._rest_until.get(name, 0):
                    try:
                        await self.write(cache)
                    except (EngineError, PgError) as error:
                        log.warning('could not write the Parquet file of cache "%s": %s', name, error)
                        self._rest_until[name] = time.monotonic() + _RETRY_SECONDS

    async def write(self, cache: Cache) -> None:
        """Write the cache's Parquet file, unless it already holds the current version."""
        while cache.definition.using and not await self._attempt(cache):
            await asyncio.sleep(_OVERTAKEN_SECONDS)

    async def _attempt(self, cache: Cache) -> bool:
        """Try once to write the file. Returns False if a merge overtook the version first."""
        name = cache.definition.name
        async with self._lock:
            if (version := cache.version) is None or self._written.get(name) is version:
                return True
            if problem := _problem(version):
                delete_file(self._directory, name)
                self._written[name], self.problems[name] = version, problem
                raise problem
            started = time.monotonic()
            try:
                await self._backend.load(in_transaction(partial(write_file, version, self.file_of(name))))
            except EngineError as error:
                if cache.version is version and not version.is_overtaken(error):
                    raise
                return False
            self._written[name] = version
            self.problems.pop(name, None)
            self._rest_until[name] = time.monotonic() + _REST_PER_WRITE * (time.monotonic() - started)
            return True

    async def delete(self, name: str) -> None:
        async with self._lock:
            self._written.pop(name, None)
            self.problems.pop(name, None)
            self._rest_until.pop(name, None)
            delete_file(self._directory, name)


def _problem(version: CacheVersion) -> PgError | None:
    layout = version.layout
    if column_names(layout) != version.file_columns:
        detail = "A new value, such as NaN or a very distant date, leaves a column to PostgreSQL alone."
        hint = "Remove that value and REFRESH CACHE."
    elif layout.schema.holds_more or None in layout.conditions:
        detail = (
            "The file would have rows that the select leaves out: it has HAVING, a FULL JOIN, more than a key in "
            "an outer join, or a condition that only PostgreSQL can evaluate."
        )
        hint = "Leave out USING parquet, or that part of the select."
    else:
        return None
    return PgError(
        SqlState.FEATURE_NOT_SUPPORTED, f'cannot keep cache "{layout.name}" as Parquet', detail=detail, hint=hint
    )
