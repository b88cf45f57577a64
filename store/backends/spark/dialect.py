"""Engine queries in Spark's SQL, under the settings that `cluster.py` makes.

Spark widens and narrows types by rules of its own, so each computed number is cast to its physical type. In ANSI mode
a cast that does not fit raises. A timestamp is an instant, read in UTC. Infinite times are the extreme counts.

Spark's parser looks ahead to the end of each parenthesis, CAST and CASE, which takes seconds once they nest deeply.
So functions are written in their place wherever there is one.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import TypeGuard

from catalog.tables import quote_identifier
from catalog.types import TIMES, Kind
from rewriter.physical.calendar import POSTGRES_EPOCH, UNIX_EPOCH, steps_of, unit_of
from rewriter.physical.datums import UNIX_DAY
from rewriter.physical.nodes import (
    PERCENTILES,
    PICKS,
    Capabilities,
    ClassOf,
    EngineQuery,
    Joining,
    Measure,
    Nested,
    OneOf,
    Op,
    Operation,
    Output,
    PhysicalType,
    Scalar,
    Stored,
    Value,
    Window,
)
from store.engine.standard_sql import (
    DECIMAL_DIGITS,
    PLACES,
    Relations,
    calendar_field,
    class_name,
    hexadecimal,
    offset_sql,
    one_of_sql,
    operation_sql,
    partition_by,
    sort_keys,
    source_sql,
    spelled,
    standard_type,
)

CAPABILITIES = Capabilities(frozenset(op for op in Op if op.value.spark), DECIMAL_DIGITS)

_INFINITIES = {Kind.DATE: 2**31 - 1, Kind.TIMESTAMP: 2**63 - 1, Kind.TIMESTAMPTZ: 2**63 - 1}
_SUFFIXES = {"SMALLINT": "S", "INTEGER": "", "BIGINT": "L"}
_PLAIN_TEXT = re.compile(r"[ !#%&(-\[\]-~]*")  # Printable ASCII, without quotes, dollars and backslashes.
# Without LEFT, Spark would take SEMI or ANTI for an alias, and make an inner join.
_JOINS = {Joining.INNER: "INNER", Joining.LEFT: "LEFT", Joining.SEMI: "LEFT SEMI", Joining.ANTI: "LEFT ANTI"}
_RANKS = (Op.ROW_NUMBER, Op.RANK, Op.DENSE_RANK, Op.NTILE)


def nested_sql(nested: Nested, relations: Mapping[str, str] = {}) -> str:
    query = nested.query
    names = [quote_identifier(nested.column_name(number)) for number in range(len(query.outputs))]
    columns = [f"{_output(each)} AS {name}" for each, name in zip(query.outputs, names, strict=True)]
    rest, top = _clauses(query, relations), query.top
    order = sort_keys(map(scalar_sql, top.keys), top.directions) if top else ""
    if top and top.with_ties:
        rank = f'rank() OVER ({partition_by(map(scalar_sql, top.partition))}ORDER BY {order}) AS "#rank"'
        select = (
            f'SELECT {", ".join(names)} FROM (SELECT {", ".join(columns)}, {rank} {rest}) WHERE "#rank" <= {top.count}'
        )
    else:
        select = f"SELECT {', '.join(columns)} {rest}" + (f" ORDER BY {order} LIMIT {top.count}" if top else "")
    others = [nested_sql(Nested(nested.alias, other), relations) for other in query.appended]
    return f"({' UNION ALL '.join([f'({select})', *others]) if others else select})"


def scalar_sql(scalar: Scalar) -> str:
    match scalar:
        case Stored(name):
            return quote_identifier(name)
        case Value():
            return _value(scalar)
        case OneOf():
            return _one_of(scalar)
        case ClassOf():
            return _label(scalar)
        case Window():
            return _typed(_window(scalar), scalar.physical)
        case Operation():
            return _typed(_operation(scalar), scalar.physical)
    raise TypeError(scalar)


key_sql = scalar_sql  # No column is coded.


def type_sql(physical: PhysicalType) -> str:
    return standard_type(physical) or "STRING"


def from_text(sql: str, physical: PhysicalType) -> str:
    """SQL that reads what PostgreSQL prints in ISO style and UTC, and what DuckDB does."""
    finite = sql if type_sql(physical) == "STRING" else f"CAST({sql} AS {type_sql(physical)})"
    if physical.kind not in TIMES:
        return finite
    late, early = (_value(Value(each, physical)) for each in (math.inf, -math.inf))
    return f"CASE {sql} WHEN 'infinity' THEN {late} WHEN '-infinity' THEN {early} ELSE {finite} END"


def to_text(sql: str, physical: PhysicalType) -> str:
    if physical.kind not in TIMES:
        return f"CAST({sql} AS STRING)"
    late, early = (_value(Value(each, physical)) for each in (math.inf, -math.inf))
    finite = f"CAST({sql} AS STRING)" + " || '+00'" * (physical.kind is Kind.TIMESTAMPTZ)
    return f"CASE {sql} WHEN {late} THEN 'infinity' WHEN {early} THEN '-infinity' ELSE {finite} END"


def among_sql(column: Stored, texts: Iterable[str]) -> str:
    """A test that a column has one of these values. They may be too wide for it, and then match nothing."""
    return f"{key_sql(column)} IN ({', '.join(_read(text, column.physical, 'TRY_CAST') for text in texts)})"


def sample_sql(one_in: int) -> str:
    return f"rand(0) * {one_in} < 1"


def texts_sql(columns: Mapping[str, Sequence[str | None]]) -> str:
    """A relation, as one constant."""
    coded = ";".join(map(hexadecimal, zip(*columns.values(), strict=True)))
    listed = ", ".join(f"{_decoded(f'cells[{at}]')} AS {quote_identifier(name)}" for at, name in enumerate(columns))
    rows = f"SELECT split(col, ',') AS cells FROM explode(split('{coded}', ';'))"
    return f"(SELECT {listed} FROM ({rows}){' WHERE FALSE' * (not any(columns.values()))})"


def _clauses(query: EngineQuery, relations: Relations) -> str:
    """All that follows the select list, up to its order."""
    source = source_sql(query, relations, nested_sql, _classes)
    for join in query.joins:
        source += f" {_JOINS[join.kind]} JOIN {nested_sql(join.nested, relations)} ON {_conjunction(join.on) or 'TRUE'}"
    rest = f"FROM {source}" + (f" WHERE {_conjunction(query.filter)}" if query.filter else "")
    if not (query.grouped and query.keys):
        return rest
    places = [str(at) for at, each in enumerate(query.outputs, 1) if not isinstance(each, Measure)]
    others = (_typed(scalar_sql(each), each.physical) for each in query.split_by)  # A bare number would be a place.
    return f"{rest} GROUP BY {', '.join([*places, *others])}"


def _conjunction(terms: Iterable[Scalar]) -> str:
    return " AND ".join(map(scalar_sql, terms))


def _typed(sql: str, physical: PhysicalType) -> str:
    """The SQL cast to its physical type, if it is a number. The cast also stands in for parentheses."""
    if physical.kind is Kind.NUMERIC:
        return f"({sql})::{type_sql(physical)}"
    if physical.kind in (Kind.INTEGER, Kind.FLOAT):
        return f"{type_sql(physical).lower().replace('integer', 'int')}({sql})"
    return f"({sql})" if physical.kind is Kind.BOOLEAN else sql


def _output(output: Output) -> str:
    if not isinstance(output, Measure):
        return scalar_sql(output)
    call = _call(output)
    if output.op in PERCENTILES:
        place = PLACES[output.op].format(f=scalar_sql(output.args[1]), n=f"size({call})::DOUBLE")
        call = f"if(size({call}) = 0, NULL, element_at({call}, int({place})))"
    elif output.op is Op.SUM and output.physical.has_minus_zero:  # Spark starts a sum from zero.
        is_negative = _call(output, "bool_and(startswith(CAST({args} AS STRING), '-'))")
        call = f"if({call} = 0 AND {is_negative}, -{call}, {call})"
    return _typed(f"coalesce({call}, 0)" if output.op is Op.TOTAL else call, output.physical)


def _call(measure: Measure, template: str | None = None) -> str:
    """An aggregate's call. Its filter becomes NULLs, which aggregates skip: a window takes no FILTER."""
    op, args = measure.op, list(map(scalar_sql, measure.args)) or ["1"]
    if op in PERCENTILES:
        args, template = args[:1], "sort_array(collect_list({0}))"
    elif op is Op.COUNT_DISTINCT and len(args) > 1:
        args = [f"struct({', '.join(f'{arg} AS f{number}' for number, arg in enumerate(args))})"]
    elif op is Op.SUM and measure.args[0].physical.kind is Kind.INTEGER and measure.args[0].physical.bound >= 2**31:
        args = [f"CAST({args[0]} AS DECIMAL(20, 0))"]  # Or its sum would be a BIGINT.
    elif op in (Op.AT_MIN, Op.AT_MAX):
        args[1] = f"if({args[0]} IS NULL, NULL, {args[1]})"
    if measure.filter:
        args = [f"if({scalar_sql(measure.filter)}, {arg}, NULL)" for arg in args]
    return spelled(template or op.value.spark, args)


