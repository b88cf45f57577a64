"""Choosing a wide table's roll-ups: one for each demand, merged where sharing costs little, then by gain per cost."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from advisor.design.demands import EXACT, GRAINS, Demand, Key, finest
from advisor.design.spelling import expression
from advisor.design.wide_design import BULKY, FEW_VALUES, LARGEST_ROLLUP
from catalog.types import Kind
from rewriter import cost
from rewriter.logical.nodes import Aggregate, Call, Expr, Ref, String
from rewriter.logical.trees import refs, substitute
from rewriter.logical.types import likely_type
from rewriter.matching.cache_schema import RollupSchema, WideTable
from rewriter.physical.clustering import best_order, rows_in_memory, rows_scanned

MAX_ROLLUPS = 48
RECURRING_CALLS, LEAST_CALLS = 2, 1.5  # A statement recurs if it has come twice, and lately.

_VALUE_SECONDS = 1e-9  # The engine's time to read one column of one row.
_PLANNING_SECONDS = cost.QUERY - cost.KERNEL_QUERY  # What DuckDB takes beyond the kernel, with no rows.
_LEAST_GAIN_SECONDS, _LEAST_GAIN_SHARE = 0.0004, 0.4  # The least that a roll-up must save each call.
_SHARING_SECONDS, _SHARING_FACTOR = 0.00015, 1.3  # A call may be slower by either, so that a roll-up can be shared.
_NEIGHBOURS = 4
_TABLE_BYTES = 1 << 18  # A block of the engine's file.
_KEY_BYTES, _TEXT_BYTES, _MEASURE_BYTES = 1, 25, 5  # For each row, compressed.
_MERGE_SECONDS, _MERGE_ROW_SECONDS = 0.01, 5e-9
_MAINTENANCE_SHARE = 0.2  # The share of a core that maintaining all of a cache's roll-ups may take.
_TENURE = 2  # An existing roll-up yields only to one that is this much better.
_SLACK = 1.2
_LARGEST_IN_MEMORY = (
    0.8  # Like `LARGEST_ROLLUP`, for one of which the kernel reads so little that its size hardly counts.
)
_ORIGIN = "1000-01-01 00:00+00"


@dataclass(frozen=True, slots=True)
class RollupDesign:
    keys: tuple[Key, ...]  # In sort order.
    measures: frozenset[Aggregate]
    rows: float
    long_keys: int = 0  # Text that is not held as codes.
    name: str | None = field(default=None, compare=False)  # Set if the roll-up exists.

    def serves(self, demand: Demand) -> bool:
        grains = dict(self.keys)
        exact = {column for column, grain in self.keys if grain == EXACT}
        lacking = demand.measures - self.measures - _implied(self.measures)
        return all(grains.get(column, math.inf) <= grain for column, grain in demand.keys) and all(
            refs(each) <= exact and not _is_inexact_sum(each) for each in lacking
        )

    @property
    def size(self) -> int:
        width = 1 + _KEY_BYTES * len(self.keys) + _TEXT_BYTES * self.long_keys + _MEASURE_BYTES * len(self.measures)
        return int(_TABLE_BYTES + self.rows * width)


@dataclass(frozen=True, slots=True)
class Choice:
    design: RollupDesign
    gain: float  # In seconds, over the calls that were seen.
    demands: int


@dataclass(frozen=True, slots=True)
class Chooser:
    cache: WideTable
    calls: Mapping[Demand, float]
    groups: Callable[[frozenset[Key]], float]  # How many the wide table has, roughly.
    merges_per_second: float

    def choose(self, room: float, is_refused: Callable[[RollupDesign], bool]) -> list[Choice]:
        """The roll-ups that the cache should have within `room` bytes, best first.

        Those that exist have their names.
        """
        existing = list(filter(self._is_small, map(self._existing, self.cache.schema.rollups)))
        wanted = [each for each, calls in self.calls.items() if calls >= LEAST_CALLS and self._gains(each, existing)]
        added = [self._superseding(each, existing) for each in self._shared(wanted)]
        added = [each for each in added if not is_refused(each)]
        candidates = [self._choice(each, existing) for each in added]
        candidates += [self._choice(each, [other for other in existing if other is not each]) for each in existing]

        def merit(choice: Choice) -> float:
            price = choice.design.size / max(room, 1) + self._maintenance(choice.design) / _MAINTENANCE_SHARE
            return choice.gain * (_TENURE if choice.design.name else 1) / price

        chosen: list[Choice] = []
        for choice in sorted(candidates, key=merit, reverse=True):
            designs = [*(each.design for each in chosen), choice.design]
            fits = sum(each.size for each in designs) <= room and len(designs) <= MAX_ROLLUPS
            if fits and (choice.design.name or sum(map(self._maintenance, designs)) <= _MAINTENANCE_SHARE):
                chosen.append(choice)
        superseded = {each.design.keys for each in chosen if not each.design.name}
        return [each for each in chosen if not (each.design.name and each.design.keys in superseded)]

    def listed(self, design: RollupDesign) -> str:
        """A design's keys and measures, as ADD ROLLUP takes them."""

        def sql(expr: Expr) -> str:
            stored = {column: each for each, column in self.cache.expressions.items()}
            return expression(substitute(expr, stored), [role.name for role in self.cache.schema.roles])

        keys = (f"date_bin('{GRAINS[n]}', {sql(c)}, '{_ORIGIN}')" if n else sql(c) for c, n in design.keys)
        measures = sorted(f"{each.call.name}({sql(each.call.args[0])})" for each in design.measures)
        return ", ".join([*keys, *measures]) or "count(*)"

    def _existing(self, schema: RollupSchema) -> RollupDesign:
        rows = next(each.rows for each in self.cache.rollups if each.name == schema.name)
        keys = tuple(filter(None, (_as_key(each, self.cache) for each in schema.keys)))
        measures = frozenset(substitute(each, self.cache.expressions) for each in schema.aggregates if each.call.args)
        return RollupDesign(keys, measures, rows, self._long_keys(keys), schema.name)

    def _gains(self, demand: Demand, existing: Sequence[RollupDesign]) -> bool:
        now = self._best_seconds(demand, existing)
        least = max(_LEAST_GAIN_SECONDS, _LEAST_GAIN_SHARE * now)
        if now <= least or not self._is_small(own := self._design([demand])):
            return False
        return now - self._rollup_seconds(own, demand) >= least

    def _is_small(self, design: RollupDesign) -> bool:
        """Whether a roll-up folds enough rows. One that exists has some slack, as its size was only estimated."""
        served = (demand for demand in self.calls if design.serves(demand))
        is_in_memory = any(rows_in_memory(design.rows, dict(demand.shares)) is not None for demand in served)
        share = _LARGEST_IN_MEMORY if is_in_memory else LARGEST_ROLLUP
        return design.rows <= share * self.cache.rows * (_SLACK if design.name else 1)

    def _shared(self, demands: Iterable[Demand]) -> list[RollupDesign]:
        """Roll-ups for these demands.

        Largest first, each joins the nearest that it makes neither much slower nor larger.
        """
        alone = {demand: self._design([demand]) for demand in demands}
        shared: dict[RollupDesign, list[Demand]] = {}

        def is_tolerable(design: RollupDesign, demand: Demand) -> bool:
            least = self._seconds(alone[demand], demand)
            return self._seconds(design, demand) <= max(least * _SHARING_FACTOR, least + _SHARING_SECONDS)

        for demand, own in sorted(alone.items(), key=lambda item: -item[1].rows):
            nearest = sorted(shared, key=lambda other: (len(demand.keys.difference(other.keys)), other.rows))
            for other in nearest[:_NEIGHBOURS]:
                both = self._design(members := [*shared[other], demand])
                is_compact = both.size <= other.size + own.size and self._is_small(both)
                if is_compact and all(is_tolerable(both, each) for each in members):
                    del shared[other]
                    shared.setdefault(both, []).extend(members)
                    break
            else:
                shared.setdefault(own, []).append(demand)
        return list(shared)

    def _superseding(self, design: RollupDesign, existing: Iterable[RollupDesign]) -> RollupDesign:
        """The design, with the measures of any existing roll-up that has the same keys in the same order."""
        twins = (each.measures for each in existing if each.keys == design.keys)
        measures = design.measures.union(*twins)
        return replace(design, measures=measures - _implied(measures))

    def _design(self, demands: Sequence[Demand]) -> RollupDesign:
        keys = finest(key for demand in demands for key in demand.keys)
        rows, by_column = self.groups(keys), {key.column: key for key in keys}
        ranked = sorted(keys, key=lambda key: (self._values(key), key.column.relation, key.column.name))
        filters = [(self.calls[demand], dict(demand.shares)) for demand in demands]
        filtered = {key.column: self._values(key) for key in ranked if any(key.column in each for _, each in filters)}
        order = dict.fromkeys([*map(by_column.__getitem__, best_order(rows, filtered, filters)), *ranked])
        measures = frozenset().union(*(demand.measures for demand in demands))
        return RollupDesign(tuple(order), measures, rows, self._long_keys(keys))

    def _long_keys(self, keys: Iterable[Key]) -> int:
        return sum(key.column.type.kind in BULKY and self._values(key) > FEW_VALUES for key in keys if key.column.type)

    def _choice(self, design: RollupDesign, others: Sequence[RollupDesign]) -> Choice:
        gains = [
            calls * gain
            for demand, calls in self.calls.items()
            if design.serves(demand)
            and (gain := self._best_seconds(demand, others) - self._rollup_seconds(design, demand)) > 0
        ]
        return Choice(design, sum(gains), len(gains))

    def _best_seconds(self, demand: Demand, designs: Iterable[RollupDesign]) -> float:
        wide = RollupDesign(tuple(map(Key, self.cache.schema.cluster_by)), frozenset(), self.cache.rows)
        served = (self._rollup_seconds(each, demand) for each in designs if each.serves(demand))
        return min([_PLANNING_SECONDS + self._seconds(wide, demand), *served])

    def _rollup_seconds(self, design: RollupDesign, demand: Demand) -> float:
        rows = rows_in_memory(design.rows, dict(demand.shares))
        return _PLANNING_SECONDS + self._seconds(design, demand) if rows is None else cost.KERNEL_ROW * rows

    def _seconds(self, design: RollupDesign, demand: Demand) -> float:
        """DuckDB's time for the rows."""
        order = [(key.column, self._values(key)) for key in design.keys]
        columns = 1 + len(demand.keys) + len(demand.measures)
        return rows_scanned(design.rows, order, dict(demand.shares)) * columns * _VALUE_SECONDS

    def _values(self, key: Key) -> float:
        stored = self.cache.stored.get(key.column)
        return stored.distinct + 1 if stored and key.grain == EXACT else self.groups(frozenset([key]))

    def _maintenance(self, design: RollupDesign) -> float:
        """A roll-up's maintenance, as a share of a core. What cannot be subtracted from rescans the wide table."""
        rescans = any(each.call.name not in ("count", "sum") or _is_inexact_sum(each) for each in design.measures)
        return self.merges_per_second * (
            _MERGE_SECONDS + _MERGE_ROW_SECONDS * (design.rows + rescans * self.cache.rows)
        )


def existing_rollups(cache: WideTable) -> dict[tuple[Key, ...], float]:
    """The row count of each roll-up, by its keys, if they are all such as the advisor chooses."""
    rows = {each.name: each.rows for each in cache.rollups}
    found = {tuple(_as_key(key, cache) for key in each.keys): rows[each.name] for each in cache.schema.rollups}
    return {tuple(filter(None, keys)): count for keys, count in found.items() if all(keys)}


def _as_key(expr: Expr, cache: WideTable) -> Key | None:
    match substitute(expr, cache.expressions):
        case Ref() as column:
            return Key(column)
        case Call("date_bin", (String(stride), Ref() as column, String(origin))) if origin == _ORIGIN:
            return next((Key(column, grain) for grain, text in GRAINS.items() if text == stride), None)
    return None


def _implied(measures: Iterable[Aggregate]) -> set[Aggregate]:
    """The counts that come with these measures' sums."""
    return {Aggregate(Call("count", each.call.args)) for each in measures if each.call.name == "sum"}


def _is_inexact_sum(aggregate: Aggregate) -> bool:
    types = (likely_type(each) for each in aggregate.call.args)
    return aggregate.call.name == "sum" and any(each and each.kind is Kind.FLOAT for each in types)
