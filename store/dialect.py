"""Engine queries in DuckDB's SQL. Every name here is pgwide's own, and every user's text is a literal."""

import math
from collections.abc import Iterable
from datetime import datetime, timedelta
from decimal import Decimal

from catalog.tables import quote_identifier
from catalog.types import FLOAT4, INT2, INT4, Kind
from rewriter.render import quote_literal
from rewriter.scalars import Capabilities, EngineQuery, Form, Measure, OneOf, Op, Scalar, Stored, Value, all_of
from store.dictionary import Coded, passing_codes

CAPABILITIES = Capabilities(frozenset(Op), decimal_digits=38)

_EPOCH = datetime(2000, 1, 1)
NARROW_DIGITS = 18  # Up to here a DECIMAL is a 64-bit integer, and several times faster.
# A timestamptz is held as its UTC time, so that DuckDB's time zone rules never come into play.
_TYPES = {
    Kind.BOOLEAN: "BOOLEAN",
    Kind.DATE: "DATE",
    Kind.TIMESTAMP: "TIMESTAMP",
    Kind.TIMESTAMPTZ: "TIMESTAMP",
    Kind.UUID: "UUID",
}
_INFIX = {
    Op.AND: "AND",
    Op.OR: "OR",
    Op.IS_DISTINCT: "IS DISTINCT FROM",
    Op.EQUAL: "=",
    Op.NOT_EQUAL: "<>",
    Op.LESS: "<",
    Op.LESS_OR_EQUAL: "<=",
    Op.GREATER: ">",
    Op.GREATER_OR_EQUAL: ">=",
    Op.LIKE: "LIKE",
    Op.ADD: "+",
    Op.SUBTRACT: "-",
    Op.MULTIPLY: "*",
    Op.DIVIDE: "//",
    Op.MODULO: "%",
}
_TEMPLATES = {
    Op.NOT: "(NOT {})",
    Op.IS_NULL: "({} IS NULL)",
    Op.IS_TRUE: "({} IS TRUE)",
    Op.GREATEST: "greatest({})",
}
_AGGREGATES = {
    Op.COUNT: "count",
    Op.SUM: "sum",
    Op.MIN: "min",
    Op.MAX: "max",
    Op.AT_MIN: "arg_min",
    Op.AT_MAX: "arg_max",
}


def query_sql(query: EngineQuery, guard: str | None = None, rows: str | None = None) -> str:
    """Coded outputs stay codes. `rows` is a relation to read in place of the query's table."""
    outputs = ", ".join(
        key_sql(output) if isinstance(output, Coded) else to_text(_output(output), output.form)
        for output in query.outputs
    )
    sql = f"SELECT {outputs} FROM {rows or quote_identifier(query.table)}"
    if where := " AND ".join(filter(None, [guard, _conjunction(query.filter)])):
        sql += f" WHERE {where}"
    if query.grouped:
        keys = dict.fromkeys(key_sql(output) for output in query.outputs if not isinstance(output, Measure))
        sql += f" GROUP BY {', '.join(keys)}" if keys else " HAVING count(*) > 0"
    return sql


def key_sql(scalar: Scalar) -> str:
    """Something that groups and sorts as the value does."""
    return quote_identifier(scalar.name) if isinstance(scalar, Stored) else scalar_sql(scalar)


def scalar_sql(scalar: Scalar) -> str:
    if passing := passing_codes(scalar):
        return _has_code(*passing)
    match scalar:
        case Coded(name, _, dictionary):
            return dictionary.text_sql(quote_identifier(name))
        case Stored(name):
            return quote_identifier(name)
        case Value():
            return _value(scalar)
        case OneOf():
            return _one_of(scalar)
    args = list(map(key_sql if scalar.op is Op.IS_NULL else scalar_sql, scalar.args))
    if scalar.op in _INFIX:
        return "(" + f" {_INFIX[scalar.op]} ".join(args) + ")"
    if scalar.op is Op.IN:
        return f"({args[0]} IN ({', '.join(args[1:])}))"
    if scalar.op is Op.CAST:
        same = type_sql(scalar.args[0].form) == type_sql(scalar.form)
        return args[0] if same else f"CAST({args[0]} AS {type_sql(scalar.form)})"
    if scalar.op is Op.CASE:
        branches = " ".join(f"WHEN {when} THEN {then}" for when, then in zip(args[:-1:2], args[1::2], strict=True))
        return f"CASE {branches} ELSE {args[-1]} END"
    return _TEMPLATES[scalar.op].format(", ".join(args))


