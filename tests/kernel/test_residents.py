"""Which version a resident serves, and how residents share the engine's memory. The versions here are stand-ins."""

import asyncio
from contextlib import closing
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest

from rewriter.matching.cache_schema import Rollup
from rewriter.physical.nodes import BOOLEAN, COUNT, EngineQuery, Measure, Op, Operation, Stored, Value
from store.engine.database import Engine
from store.maintenance import residents as module
from store.maintenance.residents import Residents

ROWS = 250_000  # They take 2.3 MB.
A, B, N = Stored("a", COUNT, distinct=500), Stored("b", COUNT, distinct=500), Stored("n", COUNT)
ROLLUPS = {name: Rollup(name, {A: A, B: B}, {N: N}, ROWS, 10**38) for name in (f"w_{n}" for n in range(4))}


@dataclass(frozen=True)
class Wide:
    rollups: tuple = tuple(ROLLUPS.values())


@dataclass(frozen=True)
class Version:
    number: int = 1
    groups: dict = field(default_factory=lambda: dict.fromkeys(ROLLUPS, ROWS))
    wide, guard, layout = Wide(), None, SimpleNamespace(table="w")


@pytest.fixture
async def engine(tmp_path):
    with closing(Engine(tmp_path, (192 + 22) << 20)) as engine:
        await engine.execute(f"CREATE TABLE t AS SELECT range // 500 a, range % 500 b, 1 n FROM range({ROWS})")
        await engine.execute(";".join(f"CREATE VIEW {name} AS FROM t" for name in ROLLUPS))
        yield engine


async def total(residents, version, table="w_0", key=A):
    """What the kernel answers, if it does, once the work that this asks for is done."""
    test = Operation(Op.EQUAL, (key, Value(7, COUNT)), BOOLEAN)
    query = EngineQuery(table, (Measure(Op.TOTAL, (N,), None, COUNT),), (test,))
    residents.fetch(version, query, 1, ())
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(tasks)
    job = residents.fetch(version, query, 1, ())
    return job and int((await job.result())[0][0])


async def noted(engine, residents):
    """The journal of a merge that adds ten to one group."""

    def note(session):
        session.execute(
            "CREATE TEMP TABLE touched AS SELECT 7 a, 0 b; CREATE TEMP TABLE regrouped AS SELECT *, 11 n FROM touched"
        )
        journal.note_staged(ROLLUPS["w_0"], session)

    journal = residents.journal()
    await engine.keep(note)
    return journal


async def test_a_merge_during_a_load_is_applied_after_it(engine):
    residents, first, second = Residents(engine), Version(1), Version(2)
    residents.fetch(first, EngineQuery("w_0", (N,), (Operation(Op.IS_NULL, (A,), BOOLEAN),)), 1, ())
    residents.follow(await noted(engine, residents), second)
    assert await total(residents, second) == 510
    assert await total(residents, first) is None


async def test_one_that_misses_a_merge_is_loaded_again(engine, monkeypatch):
    monkeypatch.setattr(module, "_REST_PER_LOAD", 0)
    residents = Residents(engine)
    assert await total(residents, Version(1)) == 500
    residents.follow(await noted(engine, residents), Version(3))
    assert await total(residents, Version(3)) == 500
    await engine.execute("UPDATE t SET n = 2 WHERE a = 7")
    residents.follow(residents.journal(), Version(4))
    assert await total(residents, Version(4)) == 1000


async def test_duckdb_gets_the_memory_that_they_leave(engine):
    async def limit():
        return await engine.execute("SELECT current_setting('memory_limit')")

    residents = Residents(engine)
    assert await total(residents, Version(), key=A) == await total(residents, Version(), key=B) == 500
    assert await limit() == [("210.0 MiB",)]  # One copy for each order.
    await engine.reopen()
    assert await limit() == [("210.0 MiB",)]
    residents.drop(lambda _: True)
    assert await total(residents, replace(Version(), groups={"w_0": 100 * ROWS})) is None
    assert await limit() == [("214.0 MiB",)]


async def test_only_an_idle_one_makes_way(engine, monkeypatch):
    monkeypatch.setattr(module, "_REST_PER_LOAD", 0)
    residents, version = Residents(engine), Version(groups=dict.fromkeys(ROLLUPS, 1))
    monkeypatch.setattr(residents, "_room", 10 << 20)
    assert [await total(residents, version, table) for table in ("w_0", "w_1", "w_2")] == [500] * 3
    assert await total(residents, version, "w_0") is None  # It was pushed out, and the others are in use.
    monkeypatch.setattr(module, "_IN_USE_SECONDS", 0)
    assert await total(residents, version, "w_0") == 500
