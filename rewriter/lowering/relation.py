"""An engine query's input: some of a select's relations, joined and filtered in the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from catalog.types import Kind
from rewriter.logical.nodes import Aggregate, Expr
from rewriter.logical.trees import refs
from rewriter.lowering.domain_lookup import operands_of
from rewriter.lowering.expressions import Lowering
from rewriter.physical.cardinality import distinct
from rewriter.physical.nodes import (
    COUNT,
    MAX_ROWS,
    PICKS,
    EngineQuery,
    Joined,
    Listed,
    Measure,
    Nested,
    Op,
    Operation,
    Output,
    Scalar,
    Stored,
    Value,
    Window,
    operands,
    terms_of,
)


@dataclass(frozen=True, slots=True, eq=False)
class Input:
    table: str | Nested | Listed
    relations: frozenset[int]
    lowering: Lowering
    filter: tuple[Scalar, ...] = ()
    joins: tuple[Joined, ...] = ()
    nullable: bool = False  # An outer join in the finish may pad its side.
    unique: frozenset[Expr] = frozenset()  # Columns that no two of its table's rows agree in.
    # A subselect's columns that only PostgreSQL can compute, from others that it was given for that.
    deferred: Mapping[Expr, Expr] = field(default_factory=dict)

    def covers(self, expr: Expr) -> bool:
        columns = refs(expr)
        return bool(columns) and all(column.relation in self.relations for column in columns)

    def lower(self, expr: Expr) -> Scalar | None:
        return self.lowering.lower(expr) if self.covers(expr) else None

    def query(self, outputs: Sequence[Output] = (), *, grouped: bool) -> EngineQuery:
        return EngineQuery(self.table, tuple(outputs), self.filter, grouped, self.joins)

    def operands(self, expr: Expr) -> dict[Expr, Scalar]:
        return operands_of(expr, self.lower)

    def test(self, expr: Expr) -> Scalar | None:
        """The condition of an aggregate's FILTER, lowered."""
        return self.lowering.test(expr) if self.covers(expr) else None

    def without_idle_distinct(self, aggregate: Aggregate) -> Aggregate:
        """The aggregate without DISTINCT, if it counts a unique column and no join can repeat this input's rows.

        The caller must aggregate this input's rows alone. `count(DISTINCT id)` is then `count(id)`, but not if the
        finish joins another table to them.
        """
        is_idle = aggregate.call.name == "count" and not self.joins and self.unique.issuperset(aggregate.call.args)
        return replace(aggregate, distinct=False) if is_idle else aggregate

    def with_lowering(self, **changes: Any) -> Input:
        return replace(self, lowering=replace(self.lowering, **changes))

    def filtered(self, conditions: Sequence[Expr]) -> tuple[Input, list[Expr]]:
        """This input filtered by the conditions that can be lowered, and the conditions that cannot."""
        terms, rest = list(self.filter), []
        for condition in conditions:
            if term := self.lowering.condition(condition):
                terms += terms_of([term])
            else:
                rest.append(condition)
        return replace(self, filter=tuple(terms)), rest

    def above(self, alias: str, query: EngineQuery, values: Mapping[Expr, Output]) -> Input:
        """The rows of a query, with these values as its columns."""
        nested, columns = nest(alias, query, list(values.values()))
        known = dict(zip(values, columns, strict=True))
        relations = frozenset(column.relation for column in refs(*values))
        return Input(nested, relations, replace(self.lowering, known=known.get, domain=None, hides_rows=False))


def nest(alias: str, query: EngineQuery, outputs: Sequence[Output]) -> tuple[Nested, list[Stored]]:
    """The query with these outputs, and the column that each becomes."""
    listed: list[Output] = []

    def column(output: Output) -> Stored:
        scale = output.physical.shown_scale
        physical = replace(output.physical, shown_scale=column(scale)) if scale else output.physical
        if isinstance(output, Operation) and output.op is Op.CAST and output.physical.kind is Kind.TEXT:
            output = output.args[0]
        if output not in listed:
            listed.append(output)
        name = Nested(alias, query).column_name(listed.index(output))
        is_picked = isinstance(output, Window) and output.function.op in PICKS
        held = operands(output)[0] if is_picked else output
        if isinstance(held, Stored):  # The engine may hold it in a way of its own.
            return replace(held, name=name, physical=physical, distinct=min(held.distinct, int(distinct(output))))
        return Stored(name, physical, distinct=int(min(distinct(output), MAX_ROWS)))

    columns = list(map(column, outputs))
    filler = Measure(Op.COUNT, (), None, COUNT) if query.grouped else Value(1, COUNT)
    return Nested(alias, replace(query, outputs=tuple(listed) or (filler,))), columns
