"""How much of a sorted table a filter makes the engine read, and which order makes a workload read least.

The engine skips a block of rows if its least and greatest values rule the filter out. These estimates use no
constant's value, so they hold for a dashboard's other dates and choices too.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from rewriter.physical.cardinality import distinct
from rewriter.physical.nodes import (
    PERCENTILES,
    ClassOf,
    EngineQuery,
    Lookup,
    Measure,
    OneOf,
    Op,
    Operation,
    Output,
    Scalar,
    Stored,
    Value,
    Window,
    columns_of,
    terms_of,
)
from rewriter.physical.operations import TEXTUAL

Key = TypeVar("Key", bound=Hashable)
Order: TypeAlias = tuple[tuple[str, float], ...]  # Each column that a table is sorted by, with its number of values.

# A sixth of DuckDB's default, so that a filter skips finer. A sort hands each thread the default's rows at a time,
# so with a size that does not divide it, some blocks would span two distant runs.
BLOCK_ROWS = 20_480
BOUND_SHARE = 0.4  # Of the rows, that pass one end of a range.
_MOST_IN_MEMORY, _MOST_FOR_THE_KERNEL = 10_000_000, 150_000  # Rows of a roll-up, and of those that a query reads.
_BOUNDS = (Op.LESS, Op.LESS_OR_EQUAL, Op.GREATER, Op.GREATER_OR_EQUAL)
_NOT_IN_KERNEL = TEXTUAL | {Op.COVARIANCE, *PERCENTILES}
_MOST_COLUMNS = 4
_WORTH_A_COLUMN = 0.97


def order_of(keys: Iterable[Scalar]) -> Order:
    return tuple((",".join(column.name for column in columns_of(key)), distinct(key)) for key in keys)


def shares_of(tests: Iterable[Scalar]) -> dict[str, float]:
    """For each column by which the filter can skip, the share of rows that pass."""
    shares: dict[str, float] = {}
    for name, share in filter(None, map(_share, terms_of(tests))):
        shares[name] = shares.get(name, 1) * share
    return shares


def rows_scanned(
    rows: float, order: Iterable[tuple[Key, float]], shares: Mapping[Key, float], block: float = BLOCK_ROWS
) -> float:
    """The rows that a filter reads in a table of this order.

    Each run of wanted rows costs a block besides. An unfiltered column multiplies the runs of those after it.
    """
    least, wanted, runs = rows, rows, 1.0
    for column, values in order:
        wanted *= (share := shares.get(column, 1))
        least = min(least, wanted + runs * block)
        runs *= max(values * share, 1)
    return least


def rows_in_memory(rows: float, shares: Mapping[Key, float]) -> float | None:
    """The rows that a filter reads in a roll-up that is sorted for it in memory. None if DuckDB would read it."""
    wanted = rows * math.prod(shares.values())
    return wanted if rows <= _MOST_IN_MEMORY and wanted <= _MOST_FOR_THE_KERNEL else None


def suits_kernel(query: EngineQuery) -> bool:
    """Whether the kernel is likely to have all the parts of a query. Only the store can be sure."""
    return not any(each.joins or each.appended or any(map(_needs_duckdb, each.scalars())) for each in query.queries())


def best_order(
    rows: float, values: Mapping[Key, float], filters: Sequence[tuple[float, Mapping[Key, float]]]
) -> tuple[Key, ...]:
    """The order of columns in which these weighted filters read least. Each column goes where it saves most."""

    def cost(order: tuple[Key, ...]) -> float:
        levels = [(column, values[column]) for column in order]
        return sum(weight * rows_scanned(rows, levels, shares) for weight, shares in filters)

    order: tuple[Key, ...] = ()
    while len(order) < _MOST_COLUMNS:
        unused = (column for column in values if column not in order)
        longer = [(*order[:at], column, *order[at:]) for column in unused for at in reversed(range(len(order) + 1))]
        if not longer or cost(best := min(longer, key=cost)) >= _WORTH_A_COLUMN * cost(order):
            break
        order = best
    return order


def _needs_duckdb(part: Output) -> bool:
    if isinstance(part, Lookup):
        return len(part.subjects) > 1 or not part.lookup_query.is_test
    return part.op in _NOT_IN_KERNEL if isinstance(part, Operation | Measure) else isinstance(part, Window | ClassOf)


def _share(test: Scalar) -> tuple[str, float] | None:
    match test:
        case Operation(Op.EQUAL | Op.IN, (Stored() as column, *items)) if all(isinstance(i, Value) for i in items):
            return column.name, min(len(items) / max(column.distinct, 1), 1)
        case OneOf(Stored() as column, texts):
            return column.name, min(len(texts) / max(column.distinct, 1), 1)
        case Operation(op, (Stored() as column, Value())) if op in _BOUNDS:
            return column.name, BOUND_SHARE
        case Operation(Op.OR, args):
            parts = list(filter(None, map(_share, args)))
            if len(parts) == len(args) and len({name for name, _ in parts}) == 1:
                return parts[0][0], min(sum(share for _, share in parts), 1)
    return None
