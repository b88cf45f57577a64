"""Eager aggregation: splitting a matched select into engine queries and the select that finishes them.

The engine groups by whatever the rest of the query reads, so the partial rows are the joined rows with duplicates
folded into a count. The finish is the original query over those rows: it evaluates what the engine cannot, joins
tables back and groups again. See Yan and Larson, "Eager Aggregation and Lazy Aggregation", VLDB 1995.

Rows are folded if every aggregate can be computed from partial rows (`reaggregate`):

    query   SELECT upper(city), sum(amount) FROM sales GROUP BY 1
    engine  SELECT city, sum(amount) FROM wide GROUP BY city
    finish  SELECT upper(c1), sum(c2) FROM partial_rows GROUP BY 1

Near miss: `string_agg(note, ',' ORDER BY id)` needs each row, so the engine only filters.

Where the partial rows would be many, the engine has PostgreSQL look up what it cannot evaluate, and makes the query's
own groups. It can then count distinct values, find percentiles, and apply HAVING and LIMIT.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import chain, islice, product

from rewriter.logical.join_graph import Group, denormalise
from rewriter.logical.nodes import (
    TRUE,
    Aggregate,
    Call,
    Construct,
    Derived,
    Expr,
    Node,
    Number,
    Operator,
    Partial,
    Query,
    Ref,
    Scan,
    Select,
    Series,
    Syntax,
    Volatile,
)
from rewriter.logical.trees import (
    N,
    aggregates,
    builtin_operator,
    conjuncts,
    contains,
    free_relations,
    group_keys,
    has_grouping_sets,
    has_windows,
    is_aggregation,
    is_constant,
    is_row_local,
    leaves,
    rebuild,
    rebuild_below,
    refs,
    sets_of,
    substitute,
    uncast,
    walk,
)
from rewriter.lowering.aggregates import whole_measure
from rewriter.lowering.expressions import Lowering
from rewriter.lowering.numbers import parts_of_mean
from rewriter.lowering.relation import Input, nest
from rewriter.lowering.text_names import PATH_NAMES
from rewriter.physical.cardinality import groups, tests_in
from rewriter.physical.nodes import EngineQuery, Inexact, Output, Scalar, Top, found, may_raise, require
from rewriter.physical.type_rules import groups_exactly
from rewriter.pushdown.causes import Cause, cause_of_rows
from rewriter.pushdown.holistic import WholeGroups, is_holistic
from rewriter.pushdown.partial_rows import PartialRows
from rewriter.pushdown.reaggregate import NoRule, Reaggregation
from rewriter.pushdown.top_n import firsts_of, top_of
from rewriter.refusal import Reason, Refusal, sealed_view, unsupported

FEW_ROWS = 2_000  # Finishing these costs less than any cleverness in the engine.

_LAZY = (Syntax.CASE, Syntax.CASE_OF, Syntax.COALESCE, Syntax.AND, Syntax.OR)
_MOST_SETS = 8  # Each is a scan of its own.
_FEW_LOOPS = 200


@dataclass(frozen=True, slots=True)
class Split:
    finish: Select
    queries: dict[int, EngineQuery]  # By partial.
    cause: Callable[[int], Cause]  # Of a partial's having many rows. It is seldom asked for.
    loops: bool  # The finish compares each partial row with each row of a series or a large table.


class _Rows(Enum):
    AS_THEY_ARE = auto()
    FOLDED = auto()
    SPREAD = auto()  # Folded, by the columns that its aggregates test too.
    WHOLE_GROUPS = auto()


def splits(select: Select, joins: Group, inputs: Mapping[int, Input]) -> list[Split]:
    """List the splits worth comparing. `joins` is the select's FROM and WHERE, with a partial for each input."""
    aggregating = is_aggregation(select)
    if (select.tail.limit or select.tail.offset) and not select.tail.order_by and not aggregating:
        raise Refusal(Reason.ORDER_DEPENDENT, "LIMIT or OFFSET picks among unsorted rows.", "Add an ORDER BY.")
    if not aggregating and not select.is_set and (select.distinct is None or has_windows(select)):
        return _ungrouped_splits(select, joins, inputs)
    ways: list[Split] = []
    unsplit = None

    def attempt(rows: _Rows, sources: Mapping[int, Input]) -> None:
        nonlocal unsplit
        splitter = _Splitter(select, joins, sources, rows)
        try:
            ways.append(splitter.split())
        except (NoRule, Inexact):
            unsplit = splitter.at_hand or unsplit

    attempt(_Rows.FOLDED, inputs)
    if not ways or sum(map(groups, ways[0].queries.values())) > FEW_ROWS:
        joins, inputs = _thorough(joins, inputs)
        attempt(_Rows.FOLDED, inputs)
        if _is_cut_distinct(select, inputs):
            select, aggregating = replace(select, distinct=None, group_by=select.outputs), True
        narrows = select.having or select.tail.limit or select.distinct
        if aggregating and (not ways or narrows or any(map(is_holistic, aggregates(select)))):
            attempt(_Rows.WHOLE_GROUPS, inputs)
        elif select.distinct and not aggregating:
            attempt(_Rows.AS_THEY_ARE, inputs)
    is_alone = len(inputs) == len(joins.ids) == 1
    if ways and is_alone and any(map(tests_in, ways[0].queries.values())):
        attempt(_Rows.SPREAD, inputs)
    return ways or [_Splitter(select, joins, inputs, _Rows.AS_THEY_ARE).split(unsplit)]


