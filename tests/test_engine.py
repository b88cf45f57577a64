"""The embedded engine's jobs: how many may wait, what one holds, reopening the file, and what an error costs."""

import asyncio
import gc
import os
import resource
import threading
import weakref
from contextlib import asynccontextmanager, closing

import duckdb
import pytest

from store.engine.database import Engine
from store.engine.errors import EngineBusy, EngineError
from store.engine.sessions import count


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


@asynccontextmanager
async def stocked(directory):
    """An engine with a table `t` in its file, and none of it in memory. `losses` counts the reports of lost data."""
    with closing(Engine(directory, 1 << 28)) as engine:
        engine.losses = []
        engine.on_data_lost = lambda: engine.losses.append(True)
        await engine.execute("CREATE TABLE t AS SELECT range AS n, md5(range::text) AS s FROM range(100000)")
        await engine.checkpoint()
        await engine.reopen()
        yield engine


async def assert_starts_afresh(engine):
    assert len(engine.losses) == 1
    assert await engine.execute("SELECT table_name FROM duckdb_tables()") == [("manifests",)]


async def assert_keeps_its_data(engine):
    assert not engine.losses
    await engine.execute("INSERT INTO t VALUES (-1, '')")
    assert await engine.execute("SELECT count(*), min(n) FROM t") == [(100_001, -1)]


def _running(sql):
    return lambda session: session.execute(sql).fetchall()


def _fail_an_assertion(session):
    """No statement is known to fail one of DuckDB's assertions. This is what it raises when one fails in planning."""
    session.execute("DELETE FROM t")
    raise duckdb.InternalException("INTERNAL Error: Failed to bind column reference")


@pytest.mark.parametrize(
    ("work", "kind"),
    [
        (
            _running("SELECT json_deserialize_sql(replace(json_serialize_sql('FROM t'), 'BASE_TABLE', 'INVALID'))"),
            duckdb.SerializationException,
        ),
        (_fail_an_assertion, duckdb.InternalException),
        (_running("SELECT error('Corrupt database file: has been invalidated')"), duckdb.InvalidInputException),
        (_running("SELECT repeat(s, 1000) AS long, list(s) FROM t GROUP BY 1"), duckdb.OutOfMemoryException),
    ],
    ids=["serialization", "internal", "a value that reads like damage", "out of memory"],
)
async def test_the_error_of_one_job_costs_only_that_job(tmp_path, work, kind):
    async with stocked(tmp_path) as engine:
        with pytest.raises(EngineError) as raised:
            await engine.keep(work)
        assert isinstance(raised.value.__cause__, kind)
        await assert_keeps_its_data(engine)


@pytest.mark.parametrize("is_cut_short", [False, True], ids=["overwritten", "cut short"])
async def test_a_damaged_file_is_given_up(tmp_path, is_cut_short):
    async with stocked(tmp_path) as engine:
        with next(tmp_path.glob("*/store.duckdb")).open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.truncate(size // 4)
            if not is_cut_short:
                file.truncate(size)
        with pytest.raises(EngineError):
            await engine.execute("SELECT max(s), sum(n) FROM t")
        await assert_starts_afresh(engine)


async def fail_on_a_full_disk(engine, sql):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        with pytest.raises(EngineError, match="too large"):
            await engine.execute(sql)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


async def test_a_write_that_finds_the_disk_full_costs_only_that_write(tmp_path):
    async with stocked(tmp_path) as engine:
        await fail_on_a_full_disk(engine, "INSERT INTO t FROM t LIMIT 10")
        await assert_keeps_its_data(engine)


async def test_a_file_that_duckdb_refuses_after_a_failed_checkpoint_is_given_up(tmp_path):
    async with stocked(tmp_path) as engine:
        await engine.execute("INSERT INTO t FROM t LIMIT 10")
        await fail_on_a_full_disk(engine, "CHECKPOINT store")
        await assert_starts_afresh(engine)