def _window(window: Window) -> str:
    function, op = window.function, window.function.op
    order = sort_keys(map(scalar_sql, window.order), window.directions) or "1"  # Spark wants one. All rows tie in it.
    frame = "" if op in (*_RANKS, Op.LAG, Op.LEAD) else window.frame
    if op in (*_RANKS, *PICKS):
        args = [str(each.value) if _is_whole_number(each) else scalar_sql(each) for each in function.args]
        call = spelled(op.value.spark, args)
    else:
        call = _call(function)
    return f"{call} OVER ({partition_by(map(scalar_sql, window.partition))}ORDER BY {order} {frame})"


def _is_whole_number(scalar: Scalar) -> TypeGuard[Value]:
    return isinstance(scalar, Value) and type(scalar.value) is int and scalar.physical.kind is Kind.INTEGER


def _operation(operation: Operation) -> str:
    op, physical, first = operation.op, operation.physical, operation.args[0]
    if op is Op.SHIFT:
        return f"{scalar_sql(first)} + {offset_sql(first, steps_of(operation.args[1:]), scalar_sql, 'if({}, {}, {})')}"
    if field := calendar_field(operation):
        return f"{field[0]}({_date(field[1])}) - 1"
    args = list(map(scalar_sql, operation.args if op is Op.MULTIPLY else _of_one_scale(operation.args)))
    if physical.kind is Kind.BOOLEAN:  # Parquet's filters tell minus zero from zero. Adding zero removes it.
        for at, arg in enumerate(operation.args):
            if arg.physical.kind is Kind.FLOAT and not isinstance(arg, Stored):
                args[at] = _typed(f"{args[at]} + 0", arg.physical)
    match operation:
        case Operation(Op.ROUND | Op.TRUNCATE, (_, Value(places))):
            args = [scalar_sql(first), str(places)]
        case Operation(Op.CAST):
            return _cast(args[0], first.physical, physical)
        case Operation(Op.CASE, (_, _, _)):
            return f"if({', '.join(args)})"
    return operation_sql(op.value.spark, operation, args, type_sql(physical), _date)