def _ungrouped_splits(select: Select, joins: Group, inputs: Mapping[int, Input]) -> list[Split]:
    """The engine filters, and may cut and follow paths. It is thorough if it then does more of that."""
    plain = _Splitter(select, joins, inputs, _Rows.AS_THEY_ARE).split()
    is_cut = not select.tail.limit or all(query.top and not query.top.with_ties for query in plain.queries.values())
    if is_cut and not joins.conditions and not any(map(_is_path, walk(select))):
        return [plain]
    thorough = _Splitter(select, *_thorough(joins, inputs), _Rows.AS_THEY_ARE).split()
    return [plain] if thorough.queries == plain.queries else [thorough, plain]


def _is_cut_distinct(select: Select, inputs: Mapping[int, Input]) -> bool:
    """Whether a select is a DISTINCT with a LIMIT, which the engine can cut if it takes it for a grouping."""
    is_plain = select.distinct == () and not is_aggregation(select) and len(inputs) == 1
    return is_plain and bool(select.tail.limit) and all(x.lower(y) for x in inputs.values() for y in select.outputs)


def _is_path(node: Node) -> bool:
    return isinstance(node, Operator | Call) and node.name in PATH_NAMES


def _thorough(joins: Group, inputs: Mapping[int, Input]) -> tuple[Group, Mapping[int, Input]]:
    joins, sources = joins.copy(), {id_: source.with_lowering(is_thorough=True) for id_, source in inputs.items()}
    for item in joins.inner:
        if isinstance(item, Partial) and item.id in sources:
            sources[item.id], joins.conditions = sources[item.id].filtered(joins.conditions)
    return joins, sources


