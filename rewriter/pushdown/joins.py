"""Join pushdown: joins and nested selects in the engine, where the rows between them are too many to hand over.

It needs an equality in each join, or few rows on one side. Every condition and grouping below the top must be
exact in the engine, as no finish follows to put it right. Whatever is not raises Inexact.

    SELECT max(total) FROM (SELECT buyer, sum(amount) AS total FROM sales GROUP BY buyer) t

is one engine query that gives one row. Near miss: `buyer NOT IN (SELECT buyer FROM refunds)` is no anti-join if
either column may be NULL, and takes mark joins instead (`marks`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product

from catalog.types import BOOL, TEXT, Kind
from rewriter.logical.join_graph import FullJoin, Group, never_null_columns
from rewriter.logical.nodes import (
    Aggregate,
    Construct,
    Derived,
    Expr,
    Node,
    Number,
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
    Values,
    WindowCall,
)
from rewriter.logical.trees import (
    above_grouping,
    conjuncts,
    contains,
    free_relations,
    has_grouping_sets,
    is_aggregation,
    is_constant,
    is_plain,
    is_row_local,
    meant,
    numbering,
    position,
    rebuild,
    refs,
    size_of,
    substitute,
    walk,
)
from rewriter.logical.types import certain_type
from rewriter.lowering.numbers import parts_of_mean
from rewriter.lowering.relation import Input
from rewriter.normalize.decorrelate import for_each_row
from rewriter.normalize.merge_subqueries import can_move
from rewriter.physical.cardinality import Sizes, rows_out
from rewriter.physical.nodes import (
    BOOLEAN,
    PICKS,
    EngineQuery,
    Inexact,
    Joined,
    Joining,
    Listed,
    Measure,
    Nested,
    Op,
    Operation,
    Output,
    PhysicalType,
    Scalar,
    Value,
    Window,
    found,
    has_equality,
    require,
)
from rewriter.physical.type_rules import groups_exactly
from rewriter.pushdown.marks import NEGATIONS, any_of, as_mark
from rewriter.pushdown.set_operations import set_operation
from rewriter.pushdown.split import group_values
from rewriter.pushdown.top_n import top_of
from rewriter.pushdown.windows import window
from rewriter.pushdown.windows_below import in_simpler_windows

_MOST_CROSSED, _MOST_COMPARED = 64, 20_000  # Rows on the smaller side of a join with no condition, or no equality.
_MOST_DEFERRED = 600  # Nodes in a column. One that repeats a deferred column would double at each level.
_POSITIONAL = (Op.ROW_NUMBER, Op.NTILE, *PICKS)


@dataclass(frozen=True, slots=True)
class Covered:
    """A select's FROM and WHERE, with a partial in the place of each input."""

    joins: Group
    inputs: Mapping[int, Input]
    deferred: Mapping[Expr, Expr] = field(default_factory=dict)  # For its other clauses to substitute.