def _of_one_scale(args: Sequence[Scalar]) -> Sequence[Scalar]:
    """The operands, with their decimals cast to one scale. Where 38 digits cannot hold both, Spark would round."""
    decimals = [each.physical for each in args if each.physical.kind is Kind.NUMERIC]
    if len(scales := {physical.scale for physical in decimals}) < 2:
        return args
    common = replace(decimals[0], scale=max(scales), bound=CAPABILITIES.largest_decimal)
    return [Operation(Op.CAST, (each,), common) if each.physical.kind is Kind.NUMERIC else each for each in args]


def _cast(sql: str, given: PhysicalType, wanted: PhysicalType) -> str:
    """The SQL of an `Op.CAST` from text or between times. That of a number is left to `_typed`."""
    if given.as_text:
        return from_text(sql, wanted)
    if given.kind not in TIMES or type_sql(given) == type_sql(wanted):
        return sql
    infinities = (f"WHEN {_value(Value(x, given))} THEN {_value(Value(x, wanted))}" for x in (math.inf, -math.inf))
    return f"CASE {sql} {' '.join(infinities)} ELSE CAST({sql} AS {type_sql(wanted)}) END"


def _date(days: Scalar) -> str:
    if isinstance(days, Operation) and days.op is Op.ORDINAL:
        return scalar_sql(days.args[0])
    return f"date_from_unix_date(int({scalar_sql(days)} - {UNIX_DAY}))"


