"""Distinct counts and percentiles. Their parts do not add up, so the engine must have each group whole."""

from dataclasses import replace

from catalog.types import FLOAT8, INT8, Kind
from rewriter.constants import constant_value
from rewriter.forms import sorts_exactly
from rewriter.measures import whole_measure
from rewriter.partials import PartialRows
from rewriter.scalars import COUNT, Form, Measure, Op, Value
from rewriter.tree import Aggregate, Call, Cast, Construct, Expr, Number, SortKey, Syntax, builtin, builtin_operator

_NUMBERS = (Kind.INTEGER, Kind.NUMERIC, Kind.FLOAT)


def is_holistic(aggregate: Aggregate) -> bool:
    return aggregate.call.name.startswith("percentile_") or (aggregate.call.name == "count" and aggregate.distinct)


def whole_aggregate(aggregate: Aggregate, rows: PartialRows) -> Expr | None:
    """In the finish, where its group is one partial row, or none if there is no GROUP BY."""
    match aggregate:
        case Aggregate(Call("count"), distinct=True) if measure := whole_measure(aggregate, rows.source):
            return Construct(Syntax.COALESCE, (_only(rows.column(measure)), Cast(Number("0"), INT8.name)))
        case Aggregate(Call("percentile_cont" | "percentile_disc", (fraction,)), order_by=(SortKey(arg, direction),)):
            return None if "DESC" in direction else _percentile(aggregate, fraction, arg, rows)
    return None


def _percentile(aggregate: Aggregate, fraction: Expr, arg: Expr, rows: PartialRows) -> Expr | None:
    source = rows.source
    value, constant = source.lower(arg), constant_value(fraction, source.lowering.answers)
    condition = source.lower(aggregate.filter) if aggregate.filter else None
    if not (value and constant and constant.form.kind in _NUMBERS) or bool(condition) != bool(aggregate.filter):
        return None
    if constant.value is None or not 0 <= (number := float(constant.value)) <= 1:
        return None

    def at(op: Op) -> Expr:
        return _only(rows.column(Measure(op, (value, Value(number, Form(FLOAT8))), condition, form)))

    form = replace(value.form, shown_scale=None)
    if aggregate.call.name == "percentile_disc":
        can_finish = form.kind not in (Kind.BOOLEAN, Kind.UUID, Kind.TEXT)  # PostgreSQL's max() would not keep those.
        return at(Op.PERCENTILE) if sorts_exactly(form) and can_finish and not value.form.shown_scale else None
    if form.kind not in _NUMBERS:
        return None
    # PostgreSQL interpolates, with the operations that it would have used.
    below, above = (Cast(at(op), FLOAT8.name) for op in (Op.PERCENTILE_BELOW, Op.PERCENTILE_ABOVE))
    last = builtin_operator("-", _only(rows.column(Measure(Op.COUNT, (value,), condition, COUNT))), Number("1"))
    place = builtin_operator("*", Cast(fraction, FLOAT8.name), Cast(last, FLOAT8.name))
    proportion = builtin_operator("-", place, builtin("floor", place))
    return builtin_operator("+", below, builtin_operator("*", proportion, builtin_operator("-", above, below)))


def _only(column: Expr) -> Expr:
    return Aggregate(builtin("max", column))
