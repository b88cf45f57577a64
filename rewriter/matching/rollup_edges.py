"""Answering from a roll-up a query whose bounds on a time cut its buckets, as a range that ends at `now()` does.

Each such bound cuts one bucket. The facts in those buckets, the *edges*, are read from the wide table, each as if it
were a row of the roll-up with one fact in it. The other buckets come from the roll-up, and the query groups both:

    SELECT kind, sum(x) FROM wide WHERE at >= '03-01 09:30' GROUP BY kind
    SELECT kind, sum(s) FROM (
        SELECT kind, s FROM by_day_and_kind WHERE day >= '03-02'
        UNION ALL SELECT kind, x FROM wide WHERE at >= '03-01 09:30' AND at >= '03-01' AND at < '03-02') GROUP BY kind

Condition: the roll-up would answer the query if its bounds lay between buckets. It has a key that counts buckets of the
column, of any length and in any zone: `date_bin`, `date_trunc` or a cast to date. A bound may be anywhere: in the
filter, under an OR, in a measure's FILTER or in a key's CASE. Distinct counts of a key are served too, as there is only
one grouping. Near miss: a roll-up by `extract(hour FROM at)` has buckets that are not ranges.

Where a bound is a parameter, so are the ends of its bucket, which are computed from each statement's arguments.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from rewriter.matching.cache_schema import Rollup, WideTable
from rewriter.physical import calendar
from rewriter.physical.cardinality import distinct
from rewriter.physical.clustering import BLOCK_ROWS, Key, rows_scanned, shares_of
from rewriter.physical.nodes import (
    BOOLEAN,
    COUNT,
    MIRRORED,
    EngineQuery,
    Inexact,
    Nested,
    Op,
    Operation,
    Scalar,
    Stored,
    Value,
    columns_of,
    is_present,
    only_where,
    require,
    terms_of,
)
from rewriter.physical.parameters import derived

OverRollup = Callable[[EngineQuery, Rollup], EngineQuery]

_ALIAS = "buckets"
_MOST_CUTS = 8
_TESTING = 0.2  # The work of testing a row against the filter, over that of grouping it.


class _Cut(NamedTuple):
    """A bound that cuts a bucket."""

    column: Stored
    share: float  # Of the facts, that are in one bucket.
    inside: Scalar  # The test of being in that bucket.
    aligned: Scalar  # It fails in that bucket, and is the bound's equal in all others.


class WithEdges(NamedTuple):
    query: EngineQuery
    work: float  # As a number of rows to scan.


def with_edges(query: EngineQuery, rollup: Rollup, wide: WideTable, over_rollup: OverRollup, most: float) -> WithEdges:
    """Rewrite a query over a roll-up and the edges, if that is less work than `most`. Raises Inexact."""
    shares = shares_of(query.filter)
    work = rows_scanned(rollup.rows, rollup.order, shares) + BLOCK_ROWS  # One more table costs about a block.
    require(rollup.is_beside_wide and work < most)
    cuts = dict(_cuts(query, rollup))
    require(0 < len(cuts) <= _MOST_CUTS)
    at_edges = rows_at_edges(wide.rows, wide.order, shares, [(cut.column.name, cut.share) for cut in cuts.values()])
    require(work + at_edges < most)

    # Above the union, each bound is a column, which is one more key of the roll-up.
    flags: dict[Scalar, Stored] = {test: Stored(f"cut#{n}", BOOLEAN, distinct=2) for n, test in enumerate(cuts)}
    flagged = replace(rollup, keys={**rollup.keys, **{flag: flag for flag in flags.values()}})
    above = over_rollup(replace(query, filter=()).with_scalars(flags.get), flagged)
    read = columns_of(*above.outputs, *above.split_by)
    require(read)

    terms = list(terms_of(query.filter))
    uncut = (_negated(cut.inside) for test, cut in cuts.items() if test not in terms)
    whole = EngineQuery(wide.table, tuple(flags), tuple(terms), grouped=False)
    whole = whole.with_scalars({test: cut.aligned for test, cut in cuts.items()}.get)
    whole = over_rollup(replace(whole, filter=(*whole.filter, *uncut)), rollup)
    in_rollup = dict(zip(flags.values(), whole.outputs, strict=True))

    in_wide = {column: key for key, column in (*rollup.keys.items(), *flags.items())}
    in_wide |= {column: _of_one_fact(each, column) for each, column in rollup.measures.items() if column in read}
    edges = EngineQuery(wide.table, tuple(in_wide[each] for each in read), grouped=False, share=at_edges / wide.rows)
    edges = replace(edges, filter=(*terms, _any_of([cut.inside for cut in cuts.values()])))
    both = Nested(_ALIAS, replace(whole, outputs=tuple(in_rollup.get(each, each) for each in read), appended=(edges,)))
    renamed: dict[Scalar, Scalar] = {each: replace(each, name=both.column_name(n)) for n, each in enumerate(read)}
    return WithEdges(replace(above.with_scalars(renamed.get), table=both), work + at_edges)


def rows_at_edges(
    rows: float, order: Sequence[tuple[Key, float]], shares: Mapping[Key, float], buckets: Sequence[tuple[Key, float]]
) -> float:
    """The work of reading some buckets from a wide table, as rows to scan. Each is a column and a share of the rows."""
    tested = sum(rows_scanned(rows, order, {**shares, column: share}) for column, share in buckets)
    return _TESTING * min(tested, rows) + min(tested, rows * sum(share for _, share in buckets))


def _cuts(query: EngineQuery, rollup: Rollup) -> Iterator[tuple[Scalar, _Cut]]:
    """The query's bounds that cut the roll-up's finest buckets of their columns."""
    for test in dict.fromkeys(each for each in query.scalars() if isinstance(each, Operation) and each.op in MIRRORED):
        match test.args:
            case Stored() as column, Value() if column not in rollup.keys:
                buckets = [key for key in rollup.keys if columns_of(key) == [column] and calendar.is_bucket(key)]
                if buckets and (cut := _cut(test, column, max(buckets, key=distinct))):
                    yield test, cut


def _cut(test: Operation, column: Stored, bucket: Scalar) -> _Cut | None:
    """None if the bound lies between two buckets."""
    with suppress(Inexact):
        inside = derived(("around", bucket), test, partial(calendar.cut_bucket, bucket=bucket))
        (_, start), (_, stop) = (each.args for each in terms_of([inside]) if isinstance(each, Operation))
        is_lower = test.op in (Op.GREATER, Op.GREATER_OR_EQUAL)
        op, end = (Op.GREATER_OR_EQUAL, stop) if is_lower else (Op.LESS, start)
        return _Cut(column, 1 / distinct(bucket), inside, Operation(op, (column, end), BOOLEAN))
    return None


def _of_one_fact(measure: Any, column: Stored) -> Scalar:
    """What the roll-up's column would hold for a group of one fact. `measure` is its `measure_identity`."""
    op, args, terms = measure
    if op is Op.COUNT:
        return only_where((*terms, *map(is_present, args)), Value(1, COUNT), column.physical)
    require(op in (Op.SUM, Op.MIN, Op.MAX, Op.AT_MIN, Op.AT_MAX))
    return only_where(tuple(terms), Operation(Op.CAST, args[:1], column.physical), column.physical)


def _any_of(tests: list[Scalar]) -> Scalar:
    return Operation(Op.OR, tuple(tests), BOOLEAN) if len(tests) > 1 else tests[0]


def _negated(test: Scalar) -> Scalar:
    """The test that another is false or NULL."""
    return Operation(Op.NOT, (Operation(Op.IS_TRUE, (test,), BOOLEAN),), BOOLEAN)