def _value(constant: Value) -> str:
    value, physical = constant.value, constant.physical
    if value is None:
        return f"CAST(NULL AS {type_sql(physical)})"
    if physical.kind in TIMES and isinstance(value, int | float):
        if math.isinf(value):
            count = _INFINITIES[physical.kind] * (1 if value > 0 else -1)
        else:
            count = int(value) + (POSTGRES_EPOCH - UNIX_EPOCH) // unit_of(physical)
        return f"{'date_from_unix_date' if physical.kind is Kind.DATE else 'timestamp_micros'}({count})"
    return _read(f"{value:f}" if isinstance(value, Decimal) else str(value), physical)


def _read(text: str, physical: PhysicalType, cast: str = "CAST") -> str:
    """The literal of the value that is printed as `text`. Lists of these are long, so the commonest are short."""
    if physical.kind is Kind.INTEGER and cast == "CAST":
        return f"{int(text)}{_SUFFIXES[type_sql(physical)]}"
    if physical.kind in TIMES and text.endswith("infinity"):
        return _value(Value(float(text), physical))
    literal = f"'{text}'" if _PLAIN_TEXT.fullmatch(text) else f"CAST(X'{text.encode().hex()}' AS STRING)"
    return literal if type_sql(physical) == "STRING" else f"{cast}({literal} AS {type_sql(physical)})"


def _one_of(test: OneOf) -> str:
    values = ", ".join(_read(text, test.subject.physical) for text in test.texts if text is not None)
    return one_of_sql(test, scalar_sql(test.subject), values)


def _label(key: ClassOf) -> str:
    if key.labels is None:
        return class_name(key)
    labels = hexadecimal(key.labels or [None])
    return from_text(_decoded(f"element_at(split('{labels}', ','), {class_name(key)}::INTEGER)"), key.physical)


def _classes(key: ClassOf) -> str:
    """The join that gives each row its number. The engine and the kernel may spell one value in two ways."""
    name = class_name(key)
    columns = [f'{name[:-1]}_{number}"' for number in range(len(key.subjects))]
    rows = texts_sql({f"t{at}": texts for at, texts in enumerate(key.texts)} | {"n": list(map(str, key.numbers))})
    values = [from_text(f"t{at}", subject.physical) for at, subject in enumerate(key.subjects)]
    listed = ", ".join(f"{value} AS {column}" for value, column in zip(values, columns, strict=True))
    on = " AND ".join(f"{scalar_sql(each)} <=> {column}" for each, column in zip(key.subjects, columns, strict=True))
    return f" JOIN (SELECT {listed}, min(n::BIGINT) AS {name} FROM {rows} GROUP BY {', '.join(values)}) ON {on}"


def _decoded(item: str) -> str:
    return f"CAST(unhex(nullif({item}, '-')) AS STRING)"
