"""The table of engine operations: their types, when they are exact, and how each engine spells them.

An engine that offers an operation must give PostgreSQL's result for it, and must not raise unless the entry says so.
Numbers that meet in an operation are already of one physical type, and their bounds rule out overflow.

An entry that `implements` a PostgreSQL function, operator or construct is complete in itself: lowering, the session
inputs, the engines and the differential test all follow from it. It gives a boolean, a text, or an integer with a
bound. Any other entry is built by a rule in `lowering` or `pushdown`, which proves the condition that is noted here and
derives the result's physical type. Its cases are in `tests/operations/cases.py`.

SQL is a template, or a function of the operands' SQL. A template's fields are:

    {0}, {1}  an operand             {rest}  all operands but the first     {type}  the result's type
    {args}    all, with commas       {date}  the first operand, a count of days, as a date

DuckDB's must be safe to nest, and of the result's type. Spark's dialect wraps numbers and booleans, but nothing else.
The kernel's functions are in `store.kernel.operations`, as they need NumPy. What it lacks, DuckDB computes.
"""
# ruff: noqa: PIE796  # Entries compare by identity, so two that read alike are still two operations.

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from types import EllipsisType
from typing import Any

from catalog.types import ADDRESSES, BOOL, CIDR, FLOAT8, INT2, INT4, INT8, JSONB, NUMERIC, TEXT, TIMES, Kind, Type
from rewriter.logical.nodes import Syntax
from rewriter.physical.datums import UNIX_DAY, UNIX_EPOCH

NOT_EXACT = "the engine has no exact equivalent"


@dataclass(frozen=True)
class Operand:
    """The kinds of value that an operand may have, and whether it must be a constant that is not NULL."""

    kinds: Collection[Kind]
    is_constant: bool = False


@dataclass(frozen=True)
class IfKind:
    """One template where the first operand or the result is of this kind, and another elsewhere."""

    kind: Kind
    then: str
    otherwise: str


class Custom:
    """A spelling that needs more than the operands' SQL. The dialect has a case for it."""


Sql = str | IfKind | Callable[..., str] | Custom | None


@dataclass(frozen=True, eq=False)
class Entry:
    """A scalar operation. An engine whose SQL is None refuses it."""

    takes: tuple[Operand | EllipsisType, ...]  # An ellipsis allows any number more of the operand before it.
    gives: Type | None  # None if the rule that builds it decides.
    duckdb: Sql = None
    spark: Sql = None
    _: KW_ONLY
    is_strict: bool = True  # A NULL operand gives NULL.
    may_raise: bool = False  # On some values. The statement then goes to PostgreSQL.
    implements: str | Syntax | None = None  # The name of a built-in function or operator, or a construct.
    bound: int = 0  # Of an integer result: its greatest magnitude.
    exact_if: Callable[..., object] | None = None  # Given each constant's value, and each other's `PhysicalType`.
    reason: str = NOT_EXACT  # What a user is told when that is false.
    examples: tuple[str, ...] = ()  # Expressions over the table `edge` of `tests/operations/tables.py`.

    def operands(self, count: int) -> list[Operand] | None:
        """What each must be in a call with so many, if there is such a call."""
        listed = [each for each in self.takes if isinstance(each, Operand)]
        listed += listed[-1:] * (count - len(listed)) * (... in self.takes)
        return listed if len(listed) == count else None


class TextEntry(Entry):
    """An operation on each row's characters, for DuckDB alone.

    It is lowered only in a UTF-8 database, and only where a lookup or the finish would have too many values to do it.
    """


class AggregateEntry(Entry):
    """An aggregate or a window function."""


