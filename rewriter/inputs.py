"""Some of a select's relations, joined and filtered in the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from catalog.types import Kind
from rewriter.estimates import distinct
from rewriter.lower import Lowering
from rewriter.needs import Answers, is_row_local
from rewriter.scalars import (
    BOOLEAN,
    COUNT,
    EngineQuery,
    Form,
    Joined,
    Lookup,
    Measure,
    Nested,
    Op,
    Operation,
    Origin,
    Output,
    Scalar,
    Stored,
    Value,
    found,
    terms_of,
)
from rewriter.tree import Expr, Node, Ref, rebuild, refs, substitute

MAX_LOOKUP_VALUES = 6_000
SUBJECT = Ref(0, "c2")  # In a lookup's expression.


@dataclass(frozen=True, slots=True, eq=False)
class Input:
    table: str | Nested
    relations: frozenset[int]
    lowering: Lowering
    filter: tuple[Scalar, ...] = ()
    joins: tuple[Joined, ...] = ()
    nullable: bool = False  # An outer join in the finish may pad its side.
    origins: tuple[Origin, ...] = ()

    def covers(self, expr: Expr) -> bool:
        columns = refs(expr)
        return bool(columns) and all(column.relation in self.relations for column in columns)

    def lower(self, expr: Expr) -> Scalar | None:
        return self.lowering.lower(expr) if self.covers(expr) else None

    def query(self, outputs: Sequence[Output] = (), *, grouped: bool) -> EngineQuery:
        return EngineQuery(self.table, tuple(outputs), self.filter, grouped, self.joins, origins=self.origins)

    def operands(self, expr: Expr) -> dict[Expr, Scalar]:
        """Its largest parts that the engine can evaluate."""
        lowered: dict[Expr, Scalar] = {}

        def visit(node: Node) -> Node | None:
            if isinstance(node, Expr) and is_row_local(node) and (value := self.lower(node)):
                lowered[node] = value
                return node
            return None

        rebuild(expr, visit)
        return lowered

    def lookup(self, expr: Expr, form: Form) -> Lookup | None:
        if not (isinstance(self.table, str) and not self.joins and self.covers(expr) and is_row_local(expr)):
            return None
        operands = self.operands(expr)
        if len(subjects := set(operands.values())) != 1:
            return None
        (subject,) = subjects
        if subject.form.shown_scale or distinct(subject) > MAX_LOOKUP_VALUES:
            return None
        over_subject = substitute(expr, dict.fromkeys(operands, SUBJECT))
        return Lookup(subject, over_subject, EngineQuery(self.table, (subject,)), form)

    def filtered(self, conditions: Sequence[Expr], *, with_lookups: bool) -> tuple[Input, list[Expr]]:
        """By those that it can take. The rest are returned."""

        def term_of(source: Input, condition: Expr) -> Scalar | None:
            return source.lowering.lower(condition) or (source.lookup(condition, BOOLEAN) if with_lookups else None)

        def lower_again(condition: Expr, answers: Answers) -> Iterable[Scalar]:
            lowering = replace(self.lowering, answers=answers, times={})
            return terms_of([found(term_of(replace(self, lowering=lowering), condition))])

        origins, rest = [], []
        for condition in conditions:
            if term := term_of(self, condition):
                origins.append(Origin(condition, tuple(terms_of([term])), lower_again))
            else:
                rest.append(condition)
        terms = (*self.filter, *(term for origin in origins for term in origin.terms))
        return replace(self, filter=terms, origins=(*self.origins, *origins)), rest

    def knowing(self, known: Callable[[Expr], Scalar | None]) -> Input:
        return replace(self, lowering=replace(self.lowering, known=known))

    def above(self, alias: str, query: EngineQuery, values: Mapping[Expr, Output]) -> Input:
        """The rows of a query, with these values as its columns."""
        nested, columns = nest(alias, query, list(values.values()))
        known = dict(zip(values, columns, strict=True))
        relations = frozenset(column.relation for column in refs(*values))
        return Input(nested, relations, replace(self.lowering, known=known.get))


def nest(alias: str, query: EngineQuery, outputs: Sequence[Output]) -> tuple[Nested, list[Stored]]:
    """The query with these outputs, and the column that each becomes."""
    listed: list[Output] = []

    def column(output: Output) -> Stored:
        form = replace(output.form, shown_scale=column(scale)) if (scale := output.form.shown_scale) else output.form
        if isinstance(output, Operation) and output.op is Op.CAST and output.form.kind is Kind.TEXT:
            output = output.args[0]
        if output not in listed:
            listed.append(output)
        name = Nested(alias, query).column_name(listed.index(output))
        if isinstance(output, Stored):  # The engine may hold it in a way of its own.
            return replace(output, name=name, form=form)
        is_sum = isinstance(output, Measure) and output.op is Op.SUM
        return Stored(name, form, distinct=1 << 30 if is_sum else int(distinct(output)))

    columns = list(map(column, outputs))
    filler = Measure(Op.COUNT, (), None, COUNT) if query.grouped else Value(1, COUNT)
    return Nested(alias, replace(query, outputs=tuple(listed) or (filler,))), columns
