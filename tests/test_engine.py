"""The embedded engine's jobs: how many may wait, and what a finished one holds."""

import asyncio
import gc
import threading
import weakref
from contextlib import closing

import pytest

from store.engine import Engine, EngineBusy, count


class Result:
    pass


def test_a_result_is_freed_without_the_collector(tmp_path):
    async def main():
        with closing(Engine(tmp_path, 1 << 28)) as engine:
            return weakref.ref(await engine.read(lambda _: Result()))

    gc.disable()
    try:
        assert asyncio.run(main())() is None
    finally:
        gc.enable()


def test_only_so_many_statements_wait(tmp_path):
    gate = threading.Event()

    def work(session):
        assert gate.wait(60)
        return count(session, "SELECT 1")

    async def main():
        with closing(Engine(tmp_path, 1 << 28)) as engine:
            jobs = [engine.readers.admit(engine.connection, work) for _ in range(8 + 256)]
            try:
                with pytest.raises(EngineBusy):
                    engine.readers.admit(engine.connection, work)
                assert not engine.readers.has_idle_thread
            finally:
                gate.set()
            assert await asyncio.gather(*(job.result() for job in jobs)) == [1] * len(jobs)
            assert engine.readers.has_idle_thread
            assert await engine.readers.admit(engine.connection, work).result() == 1

    asyncio.run(main())
