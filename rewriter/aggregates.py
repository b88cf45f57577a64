"""Computing an aggregate from partial rows instead of the rows that they stand for.

Where the engine can evaluate its argument, it is *pushed*: aggregated there, and again here.
Otherwise its argument becomes a key of the partial rows, and it is *weighted* by their row counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from catalog.types import BUILTIN, FLOAT4, FLOAT8, INT2, INT4, INT8, NUMERIC, Kind, Type
from rewriter.lower import sorts_exactly
from rewriter.needs import Answers
from rewriter.nulls import nullifying
from rewriter.partials import PartialRows, builtin
from rewriter.scalars import BOOLEAN, COUNT, SCALE, Form, Measure, Op, Operation, Scalar, all_of
from rewriter.tree import Aggregate, Cast, Construct, Expr, Number, Operator, Ref, String, Syntax

_EXTREMES = {"min": Op.MIN, "max": Op.MAX, "bool_and": Op.MIN, "every": Op.MIN, "bool_or": Op.MAX}
_IGNORE_DUPLICATES = {*_EXTREMES, "bit_and", "bit_or"}


class NoRule(Exception):
    """The aggregate needs the rows themselves."""


@dataclass(frozen=True, slots=True)
class Reaggregation:
    partials: Sequence[PartialRows]
    answers: Answers
    per_row: Callable[[Expr], Expr]  # Rewrites an expression to read the partial rows.

    def rewrite(self, aggregate: Aggregate) -> Expr:
        name = aggregate.call.name
        if name in _EXTREMES and (pushed := self._extreme(aggregate)):
            return pushed
        if aggregate.distinct or name in _IGNORE_DUPLICATES:
            return self.per_row(aggregate)
        if name == "count":
            return Cast(Construct(Syntax.COALESCE, (self._count(aggregate), Number("0"))), INT8.name)
        type_ = _argument_type(aggregate, self.answers) if name in ("sum", "avg") else None
        if type_ is None or type_.kind not in (Kind.INTEGER, Kind.NUMERIC, Kind.FLOAT):
            raise NoRule
        if type_ is FLOAT4 and name == "sum":  # PostgreSQL's total is in single precision, and drifts.
            raise NoRule
        total = self._sum(aggregate, FLOAT8 if type_.kind is Kind.FLOAT else NUMERIC)
        if name == "avg":  # As PostgreSQL divides. With nothing to count, the total is NULL.
            return _arithmetic("/", total, self._count(aggregate))
        return Cast(total, INT8.name) if type_ in (INT2, INT4) else total

    def _count(self, aggregate: Aggregate) -> Expr:
        args = aggregate.call.args
        if args and isinstance(args[0], Number | String):
            aggregate, args = replace(aggregate, call=builtin("count")), ()
        if pushed := self._push(aggregate):
            return pushed.total(pushed.column(Op.COUNT, pushed.args, COUNT))
        present = [builtin("num_nonnulls", self.per_row(arg)) for arg in args]
        return self._weighted(aggregate, present)

    def _sum(self, aggregate: Aggregate, type_: Type) -> Expr:
        pushed = self._push(aggregate, lambda value: not value.form.as_text)
        if not pushed:
            if type_ is FLOAT8 and aggregate.call.name == "avg":  # It squares each value, which may overflow.
                raise NoRule
            return self._weighted(aggregate, [Cast(self.per_row(aggregate.call.args[0]), type_.name)])
        (value,) = pushed.args
        total = pushed.column(Op.SUM, pushed.args, Form(type_, scale=value.form.scale))
        shown_scale = None
        if value.form.shown_scale:  # A sum shows as many decimals as its most precise term.
            counted = Operation(Op.NOT, (Operation(Op.IS_NULL, (value,), BOOLEAN),), BOOLEAN)
            condition = all_of((counted, pushed.engine_filter) if pushed.engine_filter else (counted,))
            shown_scale = Measure(Op.MAX, (value.form.shown_scale,), condition, SCALE)
        return pushed.total(pushed.rows.with_scale(total, shown_scale))

    def _extreme(self, aggregate: Aggregate) -> Expr | None:
        pushed, op = (
            self._push(aggregate, lambda value: sorts_exactly(value.form)),
            _EXTREMES[aggregate.call.name],
        )
        if not pushed:
            return None
        (value,) = pushed.args
        shown_scale = None
        if value.form.shown_scale:
            at = Op.AT_MIN if op is Op.MIN else Op.AT_MAX
            shown_scale = Measure(at, (value.form.shown_scale, value), pushed.engine_filter, SCALE)
        extreme = pushed.rows.with_scale(pushed.column(op, pushed.args, value.form), shown_scale)
        return Aggregate(builtin(aggregate.call.name, extreme), filter=pushed.finish_filter)

    def _weighted(self, aggregate: Aggregate, factors: Sequence[Expr]) -> Expr:
        condition = self.per_row(aggregate.filter) if aggregate.filter else None
        return _sum_of_products([*factors, *(rows.weight for rows in self.partials)], condition)

    def _push(self, aggregate: Aggregate, accept: Callable[[Scalar], bool] = bool) -> "_Pushed | None":
        args = aggregate.call.args
        for rows in self.partials:
            # The engine never sees a padded row, so that row must be one that the aggregate skips.
            if rows.match.nullable and not any(map(nullifying, args)):
                continue
            values = tuple(filter(None, map(rows.lower, args)))
            if len(values) == len(args) and all(map(accept, values)):
                engine_filter = rows.lower(aggregate.filter) if aggregate.filter else None
                finish_filter = self.per_row(aggregate.filter) if aggregate.filter and not engine_filter else None
                others = tuple(other.weight for other in self.partials if other is not rows)
                return _Pushed(rows, values, engine_filter, finish_filter, others)
        return None


@dataclass(frozen=True, slots=True)
class _Pushed:
    rows: PartialRows
    args: tuple[Scalar, ...]
    engine_filter: Scalar | None
    finish_filter: Expr | None
    other_weights: tuple[Expr, ...]

    def column(self, op: Op, args: tuple[Scalar, ...], form: Form) -> Expr:
        return self.rows.column(Measure(op, args, self.engine_filter, form))

    def total(self, partial: Expr) -> Expr:
        return _sum_of_products([partial, *self.other_weights], self.finish_filter)


def _sum_of_products(factors: list[Expr], condition: Expr | None) -> Expr:
    return Aggregate(builtin("sum", reduce(lambda a, b: _arithmetic("*", a, b), factors)), filter=condition)


def _arithmetic(name: str, left: Expr, right: Expr) -> Expr:
    return Operator(f"OPERATOR(pg_catalog.{name})", (left, right))


def _argument_type(aggregate: Aggregate, answers: Answers) -> Type | None:
    arg = aggregate.call.args[0]
    return BUILTIN.get(arg.type.oid if isinstance(arg, Ref) and arg.type else answers.types.get(arg, 0))
