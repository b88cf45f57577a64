"""Throughput: several clients at once, each asking without a pause and with newly drawn literals."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

from bench.output import report
from bench.output.progress import log
from bench.output.report import Outcome
from bench.peers import configure, connect, show
from bench.server.testbed import Testbed
from bench.workload import Query, Row

CLIENTS = 16

_SECONDS = 10
_MIN_RATE = 600
_COMPARED = 4  # Answers of each client. PostgreSQL would need a quarter of an hour for all of them.


def measure_crowd(testbed: Testbed, seed: int) -> Outcome:
    log(f"{CLIENTS} clients for {_SECONDS} s")
    hits, started = _hits(testbed), time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        randoms = [Random(f"{seed} {number}") for number in range(CLIENTS)]
        answered = list(pool.map(partial(_ask_until, testbed, started + _SECONDS), randoms))
    seconds, count, hits = time.monotonic() - started, sum(map(len, answered)), _hits(testbed) - hits

    sample = [each for own in answered for each in Random(seed).sample(own, min(_COMPARED, len(own)))]
    failures = [
        f"{query.name} got a different answer from pgwide than from PostgreSQL"
        for query, rows in sample
        if not query.same_answer(testbed.postgres.execute(query.sql).fetchall(), rows)
    ]
    if (rate := count / seconds) < _MIN_RATE:
        failures.append(f"{rate:,.0f} answers a second, below {_MIN_RATE}")
    facts = {
        "Answers": f"{count:,} in {seconds:.1f} s, {rate:,.0f} a second",
        "From a cache": f"{hits / count:.1%}",
        "Compared with PostgreSQL's": f"{len(sample)}, drawn at random",
    }
    title = f"## {CLIENTS} clients at once"
    return Outcome("\n\n".join([title, f"On the {testbed.workload.title}.", report.notes(facts)]), failures)


def _ask_until(testbed: Testbed, deadline: float, random: Random) -> list[tuple[Query, list[Row]]]:
    answered = []
    with connect(testbed.process.url()) as connection:
        configure(connection, testbed.settings)
        while time.monotonic() < deadline:
            query = random.choice(testbed.workload.templates).draw(random)
            answered.append((query, connection.execute(query.sql).fetchall()))
    return answered


def _hits(testbed: Testbed) -> int:
    return sum(int(str(cache["hits"])) for cache in show(testbed.proxy, "CACHES"))
