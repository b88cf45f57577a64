"""Joins and nested selects in the engine, for where the rows between them are too many to hand over.

Everything here must be exact, as no finish follows to put it right. Whatever is not raises Inexact.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from catalog.types import TEXT
from rewriter.estimates import Sizes, rows_out
from rewriter.forms import groups_exactly
from rewriter.inputs import Input
from rewriter.joins import Group
from rewriter.needs import is_constant
from rewriter.scalars import (
    COUNT,
    Form,
    Inexact,
    Joined,
    Joining,
    Nested,
    Op,
    Operation,
    Output,
    Scalar,
    Stored,
    Value,
    found,
    require,
    terms_of,
    years_of,
)
from rewriter.simplify import never_null_columns
from rewriter.split import group_values
from rewriter.top import top_of
from rewriter.tree import (
    Construct,
    Expr,
    Operator,
    Partial,
    Quantified,
    Query,
    Ref,
    Select,
    SetOperation,
    String,
    Subquery,
    Syntax,
    Tail,
    conjuncts,
    free_relations,
    has_grouping_sets,
    has_windows,
    is_aggregation,
    is_plain,
    position,
    refs,
)


@dataclass(frozen=True, slots=True)
class Covered:
    """A select's FROM and WHERE, with a partial in the place of each input."""

    joins: Group
    inputs: Mapping[int, Input]


