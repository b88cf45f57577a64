"""Binding a select: from PostgreSQL's parse tree to a logical `Query` in which every name is resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from postgast import pg_query_pb2 as pg

from rewriter.binder.casts import veiled
from rewriter.binder.context import Bound, Context, Names
from rewriter.binder.expressions import ExpressionBinder
from rewriter.binder.from_clause.items import bind_from
from rewriter.binder.from_clause.source import unpadded, with_presence
from rewriter.binder.from_clause.using import refuse_unmerged
from rewriter.binder.inlining.inliner import Inliner
from rewriter.binder.parse import Statement, strings
from rewriter.binder.routines.checks import Effects, respelled
from rewriter.binder.scope import Columns, Scope, find, output_name
from rewriter.binder.set_functions import without_set_calls
from rewriter.logical.nodes import (
    Aggregate,
    Construct,
    Expr,
    Position,
    Record,
    Ref,
    Select,
    SetOperation,
    Syntax,
    Tail,
    Values,
)
from rewriter.logical.trees import (
    above_grouping,
    aggregates,
    distinct_size_of,
    free_relations,
    group_keys,
    has_grouping_sets,
    position,
    size_of,
    uncast,
    walk,
)
from rewriter.refusal import unsupported

MAX_NODES = 50_000

_FEW_NODES, _MOST_REPEATS = 2_000, 16  # BETWEEN and GROUP BY 1 repeat an expression, and so double it where they nest.

_GROUPING = {
    pg.GROUPING_SET_EMPTY: Syntax.GROUPING_LIST,
    pg.GROUPING_SET_ROLLUP: Syntax.ROLLUP,
    pg.GROUPING_SET_CUBE: Syntax.CUBE,
    pg.GROUPING_SET_SETS: Syntax.GROUPING_SETS,
}


def bind(statement: Statement, names: Names, slots: Mapping[int, int] = {}) -> Bound:
    """Resolve a statement's names. `slots` numbers its literals by their offset in the text."""
    context = Context(names, slots, _query, names.overloads)
    bound = context.query(statement.tree, Scope())
    if context.not_inlined and not bound.scans:  # Only such a function can have read a fact.
        raise context.not_inlined[0]
    query, effects = bound.query, Effects()
    if names.overloads and names.checks_calls:
        _, query, effects = Inliner(context).finished(statement, query)
    elif names.overloads:
        query, effects = respelled(query, names.overloads)
    return Bound(veiled(query, names.casts), bound.names, effects)


def _query(context: Context, node: pg.SelectStmt, outer: Scope) -> Bound:
    outer = _with_ctes(node.with_clause, outer)
    if node.values_lists:
        return _values(context, node, outer)
    if node.op == pg.SETOP_NONE:
        return _select(context, node, outer)
    left, right = _query(context, node.larg, outer), _query(context, node.rarg, outer)
    operator = pg.SetOperation.Name(node.op).removeprefix("SETOP_") + " ALL" * node.all
    tail = _tail(node, context.expressions(outer), left.names)
    return Bound(SetOperation(operator, left.query, right.query, tail), left.names)


def _with_ctes(clause: pg.WithClause, outer: Scope) -> Scope:
    """Add a scope for each CTE. One sees those before it, or under RECURSIVE all of them."""
    added: list[dict[str, tuple[pg.CommonTableExpr, Scope]]] = []
    for cte in (item.common_table_expr for item in clause.ctes):
        added.append({cte.ctename: (cte, outer)})
        outer = Scope(outer, ctes=added[-1])
    for ctes in added if clause.recursive else ():
        ctes.update({name: (cte, outer) for name, (cte, _) in ctes.items()})
    return outer


def _select(context: Context, node: pg.SelectStmt, outer: Scope) -> Bound:
    source = bind_from(context, node.from_clause, outer)
    windows = {window.window_def.name: window.window_def for window in node.window_clause}
    scope = Scope(outer, source.entries if source else [], source.columns if source else [], windows=windows)
    scope = replace(scope, unpadded=unpadded(source.relation if source else None))
    binder = context.expressions(scope)

    outputs: Columns = []
    for target in (item.res_target for item in node.target_list):
        if (columns := binder.star(target.val)) is not None:
            outputs += columns
        else:
            expr = binder.bind(target.val)
            outputs.append((target.name or output_name(target.val), expr))
    names = tuple(name for name, _ in outputs)
    distinct_on = (item for item in node.distinct_clause if item.WhichOneof("node"))
    select = Select(
        tuple(expr for _, expr in outputs),
        source.relation if source else None,
        context.conditions(node.where_clause, binder),
        tuple(_group_item(item, binder, outputs) for item in node.group_clause),
        node.group_distinct,
        binder.optional(node.having_clause),
        tuple(_sort_item(item, binder, names) for item in distinct_on) if node.distinct_clause else None,
        _tail(node, binder, names),
    )
    _check_size(select)
    refuse_unmerged(select)
    _refuse_outer_aggregates(select)
    _refuse_twin_keys(select)
    _refuse_rows_above_sets(select)
    for window in windows.values() if not (select.group_by or aggregates(select)) else ():
        keys = (*binder.each(window.partition_clause), *binder.sort_keys(window.order_clause))
        if any(isinstance(key, Aggregate) for key in walk(*keys)):  # It makes the select an aggregation.
            raise unsupported("An aggregate in an unused window")
    return Bound(without_set_calls(context, with_presence(context, select)), names)


