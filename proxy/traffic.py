"""How many selects went each way, and how long they took. Counting one is a bisection and two additions."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import accumulate

from proxy.processes.board import shared_numbers
from rewriter.refusal import Reason

# The buckets' bounds in seconds, ten to a decade, from 0.1 ms to 800 s.
BOUNDS = tuple(float(f"{step}e{power}") for power in range(-4, 3) for step in (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8))

_NOT_COUNTED = (Reason.NO_STATEMENT, Reason.OTHER_DATABASE, Reason.CACHE_COMMAND, Reason.NOT_A_SELECT)


class Route(StrEnum):
    """The ways that a select can go. The names are public, as labels of the metrics."""

    CACHE = auto()
    DECLINED = auto()  # The select names a cached table, and PostgreSQL answered.
    UNCACHED = auto()  # The select names no cached table.


@dataclass(slots=True)
class Latencies:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))  # Up to each bound, and past the last.
    seconds: float = 0

    @property
    def count(self) -> int:
        return sum(self.counts)

    def since(self, earlier: "Latencies") -> "Latencies":
        counts = [now - then for now, then in zip(self.counts, earlier.counts, strict=True)]
        return Latencies(counts, self.seconds - earlier.seconds)

    def quantile(self, fraction: float) -> float:
        """A quantile, interpolated within its bucket. At least one select must have been counted."""
        totals = list(accumulate(self.counts))
        at = bisect_left(totals, rank := fraction * totals[-1])
        low, high = BOUNDS[at - 1] if at else 0, BOUNDS[min(at, len(BOUNDS) - 1)]
        return high - (high - low) * (totals[at] - rank) / self.counts[at]


def combined(parts: Iterable[Latencies]) -> Latencies:
    """The sum of these latencies, always as a new object."""
    used = [Latencies(), *(each for each in parts if each.seconds)]
    counts = list(map(sum, zip(*(each.counts for each in used), strict=True)))
    return Latencies(counts, sum(each.seconds for each in used))


class Tally:
    """Latencies that one relay counts, in memory that the status page can read. They outlast that relay."""

    __slots__ = ("_numbers",)

    def __init__(self, numbers: "memoryview[float]") -> None:
        self._numbers = numbers  # The counts, and then the seconds.

    def add(self, seconds: float) -> None:
        numbers = self._numbers
        numbers[bisect_left(BOUNDS, seconds)] += 1
        numbers[-1] += seconds

    def read(self) -> Latencies:
        *counts, seconds = self._numbers.tolist()
        return Latencies(list(map(int, counts)), seconds)


class Traffic:
    """One relay's selects since the proxy started, by route."""

    def __init__(self) -> None:
        size = len(BOUNDS) + 2
        numbers = shared_numbers(size * (len(Reason) + 1))
        self.from_cache, *others = (Tally(numbers[at : at + size]) for at in range(0, len(numbers), size))
        self.from_postgres = dict(zip(Reason, others, strict=True))


def by_reason(relays: Sequence[Traffic]) -> dict[Reason, Latencies]:
    counted = (reason for reason in Reason if reason not in _NOT_COUNTED)
    return {reason: combined(each.from_postgres[reason].read() for each in relays) for reason in counted}


def by_route(relays: Sequence[Traffic]) -> dict[Route, Latencies]:
    reasons = by_reason(relays)
    uncached = reasons.pop(Reason.NO_CACHE)
    from_cache = combined(each.from_cache.read() for each in relays)
    return {Route.CACHE: from_cache, Route.DECLINED: combined(reasons.values()), Route.UNCACHED: uncached}
