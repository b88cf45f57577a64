"""Rules that respell an expression, so that a join shows, the engine can group by it, or a roll-up has it."""

import re
from dataclasses import replace
from itertools import takewhile

from catalog.types import INT4, TIMES, TIMESTAMP, TIMESTAMPTZ, Kind
from rewriter.logical.join_graph import never_null_columns
from rewriter.logical.nodes import (
    NULL,
    Aggregate,
    Call,
    Cast,
    Construct,
    Expr,
    Literal,
    Node,
    Number,
    Query,
    Record,
    Select,
    String,
    Syntax,
    Volatile,
)
from rewriter.logical.trees import builtin, conjuncts, contains, nodes_of, rebuild_below, refs
from rewriter.logical.types import likely_type
from rewriter.normalize.context import Context

_TIME_FUNCTIONS = ("to_char", "date", "date_trunc", "date_bin", "timezone")
# What a format of to_char has if it shows anything finer than a unit. Quoted text can only make it seem finer.
_FINER_THAN = {"minute": "SS|MS|US|FF|TZ|OF", "hour": "MI", "day": r"HH|[AP]\.?M", "month": "[DWJI]"}
# The patterns of to_char that show one of these fields and nothing else.
_RECURRING = dict.fromkeys(("DAY", "Day", "day", "DY", "Dy", "dy", "D", "d", "ID", "id"), "isodow")
_RECURRING |= dict.fromkeys(("HH24", "hh24", "HH12", "hh12", "HH", "hh", "AM", "am", "PM", "pm"), "hour")
_RECURRING |= dict.fromkeys(("MI", "mi"), "minute")
_SKIP_NULLS = ("count", "sum", "avg", "min", "max", "bool_and", "bool_or")


def factor_or(select: Select, context: Context) -> Select:
    """Take out of an OR in WHERE the terms that all its branches have, since one may be a join.

    Condition: the term has no literal, and each branch has something besides.
    Example: `(a.k = b.k AND p) OR (a.k = b.k AND q)` becomes `a.k = b.k AND (p OR q)`.
    Near miss: in `(x = 1 AND p) OR (x = 1 AND q)`, the next statement may differ in just one of the literals.
    """
    return replace(select, where=conjuncts(map(_factored, select.where)))


def _factored(condition: Expr) -> Expr:
    if not isinstance(condition, Construct) or condition.syntax is not Syntax.OR:
        return condition
    branches = [conjuncts([branch]) for branch in condition.args]
    fixed = (term for term in branches[0] if not contains(Literal, term))
    common = [term for term in fixed if all(term in branch for branch in branches)]
    rests = [tuple(term for term in branch if term not in common) for branch in branches]
    if not common or not all(rests):
        return condition
    either = Construct(Syntax.OR, tuple(rest[0] if len(rest) == 1 else Construct(Syntax.AND, rest) for rest in rests))
    return Construct(Syntax.AND, (*common, either))


def coarsen_to_char(node: Node, context: Context) -> Node:
    """Truncate the time in a `to_char` to the finest unit that its format shows, which leaves it few values.

    Condition: the format is a literal, no user's function is named like a time function, and the statement has no
    grouping sets.
    Example: `to_char(t, 'YYYY-MM')` becomes `to_char(date_trunc('month', t::timestamp), 'YYYY-MM')`.
    One that shows only the weekday or the time of day keeps only those, so `to_char(t, 'HH24')` is of a time in 2001.
    Near miss: `to_char(t, 'YYYY-MM TZ')` shows the zone, which the cast would lose.
    """
    match node:
        case Call("to_char", (time, String(text)), None | "pg_catalog") if type_ := likely_type(time):
            units = list(takewhile(lambda unit: not re.search(_FINER_THAN[unit], text.upper()), _FINER_THAN))
            can_respell = context.user_routines.isdisjoint(_TIME_FUNCTIONS) and not context.has_grouping_sets
            if units and type_.kind in TIMES and can_respell:
                shown = Cast(time, TIMESTAMPTZ.name) if type_.kind is Kind.DATE else time  # As PostgreSQL takes it.
                local = Cast(shown, TIMESTAMP.name)
                coarse = _in_one_week(local, text) or builtin("date_trunc", String(units[-1]), local)
                return replace(node, args=(coarse, String(text)))
    return node


def _in_one_week(time: Expr, format_: str) -> Expr | None:
    """A time in the week from Monday 2001-01-01 that prints alike, if the format shows no more than that."""
    shown = {_RECURRING.get(word.removeprefix("FM").removeprefix("TM")) for word in re.findall(r"[^ :,/-]+", format_)}
    if not shown or None in shown or (len(shown) > 1 and not _can_repeat(time)):
        return None
    day, hour, minute = (
        Cast(builtin("extract", String(field), time), INT4.name) if field in shown else Number(first)
        for field, first in (("isodow", "1"), ("hour", "0"), ("minute", "0"))
    )
    return builtin("make_timestamp", Number("2001"), Number("1"), day, hour, minute, Number("0"))


def _can_repeat(time: Expr) -> bool:
    """Whether a time may be named once for each field. A `to_char` within it would multiply its own time again."""
    return not (contains(Volatile | Query, time) or any(each.name == "to_char" for each in nodes_of(Call, time)))


def case_to_filter(select: Select, context: Context) -> Select:
    """Turn an aggregate of a CASE into an aggregate with a FILTER.

    Condition: the aggregate skips NULLs and has no FILTER, and the CASE has one WHEN and no ELSE. Its result reads a
    column, or is a number that is only counted.
    Example: `sum(CASE WHEN p THEN x END)` becomes `sum(x) FILTER (WHERE p)`.
    Near miss: `sum(CASE WHEN p THEN x ELSE 0 END)` is 0 where no row passes, not NULL.
    """

    def edit(node: Node) -> Node | None:
        match node:
            case Aggregate(Call(name, (Construct(Syntax.CASE, (test, value, default)),)) as call, filter=None):
                is_typed_alike = refs(value) or (name == "count" and isinstance(value, Number))
                if name in _SKIP_NULLS and default == NULL and is_typed_alike:
                    return replace(node, call=replace(call, args=(value,)), filter=test)
        return node if isinstance(node, Query) else None

    return rebuild_below(select, edit, Aggregate)


def count_rows(select: Select, context: Context) -> Select:
    """Turn a count of what is never NULL into `count(*)`.

    Condition: it counts a number, a row, or a NOT NULL column that no outer join pads, with no DISTINCT or ORDER BY.
    Example: `count(1)` and `count(id)` become `count(*)`.
    Near miss: `count(b.id) FROM a LEFT JOIN b` leaves out the unmatched rows of a.
    """
    never_null = set(never_null_columns(select.source))

    def edit(node: Node) -> Node | None:
        match node:
            case Aggregate(Call("count", (arg,)) as call, distinct=False, order_by=()):
                if isinstance(arg, Number | Record) or arg in never_null:
                    return replace(node, call=replace(call, args=()))
        return node if isinstance(node, Query) else None

    return rebuild_below(select, edit, Aggregate)