def _values(context: Context, node: pg.SelectStmt, outer: Scope) -> Bound:
    rows = tuple(Construct(Syntax.ROW, context.expressions(outer).fields(row.list.items)) for row in node.values_lists)
    values, numbers = Values(context.next_id(), rows), range(1, len(rows[0].args) + 1)
    select = Select(tuple(Ref(values.id, position(number)) for number in numbers), values)
    for column, *listed in zip(select.outputs, *(row.args for row in rows), strict=True):
        context.made_of[column] = tuple(listed)
        if context.has_one_spelling(*listed):
            context.spelled_one_way.add(column)
    names = tuple(f"column{number}" for number in numbers)
    scope = Scope(outer, columns=list(zip(names, select.outputs, strict=True)))
    return Bound(replace(select, tail=_tail(node, context.expressions(scope), names)), names)


def _tail(node: pg.SelectStmt, binder: ExpressionBinder, names: Sequence[str]) -> Tail:
    return Tail(
        binder.sort_keys(node.sort_clause, lambda item: _sort_item(item, binder, names)),
        binder.optional(node.limit_count),
        binder.optional(node.limit_offset),
        node.limit_option == pg.LIMIT_OPTION_WITH_TIES,
    )


def _check_size(select: Select) -> None:
    size = size_of(select)
    if size > MAX_NODES or (size > _FEW_NODES and size > _MOST_REPEATS * distinct_size_of(select)):
        raise unsupported("A statement this large")


def _sort_item(node: pg.Node, binder: ExpressionBinder, names: Sequence[str]) -> Expr:
    """Bind a key of ORDER BY or DISTINCT ON, where a bare name is an output column before it is an input column."""
    if (name := _bare_name(node)) in names:
        return Position(names.index(name) + 1)
    return Position(node.a_const.ival.ival) if node.a_const.HasField("ival") else binder.bind(node)


def _group_item(node: pg.Node, binder: ExpressionBinder, outputs: Columns) -> Expr:
    """Bind an item of GROUP BY, where a bare name is an input column before it is an output column."""
    if node.HasField("grouping_set"):
        syntax, items = _GROUPING[node.grouping_set.kind], node.grouping_set.content
    elif node.HasField("row_expr") and node.row_expr.row_format == pg.COERCE_IMPLICIT_CAST:
        syntax, items = Syntax.GROUPING_LIST, node.row_expr.args
    elif node.a_const.HasField("ival"):
        return outputs[int(node.a_const.ival.ival) - 1][1]
    else:
        name = _bare_name(node)
        return (not find(binder.scope.columns, name) and find(outputs, name)) or binder.bind(node)
    return Construct(syntax, tuple(_group_item(item, binder, outputs) for item in items))


def _bare_name(node: pg.Node) -> str:
    path = strings(node.column_ref.fields)
    return path[0] if len(path) == 1 else ""


def _refuse_twin_keys(select: Select) -> None:
    """Refuse grouping sets with a key that is selected twice.

    Two outputs that PostgreSQL finds equal are blanked apart if named by position, and together if spelled out.
    """
    keys = set(group_keys(select.group_by)) if has_grouping_sets(select) else set()
    shown = [uncast(output) for output in select.outputs if output in keys]
    if len(set(shown)) < len(shown):
        raise unsupported("Selecting a key of grouping sets twice, or beside a cast of it,")


def _refuse_rows_above_sets(select: Select) -> None:
    """Refuse a whole row beside grouping sets. They would blank its fields, but not those of PostgreSQL's row."""
    nodes = walk(*above_grouping(select), *select.group_by)
    if has_grouping_sets(select) and any(isinstance(node, Record) for node in nodes):
        raise unsupported("A whole row in a select with grouping sets")


def _refuse_outer_aggregates(select: Select) -> None:
    """Refuse an aggregate of an outer query's columns: it belongs to that query, wherever it is written."""
    found = [
        node
        for node in walk(*above_grouping(select), *select.where, *filter(None, [select.source]), subqueries=False)
        if isinstance(node, Aggregate) or (isinstance(node, Construct) and node.syntax is Syntax.GROUPING)
    ]
    if found and free_relations(*found) & free_relations(select):
        raise unsupported("An aggregate of an outer query's columns")
