"""Aggregates as the engine's measures."""

from dataclasses import replace

from catalog.types import FLOAT4, INT2, INT4, INT8, INTEGER_MAX, NUMERIC, Kind
from rewriter import doubles
from rewriter.forms import groups_exactly, shown_scale, sorts_exactly
from rewriter.inputs import Input
from rewriter.scalars import COUNT, MAX_ROWS, SCALE, Capabilities, Form, Measure, Op, Scalar, all_of, is_present
from rewriter.tree import Aggregate

EXTREMES = {"min": Op.MIN, "max": Op.MAX, "bool_and": Op.MIN, "every": Op.MIN, "bool_or": Op.MAX}
ROW_COUNT = Measure(Op.COUNT, (), None, COUNT)


def total(value: Scalar, condition: Scalar | None, capabilities: Capabilities) -> Measure:
    """As a numeric or a double. It shows as many decimals as its most precise term."""
    if value.form.kind is Kind.FLOAT:
        return Measure(Op.SUM, (value,), condition, doubles.sum_of(value.form))
    scale = None
    if value.form.shown_scale:
        counted = all_of((is_present(value), condition) if condition else (is_present(value),))
        scale = Measure(Op.MAX, (shown_scale(value.form),), counted, SCALE)
    bound = min(value.form.bound * MAX_ROWS, capabilities.largest_decimal)
    return Measure(Op.SUM, (value,), condition, Form(NUMERIC, scale=value.form.scale, bound=bound, shown_scale=scale))


def extreme(op: Op, value: Scalar, condition: Scalar | None) -> Measure:
    scale = None
    if value.form.shown_scale:
        at = Op.AT_MIN if op is Op.MIN else Op.AT_MAX
        scale = Measure(at, (shown_scale(value.form), value), condition, SCALE)
    return Measure(op, (value,), condition, replace(value.form, shown_scale=scale))


def whole_measure(aggregate: Aggregate, source: Input) -> Measure | None:
    """The aggregate itself, with PostgreSQL's type, for an engine that has the whole of each group."""
    name, lower = aggregate.call.name, source.lowering.lower
    condition = source.lowering.test(aggregate.filter) if aggregate.filter else None
    args = tuple(filter(None, map(lower, aggregate.call.args)))
    if len(args) != len(aggregate.call.args) or len(args) > 1 or bool(condition) != bool(aggregate.filter):
        return None
    if name == "count":
        is_exact = not aggregate.distinct or groups_exactly(replace(args[0].form, shown_scale=None))
        return (
            Measure(Op.COUNT_DISTINCT if aggregate.distinct else Op.COUNT, args, condition, COUNT) if is_exact else None
        )
    if name in EXTREMES:
        return extreme(EXTREMES[name], args[0], condition) if sorts_exactly(args[0].form) else None
    if name != "sum" or aggregate.distinct or args[0].form.kind not in (Kind.INTEGER, Kind.NUMERIC, Kind.FLOAT):
        return None
    measure, oid = total(args[0], condition, source.lowering.capabilities), args[0].form.type.oid
    if oid in (INT2.oid, INT4.oid):
        return replace(measure, form=Form(INT8, bound=min(measure.form.bound, INTEGER_MAX[INT8.oid])))
    return None if oid == FLOAT4.oid else measure
