"""The embedded engine's jobs: how many may wait, what a finished one holds, and reopening the file beside them."""

import asyncio
import gc
import threading
import weakref
from contextlib import closing

import pytest

from store.engine import Engine, EngineBusy, EngineError, count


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


def _has_scratch_table(session):
    return count(session, "SELECT count(*) FROM duckdb_tables() WHERE table_name = 'scratch'")


def test_reopening_keeps_what_is_stored(tmp_path):
    async def main():
        with closing(Engine(tmp_path, 1 << 28)) as engine:
            await engine.execute("CREATE TABLE t AS FROM range(100); CREATE TABLE memory.scratch (n int)")
            await engine.reopen()
            assert await engine.execute("SELECT count(*) FROM t") == [(100,)]
            assert not await engine.read(_has_scratch_table)

    asyncio.run(main())


def test_it_is_not_reopened_under_a_job(tmp_path):
    gate = threading.Event()

    def work(session):
        assert gate.wait(60)
        return _has_scratch_table(session)

    async def main():
        with closing(Engine(tmp_path, 1 << 28)) as engine:
            await engine.execute("CREATE TABLE memory.scratch (n int)")
            job = engine.readers.admit(engine.connection, work)
            try:
                assert job.started.wait(60)
                await engine.reopen()
            finally:
                gate.set()
            assert await job.result()

    asyncio.run(main())


def test_a_file_that_does_not_open_again_is_reported_lost(tmp_path):
    async def main():
        with closing(Engine(tmp_path, 1 << 28)) as engine:
            engine.on_data_lost = (lost := asyncio.Event()).set
            await engine.execute("CREATE TABLE t AS FROM range(100)")
            await engine.checkpoint()
            next(tmp_path.glob("*/store.duckdb")).write_bytes(b"\xff" * 20_000)
            with pytest.raises(EngineError):
                await engine.reopen()
            assert lost.is_set()
            assert await engine.execute("SELECT table_name FROM duckdb_tables()") == [("manifests",)]

    asyncio.run(main())
