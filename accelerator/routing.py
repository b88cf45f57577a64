"""Whether a cache would beat PostgreSQL's own plan. Costs are in PostgreSQL's planner units, about 10 µs."""

from rewriter.plan import Plan
from rewriter.refusal import Reason, Refusal

MAX_PARTIAL_ROWS = 250_000

_FIXED_COST = 200.0  # The engine query and the finishing query, with no rows.
_ENGINE_ROW_COST = 0.0002
_PARTIAL_ROW_COST = 0.3
_PATIENCE_PER_COST = 2e-6  # Seconds. Waiting in vain adds to PostgreSQL's own time, so it is a fraction of that.
_LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 0.025, 2
FORCED_PATIENCE_SECONDS = 10
_USE_FORCE = "SET pgwide.mode = force to use the cache anyway."


def is_cheap(postgres_cost: float) -> bool:
    return postgres_cost <= _FIXED_COST


def check_worth_planning(postgres_cost: float) -> None:
    if is_cheap(postgres_cost):
        raise Refusal(Reason.CHEAP_IN_POSTGRES, "PostgreSQL's own plan is cheaper than using a cache.", _USE_FORCE)


def patience(postgres_cost: float) -> float:
    """How many seconds to wait for a cache to catch up."""
    return min(max(postgres_cost * _PATIENCE_PER_COST, _LEAST_PATIENCE_SECONDS), _MOST_PATIENCE_SECONDS)


def affordable_rows(plan: Plan, postgres_cost: float) -> int:
    """How many partial rows the finish can take and still be done first."""
    replaced = max(cache.shape.roles[0].table.rows for cache in plan.caches)
    for scan in plan.joined_back:
        if scan.table.rows >= replaced > 0:
            detail = f"PostgreSQL would still read {scan.table.name}, the largest table in the query."
            raise Refusal(Reason.CHEAP_IN_POSTGRES, detail, _USE_FORCE)
    spare = postgres_cost - _ENGINE_ROW_COST * sum(reduction.cache.rows for reduction in plan.reductions)
    check_worth_planning(spare)
    return min(int((spare - _FIXED_COST) / _PARTIAL_ROW_COST) + 1, MAX_PARTIAL_ROWS)


def too_many_rows(limit: int) -> Refusal:
    return Refusal(
        Reason.TOO_MANY_ROWS,
        f"The engine cannot reduce the query to {limit:,} partial rows of a moderate size.",
        "Filter or group by columns with fewer values." + f" Or {_USE_FORCE}" * (limit < MAX_PARTIAL_ROWS),
    )
