"""Stage 6: split a matched select into engine queries and the select that finishes them.

The engine groups by whatever the rest of the query reads, so the partial rows are the joined rows
with duplicates folded into a count. Evaluating what the engine cannot, joining tables back and
regrouping are then all the original query, run over those rows.

Where those rows would be many, the engine makes the query's very groups instead. It can then count distinct
values, find percentiles, and apply HAVING and LIMIT.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

from rewriter.aggregates import NoRule, Reaggregation
from rewriter.estimates import groups
from rewriter.forms import groups_exactly
from rewriter.holistic import is_holistic
from rewriter.inputs import Input, nest
from rewriter.joins import Group, denormalise
from rewriter.measures import whole_measure
from rewriter.needs import is_constant, is_row_local
from rewriter.partials import PartialRows
from rewriter.refusal import sealed_view, unsupported
from rewriter.row_order import order_dependent
from rewriter.scalars import COUNT, EngineQuery, Inexact, Measure, Op, Output, Scalar, found, require
from rewriter.top import top_of
from rewriter.tree import (
    Aggregate,
    Cast,
    Expr,
    N,
    Node,
    Query,
    Ref,
    Scan,
    Select,
    aggregates,
    conjuncts,
    group_keys,
    has_grouping_sets,
    has_windows,
    is_aggregation,
    leaves,
    rebuild,
    rebuild_below,
    refs,
    substitute,
    walk,
)

FEW_ROWS = 2_000  # Finishing these costs less than any cleverness in the engine.


@dataclass(frozen=True, slots=True)
class Split:
    finish: Select
    queries: dict[int, EngineQuery]  # By partial.


class _Rows(Enum):
    AS_THEY_ARE = auto()
    FOLDED = auto()
    WHOLE_GROUPS = auto()


def split(select: Select, joins: Group, inputs: Mapping[int, Input]) -> Split:
    """`joins` is the select's FROM and WHERE, with a partial in the place of each input."""
    aggregating = is_aggregation(select)
    if (select.tail.limit or select.tail.offset) and not select.tail.order_by and not aggregating:
        raise order_dependent()
    if not aggregating and not select.is_set and (select.distinct is None or has_windows(select)):
        return _Splitter(select, joins, inputs, _Rows.AS_THEY_ARE).split()
    folded = None
    with suppress(NoRule):
        folded = _Splitter(select, joins, inputs, _Rows.FOLDED).split()
    gains = select.having or select.tail.limit or any(map(is_holistic, aggregates(select)))
    if aggregating and gains and (not folded or sum(map(groups, folded.queries.values())) > FEW_ROWS):
        with suppress(NoRule, Inexact):
            whole = _Splitter(select, joins, inputs, _Rows.WHOLE_GROUPS).split()
            if not all(query.is_additive for query in whole.queries.values()):
                return whole
    return folded or _Splitter(select, joins, inputs, _Rows.AS_THEY_ARE).split()


def needed_by(keys: Iterable[Expr], wanted: Iterable[Aggregate], source: Input) -> EngineQuery:
    """The partial rows from which these aggregates can be finished, by these keys or by fewer."""
    splitter = _Splitter(Select(()), Group(), {0: source}, _Rows.FOLDED)
    for key in keys:
        splitter.per_row(key)
    for aggregate in wanted:
        try:
            splitter.reaggregation.rewrite(aggregate)
        except NoRule:
            splitter.per_row(aggregate)
    return splitter.partials[0].query


