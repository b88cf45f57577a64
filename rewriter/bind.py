"""Stage 2: turn the parse tree into a `tree.Query`, with every name resolved.

Stars are expanded, USING becomes ON, RIGHT JOIN becomes LEFT JOIN (the law of commutation), and
a CTE is put in each place where it is used, if it is sure to give the same rows each time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice

from postgast import pg_query_pb2 as pg

from catalog.tables import Table
from catalog.types import INTEGER_MAX, Kind, Type
from rewriter.bind_expression import ExpressionBinder
from rewriter.parse import Statement, relation_name, strings
from rewriter.refusal import Reason, Refusal, unsupported
from rewriter.scope import Columns, Entry, Scope, find, output_name
from rewriter.tree import (
    Aggregate,
    Call,
    Construct,
    Derived,
    Expr,
    Join,
    JoinKind,
    Operator,
    Position,
    Query,
    Ref,
    Relation,
    Scan,
    Select,
    SetOperation,
    Syntax,
    Tail,
    WindowCall,
    above_grouping,
    aggregates,
    conjuncts,
    free_relations,
    walk,
)

MAX_RELATIONS = 128  # Also stops CTEs that use one another from multiplying without end.
MAX_NODES = 50_000  # BETWEEN and GROUP BY 1 repeat an expression, so a short text can make a large tree.

_GROUPING = {
    pg.GROUPING_SET_EMPTY: Syntax.GROUPING_LIST,
    pg.GROUPING_SET_ROLLUP: Syntax.ROLLUP,
    pg.GROUPING_SET_CUBE: Syntax.CUBE,
    pg.GROUPING_SET_SETS: Syntax.GROUPING_SETS,
}


@dataclass(frozen=True, slots=True, eq=False)
class Bound:
    query: Query
    names: tuple[str, ...]  # Of the output columns.

    @property
    def scans(self) -> list[Scan]:
        return [node for node in walk(self.query) if isinstance(node, Scan)]


@dataclass(frozen=True, slots=True)
class _From:
    relation: Relation
    entries: list[Entry]
    columns: Columns


def bind(statement: Statement, tables: Mapping[str, Table], aggregate_names: frozenset[str]) -> Bound:
    """`tables` says what each of `statement.relations` means to the session that sent it."""
    return _Binder(tables, aggregate_names).query(statement.tree, Scope())


class _Binder:
    def __init__(self, tables: Mapping[str, Table], aggregate_names: frozenset[str]) -> None:
        self._tables, self._aggregate_names = tables, aggregate_names
        self._relations = 0
        self._used_ctes: set[int] = set()

    def query(self, node: pg.SelectStmt, outer: Scope) -> Bound:
        if node.values_lists or node.with_clause.recursive:
            raise unsupported("VALUES" if node.values_lists else "WITH RECURSIVE")
        for item in node.with_clause.ctes:
            outer = Scope(outer, ctes={item.common_table_expr.ctename: (item.common_table_expr, outer)})
        if node.op == pg.SETOP_NONE:
            return self._select(node, outer)
        left, right = self.query(node.larg, outer), self.query(node.rarg, outer)
        operator = pg.SetOperation.Name(node.op).removeprefix("SETOP_") + " ALL" * node.all
        tail = self._tail(node, self._expressions(outer), left.names)
        return Bound(SetOperation(operator, left.query, right.query, tail), left.names)

    def _select(self, node: pg.SelectStmt, outer: Scope) -> Bound:
        items = [self._from_item(item, outer) for item in node.from_clause]
        source = reduce(_cross_join, items) if items else None
        windows = {window.window_def.name: window.window_def for window in node.window_clause}
        scope = Scope(outer, source.entries if source else [], source.columns if source else [], windows=windows)
        binder = self._expressions(scope)

        outputs: Columns = []
        for target in (item.res_target for item in node.target_list):
            fields = target.val.column_ref.fields
            if fields and fields[-1].HasField("a_star"):
                outputs += scope.star(*strings(fields[:-1]))
            else:
                expr = binder.bind(target.val)
                outputs.append((target.name or output_name(target.val), expr))
        names = tuple(name for name, _ in outputs)
        distinct_on = (item for item in node.distinct_clause if item.WhichOneof("node"))
        select = Select(
            tuple(expr for _, expr in outputs),
            source.relation if source else None,
            conjuncts(filter(None, [binder.optional(node.where_clause)])),
            tuple(_group_item(item, binder, outputs) for item in node.group_clause),
            node.group_distinct,
            binder.optional(node.having_clause),
            tuple(_sort_item(item, binder, names) for item in distinct_on) if node.distinct_clause else None,
            self._tail(node, binder, names),
        )
        if next(islice(walk(select), MAX_NODES, None), None):
            raise unsupported("A statement this large")
        _refuse_outer_aggregates(select)
        for window in windows.values() if not (select.group_by or aggregates(select)) else ():
            keys = (*binder.each(window.partition_clause), *binder.sort_keys(window.order_clause))
            if any(isinstance(key, Aggregate) for key in walk(*keys)):  # It makes the select an aggregation.
                raise unsupported("An aggregate in an unused window")
        return Bound(select, names)

    def _tail(self, node: pg.SelectStmt, binder: ExpressionBinder, names: Sequence[str]) -> Tail:
        return Tail(
            binder.sort_keys(node.sort_clause, lambda item: _sort_item(item, binder, names)),
            binder.optional(node.limit_count),
            binder.optional(node.limit_offset),
            node.limit_option == pg.LIMIT_OPTION_WITH_TIES,
        )

    def _expressions(self, scope: Scope) -> ExpressionBinder:
        return ExpressionBinder(scope, self._aggregate_names, lambda node, outer: self.query(node, outer).query)

    def _from_item(self, node: pg.Node, outer: Scope) -> _From:
        match node.WhichOneof("node"):
            case "range_var":
                return self._named(node.range_var, outer)
            case "join_expr":
                return self._join(node.join_expr, outer)
            case "range_subselect" if not node.range_subselect.lateral:
                subselect = node.range_subselect
                return _aliased(self._derived(subselect.subquery.select_stmt, outer), subselect.alias)
        raise unsupported("LATERAL, TABLESAMPLE or a function in FROM")

    def _named(self, node: pg.RangeVar, outer: Scope) -> _From:
        for scope in outer.outwards() if not node.schemaname else ():
            if node.relname in scope.ctes:
                cte, where_defined = scope.ctes[node.relname]
                derived = self._derived(cte.ctequery.select_stmt, where_defined)
                if cte.location in self._used_ctes and not _is_repeatable(derived.relation):
                    raise unsupported("Using a CTE twice when its rows may differ from run to run")
                self._used_ctes.add(cte.location)
                named = _aliased(derived, pg.Alias(aliasname=cte.ctename, colnames=cte.aliascolnames))
                return _aliased(named, node.alias)
        table = self._tables.get(relation_name(node))
        if table is None or table.obstacle:
            raise Refusal(
                Reason.UNSUPPORTED_RELATION,
                f'"{node.relname}" is {table.obstacle if table else "gone"}.',
                "Only statements that read ordinary and partitioned tables can use a cache.",
            )
        scan = Scan(self._next_id(), table, node.alias.aliasname or table.name, only=not node.inh)
        columns: Columns = [(column.name, Ref(scan.id, column.name, column.type)) for column in table.columns]
        return _aliased(_From(scan, [Entry(table.name, table.schema, columns)], columns), node.alias)

    def _derived(self, node: pg.SelectStmt, outer: Scope) -> _From:
        bound, id_ = self.query(node, outer), self._next_id()
        outputs = bound.query.outputs if isinstance(bound.query, Select) else (None,) * len(bound.names)
        columns: Columns = [
            (name, Ref(id_, f"c{number}", output.type if isinstance(output, Ref) else None))
            for number, (name, output) in enumerate(zip(bound.names, outputs, strict=True), 1)
        ]
        return _From(Derived(id_, bound.query, len(columns)), [], columns)

    def _join(self, node: pg.JoinExpr, outer: Scope) -> _From:
        if node.HasField("join_using_alias"):
            raise unsupported("An alias for USING")
        left, right = self._from_item(node.larg, outer), self._from_item(node.rarg, outer)
        both = _cross_join(left, right)
        binder = self._expressions(Scope(outer, both.entries, both.columns))
        on = list(conjuncts(filter(None, [binder.optional(node.quals)])))

        shared = strings(node.using_clause)
        if node.is_natural:
            shared = [name for name, _ in left.columns if find(right.columns, name)]
        merged: Columns = []
        for name in shared:
            pair = Scope(columns=left.columns).column(name), Scope(columns=right.columns).column(name)
            on.append(Operator("=", pair))
            merged.append((name, _merged_column(node.jointype, *pair)))
        columns = merged + [column for column in both.columns if column[0] not in shared]

        if node.jointype == pg.JOIN_RIGHT:
            join = Join(JoinKind.LEFT, right.relation, left.relation, tuple(on))
        else:
            kind = JoinKind[pg.JoinType.Name(node.jointype).removeprefix("JOIN_")]
            join = Join(kind, left.relation, right.relation, tuple(on))
        return _aliased(_From(join, both.entries, columns), node.alias)

    def _next_id(self) -> int:
        self._relations += 1
        if self._relations > MAX_RELATIONS:
            raise unsupported(f"A statement with more than {MAX_RELATIONS} relations")
        return self._relations


def _cross_join(left: _From, right: _From) -> _From:
    join = Join(JoinKind.INNER, left.relation, right.relation)
    return _From(join, left.entries + right.entries, left.columns + right.columns)


def _aliased(item: _From, alias: pg.Alias) -> _From:
    if not alias.aliasname:
        return item
    renamed = [(name, expr) for name, (_, expr) in zip(strings(alias.colnames), item.columns, strict=False)]
    columns = renamed + item.columns[len(renamed) :]
    return replace(item, entries=[Entry(alias.aliasname, None, columns)], columns=columns)


def _merged_column(join_type: int, left: Expr, right: Expr) -> Expr:
    """The column that USING makes of two. Its type is their common type."""
    kept, other = (right, left) if join_type == pg.JOIN_RIGHT else (left, right)
    coalesced = Construct(Syntax.COALESCE, (left, right))
    if join_type == pg.JOIN_FULL:
        return coalesced
    if not (isinstance(kept, Ref) and kept.type and isinstance(other, Ref) and other.type):
        raise unsupported("USING on a computed column")
    if (kept.type.oid, kept.type.domain) == (other.type.oid, other.type.domain):
        if kept.type.typmod == other.type.typmod:
            return kept
        # The result has no length or scale, and an inner join prefers the side that has none either.
        chosen = other if join_type == pg.JOIN_INNER and other.type.typmod == -1 else kept
        return replace(chosen, type=replace(chosen.type or kept.type, typmod=-1))
    if kept.type.kind is other.type.kind is Kind.INTEGER:
        if INTEGER_MAX[kept.type.oid] > INTEGER_MAX[other.type.oid]:
            return kept
        return other if join_type == pg.JOIN_INNER else coalesced
    if kept.type.equal_means_identical(other.type):  # Such as varchar and text: the left's type wins.
        return kept if kept is left and kept.type.collation == other.type.collation else coalesced
    raise unsupported("USING on columns of different types")  # Either may supply the value.


def _sort_item(node: pg.Node, binder: ExpressionBinder, names: Sequence[str]) -> Expr:
    """In ORDER BY and DISTINCT ON, a bare name is an output column before it is an input column."""
    if (name := _bare_name(node)) in names:
        return Position(names.index(name) + 1)
    return Position(node.a_const.ival.ival) if node.a_const.HasField("ival") else binder.bind(node)


def _group_item(node: pg.Node, binder: ExpressionBinder, outputs: Columns) -> Expr:
    """In GROUP BY it is the other way round."""
    if node.HasField("grouping_set"):
        syntax, items = _GROUPING[node.grouping_set.kind], node.grouping_set.content
    elif node.HasField("row_expr") and node.row_expr.row_format == pg.COERCE_IMPLICIT_CAST:
        syntax, items = Syntax.GROUPING_LIST, node.row_expr.args
    elif node.a_const.HasField("ival"):
        return outputs[int(node.a_const.ival.ival) - 1][1]
    else:
        name = _bare_name(node)
        return find(binder.scope.columns, name) or find(outputs, name) or binder.bind(node)
    return Construct(syntax, tuple(_group_item(item, binder, outputs) for item in items))


def _bare_name(node: pg.Node) -> str:
    path = strings(node.column_ref.fields)
    return path[0] if len(path) == 1 else ""


def _is_repeatable(relation: Relation) -> bool:
    """Ties and float rounding may be settled differently each time, and PostgreSQL settles them once."""
    for node in walk(relation):
        match node:
            case Aggregate(Call("sum" | "avg", (Ref(type=Type(kind=Kind.INTEGER | Kind.NUMERIC)),))):
                continue
            case Aggregate(Call(name)) if name not in ("count", "min", "max", "bool_and", "bool_or"):
                return False
            case WindowCall() | Tail(limit=Expr()) | Tail(offset=Expr()) | Select(distinct=(_, *_)):
                return False
    return True


def _refuse_outer_aggregates(select: Select) -> None:
    """An aggregate of an outer query's columns belongs to that query, wherever it is written."""
    found = [
        node
        for node in walk(*above_grouping(select), *select.where, *filter(None, [select.source]), subqueries=False)
        if isinstance(node, Aggregate) or (isinstance(node, Construct) and node.syntax is Syntax.GROUPING)
    ]
    if found and free_relations(*found) & free_relations(select):
        raise unsupported("An aggregate of an outer query's columns")
