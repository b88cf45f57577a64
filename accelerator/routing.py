"""Routing: whether a cache would beat PostgreSQL, by estimate at first and by measured times once there are any.

Each side is believed to take what it last took. One that has not been timed lately is given the benefit of the
doubt, so the other is tried whenever it might be faster, and only then. The histories belong to the event loop.
"""

import math
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

from rewriter import cost
from rewriter.planner import Plan
from rewriter.refusal import Reason, Refusal
from rewriter.select_planner import Reduction

MAX_PARTIAL_ROWS = cost.MAX_PARTIAL_ROWS
FORCED_PATIENCE_SECONDS = 10

_COST_SECONDS = 3e-6  # For one of PostgreSQL's planner units.
_ROW_SECONDS = 1e-6  # For a row that passes through a node of its plan, in memory.
_AT_BEST = 0.5  # Of a plan's expected time. It is taken to be this fast until it has been timed.
_FIXED_SECONDS = _AT_BEST * cost.QUERY
_MARGIN = 1.1  # Near a tie the cache keeps the load off PostgreSQL.
_QUICK_SECONDS = 0.025
_LIFETIME_SECONDS, _MOST_LIFETIME_SECONDS = 60, 900
_ALIKE = 4  # Within this factor.
_AGREEING_ESTIMATES, _MOST_CONSTANTS, _MOST_ROLES = 3, 64, 256
_LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 0.025, 2
_PATIENCE = 2 / 3  # Waiting in vain adds to PostgreSQL's own time, so it is a fraction of that.
_LEAST_PLANNING_SECONDS = 0.5  # A shape's first statement may take this long, as later ones gain by it.
_USE_FORCE = "SET pgwide.mode = force to use the cache anyway."


class RecentTimes:
    """The latest few times of one way to answer."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=3)
        self._expires = 0.0

    @property
    def seconds(self) -> float | None:
        return median_low(self._times) if time.monotonic() < self._expires else None

    @property
    def is_settled(self) -> bool:
        return len(self._times) == self._times.maxlen

    def add(self, seconds: float) -> None:
        if self.seconds is None:
            self._times.clear()
        self._times.append(seconds)
        # Timing a slow way again costs a user that long, so it is put off for longer.
        self._expires = time.monotonic() + min(max(_LIFETIME_SECONDS, 1_000 * seconds), _MOST_LIFETIME_SECONDS)


@dataclass(slots=True, eq=False)
class RouteTimes:
    """The times of each route, for the statements of one shape whose estimates are alike."""

    estimate: RecentTimes = field(default_factory=RecentTimes)
    in_postgres: RecentTimes = field(default_factory=RecentTimes)
    in_cache: RecentTimes = field(default_factory=RecentTimes)
    least_in_cache: float = _FIXED_SECONDS  # By its last plan.

    @property
    def postgres_seconds(self) -> float:
        return self.in_postgres.seconds or self.estimate.seconds or 0

    @property
    def patience(self) -> float:
        """How many seconds to wait for a cache to catch up."""
        return min(max(self.postgres_seconds * _PATIENCE, _LEAST_PATIENCE_SECONDS), _MOST_PATIENCE_SECONDS)

    @property
    def prefers_postgres(self) -> bool:
        seconds = self.in_postgres.seconds
        if seconds and seconds < _QUICK_SECONDS and not (self.in_cache.seconds or self.in_postgres.is_settled):
            return True  # There is little to gain, so a trial waits until the statement is seen to recur.
        return (self.in_cache.seconds or self.least_in_cache) > self.postgres_seconds * _MARGIN

    def check_worth_it(self) -> None:
        if self.prefers_postgres:
            how = "measured" if self.in_postgres.seconds and self.in_cache.seconds else "estimated"
            if self.in_cache.seconds and not self.in_postgres.seconds:
                detail = "PostgreSQL's own plan might be faster, so it was timed once."
                raise Refusal(Reason.CHEAP_IN_POSTGRES, detail, "None is needed: the faster way is taken from then on.")
            raise Refusal(Reason.CHEAP_IN_POSTGRES, f"PostgreSQL's own plan is {how} to be faster.", _USE_FORCE)

    def check_time_left(self, spent: float) -> None:
        """Give up planning once it has taken longer than PostgreSQL would. That counts as the cache's time."""
        if spent > max(self.postgres_seconds, _LEAST_PLANNING_SECONDS):
            self.in_cache.add(spent)
            raise Refusal(Reason.CHEAP_IN_POSTGRES, "Planning took longer than PostgreSQL would.", _USE_FORCE)

    def affordable_rows(self, plan: Plan, latency: float) -> int:
        """How many partial rows the finish can take and still be done first. `latency` is a remote engine's."""
        replaced = max(cache.schema.roles[0].table.rows for cache in plan.caches)
        for scan in plan.joined_back:
            if scan.table.rows >= replaced > 0:
                detail = f"PostgreSQL would still read {scan.table.name}, the largest table in the query."
                raise Refusal(Reason.CHEAP_IN_POSTGRES, detail, _USE_FORCE)
        scan_seconds = _AT_BEST * sum(each.scan_seconds for each in plan.reductions)
        self.least_in_cache = _FIXED_SECONDS + latency + scan_seconds
        self.check_worth_it()
        rows = (self.postgres_seconds * _MARGIN - self.least_in_cache) / (_AT_BEST * cost.PARTIAL_ROW)
        return min(1 << int(max(rows, 100)).bit_length(), MAX_PARTIAL_ROWS)  # Round, so that it seldom changes.


