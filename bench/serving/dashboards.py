"""Many clients asking without a pause, for long enough to show a leak."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random
from statistics import median, quantiles

import psycopg

from bench.output import report
from bench.output.progress import log
from bench.output.report import Outcome
from bench.peers import is_cached
from bench.server.testbed import Testbed
from bench.serving.memory import resident_bytes
from bench.workload import Query, Row

CLIENTS = 64

_MAX_GROWTH = 0.05
_MIN_CACHE_SHARE = 0.95  # Below it, the load was not the one that the goals are for.
_QUANTITIES = range(1, 51)  # Times 13 queries, more statements than the proxy remembers.
_QUERIES_A_SESSION = 50
_PHASES, _SAMPLES_A_PHASE = 5, 60
_HANG_SECONDS = 60

_Tile = tuple[Query, list[Row]]  # With PostgreSQL's answer.


@dataclass
class _Tally:
    seconds: list[float] = field(default_factory=list)
    routes: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    sessions: int = 0


def run_dashboards(testbed: Testbed, seconds: float) -> Outcome:
    """Memory is flat if its median in the last fifth of the run is at most 5% above that in the second."""
    log("asking PostgreSQL for the dashboards' answers")
    tiles = [(query, testbed.postgres.execute(query.sql).fetchall()) for query in _variants(testbed)]
    log(f"{CLIENTS} clients for {seconds:g} s")
    tally, started = _Tally(), time.monotonic()
    phases = asyncio.run(_load(testbed, tiles, seconds, tally))
    elapsed, answers = time.monotonic() - started, len(tally.seconds)
    if answers < CLIENTS:
        return Outcome("", [f"only {answers} queries were answered", *tally.errors])
    growth = phases[-1] / phases[1] - 1
    cache_share = sum(count for route, count in tally.routes.items() if is_cached(route)) / answers

    failures = [f"{count} times: {error}" for error, count in tally.errors.most_common()]
    if growth > _MAX_GROWTH:
        failures.append(f"the proxy's memory grew by {growth:.1%}, above {_MAX_GROWTH:.0%}")
    if cache_share < _MIN_CACHE_SHARE:
        failures.append(f"{cache_share:.1%} of the answers came from the cache, below {_MIN_CACHE_SHARE:.0%}")
    percentiles = quantiles(tally.seconds, n=100, method="inclusive")
    facts = {
        "Answers": f"{answers:,} in {tally.sessions:,} sessions, {answers / elapsed:,.0f} a second",
        "Routes": ", ".join(f"`{route}` {count:,}" for route, count in tally.routes.most_common()),
        "Errors, wrong answers included": str(tally.errors.total()),
        "Milliseconds": f"median {percentiles[49] * 1000:,.0f}, 99th percentile {percentiles[98] * 1000:,.0f}",
        "The proxy's memory in each fifth": f"{', '.join(f'{size / 1e6:.1f}' for size in phases)} MB",
        "From the second fifth to the last": f"{growth:+.1%}",
    }
    title = f"## {CLIENTS} dashboard clients for {seconds:g} s"
    return Outcome("\n\n".join([title, f"On the {testbed.workload.title}.", report.notes(facts)]), failures)


def _variants(testbed: Testbed) -> list[Query]:
    return [
        replace(query, sql=query.sql.replace("WHERE", f"WHERE lo_quantity <= {quantity} AND", 1))
        for query in testbed.workload.queries
        for quantity in _QUANTITIES
    ]


async def _load(testbed: Testbed, tiles: list[_Tile], seconds: float, tally: _Tally) -> list[float]:
    """The median of the proxy's memory in each phase."""
    deadline = time.monotonic() + seconds
    async with asyncio.TaskGroup() as group:
        for number in range(CLIENTS):
            group.create_task(_client(testbed.process.url(), tiles, Random(number), deadline, tally))
        samples = []
        for left in reversed(range(count := _PHASES * _SAMPLES_A_PHASE)):
            await asyncio.sleep(deadline - seconds * left / count - time.monotonic())
            if not testbed.process.is_running:
                break
            samples.append(resident_bytes(testbed.process))
    if not testbed.process.is_running:
        raise testbed.process.failure("the proxy exited")
    return [median(samples[at : at + _SAMPLES_A_PHASE]) for at in range(0, count, _SAMPLES_A_PHASE)]


async def _client(url: str, tiles: list[_Tile], random: Random, deadline: float, tally: _Tally) -> None:
    while time.monotonic() < deadline:
        try:
            connection = await psycopg.AsyncConnection.connect(
                url, autocommit=True, prepare_threshold=None, options="-c pgwide.mode=force"
            )
            async with connection:
                tally.sessions += 1
                for tile in random.choices(tiles, k=_QUERIES_A_SESSION):
                    if time.monotonic() < deadline:
                        await asyncio.wait_for(_ask(connection, tile, random, tally), _HANG_SECONDS)
        except (psycopg.Error, TimeoutError) as error:
            tally.errors[repr(error)] += 1
            await asyncio.sleep(1)


async def _ask(connection: psycopg.AsyncConnection[Row], tile: _Tile, random: Random, tally: _Tally) -> None:
    """No two texts are the same, as with the tools that put a job's id in a comment."""
    (query, expected), started = tile, time.perf_counter()
    rows = await (await connection.execute(f"/* job {random.getrandbits(64)} */ {query.sql}")).fetchall()
    seconds = time.perf_counter() - started
    [(route,)] = await (await connection.execute("SHOW pgwide.last_route")).fetchall()
    tally.seconds.append(seconds)
    tally.routes[str(route)] += 1
    if not query.same_answer(expected, rows):
        tally.errors[f"{query.name} got a different answer from pgwide than from PostgreSQL"] += 1