CUSTOM = Custom()
ANY, TRUTH, STRING, TIME = Operand(set(Kind)), Operand({Kind.BOOLEAN}), Operand({Kind.TEXT}), Operand(TIMES)
INTEGER, DOUBLE = Operand({Kind.INTEGER}), Operand({Kind.FLOAT})
EXACT, NUMBER = Operand({Kind.INTEGER, Kind.NUMERIC}), Operand({Kind.INTEGER, Kind.NUMERIC, Kind.FLOAT})
OPAQUE = Operand({Kind.OPAQUE})
_LONGEST = 1 << 30  # No text has more bytes.
_UNPADDED = ("substr(padded, 2, 3)", "right(padded, 2)", "length(padded)", "upper(padded)", "strpos(phrase, padded)")
_CHECKED_TEXT = "invoke(lambda t: CASE WHEN NOT regexp_full_match(t, {1}) THEN '?' ELSE t END, {0})"
_DAY_ZERO = "DATE '0001-01-01'"


def constant(operand: Operand) -> Operand:
    return Operand(operand.kinds, is_constant=True)


def _infix(symbol: str) -> tuple[Sql, Sql]:
    """DuckDB's and Spark's spelling of an operator between any number of operands."""
    return lambda *args: f"({f' {symbol} '.join(args)})", lambda *args: f" {symbol} ".join(args)


def _case(*args: str) -> str:
    branches = " ".join(f"WHEN {when} THEN {then}" for when, then in zip(args[:-1:2], args[1::2], strict=True))
    return f"CASE {branches} ELSE {args[-1]} END"


def _is_address(physical: Any) -> bool:
    return physical.type.oid in ADDRESSES


def _each(template: str, *arguments: str) -> tuple[str, ...]:
    return tuple(map(template.format, arguments))


def _both(template: str) -> tuple[Sql, Sql]:
    return template, template