@dataclass(frozen=True, slots=True)
class Fusion:
    cover: Callable[[Select], Covered]  # With an input for each subselect too.
    sizes: Sizes
    ids: Iterator[int]

    def joined(self, select: Select) -> tuple[Input, list[Expr]]:
        """All of its FROM as one input, and the conditions that this could not take."""
        covered = self.cover(select)
        return self._group(covered.joins, covered.inputs, select)

    def relation(self, id_: int, query: Query) -> Input:
        """A subselect, as the relation of this id. It lacks the columns that the engine cannot compute."""
        if isinstance(query, SetOperation):
            return self._union(id_, query)
        if not isinstance(query, Select) or query.source is None or free_relations(query):
            raise Inexact
        require(not (query.distinct or query.tail.offset or has_windows(query) or has_grouping_sets(query)))
        source, rest = self.joined(query)
        require(not rest)
        if is_aggregation(query):
            values = group_values(query, source)
            keys = [key for key in query.group_by if not is_constant(key)]
            require(all(key in values for key in keys) and bool(keys) == bool(query.group_by))
            groups = source.above(self._alias(), source.query(grouped=True), values)
            source, rest = groups.filtered(conjuncts(filter(None, [query.having])), with_lookups=False)
            require(not rest)
        lowered = {Ref(id_, position(n)): _column(source, output) for n, output in enumerate(query.outputs, 1)}
        rows = source.query(grouped=query.distinct is not None)
        if rows.grouped:
            require(all(value and groups_exactly(value.form) for value in lowered.values()))
            require(not any(map(is_constant, query.outputs)) and not query.tail.limit)
        if query.tail.limit:
            rows = replace(rows, top=(top := found(top_of(query, source.lowering))))
            require(len(top.keys) == len(query.tail.order_by))
        columns: dict[Expr, Output] = {column: value for column, value in lowered.items() if value}
        return replace(source.above(self._alias(), rows, columns), relations=frozenset([id_]))

    def _union(self, id_: int, union: SetOperation) -> Input:
        """It has the columns whose type is the same on both sides."""
        require(union.operator == "UNION ALL" and union.tail == Tail())
        left, right = (self.relation(id_, side) for side in (union.left, union.right))
        first: Query = union
        while isinstance(first, SetOperation):
            first = first.left
        alias, known = self._alias(), dict[Expr, Scalar]()
        sides: tuple[list[Scalar], list[Scalar]] = [], []
        for column in (Ref(id_, position(n)) for n in range(1, len(first.outputs) + 1)):
            a, b = left.lowering.known(column), right.lowering.known(column)
            if isinstance(a, Stored) and isinstance(b, Stored) and (form := _either(a.form, b.form)):
                name, is_held_alike = f"{alias}#{len(known) + 1}", a == replace(b, name=a.name)
                distinct = a.distinct + b.distinct
                known[column] = replace(a, name=name) if is_held_alike else Stored(name, form, distinct=distinct)
                for side, value in zip(sides, (a, b), strict=True):
                    side.append(value if is_held_alike else Operation(Op.CAST, (value,), form))
        head, tail = (
            each.query(side or [Value(1, COUNT)], grouped=False)
            for each, side in zip((left, right), sides, strict=True)
        )
        return Input(
            Nested(alias, replace(head, appended=(tail,))), frozenset([id_]), replace(left.lowering, known=known.get)
        )

    def _group(self, group: Group, inputs: Mapping[int, Input], select: Select) -> tuple[Input, list[Expr]]:
        require(all(isinstance(item, Partial) for item in group.inner))
        waiting = [inputs[item.id] for item in group.inner if isinstance(item, Partial)]
        waiting.sort(key=lambda each: -rows_out(each.query(grouped=False), self.sizes))
        source, conditions = replace(waiting.pop(0), nullable=False), list(group.conditions)
        while waiting:
            source, conditions = self._join_any(source, waiting, conditions, select)
        for nullable in group.left_joined:
            source = self._join_fully(Joining.LEFT, source, *self._group(nullable, inputs, select), select)
        source, conditions = source.filtered(conditions, with_lookups=False)
        rest = []
        for condition in conditions:
            try:
                source = self._semi_join(source, condition, select)
            except Inexact:
                rest.append(condition)
        return source, rest

    def _join_any(
        self, source: Input, waiting: list[Input], conditions: Sequence[Expr], select: Select
    ) -> tuple[Input, list[Expr]]:
        for other in waiting:
            with suppress(Inexact):
                joined = self._join(Joining.INNER, source, other, conditions, select)
                waiting.remove(other)
                return joined
        raise Inexact

    def _semi_join(self, source: Input, condition: Expr, select: Select) -> Input:
        kind = Joining.SEMI
        if isinstance(condition, Construct) and condition.syntax is Syntax.NOT:
            kind, (condition,) = Joining.ANTI, condition.args
        match condition:
            case Subquery("EXISTS", Select() as inner) if is_plain(inner):
                return self._join_fully(kind, source, *self.joined(inner), select)
            case Quantified("=", "ANY", value, Select(outputs=(output,)) as inner):
                if kind is Joining.ANTI:  # With a NULL on either side, NOT IN is not an anti-join.
                    require(value in never_null_columns(select.source) and not has_grouping_sets(inner))
                    require(output in never_null_columns(inner.source))
                column = Ref(id_ := next(self.ids), position(1))
                on = Operator("=", (value, column))
                return self._join_fully(kind, source, self.relation(id_, inner), [on], select)
        raise Inexact

    def _join_fully(self, kind: Joining, source: Input, other: Input, on: Sequence[Expr], select: Select) -> Input:
        joined, rest = self._join(kind, source, other, on, select)
        require(not rest)
        is_filter = kind in (Joining.SEMI, Joining.ANTI)
        return replace(source, joins=joined.joins) if is_filter else joined

    def _join(
        self, kind: Joining, source: Input, other: Input, conditions: Sequence[Expr], select: Select
    ) -> tuple[Input, list[Expr]]:
        """On those of the conditions that it can. The rest are returned."""
        used = sorted(refs(select, *conditions), key=lambda column: (column.relation, column.name))
        values = {column: other.lowering.known(column) for column in used if column.relation in other.relations}
        columns: dict[Expr, Output] = {column: value for column, value in values.items() if value}
        side = other.above(self._alias(), other.query(grouped=False), columns)
        assert isinstance(side.table, Nested)
        both = source.knowing(lambda expr: side.lowering.known(expr) or source.lowering.known(expr))
        both = replace(both, relations=source.relations | other.relations)
        on, rest = replace(both, filter=()).filtered(conditions, with_lookups=False)
        has_equality = any(isinstance(term, Operation) and term.op is Op.EQUAL for term in terms_of(on.filter))
        require(has_equality or rows_out(side.table.query, self.sizes) <= 1)
        return replace(both, joins=(*source.joins, Joined(kind, side.table, on.filter))), rest

    def _alias(self) -> str:
        return f"q{next(self.ids)}"


def _column(source: Input, output: Expr) -> Scalar | None:
    return Value(output.value, Form(TEXT)) if isinstance(output, String) else source.lowering.lower(output)


def _either(a: Form, b: Form) -> Form | None:
    x, y = ((f.type.oid, f.type.collation and f.type.collation.name, f.as_text, f.scale) for f in (a, b))
    is_alike = x == y
    if not is_alike or a.shown_scale or b.shown_scale or a.type.length != b.type.length:
        return None
    return replace(a, bound=max(a.bound, b.bound), years=years_of([a, b]))
