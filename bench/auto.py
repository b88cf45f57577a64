"""The parts with `--auto`: train a proxy that has no cache, then time it on literals that it has not seen."""

from collections.abc import Mapping, Sequence

from bench import disk, literals
from bench.comparison import judge
from bench.literals import Draws
from bench.measure import measure
from bench.output import report
from bench.output.report import Outcome
from bench.peers import show
from bench.server.testbed import Source, set_up
from bench.serving.crowd import measure_crowd
from bench.serving.memory import peak_resident_bytes
from bench.training import MAX_ROUNDS, Training, design, train

_MAX_MEMORY = 4 << 30


def compare_auto(source: Source, runs: int, seed: int, *, with_crowd: bool = False) -> Outcome:
    """`with_crowd`, the trained proxy then also serves many clients at once."""
    workload, goals = source.workload, source.workload.auto_goals
    draws = [Draws.of(template, seed, MAX_ROUNDS, runs + 1) for template in workload.templates]
    with set_up(source, auto=True) as testbed, disk.DirectoryWatch(testbed.data_dir) as watch:
        training = train(testbed, draws)
        learned = design(testbed.proxy)
        measurements = measure(testbed, draws)
        for one, first in zip(measurements, training.first_seconds, strict=True):
            one.first_learned, one.first_proxy = one.first_proxy, first

        caches = show(testbed.proxy, "CACHES")
        memory, stored = peak_resident_bytes(testbed.process), watch.size()
        total, heaps = disk.postgres_bytes(source.postgres, workload)
        facts = {
            "Literals": literals.describe(draws, seed),
            "Learning": _learning(training, changed_later=design(testbed.proxy) != learned),
            "Memory": f"{_megabytes(memory)} resident at the proxy's peak, building included",
            "Disk": f"{_megabytes(stored)} at the end and {_megabytes(watch.peak)} at the peak; PostgreSQL takes "
            f"{_megabytes(total)} for these tables, and {_megabytes(heaps)} for their heaps alone",
        }
        outcome = judge(testbed, "--auto", measurements, goals, facts)
        crowd = [measure_crowd(testbed, seed)] if with_crowd else []

    failures = [*training.failures, *(failure for each in (outcome, *crowd) for failure in each.failures)]
    if memory > _MAX_MEMORY:
        failures.append(f"the proxy's memory reached {_megabytes(memory)}, above {_megabytes(_MAX_MEMORY)}")
    if stored > goals.max_disk_share * total:
        failures.append(f"the proxy stores {_megabytes(stored)}, above {_megabytes(goals.max_disk_share * total)}")
    figures = {
        "learning": {"rounds": training.rounds, "seconds": round(training.seconds, 1), "caches": len(caches)},
        "bytes": {"peak memory": memory, "disk": stored, "peak disk": watch.peak, "PostgreSQL": total, "heaps": heaps},
    }
    sections = (outcome.markdown, _listing(caches), *(each.markdown for each in crowd))
    return Outcome("\n\n".join(sections), failures, {**outcome.figures, **figures})


def _learning(training: Training, *, changed_later: bool) -> str:
    return (
        f"{training.rounds} rounds in {training.seconds:.0f} s, of which {training.waited:.0f} s waiting for the "
        f"advisor; the last round brought {'no' if training.is_settled else 'still more'} advice, and the caches "
        f"{'changed' if changed_later else 'did not change'} during the timed runs"
    )


def _listing(caches: Sequence[Mapping[str, object]]) -> str:
    if not caches:
        return "`SHOW CACHES` lists none."
    rows = [["" if value is None else str(value) for value in cache.values()] for cache in caches]
    return f"`SHOW CACHES`, at the end:\n\n{report.table(list(caches[0]), rows)}"


def _megabytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MB"
