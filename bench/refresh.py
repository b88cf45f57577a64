"""A whole dashboard, refreshed again and again through a proxy that starts with `--auto` and no cache.

A refresh takes the sum of its statements' times, so the slowest decide, and so does every run while the proxy learns.
"""

import time
from collections.abc import Sequence
from statistics import mean, median

from bench.literals import Draws
from bench.measure import Measurement
from bench.output import machine, report
from bench.output.progress import log
from bench.output.report import Outcome
from bench.peers import Sessions, is_cached, last_route, timed
from bench.server.testbed import Source, Testbed, set_up
from bench.training import wait_for_advisor

_ROUNDS, _SETTLED_ROUNDS = 8, 3
_ALLOWANCE_SECONDS = 0.05  # Added to PostgreSQL's time, so that a quick statement's noise is no regret.
_MIN_GAIN, _MAX_REGRET, _MAX_THIRD_OVER_LAST = 10, 1.5, 2


def measure_refreshes(source: Source, pause: float, seed: int) -> Outcome:
    draws = [Draws.of(template, seed, rounds=0, runs=_ROUNDS) for template in source.workload.templates]
    measurements, failures = [Measurement(one.timed[0].name) for one in draws], list[str]()
    with set_up(source, auto=True) as testbed:
        pauses = _refresh(testbed, draws, measurements, pause, failures)

    alone, through = (
        [sum(each) for each in zip(*(getattr(one, peer) for one in measurements), strict=True)]
        for peer in ("postgres", "proxy")
    )
    gain = mean(alone[-_SETTLED_ROUNDS:]) / mean(through[-_SETTLED_ROUNDS:])
    served = sum(map(_served_seconds, measurements)) / mean(alone[-_SETTLED_ROUNDS:])
    worst, third = max(measurements, key=_regret), through[2] / through[-1]
    failures += [f"{one.name} got a different answer from pgwide" for one in measurements if one.wrong]
    if gain < _MIN_GAIN:
        failures.append(f"the gain is {gain:.1f}, below {_MIN_GAIN}")
    if _regret(worst) > _MAX_REGRET:
        failures.append(f"the regret of {worst.name} is {_regret(worst):.2f}, above {_MAX_REGRET}")
    if third > _MAX_THIRD_OVER_LAST:
        failures.append(f"the third refresh took {third:.1f} times as long as the last, above {_MAX_THIRD_OVER_LAST}")

    rows = [
        (str(number + 1), f"{alone[number] * 1000:,.0f}", f"{through[number] * 1000:,.0f}", f"{pauses[number]:.0f}")
        for number in range(_ROUNDS)
    ]
    facts = {
        "Gain": f"{gain:.1f}: PostgreSQL's time for a refresh over pgwide's, in the last {_SETTLED_ROUNDS}",
        "Served": f"{served:.1%} of PostgreSQL's time in those was for statements that a cache answered",
        "Regret": f"{_regret(worst):.2f}, by {worst.name}: the worst single run in any refresh, over PostgreSQL's "
        f"median for that statement plus {_ALLOWANCE_SECONDS * 1000:.0f} ms",
        "Machine": machine.describe(),
    }
    title = f"{source.workload.title}, refreshed with --auto"
    table = report.table(("Refresh", "PostgreSQL, ms", "pgwide, ms", "Pause before, s"), rows)
    figures = {"gain": gain, "served": served, "regret": _regret(worst), "third over last": third}
    return Outcome(
        f"## {title}\n\n{table}\n\n{report.notes(facts)}",
        failures,
        {"title": title, **{name: round(value, 3) for name, value in figures.items()}},
    )


def _refresh(
    testbed: Testbed, draws: Sequence[Draws], measurements: Sequence[Measurement], pause: float, failures: list[str]
) -> list[float]:
    """Run each statement on PostgreSQL and then through the proxy. Returns the pauses, which builds may prolong."""
    pauses = []
    with Sessions(testbed.url, testbed.settings) as direct, Sessions(testbed.process.url(), testbed.settings) as proxy:
        for number in range(_ROUNDS):
            started = time.perf_counter()
            if number:
                time.sleep(pause)
                wait_for_advisor(testbed.proxy, failures)
            pauses.append(time.perf_counter() - started)
            log(f"refresh {number + 1} of {_ROUNDS}")
            for measurement, query in zip(measurements, (one.timed[number] for one in draws), strict=True):
                reference, proxied = (timed(each.of(query), query.sql, query.params) for each in (direct, proxy))
                measurement.postgres.append(reference.seconds)
                measurement.proxy.append(proxied.seconds)
                measurement.routes.append(last_route(proxy.of(query)))
                if not query.same_answer(reference.rows, proxied.rows):
                    measurement.wrong.add("pgwide")
    return pauses


def _served_seconds(one: Measurement) -> float:
    return mean(one.postgres[-_SETTLED_ROUNDS:]) * mean(map(is_cached, one.routes[-_SETTLED_ROUNDS:]))


def _regret(one: Measurement) -> float:
    return max(one.proxy) / (median(one.postgres) + _ALLOWANCE_SECONDS)