def type_sql(form: Form) -> str:
    match form.kind:
        case Kind.INTEGER:
            return {INT2.oid: "SMALLINT", INT4.oid: "INTEGER"}.get(form.type.oid, "BIGINT")
        case Kind.NUMERIC:
            width = NARROW_DIGITS if form.digits <= NARROW_DIGITS else CAPABILITIES.decimal_digits
            return f"DECIMAL({width}, {form.scale})"
        case Kind.FLOAT:
            return "FLOAT" if form.type.oid == FLOAT4.oid else "DOUBLE"
    return _TYPES.get(form.kind, "VARCHAR")


def from_text(sql: str, form: Form) -> str:
    """Reads what PostgreSQL prints in ISO style and UTC, and what `to_text` returns."""
    if form.kind is Kind.TIMESTAMPTZ:
        sql = f"replace({sql}, '+00', '')"
    return sql if type_sql(form) == "VARCHAR" else f"CAST({sql} AS {type_sql(form)})"


def to_text(sql: str, form: Form) -> str:
    if form.kind is Kind.TIMESTAMPTZ:
        return f"replace({sql}::VARCHAR || '+00', 'infinity+00', 'infinity')"
    return sql if type_sql(form) == "VARCHAR" else f"{sql}::VARCHAR"


def moment_text(constant: Value) -> str:
    """A date or a timestamp as PostgreSQL prints it in ISO style, with no zone."""
    if not isinstance(count := constant.value, int):
        return "infinity" if count == math.inf else "-infinity"
    if constant.form.kind is Kind.DATE:
        return (_EPOCH + timedelta(days=count)).date().isoformat()
    return (_EPOCH + timedelta(microseconds=count)).isoformat(" ", "microseconds").rstrip("0").rstrip(".")


def _output(output: Scalar | Measure) -> str:
    if not isinstance(output, Measure):
        return scalar_sql(output)
    args = map(key_sql if output.op is Op.COUNT else scalar_sql, output.args)
    call = f"{_AGGREGATES[output.op]}({', '.join(args) or '*'})"
    return f"({call} FILTER (WHERE {scalar_sql(output.filter)}))" if output.filter else call


def _value(constant: Value) -> str:
    value, form = constant.value, constant.form
    if value is None:
        return f"NULL::{type_sql(form)}"
    if form.type.oid == INT4.oid and isinstance(value, int) and value >= 0:
        return str(value)
    if form.kind in (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        value = moment_text(constant)
    text = quote_literal(f"{value:f}" if isinstance(value, Decimal) else str(value))
    return text if type_sql(form) == "VARCHAR" else f"{text}::{type_sql(form)}"


def _conjunction(terms: Iterable[Scalar]) -> str:
    """The tests of one coded column are taken together: apart, each may span nearly all the codes."""
    by_column: dict[Scalar, list[Scalar]] = {}
    for term in terms:
        passing = passing_codes(term)
        by_column.setdefault(passing[0] if passing else term, []).append(term)
    return " AND ".join(scalar_sql(all_of(tuple(together))) for together in by_column.values())


def _has_code(column: Coded, codes: set[int]) -> str:
    name = key_sql(column)
    if not codes:
        return f"({name} <> {name})"
    values = list(map(str, sorted(codes)))
    if len(codes) == 1:
        return f"({name} = {values[0]})"
    has_gaps = len(codes) <= max(codes) - min(codes)
    return f"({name} BETWEEN {values[0]} AND {values[-1]}" + f" AND {name} IN ({', '.join(values)})" * has_gaps + ")"


def _one_of(test: OneOf) -> str:
    column = scalar_sql(test.column)
    values = [from_text(quote_literal(text), test.column.form) for text in test.texts if text is not None]
    terms = [f"{column} IN ({', '.join(values)})"] * bool(values) + [f"{column} IS NULL"] * (None in test.texts)
    return f"({' OR '.join(terms) or 'FALSE'})"
