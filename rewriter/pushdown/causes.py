"""Why an engine query has many partial rows: which expression is to blame, and what would help.

The finish needs a partial row for each combination of the values that it reads. The blame goes to the condition,
grouping key or aggregate whose columns are estimated to have the most. All that is said follows from the plan, so it
tells a role no more than the plan does.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from rewriter.logical.deparse import render_expression
from rewriter.logical.nodes import (
    Aggregate,
    Cast,
    Derived,
    Expr,
    Literal,
    Node,
    Query,
    Record,
    Ref,
    Scan,
    Select,
    Template,
    Token,
)
from rewriter.logical.trees import (
    aggregates,
    group_keys,
    has_windows,
    is_aggregation,
    is_row_local,
    meant,
    position,
    rebuild,
    walk,
)
from rewriter.lowering.relation import Input
from rewriter.physical.type_rules import sorts_exactly
from rewriter.pushdown.partial_rows import PartialRows

_MOST_CHARACTERS = 200
_FILTER = "Add a condition that the engine can evaluate, so that fewer rows are left."
_SPELLINGS = {
    r"OPERATOR\(pg_catalog\.([^)]+)\)": r"\1",
    r'"?pg_catalog"?\.': "",
    r'"([a-z_][a-z0-9_]*)"': r"\1",
    " !~~": " NOT ~~",
    r"~~\*": "ILIKE",
    "~~": "LIKE",
}


class Cause(NamedTuple):
    detail: str  # With a hole for the expression, if there is one.
    expr: Expr | None = None
    hint: str | None = None


def cause_of_rows(
    select: Select,
    conditions: Sequence[Expr],
    rows: PartialRows,
    finished: Callable[[Expr], Expr],
    unsplit: Aggregate | None,
) -> Cause:
    """Find what keeps partial rows from being fewer.

    `finished` gives an expression as the finish computes it. `unsplit` is an aggregate that needs the rows themselves.
    """
    inputs = replace(rows.source.lowering.session_inputs, can_ask=False)
    source = rows.source.with_lowering(session_inputs=inputs, times={})
    if unsplit:
        return _stayed(unsplit, source)
    if not rows.query.grouped:
        return _cause_of_ungrouped(select, conditions, source)
    keys = list(group_keys(select.group_by)) if is_aggregation(select) else list(select.outputs)
    sizes = {each: rows.combinations(finished(each)) for each in (*conditions, *keys, *aggregates(select))}
    if not sizes or sizes[expr := max(sizes, key=sizes.__getitem__)] <= 1:
        return Cause("PostgreSQL needs them for a join or a subquery that the engine did not take", hint=_FILTER)
    if expr in keys and source.lower(expr):
        return Cause("it groups by {}, which has many values", expr, "Group by something coarser, or filter further.")
    return _stayed(expr, source)


def spelled(expr: Expr, query: Query) -> str:
    """Print a part of a statement for its author. It shows no literal, and nothing of the inside of a sealed view."""
    relations = {node.id: node for node in walk(query) if isinstance(node, Scan | Derived)}
    seen = count()

    def edit(node: Node) -> Node | None:
        match node:
            case Ref(relation, name):  # Columns that are computed from columns may double at each step.
                return column(relations.get(relation), name) if next(seen) < _MOST_CHARACTERS else Token("...")
            case Cast(arg, type_name):
                return Cast(rebuild(arg, edit), re.sub(r"\(.*\)", "", type_name))
            case Record():
                return Token("ROW(...)")
            case Template():  # Its text may have literals.
                return Token("...")
        return Select((Token("..."),)) if isinstance(node, Query) else Token("?") if isinstance(node, Literal) else None

    def column(relation: Scan | Derived | None, name: str) -> Node:
        columns: Sequence[Expr] = ()
        match relation:
            case Scan(alias=alias):
                return Token(f"{alias}.{name}")
            case Derived(sealed=view) if view:
                columns = [Token(f"{view.name}.{each.name}") for each in view.columns]
            case Derived(query=Select(outputs)):
                columns = outputs
        named = (rebuild(each, edit) for number, each in enumerate(columns, 1) if position(number) == name)
        return next(named, Token("..."))

    text = render_expression(rebuild(expr, edit))
    for pattern, plain in _SPELLINGS.items():
        text = re.sub(pattern, plain, text)
    return text[:_MOST_CHARACTERS] + "..." * (len(text) > _MOST_CHARACTERS)


def _cause_of_ungrouped(select: Select, conditions: Sequence[Expr], source: Input) -> Cause:
    if is_aggregation(select):
        return Cause("its grouping stayed in PostgreSQL", hint=_FILTER)
    if conditions:
        return _stayed(conditions[0], source)
    if has_windows(select):
        return Cause("its window functions stayed in PostgreSQL, which needs every row for them", hint=_FILTER)
    if not (select.tail.limit and select.tail.order_by):
        return Cause("the select neither groups nor limits its rows", hint="Aggregate the rows, or filter further.")
    if not (value := source.lower(key := meant(select.tail.order_by[0].expr, select))):
        return _stayed(key, source)
    if not sorts_exactly(value.physical):
        return Cause("sorting by {} stayed in PostgreSQL, as the engine may order its values differently", key, _FILTER)
    return Cause("LIMIT leaves many rows, or had to stay in PostgreSQL", hint=_FILTER)


def _stayed(expr: Expr, source: Input) -> Cause:
    """Blame the innermost part of an expression that the engine cannot evaluate, or else the whole."""
    is_aggregate = isinstance(expr, Aggregate)
    parts = [*expr.call.args, *filter(None, [expr.filter])] if isinstance(expr, Aggregate) else [expr]
    for part in parts:
        if is_row_local(part) and source.covers(part) and (failure := source.lowering.why_not(part)):
            blamed = failure[0] if source.covers(failure[0]) else part
            return Cause(f"{{}} stayed in PostgreSQL, as {failure[1]}", blamed, _FILTER)
    if not is_row_local(parts[0] if parts else expr):
        reason = "the engine could not take its subquery"
    elif not source.covers(expr):
        reason = "it reads a relation that the engine did not join"
    else:
        reason = "the engine cannot compute it in parts" if is_aggregate else "it is above an outer join"
    return Cause(f"{{}} stayed in PostgreSQL, as {reason}", expr, _FILTER)