def needed_by(keys: Iterable[Expr], wanted: Iterable[Aggregate], source: Input) -> EngineQuery:
    """Build the engine query from whose rows these aggregates can be finished, by these keys or by fewer."""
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
        session_inputs = self.partials[0].source.lowering.session_inputs
        self.reaggregation = Reaggregation(self.partials, session_inputs, self.per_row, spreads=rows is _Rows.SPREAD)
        self.at_hand: Aggregate | None = None  # The last that it began to rewrite.
        self._keys = list(group_keys(select.group_by))
        self._finished_keys: dict[Expr, Expr] = {}
        self._dependent_columns: dict[Ref, Expr] = {}
        self._unpadded: set[int] = set()  # Partials that an outer join pads, but not yet in the expression at hand.
        self._computes_keys = grouped and (not has_grouping_sets(select) or self._are_keys_unmistakable())
        self._is_alone = len(joins.inner) == len(inputs) == 1 and not (joins.left_joined or joins.full_joins)

    def split(self, unsplit: Aggregate | None = None) -> Split:
        select, first = self._select, self.partials[0]
        if self._rows is _Rows.WHOLE_GROUPS:
            self._make_whole_groups(first)
        elif self._computes_keys:
            self._look_up_keys()
        keys = first.keys
        below = self.per_row(Select((), *denormalise(self._with_outer_joins_computed()), select.group_by))
        require(self._rows is not _Rows.WHOLE_GROUPS or first.keys == keys)
        above = replace(select, source=None, where=(), group_by=())
        above = rebuild_below(above, self._as_group_value) if is_aggregation(select) else self.per_row(above)
        group_by = (*below.group_by, *self._dependent_columns.values())
        dependent = set(filter(None, map(first.source.lower, self._dependent_columns)))
        for grouping_set in first.grouping_sets:
            grouping_set += dependent & first.keys
        queries = {rows.id: rows.query for rows in self.partials}
        if self._rows is _Rows.WHOLE_GROUPS and first.keys <= keys | dependent and not has_grouping_sets(select):
            queries[first.id] = self._narrowed(first)
        elif self._rows is _Rows.AS_THEY_ARE and not is_aggregation(select):
            queries[first.id] = replace(first.query, top=self._top(first.source.lowering))
        finish = replace(above, source=below.source, where=below.where, group_by=group_by)
        return Split(finish, queries, partial(self._cause, unsplit), self._loops())

    def _loops(self) -> bool:
        conditions = [each for group in self._joins.groups() for each in group.conditions if is_row_local(each)]
        own = {id_ for rows in self.partials for id_ in rows.source.relations}
        for item in (item for group in self._joins.groups() for item in group.inner):
            if isinstance(item, Series | Scan) and not free_relations(item):
                joining = [each for each in conditions if {item.id} < free_relations(each)]
                is_hashed = any(isinstance(each, Operator) and each.name == "=" for each in joining)
                is_small = isinstance(item, Scan) and item.table.rows <= _FEW_LOOPS
                if free_relations(*joining) & own and not (is_hashed or is_small):
                    return True
        return False

    def _with_outer_joins_computed(self) -> Group:
        """The joins, with keys for the expressions in each outer join's ON, which sees its rows before it pads them."""
        joins = self._joins.copy()
        for group in islice(joins.groups(), 1, None):
            self._unpadded = {item.id for item in group.inner if isinstance(item, Partial)}
            group.conditions = list(map(self.per_row, group.conditions))
        self._unpadded = set()
        return joins

    def _cause(self, unsplit: Aggregate | None, id_: int) -> Cause:
        def finished(expr: Expr) -> Expr:
            return rebuild(expr, self._as_group_value) if isinstance(expr, Aggregate) else self.per_row(expr)

        rows = next(each for each in self.partials if each.id == id_)
        conditions = [each for group in self._joins.groups() for each in group.conditions]
        own = [each for each in conditions if any(column.relation in rows.source.relations for column in refs(each))]
        return cause_of_rows(self._select, own, rows, finished, unsplit)

    def per_row(self, node: N) -> N:
        return rebuild(node, self._as_key)

    def _top(self, lowering: Lowering) -> Top | None:
        """Push down LIMIT or DISTINCT ON, if the finish neither joins, filters nor merges the rows before it."""
        select = self._select
        if not self._is_alone or self._joins.conditions or select.distinct == () or has_windows(select):
            return None
        if contains(Volatile, select):
            return None
        return firsts_of(select, lowering) if select.distinct else top_of(select, lowering, may_spare=True)

    def _as_key(self, node: Node) -> Expr | None:
        if self._finished_keys and isinstance(node, Expr) and node in self._finished_keys:
            return self._finished_keys[node]
        if not (read := {column.relation for column in refs(node)}):
            return None
        for rows in (each for each in self.partials if read <= each.source.relations):
            # An expression over a padded row need not be NULL, but a padded key would be.
            computable = self._computes_keys and (not rows.source.nullable or rows.id in self._unpadded)
            computable |= self._narrows(node) and not rows.source.nullable
            wanted = isinstance(node, Ref) or (computable and isinstance(node, Expr) and is_row_local(node))
            value = rows.source.lower(node) if wanted and isinstance(node, Expr) else None
            if value and self._rows is not _Rows.AS_THEY_ARE:
                is_premature = may_raise(value) and node not in self._keys and node in _guarded(self._select)
                value = None if is_premature else rows.source.lowering.as_key(value)
            elif value and not isinstance(node, Ref) and may_raise(value):
                value = None
            if value:
                return rows.column(value, node)
        if isinstance(node, Ref) and any(node.relation in rows.source.relations for rows in self.partials):
            views = (
                each for each in leaves(self._select.source) if isinstance(each, Derived) and each.id == node.relation
            )
            raise sealed_view(next((each.sealed.name for each in views if each.sealed), None))
        return None

    def _narrows(self, node: Node) -> bool:
        """Whether the node is a part of a document, which is then handed over in place of the whole."""
        return _is_path(node) and not has_grouping_sets(self._select)

    def _as_group_value(self, node: Node) -> Node | None:
        if isinstance(node, Expr) and node in self._keys:
            return self.per_row(node)
        if isinstance(node, Aggregate):
            if self._rows is _Rows.AS_THEY_ARE:
                return self.per_row(node)
            self.at_hand = node
            return self.reaggregation.rewrite(
                self.partials[0].source.without_idle_distinct(node) if self._is_alone else node
            )
        if isinstance(node, Query):  # Its aggregates are its own.
            return rebuild(node, self._as_grouped_column)
        return self._as_grouped_column(node)

    def _as_grouped_column(self, node: Node) -> Expr | None:
        """Rewrite a column read above the grouping. If only a primary key covers it, it joins the GROUP BY."""
        if not isinstance(node, Ref) or not any(node.relation in rows.source.relations for rows in self.partials):
            return None
        column = self.per_row(node)
        if node not in self._keys:
            scans = (leaf for leaf in leaves(self._select.source) if isinstance(leaf, Scan))
            key = next((scan.table.primary_key for scan in scans if scan.id == node.relation), None)
            if not key or not all(Ref(node.relation, name) in self._select.group_by for name in key):
                raise unsupported("Spelling a GROUP BY expression in two ways")
            self._dependent_columns[node] = column
        return column

    def _are_keys_unmistakable(self) -> bool:
        """Whether the engine may compute the keys of grouping sets.

        Which key an expression is decides where it is NULL, however it is spelled. So keys that share a column must
        differ in value, and neither may be a column or a part of the other.
        """
        keys = {key: uncast(key) for key in self._keys}
        values = {key: [rows.source.lower(key) for rows in self.partials] for key in keys}
        for key, bare in keys.items():
            for other in (other for other in keys if other != key and refs(other) & refs(key)):
                if not any(values[key]) or values[key] == values[other] or bare in walk(keys[other]):
                    return False
        return True

    def _look_up_keys(self) -> None:
        for key in self._keys:
            for rows in self.partials:
                source = rows.source
                if source.lowering.is_thorough and not (source.nullable or source.lower(key)):
                    self._look_up(key, rows)

    def _look_up(self, key: Expr, rows: PartialRows) -> list[Scalar] | None:
        """The engine groups by PostgreSQL's classes of the key's operands, and shows one member of each."""
        if not (stand_ins := rows.source.lowering.stand_ins(key)):
            return None
        self._finished_keys[key] = substitute(key, {part: rows.column(value, key) for part, value in stand_ins.items()})
        return list(stand_ins.values())

    def _make_whole_groups(self, rows: PartialRows) -> None:
        select = self._select
        require(self._is_alone and self._computes_keys)
        values = {key: self._whole_key(key, rows) for key in self._keys}
        sets, in_set = [frozenset(values)], list[Expr]([TRUE])
        if has_grouping_sets(select):
            require(not self._joins.conditions and all(values.values()) and 0 < len(values) <= _MOST_SETS)
            choices = list(islice(product(*map(sets_of, select.group_by)), _MOST_SETS + 1))
            require(len(choices) <= _MOST_SETS)
            sets = list(dict.fromkeys(frozenset(chain(*choice)) for choice in choices))
            blanked = Construct(Syntax.GROUPING, tuple(self._finished_keys[key] for key in reversed(values)))
            masks = (sum(1 << bit for bit, key in enumerate(values) if key not in keys) for keys in sets)
            in_set = [builtin_operator("=", blanked, Number(str(mask))) for mask in masks]
        rows.grouping_sets = [[value for key in values if key in keys for value in values[key]] for keys in sets]
        self.reaggregation = replace(self.reaggregation, whole_groups=WholeGroups(rows, in_set))

    def _whole_key(self, key: Expr, rows: PartialRows) -> list[Scalar]:
        if is_constant(key):
            return []
        if (value := rows.source.lower(key)) and groups_exactly(value.physical):
            self._finished_keys[key] = rows.column(value, key)
            return [value]
        return found(self._look_up(key, rows))

    def _narrowed(self, rows: PartialRows) -> EngineQuery:
        """Have the engine drop the groups that HAVING or LIMIT is sure to drop. The finish applies both again."""
        select, query = self._select, rows.query
        if not query.grouped or contains(Volatile, select):  # Each group makes its call.
            return query
        values = group_values(select, rows.source)
        nested, columns = nest(f"g{rows.id}", query, [*query.outputs, *values.values()])
        known: dict[Expr, Scalar] = dict(zip(values, columns[len(query.outputs) :], strict=True))
        above = Input(nested, frozenset(), replace(rows.source.lowering, known=known.get, domain=None))
        above, rest = above.filtered(conjuncts(filter(None, [select.having])))
        top = None if rest else self._top(above.lowering)
        if not (query.keys and (above.filter or top)) or (top and not above.filter and top.count >= groups(query)):
            return query
        return replace(above.query(columns[: len(query.outputs)], grouped=False), top=top)


def _guarded(select: Select) -> Iterator[Node]:
    """The expressions that PostgreSQL may evaluate for only some rows, as a test comes before them."""
    for node in walk(select):
        if (isinstance(node, Construct) and node.syntax in _LAZY) or (isinstance(node, Aggregate) and node.filter):
            yield from (part for part in walk(node) if part is not node)


def group_values(select: Select, source: Input) -> dict[Expr, Output]:
    """The keys and the aggregates that the engine can compute just as PostgreSQL does."""
    values: dict[Expr, Output] = {}
    for key in select.group_by:
        if (value := source.lower(key)) and groups_exactly(value.physical):
            values[key] = value
    for aggregate in aggregates(select):
        for part in parts_of_mean(aggregate) if aggregate.call.name == "avg" else [aggregate]:
            if measure := whole_measure(source.without_idle_distinct(part), source):
                values[part] = measure
    return values