@dataclass(frozen=True, slots=True)
class JoinPushdown:
    cover: Callable[[Select], tuple[Select, Covered]]  # It decorrelates, and has an input for each subselect too.
    sizes: Sizes
    ids: Iterator[int]

    def joined(self, select: Select) -> tuple[Select, Input, list[Expr]]:
        """Join a select's FROM into one input. Returns the select over it, the input, and the conditions left."""
        select, covered = self.cover(select)
        select = substitute(select, covered.deferred)
        source, rest = self._group(covered.joins, covered.inputs, select)
        marks: dict[Node, Ref] = {}

        def marked(node: Node) -> Node | None:
            nonlocal source
            if isinstance(node, Subquery | Quantified) and node not in marks:
                with suppress(Inexact):
                    source, marks[node] = self._marked(source, node, select)
            if isinstance(node, Subquery | Quantified):
                return marks.get(node)
            return node if isinstance(node, Query) else None

        above = replace(select, where=tuple(rest))
        above = for_each_row(above, marked) if contains(Subquery | Quantified, above) else above
        return (replace(above, where=()), *source.filtered(above.where)) if marks else (select, source, rest)

    def join_domains(self, top: Group, inputs: dict[int, Input], listed: Mapping[int, Input]) -> None:
        """Take each listed domain out of the joins, and join it to the input that it is compared with."""
        for group in list(top.groups()):
            own = [item.id for item in group.inner if isinstance(item, Partial) and item.id in inputs]
            for holder in (group, *(each for each in group.left_joined if len(each.inner) == 1)):
                for item in [each for each in holder.inner if isinstance(each, Partial) and each.id in listed]:
                    on = [each for each in holder.conditions if item.id in free_relations(each)]
                    id_ = found(next((each for each in own if inputs[each].relations & free_relations(*on)), None))
                    kind = Joining.INNER if holder is group else Joining.LEFT
                    inputs[id_], rest = self._to_domain(kind, inputs[id_], listed[item.id], on)
                    require(holder is group or not rest)
                    holder.conditions = [each for each in holder.conditions if each not in on or each in rest]
                    holder.inner.remove(item)
            group.left_joined = [each for each in group.left_joined if each.inner]

    def relation(self, id_: int, query: Query) -> Input:
        """Push down a whole subselect as the relation `id_`, less the columns that the engine cannot compute."""
        if isinstance(query, SetOperation):
            return set_operation(id_, query, self.relation, iter(self._alias, None))
        require(isinstance(query, Select) and not free_relations(query))
        if query.source is None:
            query = replace(query, source=Values(next(self.ids), (Construct(Syntax.ROW, (Number("1"),)),)))
        require(not (query.tail.offset or has_grouping_sets(query)))
        query, source, rest = self.joined(in_simpler_windows(query))
        require(not rest)
        carried: list[Expr] = [node for node in walk(*above_grouping(query)) if isinstance(node, Ref)]
        if is_aggregation(query):
            values = group_values(query, source)
            keys = [key for key in query.group_by if not is_constant(key)]
            require(bool(keys) == bool(query.group_by))
            for key in (key for key in dict.fromkeys(keys) if key not in values):
                query = self._looked_up(query, key, source, values)
            carried = list(values)
            groups = source.above(self._alias(), source.query(grouped=True), values)
            source, rest = groups.filtered(conjuncts(filter(None, [query.having])))
            require(not rest)
        if calls := [node for node in walk(*above_grouping(query), subqueries=False) if isinstance(node, WindowCall)]:
            source, carried = self._windowed(source, carried, calls)
        if query.distinct:
            source = self._first_of_each(source, carried, query)
        lowered = {Ref(id_, position(n)): _column(source, output) for n, output in enumerate(query.outputs, 1)}
        rows = source.query(grouped=query.distinct == ())
        if rows.grouped:
            require(all(value and groups_exactly(value.physical) for value in lowered.values()))
            require(not any(map(is_constant, query.outputs)) and not query.tail.limit)
        if query.tail.limit:
            rows = replace(rows, top=(top := found(top_of(query, source.lowering))))
            require(len(top.keys) == len(query.tail.order_by))
        columns: dict[Expr, Output] = {column: value for column, value in lowered.items() if value}
        deferred: dict[Expr, Expr] = {}
        for column, output in zip(lowered, query.outputs, strict=True):
            if column not in columns and (expr := _deferred(id_, output, source, columns)):
                deferred[column] = expr
        return replace(source.above(self._alias(), rows, columns), relations=frozenset([id_]), deferred=deferred)

    def _looked_up(self, select: Select, key: Expr, source: Input, values: dict[Expr, Output]) -> Select:
        """Rewrite a grouping key to be computed from stand-ins for its operands, which are added to `values`."""
        stand_ins, id_ = found(source.lowering.stand_ins(key)), next(self.ids)
        columns = {part: Ref(id_, position(number)) for number, part in enumerate(stand_ins, 1)}
        values |= {columns[part]: value for part, value in stand_ins.items()}

        def edit(node: Node) -> Node | None:
            return substitute(key, columns) if node == key else node if isinstance(node, Aggregate) else None

        return rebuild(select, edit)

    def _windowed(self, source: Input, carried: list[Expr], calls: list[WindowCall]) -> tuple[Input, list[Expr]]:
        """Add a column for each window call that the engine can compute."""
        values: dict[Expr, Output] = {expr: value for expr in carried if (value := source.lowering.known(expr))}
        for call in calls:
            for part in parts_of_mean(call) if call.call.name == "avg" else [call]:
                with suppress(Inexact):
                    values[part] = window(part, source)
        return source.above(self._alias(), source.query(grouped=False), values), list(values)

    def _first_of_each(self, source: Input, carried: list[Expr], select: Select) -> Input:
        """Compute DISTINCT ON as `row_number() = 1`. It needs a further sort key, or the order of reading decides."""
        keys = [meant(key, select) for key in select.distinct or ()]
        order = [replace(key, expr=meant(key.expr, select)) for key in select.tail.order_by]
        order = [key for key in order if key.expr not in keys]
        require(order)
        number = numbering(keys, order)
        source, rest = self._windowed(source, carried, [number])[0].filtered([Operator("=", (number, Number("1")))])
        require(not rest)
        return source

    def _group(self, group: Group, inputs: Mapping[int, Input], select: Select) -> tuple[Input, list[Expr]]:
        require(all(isinstance(item, Partial | FullJoin) for item in group.inner))
        waiting = [inputs[item.id] for item in group.inner if isinstance(item, Partial)]
        waiting += [self._full_join(join, inputs, select) for join in group.full_joins]
        waiting.sort(key=lambda each: -rows_out(each.query(grouped=False), self.sizes))
        source, conditions = replace(waiting.pop(0), nullable=False), list(group.conditions)
        while waiting:
            source, conditions = self._join_any(source, waiting, conditions, select)
        for nullable in group.left_joined:
            source = self._join_fully(Joining.LEFT, source, *self._group(nullable, inputs, select), select)
        source, conditions = source.filtered(conditions)
        rest = []
        for condition in conditions:
            try:
                source = self._semi_join(source, condition, select)
            except Inexact:
                rest.append(condition)
        return source, rest

    def _full_join(self, join: FullJoin, inputs: Mapping[int, Input], select: Select) -> Input:
        """Join two sides fully. Each is nested first, so that it is filtered and computed before it is padded."""
        (left, left_rest), (right, right_rest) = (self._group(side, inputs, select) for side in (join.left, join.right))
        require(left.lowering.capabilities.joins_fully and not (left_rest or right_rest))
        joined, rest = self._join(Joining.FULL, self._nested(left, select, *join.on), right, join.on, select)
        require(not rest and has_equality(joined.joins[-1].on))
        return self._nested(joined, select)

    def _nested(self, source: Input, *readers: Node) -> Input:
        """An input as a subselect of the columns that are read of it."""
        used = sorted(refs(*readers), key=lambda column: (column.relation, column.name))
        values = {column: source.lowering.known(column) for column in used if column.relation in source.relations}
        columns: dict[Expr, Output] = {column: value for column, value in values.items() if value}
        return replace(source.above(self._alias(), source.query(grouped=False), columns), relations=source.relations)

    def _join_any(
        self, source: Input, waiting: list[Input], conditions: Sequence[Expr], select: Select
    ) -> tuple[Input, list[Expr]]:
        for is_hashed, other in product((True, False), waiting):
            joined, rest = self._join(Joining.INNER, source, other, conditions, select)
            if has_equality(joined.joins[-1].on) if is_hashed else self._is_affordable(source, joined.joins[-1]):
                waiting.remove(other)
                return joined, rest
        raise Inexact

    def _to_domain(self, kind: Joining, source: Input, domain: Input, on: Sequence[Expr]) -> tuple[Input, list[Expr]]:
        assert isinstance(domain.table, Listed)
        columns = (Ref(id_, position(n + 1)) for id_ in domain.relations for n in range(len(domain.table.columns)))
        joined, rest = self._join(kind, source.with_lowering(is_thorough=True), domain, on, Select(tuple(columns)))
        require(joined.joins[-1].on)
        return joined, rest

    def _is_affordable(self, source: Input, join: Joined) -> bool:
        rows = min(rows_out(each, self.sizes) for each in (source.query(grouped=False), join.nested.query))
        return has_equality(join.on) or rows <= (_MOST_COMPARED if join.on else _MOST_CROSSED)

    def _marked(self, source: Input, test: Subquery | Quantified, select: Select) -> tuple[Input, Ref]:
        """Add the value of a subquery's test to an input, as a column of its own."""
        joins = list(source.joins)

        def exists(*conditions: Expr) -> Scalar:
            joined, rest = self._join(Joining.LEFT, source, other, [*on, *conditions], Select(()))
            require(not rest)
            join, mark = as_mark(joined.joins[-1], self._alias())
            joins.append(join)
            return mark

        match test:
            case Subquery("EXISTS", Select() as inner) if is_plain(inner):
                _, other, on = self.joined(inner)
                value = exists()
            case Quantified(operator, quantifier, left, Select(outputs=(right,)) as inner) if operator in NEGATIONS:
                is_present = right in never_null_columns(inner.source) and not has_grouping_sets(inner)
                if is_plain(inner) and free_relations(inner):
                    inner, other, on = self.joined(inner)
                    (right,) = inner.outputs
                else:
                    (other, (right,)), on = self._candidates(inner), []
                is_given = left in never_null_columns(select.source) or isinstance(left, Number | String)
                nullable = [right] * (not is_present) + [left] * (not is_given)
                require(not nullable or is_repeatable(other.query(grouped=False)))
                comparison = Operator(operator if quantifier == "ANY" else NEGATIONS[operator], (left, right))
                value = any_of(exists, comparison, nullable)
                value = value if quantifier == "ANY" else Operation(Op.NOT, (value,), BOOLEAN)
            case _:
                raise Inexact
        column, known = Ref(next(self.ids), position(1), BOOL), source.lowering.known
        marked = source.with_lowering(known=lambda expr: value if expr == column else known(expr))
        return replace(marked, joins=tuple(joins), relations=source.relations | {column.relation}), column

    def _semi_join(self, source: Input, condition: Expr, select: Select) -> Input:
        kind = Joining.SEMI
        if isinstance(condition, Construct) and condition.syntax is Syntax.NOT:
            kind, (condition,) = Joining.ANTI, condition.args
        match condition:
            case Subquery("EXISTS", Select() as inner) if is_plain(inner):
                return self._join_fully(kind, source, *self.joined(inner)[1:], select)
            case Quantified("=", "ANY", value, Select() as inner):
                values = value.args if isinstance(value, Construct) and value.syntax is Syntax.ROW else (value,)
                require(len(values) == len(inner.outputs))
                if kind is Joining.ANTI:  # With a NULL on either side, NOT IN is not an anti-join.
                    require(set(values) <= set(never_null_columns(select.source)) and not has_grouping_sets(inner))
                    require(set(inner.outputs) <= set(never_null_columns(inner.source)))
                other, columns = self._candidates(inner)
                on = [Operator("=", pair) for pair in zip(values, columns, strict=True)]
                return self._join_fully(kind, source, other, on, select)
        raise Inexact

    def _candidates(self, inner: Select) -> tuple[Input, list[Ref]]:
        """The rows that a value is tested against, and their columns. In a FROM, PostgreSQL may be asked for them."""
        id_, below, numbers = next(self.ids), next(self.ids), range(1, len(inner.outputs) + 1)
        if not is_plain(inner):
            columns = tuple(Ref(below, position(n), certain_type(inner.outputs[n - 1])) for n in numbers)
            inner = Select(columns, Derived(below, inner, len(columns)), is_set=True)
        return self.relation(id_, inner), [Ref(id_, position(number)) for number in numbers]

    def _join_fully(self, kind: Joining, source: Input, other: Input, on: Sequence[Expr], select: Select) -> Input:
        joined, rest = self._join(kind, source, other, on, select)
        require(not rest and self._is_affordable(source, joined.joins[-1]))
        is_filter = kind in (Joining.SEMI, Joining.ANTI)
        return replace(source, joins=joined.joins) if is_filter else joined

    def _join(
        self, kind: Joining, source: Input, other: Input, conditions: Sequence[Expr], select: Select
    ) -> tuple[Input, list[Expr]]:
        """Join two inputs on the conditions that the engine can evaluate, and return the rest."""
        side = self._nested(other, select, *conditions)
        assert isinstance(side.table, Nested)
        both = source.with_lowering(known=lambda expr: side.lowering.known(expr) or source.lowering.known(expr))
        both = replace(both, relations=source.relations | other.relations)
        on, rest = replace(both, filter=()).filtered(conditions)
        return replace(both, joins=(*source.joins, Joined(kind, side.table, on.filter))), rest

    def _alias(self) -> str:
        return f"q{next(self.ids)}"