class _Splitter:
    def __init__(self, select: Select, joins: Group, inputs: Mapping[int, Input], rows: _Rows) -> None:
        self._select, self._joins, self._rows = select, joins, rows
        grouped = rows is not _Rows.AS_THEY_ARE
        self.partials = [PartialRows(id_, source, grouped=grouped) for id_, source in inputs.items()]
        answers = self.partials[0].source.lowering.answers
        self.reaggregation = Reaggregation(self.partials, answers, self.per_row, rows is _Rows.WHOLE_GROUPS)
        self._keys = list(group_keys(select.group_by))
        self._finished_keys: dict[Expr, Expr] = {}
        self._dependent_columns: dict[Expr, None] = {}
        self._computes_keys = grouped and (not has_grouping_sets(select) or self._are_keys_unmistakable())
        self._is_alone = len(joins.inner) == len(inputs) == 1 and not (joins.left_joined or joins.full_joins)

    def split(self) -> Split:
        select, first = self._select, self.partials[0]
        if self._rows is _Rows.WHOLE_GROUPS:
            require(self._is_alone and not has_grouping_sets(select))
            self._finished_keys = {key: self._whole_key(key, first) for key in self._keys}
        keys = set(first.query.keys)
        below = self.per_row(Select((), *denormalise(self._joins), select.group_by))
        above = replace(select, source=None, where=(), group_by=())
        above = rebuild_below(above, self._as_group_value) if is_aggregation(select) else self.per_row(above)
        group_by = (*below.group_by, *self._dependent_columns)
        queries = {rows.id: rows.query for rows in self.partials}
        if self._rows is _Rows.WHOLE_GROUPS:
            dependent = {value for key in self._dependent_columns for value in self._values_of(key, first)}
            require(set(first.query.keys) <= keys | dependent)
            queries[first.id] = self._narrowed(first)
        elif self._rows is _Rows.AS_THEY_ARE and not is_aggregation(select) and self._can_cut:
            queries[first.id] = replace(first.query, top=top_of(select, first.source.lowering))
        return Split(replace(above, source=below.source, where=below.where, group_by=group_by), queries)

    def per_row(self, node: N) -> N:
        return rebuild(node, self._as_key)

    @property
    def _can_cut(self) -> bool:
        """Whether the finish shows each partial row, up to its limit."""
        select = self._select
        return self._is_alone and not self._joins.conditions and select.distinct is None and not has_windows(select)

    def _as_key(self, node: Node) -> Expr | None:
        if self._finished_keys and isinstance(node, Expr) and node in self._finished_keys:
            return self._finished_keys[node]
        for rows in self.partials:
            # An expression over a padded row need not be NULL, but a padded key would be.
            computable = self._computes_keys and not rows.source.nullable
            wanted = isinstance(node, Ref) or (computable and isinstance(node, Expr) and is_row_local(node))
            if wanted and isinstance(node, Expr) and (value := rows.source.lower(node)):
                return rows.column(value, node)
        if isinstance(node, Ref) and any(node.relation in rows.source.relations for rows in self.partials):
            raise sealed_view()
        return None

    def _as_group_value(self, node: Node) -> Node | None:
        if isinstance(node, Expr) and node in self._keys:
            return self.per_row(node)
        if isinstance(node, Aggregate):
            return self.per_row(node) if self._rows is _Rows.AS_THEY_ARE else self.reaggregation.rewrite(node)
        if isinstance(node, Query):  # Its aggregates are its own.
            return rebuild(node, self._as_grouped_column)
        return self._as_grouped_column(node)

    def _as_grouped_column(self, node: Node) -> Expr | None:
        """Grouping by a primary key covers its table's columns. Partial rows have no key, so add them."""
        if not isinstance(node, Ref) or not any(node.relation in rows.source.relations for rows in self.partials):
            return None
        column = self.per_row(node)
        if node not in self._keys:
            scans = (leaf for leaf in leaves(self._select.source) if isinstance(leaf, Scan))
            key = next((scan.table.primary_key for scan in scans if scan.id == node.relation), None)
            if not key or not all(Ref(node.relation, name) in self._select.group_by for name in key):
                raise unsupported("Spelling a GROUP BY expression in two ways")
            self._dependent_columns[column] = None
        return column

    def _are_keys_unmistakable(self) -> bool:
        """With grouping sets, which key an expression is decides where it is NULL, however it is spelled.

        So keys that share a column must differ in value, and neither may be a column or a part of the other.
        """
        keys = {key: rebuild(key, _uncast) for key in self._keys}
        values = {key: [rows.source.lower(key) for rows in self.partials] for key in keys}
        for key, bare in keys.items():
            for other in (other for other in keys if other != key and refs(other) & refs(key)):
                if not any(values[key]) or values[key] == values[other] or bare in walk(keys[other]):
                    return False
        return True

    def _whole_key(self, key: Expr, rows: PartialRows) -> Expr:
        """The engine computes it, or groups by PostgreSQL's classes of its operand and shows one of each."""
        if is_constant(key):
            return key
        if (value := rows.source.lower(key)) and groups_exactly(value.form):
            return rows.column(value, key)
        lookup = found(rows.source.lookup(key, COUNT))
        rows.split_by.append(lookup)
        member = rows.column(Measure(Op.ANY, (lookup.subject,), None, lookup.subject.form), key)
        return substitute(key, dict.fromkeys(rows.source.operands(key), member))

    def _values_of(self, finished: Expr, rows: PartialRows) -> list[Output]:
        return [rows.query.outputs[int(column.name[1:]) - 1] for column in refs(finished)]

    def _narrowed(self, rows: PartialRows) -> EngineQuery:
        """Without the groups that HAVING or LIMIT is sure to drop. The finish applies both again."""
        select, query = self._select, rows.query
        values = group_values(select, rows.source)
        nested, columns = nest(f"g{rows.id}", query, [*query.outputs, *values.values()])
        known: dict[Expr, Scalar] = dict(zip(values, columns[len(query.outputs) :], strict=True))
        above = Input(nested, frozenset(), replace(rows.source.lowering, known=known.get))
        above, rest = above.filtered(conjuncts(filter(None, [select.having])), with_lookups=False)
        top = top_of(select, above.lowering) if self._can_cut and not rest else None
        if not (query.keys and (above.filter or top)) or (top and not above.filter and top.count >= groups(query)):
            return query
        return replace(above.query(columns[: len(query.outputs)], grouped=False), top=top)


def group_values(select: Select, source: Input) -> dict[Expr, Output]:
    """The keys and the aggregates that the engine can compute just as PostgreSQL does."""
    values: dict[Expr, Output] = {}
    for key in select.group_by:
        if (value := source.lower(key)) and groups_exactly(value.form):
            values[key] = value
    for aggregate in aggregates(select):
        if measure := whole_measure(aggregate, source):
            values[aggregate] = measure
    return values


def _uncast(node: Node) -> Node | None:
    return rebuild(node.arg, _uncast) if isinstance(node, Cast) else None
