"""Engine queries in DuckDB's SQL. Every name here is pgwide's own, and every user's text is a literal."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal

from catalog.tables import quote_identifier
from catalog.types import FLOAT4, INT2, INT4, TIMES, Kind
from rewriter.moments import POSTGRES_EPOCH, UNIX_EPOCH, Steps, integer, steps_of, unit_of
from rewriter.render import quote_literal
from rewriter.scalars import (
    PERCENTILES,
    Capabilities,
    ClassOf,
    EngineQuery,
    Form,
    Measure,
    Nested,
    OneOf,
    Op,
    Operation,
    Output,
    Scalar,
    Stored,
    Value,
    all_of,
    core,
    operands,
)
from store.dictionary import Coded, passing_codes

CAPABILITIES = Capabilities(frozenset(Op), decimal_digits=38)

Relations = Mapping[str, str]  # What to read in place of some tables.

_EPOCH = datetime(2000, 1, 1)
_MOST_LISTED = 32
_DAY_ZERO = "DATE '0001-01-01'"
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
    Op.FIRST_DAY: f"(({_DAY_ZERO} + to_months({{}}::INTEGER))::DATE - {_DAY_ZERO})",
}
_AGGREGATES = {
    Op.COUNT: "count({})",
    Op.COUNT_DISTINCT: "count(DISTINCT {})",
    Op.SUM: "sum({})",
    Op.TOTAL: "sum({})",
    Op.MIN: "min({})",
    Op.MAX: "max({})",
    Op.ANY: "min({})",
    Op.AT_MIN: "arg_min({})",
    Op.AT_MAX: "arg_max({})",
}
_PLACES = {
    Op.PERCENTILE: "greatest(ceil({f} * {n}), 1)",
    Op.PERCENTILE_BELOW: "floor({f} * ({n} - 1)) + 1",
    Op.PERCENTILE_ABOVE: "ceil({f} * ({n} - 1)) + 1",
}


def query_sql(query: EngineQuery, guard: str | None = None, relations: Mapping[str, str] = {}) -> str:
    """Coded outputs stay codes."""
    values, rest = _clauses(query, guard, relations, "HAVING count(*) > 0")
    pairs = zip(values, query.outputs, strict=True)
    return f"SELECT {', '.join(sql if isinstance(o, Coded) else to_text(sql, o.form) for sql, o in pairs)} {rest}"


def nested_sql(nested: Nested, relations: Mapping[str, str] = {}, guard: str | None = None) -> str:
    values, rest = _clauses(nested.query, guard, relations, "")
    columns = []
    for number, (sql, output) in enumerate(zip(values, nested.query.outputs, strict=True)):
        cast = f"::{type_sql(output.form)}" if isinstance(output, Measure) else ""
        columns.append(f"{sql}{cast} AS {quote_identifier(nested.column_name(number))}")
    others = (nested_sql(Nested(nested.alias, other), relations) for other in nested.query.appended)
    return "(" + " UNION ALL ".join([f"SELECT {', '.join(columns)} {rest}", *others]) + ")"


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
        case Operation():
            return _operation(scalar)
    raise TypeError(scalar)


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


def _clauses(query: EngineQuery, guard: str | None, relations: Relations, if_no_keys: str) -> tuple[list[str], str]:
    """Its outputs, and all that follows the select list."""
    table = query.table
    source = relations.get(table) or quote_identifier(table) if isinstance(table, str) else nested_sql(table, relations)
    for join in query.joins:
        source += f" {join.kind.name} JOIN {nested_sql(join.nested, relations)} ON {_conjunction(join.on) or 'TRUE'}"
    keys = []
    for number, key in enumerate(query.keys if query.grouped else ()):
        if isinstance(key, ClassOf):
            source += f' JOIN {_classes(key)} c{number} ON {key_sql(key.subject)} IS NOT DISTINCT FROM c{number}."#of"'
        keys.append(f'c{number}."#class"' if isinstance(key, ClassOf) else _grouping_sql(key))
    rest = f"FROM {source}"
    if where := " AND ".join(filter(None, [guard, _conjunction(query.filter)])):
        rest += f" WHERE {where}"
    if query.grouped:
        rest += f" GROUP BY {', '.join(dict.fromkeys(keys))}" if keys else f" {if_no_keys}"
    if top := query.top:
        order = ", ".join(f"{scalar_sql(key)} {way}" for key, way in zip(top.keys, top.directions, strict=True))
        ties = f" QUALIFY rank() OVER (ORDER BY {order}) <= {top.count}"
        rest += ties if top.with_ties else f" ORDER BY {order} LIMIT {top.count}"
    if not any(measure.op in PERCENTILES for measure in query.measures):
        return list(map(_output, query.outputs)), rest.rstrip()
    # Each list is sorted once, however many values are picked from it.
    inner = list(dict.fromkeys(map(_output, query.outputs)))
    listed = ", ".join(f"{sql} AS o{number}" for number, sql in enumerate(inner))
    return [_picked(each, f"o{inner.index(_output(each))}") for each in query.outputs], f"FROM (SELECT {listed} {rest})"


def _grouping_sql(key: Scalar) -> str:
    labelled = _labelled(key)
    return key_sql(labelled[1] if labelled else core(key))


def _labelled(choice: Scalar) -> tuple[list[Scalar], Scalar] | None:
    """A choice among texts, as those texts and a choice of position among them. Numbers group faster."""
    if not (isinstance(choice, Operation) and choice.op is Op.CASE and choice.form.kind is Kind.TEXT):
        return None
    args = list(choice.args)
    results = [*range(1, len(args), 2), len(args) - 1]
    labels = list(dict.fromkeys(args[at] for at in results))
    if not all(isinstance(label, Value) for label in labels):
        return None
    for at in results:
        args[at] = integer(labels.index(args[at]) + 1)
    return labels, Operation(Op.CASE, tuple(args), args[-1].form)


def _output(output: Output) -> str:
    if not isinstance(output, Measure):
        return key_sql(output)
    op, args = output.op, output.args
    conditions = [scalar_sql(output.filter)] if output.filter else []
    if op in PERCENTILES:
        conditions.append(f"{key_sql(args[0])} IS NOT NULL")
        return f"list_sort(list({scalar_sql(args[0])}) FILTER (WHERE {' AND '.join(conditions)}))"
    if op in (Op.COUNT, Op.COUNT_DISTINCT):
        listed = ", ".join(key_sql(core(arg)) for arg in args) or "*"
    else:
        listed = ", ".join(map(key_sql if op is Op.ANY else scalar_sql, args))
    call = _AGGREGATES[op].format(listed)
    call = f"({call} FILTER (WHERE {conditions[0]}))" if conditions else call
    if op is Op.ANY and isinstance(args[0], Coded):
        return args[0].dictionary.text_sql(call)
    return f"coalesce({call}, 0)" if op is Op.TOTAL else call


def _picked(output: Output, column: str) -> str:
    if not isinstance(output, Measure) or output.op not in PERCENTILES:
        return column
    return f"{column}[({_PLACES[output.op].format(f=scalar_sql(output.args[1]), n=f'len({column})::DOUBLE')})::BIGINT]"


def _operation(operation: Operation) -> str:
    op, form, first = operation.op, operation.form, operation.args[0]
    if op is Op.SHIFT:
        return f"({scalar_sql(first)} + {_offset(first, steps_of(operation.args[1:]))})"
    if labelled := _labelled(operation):
        return f"[{', '.join(map(scalar_sql, labelled[0]))}][{scalar_sql(labelled[1])}]"
    args = list(map(key_sql if op is Op.IS_NULL else scalar_sql, operation.args))
    match op:
        case Op.DIVIDE if form.kind is Kind.FLOAT:
            return f"({args[0]} / {args[1]})"
        case Op.IN:
            return f"({args[0]} IN ({', '.join(args[1:])}))"
        case Op.CAST:
            return args[0] if type_sql(first.form) == type_sql(form) else f"CAST({args[0]} AS {type_sql(form)})"
        case Op.CASE:
            branches = " ".join(f"WHEN {when} THEN {then}" for when, then in zip(args[:-1:2], args[1::2], strict=True))
            return f"CASE {branches} ELSE {args[-1]} END"
        case Op.MONTH_OF:  # Twice as fast as date_diff.
            is_date = isinstance(first, Operation) and first.op is Op.ORDINAL
            day = scalar_sql(operands(first)[0]) if is_date else f"({_DAY_ZERO} + {args[0]}::INTEGER)"
            return f"(year({day}) * 12 + month({day}) - 13)"
        case Op.ORDINAL:
            is_date = first.form.kind is Kind.DATE
            return f"({args[0]} - {_DAY_ZERO})" if is_date else f"(epoch_us({args[0]}) + {UNIX_EPOCH})"
        case Op.MOMENT:
            is_date = form.kind is Kind.DATE
            return f"({_DAY_ZERO} + {args[0]}::INTEGER)" if is_date else f"make_timestamp({args[0]} - {UNIX_EPOCH})"
    return "(" + f" {_INFIX[op]} ".join(args) + ")" if op in _INFIX else _TEMPLATES[op].format(", ".join(args))


def _offset(count: Scalar, steps: Steps) -> str:
    """A binary search. In a table clustered by time, whole vectors take the same way."""
    if len(steps) == 1:
        return f"({steps[0][1]})"
    half = len(steps) // 2
    subject, start = count, integer(steps[half][0])
    if isinstance(count, Operation) and count.op is Op.ORDINAL:
        subject = count.args[0]
        start = Value(steps[half][0] - POSTGRES_EPOCH // unit_of(subject.form), subject.form)
    before, after = _offset(count, steps[:half]), _offset(count, steps[half:])
    return f"CASE WHEN {scalar_sql(subject)} < {_value(start)} THEN {before} ELSE {after} END"


def _value(constant: Value) -> str:
    value, form = constant.value, constant.form
    if value is None:
        return f"NULL::{type_sql(form)}"
    if form.type.oid == INT4.oid and isinstance(value, int) and value >= 0:
        return str(value)
    if form.kind in TIMES:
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
    return f"({name} BETWEEN {values[0]} AND {values[-1]}" + f" AND {_among(name, values)}" * has_gaps + ")"


def _among(name: str, codes: Sequence[str]) -> str:
    """A long list is one constant: binding it item by item takes longer than the scan."""
    if len(codes) <= _MOST_LISTED:
        return f"{name} IN ({', '.join(codes)})"
    return f"{name} IN (SELECT unnest('[{','.join(codes)}]'::USMALLINT[]))"


def _one_of(test: OneOf) -> str:
    subject, texts = scalar_sql(test.subject), [text for text in test.texts if text is not None]
    values = ", ".join(from_text(quote_literal(text), test.subject.form) for text in texts[: _MOST_LISTED + 1])
    if len(texts) > _MOST_LISTED:
        values = f"SELECT {from_text(_unnested(texts), test.subject.form)}"
    terms = [f"{subject} IN ({values})"] * bool(texts) + [f"{key_sql(test.subject)} IS NULL"] * (None in test.texts)
    return f"({' OR '.join(terms) or 'FALSE'})"


def _classes(key: ClassOf) -> str:
    subject, values = key.subject, _unnested(key.texts)
    value = subject.dictionary.code_sql("v", is_joined_on=True) if isinstance(subject, Coded) else None
    numbers = f"unnest('[{','.join(map(str, key.numbers))}]'::INTEGER[])"
    return (
        f'(SELECT {value or from_text("v", subject.form)} AS "#of", min(n) AS "#class" '
        f"FROM (SELECT {values} AS v, {numbers} AS n) GROUP BY 1)"
    )


def _unnested(texts: Sequence[str | None]) -> str:
    """As one constant. In hexadecimal, no text can be taken for a separator."""
    coded = ",".join("-" if text is None else text.encode().hex() for text in texts)
    return f"decode(unhex(nullif(unnest(string_split('{coded}', ',')), '-')))"
