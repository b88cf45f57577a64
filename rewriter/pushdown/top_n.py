"""Top-N pushdown: ORDER BY and LIMIT in the engine, so that only the rows that may be shown leave it.

It needs a constant LIMIT and OFFSET, and a first key that the engine sorts as PostgreSQL does. For
`ORDER BY amount DESC LIMIT 10 OFFSET 20` the engine keeps at least 30 rows, and the finish sorts and cuts them again.
For `ORDER BY name LIMIT 10` under a linguistic collation it keeps 10, and every name that it cannot rank.
Near miss: that in a subselect which the engine goes on from, as no finish would cut the rest.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rewriter.logical.nodes import Expr, Number, Select, SortKey
from rewriter.logical.trees import is_constant, meant
from rewriter.lowering.constants import constant_value
from rewriter.lowering.expressions import Lowering
from rewriter.lowering.session_inputs import SessionInputs, as_count
from rewriter.lowering.text.order import ranked
from rewriter.lowering.varying import decided_by
from rewriter.physical.nodes import BOOLEAN, Op, Operation, Scalar, Top, is_present
from rewriter.physical.type_rules import groups_exactly, sorts_exactly

_MOST_ROWS = 1_000_000


def top_of(select: Select, lowering: Lowering, *, may_spare: bool = False) -> Top | None:
    """Find the rows that LIMIT may keep. An engine that can sort by only the first keys keeps the ties too.

    With `may_spare` it also sorts by collated texts, and keeps the rows in which it cannot rank one.
    """
    tail = select.tail
    if tail.limit is None:
        return None
    counts, inputs = [as_count(tail.limit), as_count(tail.offset or Number("0"))], lowering.session_inputs
    if (kept := _with_room(counts, inputs) if may_spare else _total(counts, inputs)) is None:
        return None
    if not (sortable := list(_sortable(tail.order_by, select, lowering, may_spare=may_spare))):
        return None
    keys, directions, doubts = zip(*sortable, strict=True)
    top = Top(keys, directions, kept, tail.with_ties or len(keys) < len(tail.order_by))
    if not (tests := tuple(filter(None, doubts))):
        return top
    return replace(top, spared=Operation(Op.OR, tests, BOOLEAN), sure=doubts.index(tests[0]))


def firsts_of(select: Select, lowering: Lowering) -> Top | None:
    """Find the rows that DISTINCT ON may keep."""
    on = [meant(key, select) for key in select.distinct or ()]
    partition = tuple(value for key in on if not is_constant(key) and (value := lowering.lower(key)))
    if len(partition) < len(on) or not all(groups_exactly(value.physical) for value in partition):
        return None
    order_by = [key for key in select.tail.order_by if meant(key.expr, select) not in on]
    if not (sortable := list(_sortable(order_by, select, lowering, may_spare=False))):
        return None
    keys, directions, _ = zip(*sortable, strict=True)
    return Top(keys, directions, 1, True, partition)


def _total(counts: Sequence[Expr], inputs: SessionInputs) -> int | None:
    values = [constant_value(each, inputs) for each in counts]
    numbers = [each.value for each in values if each and isinstance(each.value, int) and each.value >= 0]
    return sum(numbers) if len(numbers) == len(counts) and sum(numbers) <= _MOST_ROWS else None


def _with_room(counts: Sequence[Expr], inputs: SessionInputs) -> int | None:
    """How many rows to keep for a finish that cuts them again. Later pages get a round number, to share a plan."""

    def kept(exprs: Sequence[Expr], given: SessionInputs) -> int | None:
        total = _total(exprs, given)
        return 1 << total.bit_length() if total and total != _total(exprs[:1], given) else total

    return decided_by(tuple(counts), counts, inputs, kept)


def _sortable(
    order_by: Iterable[SortKey], select: Select, lowering: Lowering, *, may_spare: bool
) -> Iterator[tuple[Scalar, str, Scalar | None]]:
    """Each key up to the first that the engine cannot sort by, its direction, and any test that it is unranked."""
    for key in order_by:
        expr = meant(key.expr, select)
        value = None if is_constant(expr) else lowering.lower(expr)
        if value and sorts_exactly(value.physical):
            yield value, direction_of(key), None
        elif value and may_spare and (text := ranked(lowering, value)):
            yield text.key, direction_of(key), is_present(text.unranked)
        else:
            return


def direction_of(key: SortKey) -> str:
    descends = "DESC" in key.direction
    nulls_first = "FIRST" in key.direction or (descends and "LAST" not in key.direction)
    return f"{'DESC' if descends else 'ASC'} NULLS {'FIRST' if nulls_first else 'LAST'}"