class RouteHistory:
    """The route times of one shape of statement, kept apart by the size of PostgreSQL's estimate.

    A day and a year of the same report are different work, and the estimates tell them apart.
    An estimate costs a planning, so once a few have agreed, further constants are taken to be like those.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, RouteTimes] = {}
        self._by_constants: dict[Hashable, RouteTimes] = {}
        self._generation = 0

    def keep_to(self, generation: int) -> None:
        """Forget the caches' times once the caches or their roll-ups have changed."""
        if generation != self._generation:
            self._generation = generation
            for record in self._by_size.values():
                record.in_cache, record.least_in_cache = RecentTimes(), _FIXED_SECONDS

    def record(self, constants: Hashable) -> RouteTimes | None:
        """Find the times for these constants. None if an estimate is needed first."""
        record = self._by_constants.get(constants)
        if record is None and len(self._by_size) == 1 and len(self._by_constants) >= _AGREEING_ESTIMATES:
            (record,) = self._by_size.values()
        return record if record and record.estimate.seconds is not None else None

    def estimated(self, constants: Hashable, seconds: float) -> RouteTimes:
        if len(self._by_constants) >= _MOST_CONSTANTS:
            self._by_constants.clear()
        size = math.floor(math.log(max(seconds, _FIXED_SECONDS / 2), _ALIKE))
        record = self._by_constants[constants] = self._by_size.setdefault(size, RouteTimes())
        record.estimate.add(seconds)
        record.least_in_cache = _FIXED_SECONDS
        return record

    def timed_in_postgres(self, constants: Hashable, seconds: float) -> None:
        if record := self.record(constants):
            is_surprise = seconds > _ALIKE * max(record.postgres_seconds, _LEAST_PATIENCE_SECONDS)
            if is_surprise and constants not in self._by_constants:
                self._by_constants.clear()
            else:
                record.in_postgres.add(seconds)


class Histories:
    """One shape's history for each role. A view may give each role other rows, so none is routed by another's."""

    def __init__(self) -> None:
        self.last_role = ""  # A guess at the next statement's.
        self._by_role: dict[str, RouteHistory] = {}

    def of(self, role: str, generation: int) -> RouteHistory:
        self.last_role = role
        history = self._by_role.pop(role) if role in self._by_role else RouteHistory()
        self._by_role[role] = history  # The first is the least recently used.
        if len(self._by_role) > _MOST_ROLES:
            del self._by_role[next(iter(self._by_role))]
        history.keep_to(generation)
        return history


def estimated_seconds(plan: dict[str, Any]) -> float:
    """Estimate PostgreSQL's time from EXPLAIN. Its costs suit a scan, but take an index to be on disk."""
    return float(min(plan["Total Cost"] * _COST_SECONDS, _work(plan, 1)))


def _work(node: dict[str, Any], loops: float) -> float:
    below = node.get("Plans", [])
    if node["Node Type"] == "Seq Scan" or "Filter" in node or any("Subplan Name" in child for child in below):
        return float(node["Total Cost"] * _COST_SECONDS * loops)  # It does not say how many rows it looks at.
    inner_loops = loops * below[0]["Plan Rows"] if node["Node Type"] == "Nested Loop" else loops
    works = (_work(child, inner_loops if child["Parent Relationship"] == "Inner" else loops) for child in below)
    return float(node["Plan Rows"] * loops * _ROW_SECONDS + sum(works))


def too_many_rows(reduction: Reduction, limit: int) -> Refusal:
    """Refuse an engine query that passed its limit. Force is suggested only if its higher limit might be enough."""
    cause, hint = reduction.cause()
    is_filtered = any(each.filter for each in reduction.query.queries())
    most = min(MAX_PARTIAL_ROWS, reduction.max_rows)
    if limit < most and (is_filtered or reduction.rows_out <= most):
        hint = f"{hint or ''} SET pgwide.mode = force allows {most:,} partial rows.".lstrip()
    subject = "A correlated subquery or a join on a range" if reduction.max_rows <= limit else "The engine"
    detail = f"{subject} would hand over more than {min(limit, most):,} partial rows, or too many bytes: {cause}."
    return Refusal(Reason.TOO_MANY_ROWS, detail, hint)
