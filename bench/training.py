"""Lets the advisor learn a workload the way it would in service: from statements in the default mode, and no hint."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from bench.literals import Draws
from bench.output.progress import log
from bench.peers import Postgres, Sessions, show, timed
from bench.server.testbed import Testbed

MIN_ROUNDS, MAX_ROUNDS = 3, 8
_POLL_SECONDS = 1
_MAX_POLLS = 3600  # After any one round.


@dataclass
class Training:
    rounds: int = 0
    seconds: float = 0  # Of the rounds and the waits between them.
    waited: float = 0
    first_seconds: list[float] = field(default_factory=list)  # Of each query, in round one.
    is_settled: bool = False  # The last round brought no new advice.
    failures: list[str] = field(default_factory=list)


def train(testbed: Testbed, draws: Sequence[Draws]) -> Training:
    training, started = Training(), time.perf_counter()
    with Sessions(testbed.process.url(), testbed.settings) as proxy:
        for number in range(MAX_ROUNDS):
            log(f"training, round {number + 1}")
            before = design(testbed.proxy)
            queries = [one.training[number] for one in draws]
            seconds = [timed(proxy.of(query), query.sql, query.params).seconds for query in queries]
            training.rounds += 1
            training.first_seconds = training.first_seconds or seconds

            ended = time.perf_counter()
            was_advised = wait_for_advisor(testbed.proxy, training.failures)
            training.waited += time.perf_counter() - ended
            # Advice that was followed before the round ended shows only in the caches.
            training.is_settled = not was_advised and design(testbed.proxy) == before
            if training.failures or (training.is_settled and training.rounds >= MIN_ROUNDS):
                break
    training.seconds = time.perf_counter() - started
    return training


def design(proxy: Postgres) -> set[tuple[object, ...]]:
    """Changes whenever a cache is made, dropped or rebuilt, or gains or loses a roll-up."""
    return {(cache["name"], cache["built_at"], cache["detail"]) for cache in show(proxy, "CACHES")}


def wait_for_advisor(proxy: Postgres, failures: list[str]) -> bool:
    """Return whether it had anything to do."""
    seen: set[object] = set()
    polls = count()
    while advice := show(proxy, "CACHE ADVICE"):
        for row in advice:
            if row["statement"] not in seen:
                seen.add(row["statement"])
                log(f"  {row['statement']}")
        if next(polls) == _MAX_POLLS:
            failures.append(f"the advisor was still busy {_MAX_POLLS * _POLL_SECONDS} s after a round")
            break
        time.sleep(_POLL_SECONDS)
    return bool(seen)
