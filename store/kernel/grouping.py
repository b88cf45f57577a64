"""Grouping rows, aggregating each group, and keeping the first rows of an order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy

from rewriter.physical.nodes import Op, Top
from store.kernel.vectors import INT64_MAX, Array, Vector, measured

_SLOTS_PER_ROW, _FREE_SLOTS = 8, 4_096  # A table with a slot for each possible key beats sorting, up to this size.


@dataclass(slots=True)
class Groups:
    numbers: Array  # Each row's group.
    count: int

    def members(self) -> Array:
        """One row of each group, or -1 if it has none."""
        members = numpy.full(self.count, -1)
        members[self.numbers] = numpy.arange(len(self.numbers))
        return members

    def sizes(self) -> Array:
        return numpy.bincount(self.numbers, minlength=self.count)


def grouped(keys: Iterable[Groups], size: int) -> tuple[Groups, Array]:
    """The groups of rows that agree in each of these, none of which is empty, and one row of each."""
    numbers, count = None, 1
    for key in keys:
        if numbers is not None and count * key.count > INT64_MAX:
            numbers, count = (dense := _ranks(numbers)).numbers, dense.count
        numbers, count = key.numbers if numbers is None else numbers * key.count + key.numbers, count * key.count
    if numbers is None:
        return Groups(numpy.zeros(size, numpy.intp), min(size, 1)), numpy.zeros(min(size, 1), numpy.intp)
    if count > _SLOTS_PER_ROW * size + _FREE_SLOTS:
        return (groups := _ranks(numbers)), groups.members()
    slots = Groups(numbers, count).members()
    used = (slots >= 0).nonzero()[0]
    members = slots.take(used)
    slots[used] = numpy.arange(len(used))
    return Groups(slots.take(numbers), len(used)), members


def by_value(vector: Vector) -> Groups:
    """The groups of rows with equal values, some of which may be empty."""
    if vector.codes is not None and vector.is_distinct:
        return Groups(vector.codes, len(vector.values))
    return ranked(vector)


def ranked(vector: Vector) -> Groups:
    """Like `by_value`, but the groups are in the order of their values, with NULL in a last one."""
    if vector.codes is not None and len(vector.values) <= len(vector.codes):
        ranks = ranked(vector.dictionary)
        return Groups(ranks.numbers.take(vector.codes), ranks.count)
    vector = vector.flat()
    numbers, count = (ranks := _in_order(vector.values)).numbers, ranks.count
    return Groups(numbers if vector.nulls is None else numpy.where(vector.nulls, count, numbers), count + 1)


def first_rows(top: Top, keys: Sequence[Vector], size: int) -> Array:
    """The rows that a `Top` with no partition keeps."""
    places = []
    for key, direction in zip(keys, top.directions, strict=True):
        numbers, count = (ranks := ranked(key)).numbers, ranks.count
        place = -numbers if direction.startswith("DESC") else numbers
        places.append(numpy.where(numbers == count - 1, -count if direction.endswith("FIRST") else count, place))
    if not 0 < top.count < size:
        return numpy.arange(min(top.count, size))
    rows = (places[0] <= numpy.partition(places[0], top.count - 1)[top.count - 1]).nonzero()[0]
    rows = rows.take(numpy.lexsort([each.take(rows) for each in reversed(places)]))
    ties = numpy.all([each.take(rows[top.count :]) == each[rows[top.count - 1]] for each in places], axis=0)
    kept: Array = rows[: top.count + top.with_ties * int(numpy.count_nonzero(ties))]
    return kept


def _in_order(values: Array) -> Groups:
    if values.dtype == object:
        items = values.tolist()
        ranks = {item: rank for rank, item in enumerate(sorted(set(items)))}
        return Groups(numpy.fromiter(map(ranks.__getitem__, items), numpy.intp, len(items)), len(ranks))
    if values.dtype.kind != "f" and len(values):
        least, most = int(values.min()), int(values.max())
        if most - least < _SLOTS_PER_ROW * len(values) + _FREE_SLOTS:
            return Groups(values.astype(numpy.intp, copy=False) - least, most - least + 1)
    return _ranks(values)


def _ranks(values: Array) -> Groups:
    order = values.argsort()
    ascending, ranks = values.take(order), numpy.zeros(len(values), numpy.intp)
    ranks[order[1:]] = (ascending[1:] != ascending[:-1]).cumsum()
    return Groups(ranks, int(ranks[order[-1]]) + 1 if len(values) else 0)


def _count(groups: Groups, *_: Vector) -> Vector:
    return Vector(groups.sizes(), None, len(groups.numbers))


def _count_distinct(groups: Groups, *operands: Vector) -> Vector:
    _, members = grouped([groups, *map(by_value, operands)], len(groups.numbers))
    return _count(Groups(groups.numbers.take(members), groups.count))


def _sum(groups: Groups, operand: Vector) -> Vector:
    def added(values: Array) -> Array:
        sums = -numpy.zeros(groups.count, values.dtype)  # Of doubles, minus zero is what adding leaves alone.
        numpy.add.at(sums, groups.numbers, values)
        return sums

    values, bound = operand.flat().values, operand.bound * len(groups.numbers)
    if values.dtype == object:
        return measured(added(values))
    if bound <= INT64_MAX:
        return Vector(added(values), None, bound)
    return measured((added(values >> 32).astype(object) << 32) + added(values & 0xFFFF_FFFF))


def _extreme(choose: numpy.ufunc, groups: Groups, *operands: Vector) -> Vector:
    """The first operand, from a row where the last is the least or the greatest."""
    key, members = operands[-1].flat().values, groups.members()
    best = key.take(members)
    choose.at(best, groups.numbers, key)
    if len(operands) == 1:
        return Vector(best, None, operands[0].bound)
    rows = (key == best.take(groups.numbers)).nonzero()[0]
    members[groups.numbers.take(rows)] = rows
    return operands[0].take(members).flat()


# Each takes groups of rows, and their operands with no NULL. What those that are not counts give for no rows is unused.
COUNTS: dict[Op, Callable[..., Vector]] = {Op.COUNT: _count, Op.COUNT_DISTINCT: _count_distinct, Op.TOTAL: _sum}
AGGREGATES: dict[Op, Callable[..., Vector]] = {
    **COUNTS,
    Op.SUM: _sum,
    **dict.fromkeys((Op.MIN, Op.AT_MIN), partial(_extreme, numpy.minimum)),
    **dict.fromkeys((Op.MAX, Op.AT_MAX), partial(_extreme, numpy.maximum)),
}
