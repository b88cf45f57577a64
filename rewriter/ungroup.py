"""A finish that does not group again, where each of its groups is one partial row.

The total of one row is that row's value. It holds for the engine's own rows, and not once others are appended.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from catalog.types import FLOAT8, INT8, NUMERIC, TIMES, Kind, Type
from rewriter.forms import groups_exactly
from rewriter.scalars import EngineQuery, Inexact, Output, found, require
from rewriter.tree import (
    Aggregate,
    Call,
    Cast,
    Construct,
    Expr,
    Node,
    Partial,
    Query,
    Ref,
    Select,
    Syntax,
    position,
    rebuild,
    rebuild_below,
)

_KEPT_BY_EXTREMES = (Kind.INTEGER, Kind.NUMERIC, Kind.FLOAT, *TIMES)  # The greatest varchar is a text.


def ungrouped(finish: Query, queries: Mapping[int, EngineQuery]) -> Query:
    """`queries` is by partial."""

    def edit(node: Node) -> Select | None:
        if not isinstance(node, Select):
            return None
        select = rebuild_below(node, edit)
        if isinstance(source := select.source, Partial):
            with suppress(Inexact):
                return _row_by_row(select, source.id, queries[source.id])
        return select

    return rebuild(finish, edit)


def _row_by_row(select: Select, id_: int, query: EngineQuery) -> Select:
    columns: dict[Expr, Output] = {Ref(id_, position(n)): each for n, each in enumerate(query.outputs, 1)}
    require(query.grouped and select.group_by)
    require({columns.get(key) for key in select.group_by} == set(query.keys))
    require(all(groups_exactly(key.form) for key in query.keys))

    def edit(node: Node) -> Expr | None:
        match node:
            case Aggregate(Call(name, (arg,), "pg_catalog"), distinct=False, order_by=(), filter=None):
                return _of_one_value(name, arg, found(columns.get(arg)).form.type)
            case Aggregate() | Construct(Syntax.GROUPING) | Select():
                raise Inexact
        return None

    rows = rebuild_below(select, edit)
    return replace(rows, where=(*rows.where, *filter(None, [rows.having])), group_by=(), having=None)


def _of_one_value(aggregate: str, value: Expr, type_: Type) -> Expr:
    """With the aggregate's type."""
    if aggregate == "sum" and type_.oid == INT8.oid:
        return Cast(value, NUMERIC.name)
    if aggregate == "sum":
        require(type_.oid in (NUMERIC.oid, FLOAT8.oid))
    else:
        require(aggregate in ("min", "max") and type_.kind in _KEPT_BY_EXTREMES)
    return value