def is_repeatable(query: EngineQuery) -> bool:
    """Whether two runs of a query agree: no row depends on how ties fall, or on the order of a sum of doubles."""
    for each in query.queries():
        for part in each.scalars():
            function = part.function if isinstance(part, Window) else part
            if isinstance(part, Window) and (part.frame.startswith("ROWS") or part.function.op in _POSITIONAL):
                return False
            if isinstance(function, Measure) and function.op is Op.SUM and function.physical.kind is Kind.FLOAT:
                return False
    return not any(each.top and not each.top.with_ties for each in query.queries())


def _deferred(id_: int, output: Expr, source: Input, columns: dict[Expr, Output]) -> Expr | None:
    """Leave an output to the finish, over its largest parts that the engine can compute, which join `columns`."""
    parts: dict[Expr, Output] = {}

    def visit(node: Node) -> Node | None:
        if isinstance(node, Expr) and not is_constant(node) and (value := source.lowering.lower(node)):
            parts[column := Ref(id_, f"part{len(columns) + len(parts)}", certain_type(node))] = value
            return column
        return node if isinstance(node, Aggregate | WindowCall) else None

    expr = rebuild(output, visit)
    if not parts or size_of(expr) > _MOST_DEFERRED:
        return None
    if not (can_move(expr) and is_row_local(expr) and refs(expr) == parts.keys()):
        return None
    columns |= parts
    return expr


def _column(source: Input, output: Expr) -> Scalar | None:
    return Value(output.value, PhysicalType(TEXT)) if isinstance(output, String) else source.lowering.lower(output)