class Op(Enum):
    """An engine operation. Its `value` is its entry: operands, result, then DuckDB's and Spark's spelling."""

    _value_: Entry
    __hash__ = object.__hash__  # Enum's own is written in Python, and plans are hashed for every statement.

    def __repr__(self) -> str:
        return str(self)  # The same in every process, for digests.

    # fmt: off
    # Logic.
    AND = Entry((TRUTH, ...), BOOL, *_infix("AND"), is_strict=False, implements=Syntax.AND,
        examples=("flag AND whole > 0", "flag AND NULL::boolean", "small BETWEEN -1 AND 6 AND flag"))
    OR = Entry((TRUTH, ...), BOOL, *_infix("OR"), is_strict=False, implements=Syntax.OR,
        examples=("flag OR whole > 0", "flag OR NULL::boolean", "word = 'a' OR word = 'absent' OR word IS NULL"))
    NOT = Entry((TRUTH,), BOOL, "(NOT {0})", "NOT {0}", implements=Syntax.NOT,
        examples=("NOT flag", "NOT (word = 'absent')", "NOT (word = 'a' AND word = 'A')", "NOT (flag OR small < 0)"))
    IS_TRUE = Entry((TRUTH,), BOOL, "({0} IS TRUE)", "{0} IS TRUE", is_strict=False, implements=Syntax.IS_TRUE,
        examples=("flag IS TRUE", "flag IS NOT TRUE", "flag IS FALSE", "(word = 'a') IS NOT FALSE"))
    IS_NULL = Entry((ANY,), BOOL, "({0} IS NULL)", "{0} IS NULL", is_strict=False)
    """Exact unless the operand may be a row, which is null if all its fields are."""
    CASE = Entry((TRUTH, ANY, ANY, ...), None, _case, _case)
    """Conditions and results in turn, then the default. With one condition, Spark's dialect writes `if`."""

    # Equality is exact on operands of one type whose equal values are identical. Order needs `sorts_exactly` too.
    EQUAL = Entry((ANY, ANY), BOOL, *_infix("="))
    NOT_EQUAL = Entry((ANY, ANY), BOOL, *_infix("<>"))
    IS_DISTINCT = Entry((ANY, ANY), BOOL, *_infix("IS DISTINCT FROM"), is_strict=False)
    IN = Entry((ANY, ANY, ...), BOOL, "({0} IN ({rest}))", "{0} IN ({rest})")
    """A value that is not a float, then constants."""
    LESS = Entry((ANY, ANY), BOOL, *_infix("<"))
    LESS_OR_EQUAL = Entry((ANY, ANY), BOOL, *_infix("<="))
    GREATER = Entry((ANY, ANY), BOOL, *_infix(">"))
    GREATER_OR_EQUAL = Entry((ANY, ANY), BOOL, *_infix(">="))

    # Text. Lowering gives these only operands with deterministic collations. A text result takes their collation.
    LIKE = Entry((STRING, constant(STRING)), BOOL, *_infix("LIKE"), implements="~~",
        exact_if=lambda _, pattern: not {"_", "\\"} & set(pattern),
        reason="the pattern has an underscore or a backslash",
        examples=tuple(f"word LIKE '{each}'" for each in ("", "%", "a%", "%b", "a%%b", "%é%", "%L%L", "%\n")))
    """pgwide's own patterns may use _ as well."""
    LENGTH = TextEntry((STRING,), INT4, "length({0})::INTEGER", implements="length", bound=_LONGEST,
        examples=("length(phrase)", "char_length(word)"))
    OCTET_LENGTH = TextEntry((STRING,), INT4, "strlen({0})::INTEGER", implements="octet_length", bound=_LONGEST,
        examples=("octet_length(phrase)",))
    POSITION = TextEntry((STRING, STRING), INT4, "strpos({args})::INTEGER", implements="strpos", bound=_LONGEST,
        examples=("strpos(phrase, word)", *_each("position('{}' IN phrase)", "", "/", "é", "aa")))
    STARTS_WITH = TextEntry((STRING, STRING), BOOL, "starts_with({args})", implements="starts_with",
        examples=("starts_with(phrase, word)", "phrase ^@ 'e'", "starts_with(phrase, '')"))
    LEFT = TextEntry((STRING, INTEGER), TEXT, "left({args})", implements="left",
        examples=(*_each("left(phrase, {})", "small", "whole", "2", "strpos(phrase, '?') - 1"), "left(word, 1)"))
    RIGHT = TextEntry((STRING, constant(INTEGER)), TEXT, "right({args})", implements="right",
        exact_if=lambda _, count: count > -_LONGEST,
        examples=_each("right(phrase, {})", "0", "1", "-1", "-999", "2147483647"))
    SPLIT_PART = TextEntry((STRING, constant(STRING), constant(INTEGER)), TEXT, "split_part({args})",
        implements="split_part", exact_if=lambda _, separator, place: separator and 0 < abs(place) < _LONGEST,
        reason="the separator is empty, or the place is zero",
        examples=_each("split_part(phrase, {})", "'/', 1", "'/', 3", "'/', -1", "'/', -9", "'aa', -1", "'é', 2"))
    REPLACE = TextEntry((STRING, STRING, STRING), TEXT, "replace({args})", implements="replace",
        examples=_each("replace(phrase, {})", "word, '-'", "'aa', 'a'", "'', 'x'", "'/', word", "'e', ''"))
    TRIM = TextEntry((STRING, STRING), TEXT, "trim({args})", implements="btrim",
        examples=("trim(phrase)", "btrim(phrase, word)", "trim(BOTH '/é' FROM phrase)", "btrim(phrase, '')"))
    TRIM_LEFT = TextEntry((STRING, STRING), TEXT, "ltrim({args})", implements="ltrim",
        examples=("ltrim(phrase)", "ltrim(phrase, word)", "trim(LEADING 'e' FROM phrase)"))
    TRIM_RIGHT = TextEntry((STRING, STRING), TEXT, "rtrim({args})", implements="rtrim",
        examples=("rtrim(phrase)", "rtrim(phrase, word)", "trim(TRAILING '😀a' FROM phrase)", *_UNPADDED))
    SPLIT_ELEMENT = TextEntry((STRING, constant(STRING), constant(INTEGER)), TEXT,
        "string_split(nullif({0}, ''), {1})[{2}]")
    """Like `SPLIT_PART`, but NULL where there is no such part."""
    CONCATENATE = TextEntry((STRING, STRING), TEXT, "({0} || {1})")
    JOIN_TEXTS = TextEntry((constant(STRING), STRING, ...), TEXT, "concat_ws({args})", is_strict=False)
    """With a separator, and without the NULLs."""
    AS_TEXT = TextEntry((ANY,), TEXT, "{0}::VARCHAR")
    """Of a type that the engine prints as PostgreSQL does."""
    FROM = TextEntry((STRING, INTEGER), TEXT, "substr({0}, CASE WHEN {1} < 1 THEN 1 ELSE {1} END)")
    BEFORE = TextEntry((STRING, INTEGER, INTEGER), TEXT,
        "left({0}, invoke(lambda n: CASE WHEN n < 0 THEN 0 ELSE n END, {1}::BIGINT + {2} - 1))")
    """Up to the end of the substring with this start and this length."""
    NOT_NEGATIVE = TextEntry((INTEGER,), INT4, "{0}::UINTEGER::BIGINT", may_raise=True)
    READ = TextEntry((ANY, constant(STRING)), None,
        IfKind(Kind.TIMESTAMPTZ, f"make_timestamp(epoch_us({_CHECKED_TEXT}::TIMESTAMPTZ))",
            f"{_CHECKED_TEXT}::{{type}}"), may_raise=True)
    """The value that a text spells, if it matches a pattern of pgwide's own."""

    # Regular expressions are in RE2's syntax, as `lowering.text.regex` spells them.
    MATCHES = TextEntry((STRING, constant(STRING)), BOOL, "regexp_matches({args})")
    MATCHED = TextEntry((STRING, constant(STRING), constant(INTEGER)), TEXT,
        "invoke(lambda t: CASE WHEN regexp_matches(t, {1}) THEN regexp_extract(t, {rest}) END, {0})")
    """What a group matches. This and the next are exact where `regex_agreement` says."""
    REWRITE = TextEntry((STRING, constant(STRING), ...), TEXT, "regexp_replace({args})")

    # These follow a collation, by the traits in `catalog.collations`.
    LOWER = TextEntry((STRING, constant(STRING)), TEXT, CUSTOM)
    """Character by character, as one of `Casing.tables` says."""
    UPPER = TextEntry((STRING, constant(STRING)), TEXT, CUSTOM)
    FINAL_SIGMAS = TextEntry((STRING,), TEXT, CUSTOM, may_raise=True)
    """With each capital sigma that ends a word lowered, unless one is in doubt."""
    SORT_KEY = TextEntry((STRING, constant(STRING)), TEXT, CUSTOM)
    """Of printable ASCII, a text whose bytes sort as it does by this alphabet."""
    UNRANKED = TextEntry((STRING,), None, "invoke(lambda t: CASE WHEN regexp_matches(t, '[^ -~]') THEN t END, {0})")
    """The text, unless it is of printable ASCII."""

    # A jsonb value is held as the text that PostgreSQL prints.
    JSONB_AT = TextEntry((OPAQUE, constant(STRING)), JSONB, CUSTOM)
    """What is at a path, which `documents` spells."""
    JSONB_END = TextEntry((OPAQUE, constant(INTEGER)), JSONB, CUSTOM)
    """The element 0 or -1. A scalar is its own."""
    JSONB_NUMBERED = TextEntry((OPAQUE, constant(INTEGER)), JSONB, CUSTOM)
    """An array's element at this place, or an object's member with this key."""
    JSONB_EMPTIED = TextEntry((OPAQUE,), JSONB,
        "invoke(lambda d: CASE WHEN prefix(d, '{{') THEN '{{}}' ELSE d END, {0})")
    """The value, but an object without its members."""
    JSONB_TEXT = TextEntry((OPAQUE,), TEXT,
        "invoke(lambda v: CASE WHEN NOT prefix(v, '\"') THEN nullif(v, 'null') WHEN contains(v, '\\') "
        "THEN json_extract_string(v, '$') ELSE v[2:-2] END, {0})")
    JSONB_TYPE = TextEntry((OPAQUE,), TEXT,
        "['number', 'object', 'array', 'string', 'boolean', 'boolean', 'null'][strpos('{{[\"tfn', left({0}, 1)) + 1]")
    JSONB_LENGTH = TextEntry((OPAQUE,), INT4,
        "json_array_length(invoke(lambda v: CASE WHEN NOT prefix(v, '[') THEN '?' ELSE v END, {0}))::INTEGER",
        may_raise=True, bound=_LONGEST)
    JSONB_ANY = TextEntry((OPAQUE, OPAQUE, TRUTH), BOOL, CUSTOM, is_strict=False)
    """Whether an array has an element that passes a test. In the test, the second operand stands for it."""
    JSONB_ELEMENT = TextEntry((constant(INTEGER),), JSONB, "element{0}")
    """Such a second operand, within so many others."""
    JSON_TEXT = TextEntry((OPAQUE, constant(STRING)), TEXT, CUSTOM, may_raise=True)
    """The text of the scalar at a path of words, in a value of the type json."""

    # Numbers. `arithmetic`, `decimals` and `doubles` give the results' types, and rule out overflow and underflow.
    CAST = Entry((ANY,), None, CUSTOM, CUSTOM)
    """To a physical type that holds the value exactly, or to the nearest double."""
    FITTED = Entry((EXACT,), None, CUSTOM, CUSTOM)
    """The number, in a physical type that is taken to hold it. The store replaces this before an engine sees it."""
    ADD = Entry((NUMBER, NUMBER), None, *_infix("+"))
    SUBTRACT = Entry((NUMBER, NUMBER), None, *_infix("-"))
    MULTIPLY = Entry((NUMBER, NUMBER), None, *_infix("*"))
    DIVIDE = Entry((NUMBER, NUMBER), None,
        IfKind(Kind.FLOAT, "({0} / {1})", "({0} // {1})"), IfKind(Kind.FLOAT, "{0} / {1}", "{0} div {1}"))
    """Doubles by anything but zero. Integers by a positive constant, rounding towards zero."""
    MODULO = Entry((INTEGER, constant(INTEGER)), None, *_infix("%"))
    """By a positive constant."""
    NONZERO = Entry((DOUBLE,), FLOAT8, "coalesce((CASE WHEN {0} = 0 THEN 'division by zero' END)::DOUBLE, {0})",
        "if({0} = 0, raise_error('division by zero'), {0})", may_raise=True)
    """Its operand, unless that is zero."""
    WHOLE_QUOTIENT = Entry((INTEGER, INTEGER), None, "({0} // {1})", may_raise=True)
    """By any integer but zero, rounding towards zero."""
    REMAINDER = Entry((EXACT, EXACT), None, "({0} % {1})", may_raise=True)
    QUOTIENT = Entry((EXACT, EXACT, INTEGER), NUMERIC, CUSTOM, may_raise=True)
    """Rounded to the third operand's number of places, if that fits. Spark lacks 128-bit integers."""
    QUOTIENT_SCALE = Entry((EXACT, EXACT), INT2, CUSTOM)
    """The places that give their quotient 16 digits, by PostgreSQL's reckoning."""
    CHECKED = Entry((EXACT,), None, CUSTOM, may_raise=True)
    """The number, in an integer type or a numeric(p, s), if that holds it."""
    DECIMAL = Entry((DOUBLE,), NUMERIC, CUSTOM, may_raise=True)
    """The digits that PostgreSQL keeps of a float, if it is zero or within `doubles.DECIMAL_EXPONENTS`."""
    LEAST_SCALE = Entry((EXACT,), INT2, "length(rtrim(split_part({0}::VARCHAR, '.', 2), '0'))::SMALLINT")
    """The places that a numeric has without its trailing zeros."""
    LONG_DOUBLE = Entry((EXACT,), FLOAT8, "{0}::VARCHAR::DOUBLE")
    """The double that is nearest to a numeric with too many digits for `CAST`."""
    ROUND = Entry((EXACT, constant(INTEGER)), NUMERIC, "round({args})::{type}", "round({args})")
    """To so many places, with halves away from zero."""
    TRUNCATE = Entry((EXACT, constant(INTEGER)), NUMERIC, "trunc({args})::{type}",
        "if({0} < 0, ceil({0}, {1}), floor({0}, {1}))")
    FLOOR = Entry((NUMBER,), None, "floor({0})::{type}",
        IfKind(Kind.FLOAT, "if({0} % 1 = 0, {0}, floor({0}))", "floor({0})"))
    """Spark's own floor of a double is a BIGINT, which has no minus zero."""
    NEAREST = Entry((DOUBLE,), INT8, "{0}::BIGINT")
    """The nearest integer, with halves to the even one. Of a double with no known bound it is under a `CHECKED`."""
    CEILING = Entry((DOUBLE,), FLOAT8, "ceil({0})")
    WHOLE_PART = Entry((DOUBLE,), FLOAT8, "trunc({0})")
    ROUND_TO_EVEN = Entry((DOUBLE,), FLOAT8,
        "CASE WHEN abs({0}) <= 0.5 OR abs({0}) > 1e18 THEN trunc({0}) ELSE {0}::BIGINT::DOUBLE END")
    ABSOLUTE = Entry((DOUBLE,), FLOAT8, "abs({0})")
    SIGNED_TEXT = Entry((DOUBLE,), FLOAT8, "{0}::VARCHAR")
    """A double held as text, so that grouping keeps minus zero apart."""
    GREATEST = Entry((INTEGER, ...), None, *_both("greatest({args})"), is_strict=False)

    # The calendar counts from 0001-01-01, a Monday: dates in days, and timestamps in microseconds. These are exact on
    # times whose years are known to be in `calendar.YEARS`, so not on infinite ones.
    ORDINAL = Entry((TIME,), INT8,
        IfKind(Kind.DATE, f"({{0}} - {_DAY_ZERO})", f"(epoch_us({{0}}) + {UNIX_EPOCH})"),
        IfKind(Kind.DATE, f"unix_date({{0}}) + {UNIX_DAY}", f"unix_micros({{0}}) + {UNIX_EPOCH}"))
    """From a date or a timestamp to that count."""
    MOMENT = Entry((INTEGER,), None,
        IfKind(Kind.DATE, f"({_DAY_ZERO} + {{0}}::INTEGER)", f"make_timestamp({{0}} - {UNIX_EPOCH})"),
        IfKind(Kind.DATE, "{date}", f"timestamp_micros({{0}} - {UNIX_EPOCH})"))
    """From that count to a date or a timestamp."""
    SHIFT = Entry((INTEGER, constant(INTEGER), ...), INT8, CUSTOM, CUSTOM)
    """A count plus an offset that depends on it. The constants are an offset, where the next starts, and so on."""
    MONTH_OF = Entry((INTEGER,), INT8, "(year({date}) * 12 + month({date}) - 13)",
        "year({date}) * 12 + month({date}) - 13")
    """From days to months. In DuckDB this is twice as fast as date_diff."""
    FIRST_DAY = Entry((INTEGER,), INT8, f"(make_date({{0}} // 12 + 1, {{0}} % 12 + 1, 1) - {_DAY_ZERO})",
        f"unix_date(add_months({_DAY_ZERO}, int({{0}}))) + {UNIX_DAY}")
    """From months to days."""
    ADD_MONTHS = Entry((INTEGER, INTEGER), INT8, f"(({{date}} + to_months({{1}}::INTEGER))::DATE - {_DAY_ZERO})",
        f"unix_date(add_months({{date}}, int({{1}}))) + {UNIX_DAY}")
    """Days plus months. A day that the month lacks becomes its last."""

    # Intervals, times of day and money are held as the whole numbers that `quantities` describes. Spark keeps text.
    UNITS = Entry((Operand({Kind.QUANTITY}),), INT8, "{0}")
    QUANTITY = Entry((INTEGER,), None, "{0}")
    """From units to a quantity."""

    # Network addresses are held as the text that PostgreSQL prints.
    HOST = Entry((OPAQUE,), TEXT, "split_part({0}, '/', 1)",
        implements="host", exact_if=_is_address, examples=("host(ip)", "host(net)"))
    FAMILY = Entry((OPAQUE,), INT4, "(4 + 2 * contains({0}, ':')::INTEGER)",
        implements="family", bound=6, exact_if=_is_address, examples=("family(ip)", "family(net)"))
    MASK_LENGTH = Entry((OPAQUE,), INT4,
        "coalesce(nullif(split_part({0}, '/', 2), '')::INTEGER, 32 + 96 * contains({0}, ':')::INTEGER)",
        implements="masklen", bound=128, exact_if=_is_address, examples=("masklen(ip)", "masklen(net)"))
    NETWORK = Entry((OPAQUE, constant(INTEGER)), CIDR, CUSTOM, may_raise=True)
    """The network of so many bits that an address is in, if that is of IPv4."""
    ADDRESS_KEY = Entry((OPAQUE,), TEXT, CUSTOM)
    """A text whose bytes sort as the address does."""
    PRINTS_AS = Entry((OPAQUE, constant(STRING)), BOOL, "regexp_full_match({args})")
    """Whether the text that a value is held as matches a pattern of pgwide's own."""

    # Aggregates. Like PostgreSQL's, they skip NULLs. The least and the greatest are exact where `sorts_exactly`.
    COUNT = AggregateEntry((ANY,), INT8, *_both("count({args})"))
    """Without its operand it counts rows."""
    SUM = AggregateEntry((NUMBER,), None, *_both("sum({args})"))
    TOTAL = AggregateEntry((INTEGER,), INT8, *_both("sum({args})"))
    """A sum of counts. The dialects make it 0 where there are none."""
    MIN = AggregateEntry((ANY,), None, *_both("min({args})"))
    MAX = AggregateEntry((ANY,), None, *_both("max({args})"))
    AT_MIN = AggregateEntry((ANY, ANY), None, "arg_min({args})", "min_by({args})")
    """The first operand, from a row where the second is least."""
    AT_MAX = AggregateEntry((ANY, ANY), None, "arg_max({args})", "max_by({args})")

    # Holistic aggregates are exact only over the whole of a group: their partial results cannot be combined.
    COUNT_DISTINCT = AggregateEntry((ANY, ...), INT8, *_both("count(DISTINCT {args})"))
    """Exact where `groups_exactly`. Several operands count as one row, which is never NULL."""
    COVARIANCE = AggregateEntry((DOUBLE, DOUBLE), FLOAT8, *_both("covar_pop({args})"))
    PERCENTILE = AggregateEntry((ANY, constant(DOUBLE)), None, CUSTOM, CUSTOM)
    """Of n sorted values and a fraction f, the value at ceil(f * n), in doubles and counting from 1; or the first."""
    PERCENTILE_BELOW = AggregateEntry((ANY, constant(DOUBLE)), None, CUSTOM, CUSTOM)
    """The value at floor(f * (n - 1)) + 1."""
    PERCENTILE_ABOVE = AggregateEntry((ANY, constant(DOUBLE)), None, CUSTOM, CUSTOM)
    """The value at ceil(f * (n - 1)) + 1."""

    # These occur only in a `Window`, whose keys the engine must group and sort exactly.
    ROW_NUMBER = AggregateEntry((), INT8, *_both("row_number()"))
    RANK = AggregateEntry((), INT8, *_both("rank()"))
    DENSE_RANK = AggregateEntry((), INT8, *_both("dense_rank()"))
    NTILE = AggregateEntry((constant(INTEGER),), INT4, *_both("ntile({args})"))
    LAG = AggregateEntry((ANY, constant(INTEGER)), None, *_both("lag({args})"))
    LEAD = AggregateEntry((ANY, constant(INTEGER)), None, *_both("lead({args})"))
    FIRST_VALUE = AggregateEntry((ANY,), None, *_both("first_value({args})"))
    LAST_VALUE = AggregateEntry((ANY,), None, *_both("last_value({args})"))
    # fmt: on


IMPLEMENTED = {op.value.implements for op in Op} - {None}
TEXTUAL = frozenset(op for op in Op if isinstance(op.value, TextEntry))
RAISING = frozenset(op for op in Op if op.value.may_raise)
