"""For each operation, statements that make the engine run it. Those of an entry with examples come from the table."""

from rewriter.physical.nodes import ClassOf, Joining, OneOf, Op, Window
from tests.operations import numbers, quantities, texts
from tests.operations.case import Reduced, Statement, Values
from tests.operations.traces import COARSER, INNER_TEST, SET_OPERATION, SPREAD, TOP, TOP_WITH_TIES, UNION_ALL

ROLLUP = """
    CREATE CACHE cube AS
    SELECT count(*), count(gappy), sum(gappy), sum(bare), min(bare), max(bare), count(*) FILTER (WHERE k > 2490)
    FROM many GROUP BY CUBE (few, tag)"""

_ORDERED_PAIRS = (
    ("small", "whole"),
    ("small", "40000"),
    ("whole", "-9"),
    ("whole", "9.5"),
    ("big", "9007199254740993"),
    ("big", "9223372036854775808"),
    ("big", "long"),
    ("fixed", "bare"),
    ("fixed", "2.495"),
    ("bare", "1.5"),
    ("single", "double"),
    ("single", "0.1"),
    ("single", "'0.1'"),
    ("double", "0.3"),
    ("flag", "true"),
    ("bytewise", "'a'"),
    ("'\uffee'", "bytewise"),
    ("id", "'7fffffff-0000-0000-0000-000000000001'"),
    ("day", "local"),
    ("day", "'infinity'"),
    ("day", "TIMESTAMP '2024-02-29 00:00:00.5'"),
    ("local", "DATE '2024-02-29'"),
    ("local", "'-infinity'"),
    ("at", "'1969-12-31 23:59:59.5+00'"),
    ("at", "DATE '2024-02-29'"),
    ("whole", "NULL::int"),
)
_EQUAL_PAIRS = (
    *_ORDERED_PAIRS,
    *(("word", text) for text in ("''", "'a'", "'é'", "'O''Neil'", "'a\\b'", "'absent'")),
    *(("padded", text) for text in ("''", "'a  '", "'a     '", "'too long'")),
    ("mood", "'ok'"),
)
_SUMMED = ("small", "whole", "big", "fixed", "bare", "long", "bare * fixed", "CASE WHEN flag THEN bare ELSE 0 END")
_QUOTIENTS = ("fixed / 100", "n / 1000.0", "n::int8 * n * n / 0.25", "fixed * 0.0001 / 20000", "gappy / 1.0")
_SORTED = ("small", "big", "fixed", "long", "single", "double", "bytewise", "day", "local", "at")
_SPREADS = ("var_samp", "var_pop", "variance", "stddev_samp", "stddev_pop", "stddev")
_REGRESSIONS = ("corr", "covar_pop", "covar_samp", "regr_slope", "regr_intercept", "regr_r2")
_FRAMES = (
    "",
    "ROWS 2 PRECEDING",
    "ROWS BETWEEN 1 FOLLOWING AND 3 FOLLOWING",
    "RANGE BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
)
_FRACTIONS = ("0", "0.07", "0.1", "0.25", "0.29", "0.5", "0.55", "0.57", "0.9", "0.95", "0.999", "1")


def edge(*expressions):
    return Values("edge", *expressions)


def ordered(sql):
    return Statement(sql, ordered=True)


def _compared(operator, pairs):
    return [edge(*(f"{left} {operator} {right}" for left, right in pairs))]


def _aggregated(calls, table="edge", keys=("n % 5", "n / 2")):
    """In large groups, in groups of one or two, and over no rows."""
    listed = ", ".join(calls)
    grouped = (Statement(f"SELECT {key}, {listed} FROM {table} GROUP BY 1") for key in keys)
    return [*grouped, Statement(f"SELECT {listed} FROM {table} WHERE n + n = 1")]


def _extremes(function, columns):
    return _aggregated(f"{function}({x}){only}" for x in columns for only in ("", " FILTER (WHERE flag)"))


def _percentiles(function, columns, fractions=_FRACTIONS):
    calls = [f"{function}({fraction}) WITHIN GROUP (ORDER BY {x})" for x in columns for fraction in fractions]
    return _aggregated([*calls, f"{calls[0]} FILTER (WHERE k < 100)"], "many", ("few", "n / 100"))


def _windowed(*calls):
    """Each row's value, among so many rows that the engine is given the filter above them."""
    return [Statement(f"SELECT n, w FROM (SELECT n, {call} AS w FROM many) t WHERE n % 3 > 0") for call in calls]


CASES = {
    **{op: [edge(*op.value.examples)] for op in Op if op.value.examples},
    **quantities.CASES,
    **numbers.CASES,
    **texts.CASES,
    Op.IS_NULL: [edge("word IS NULL", "day IS NOT NULL", "(small + whole) IS NULL", "(word = 'absent') IS NULL")],
    Op.IS_DISTINCT: [*_compared("IS DISTINCT FROM", _EQUAL_PAIRS), *_compared("IS NOT DISTINCT FROM", _EQUAL_PAIRS)],
    Op.EQUAL: _compared("=", _EQUAL_PAIRS),
    Op.NOT_EQUAL: _compared("<>", _EQUAL_PAIRS),
    Op.LESS: _compared("<", _ORDERED_PAIRS),
    Op.LESS_OR_EQUAL: _compared("<=", _ORDERED_PAIRS),
    Op.GREATER: _compared(">", _ORDERED_PAIRS),
    Op.GREATER_OR_EQUAL: _compared(">=", _ORDERED_PAIRS),
    Op.IN: [
        edge(
            "small IN (-1, 6, 40000)",
            "whole NOT IN (3, NULL::int)",
            "whole IN (3, 9.0, 10.5)",
            "bare IN (1.5, 0, -10)",
            "word IN ('', 'a', 'absent')",
            "word NOT IN ('absent', 'missing')",
            "padded IN ('a ', 'é')",
            "day IN ('infinity', '2024-02-29')",
            "big = ANY ('{-1,9007199254740993,NULL}'::int8[])",
        )
    ],
    Op.CAST: [
        edge("small::int8", "whole::numeric", "n::int2", "big::float8", "fixed::float8", "bare::float8", "big::numeric")
    ],
    Op.ADD: [
        edge(
            "small + whole",
            "whole + 2146000000",
            "fixed + bare",
            "long + big",
            "bare + 0.50",
            "double + single",
            "double - bare",
            "small + 1",
        )
    ],
    Op.SUBTRACT: [edge("-small", "-big", "-bare", "whole - small", "bare - bare", "fixed - long", "1 - bare")],
    Op.MULTIPLY: [
        edge("small * 2", "whole::int8 * whole", "fixed * fixed", "bare * bare", "bare * 0", "big * 1.5", "double * 3")
    ],
    Op.DIVIDE: [
        edge("small / 2", "whole / 10", "big / 3", "big / 9223372036854775807", "double / 3", "fixed::float8 / 0.7"),
        edge(*(f"floor({x} / {width})" for x in ("fixed", "bare", "whole") for width in ("2.5", "10.0", "0.01", "3."))),
        edge("floor(fixed / 10) * 10", "floor((bare - 1) / 2) * 2 + 1", "floor(fixed / 5) >= -1", "floor(bare / 1e1)"),
    ],
    Op.MODULO: [edge("small % 2", "whole % 10", "big % 7", "whole % 1", "small % 40000")],
    Op.GREATEST: [edge("bare + fixed", "bare - 1", "bare * bare + bare", "coalesce(bare, 0.000) + whole")],
    Op.CASE: [
        edge(
            "CASE WHEN flag THEN bare WHEN NOT flag THEN 0.0 END",
            "CASE WHEN flag THEN small ELSE big END",
            "CASE WHEN flag THEN double ELSE whole END",
            "CASE WHEN whole < 0 THEN 'low' WHEN whole < 10 THEN '' END",
            "CASE small WHEN 1 THEN fixed WHEN 6 THEN 1 ELSE bare END",
            "CASE WHEN flag THEN day ELSE DATE '2000-01-01' END",
            "coalesce(fixed, bare, whole)",
            "coalesce(flag, false)",
            "coalesce(local, TIMESTAMP '2000-01-01')",
            "nullif(whole, 3)",
            "nullif(small, 6::int8)",
            "nullif(bare, 1.5)",
            "nullif(double, 2.5)",
            "greatest(bare, 1.5)",
            "least(fixed, whole)",
            "greatest(small, whole)",
            "width_bucket(fixed, -10, 19.99, 7)",
            "width_bucket(bare, 0, 10, 4)",
            "abs(bare)",
            "abs(small)",
        )
    ],
    Op.ORDINAL: [Values(table, "day - day", "extract(dow FROM day)", "at::date - day") for table in ("recent", "old")],
    Op.MOMENT: [Values(table, "day + 1", "local::date", "at - INTERVAL '1 us'") for table in ("recent", "old")],
    Op.SHIFT: [Values("recent", "at AT TIME ZONE 'America/Havana'", "local AT TIME ZONE 'America/Havana'")],
    Op.MONTH_OF: [Values(table, "extract(month FROM day)", "extract(year FROM at)") for table in ("recent", "old")],
    Op.FIRST_DAY: [Values(table, "date_trunc('month', day)", "extract(day FROM at)") for table in ("recent", "old")],
    Op.COUNT: _aggregated(["count(*)", "count(word)", "count(bare + small)", "count(day) FILTER (WHERE flag)"]),
    Op.SUM: [
        *_aggregated(
            f"{f}({x}){only}" for f in ("sum", "avg") for x in _SUMMED for only in ("", " FILTER (WHERE flag)")
        ),
        *_aggregated(f"{f}({x})" for f in _SPREADS for x in ("small", "whole", "fixed", "bare", "n", "bare * 0")),
        *_aggregated(f"{f}({x}) FILTER (WHERE flag)" for f in _SPREADS for x in ("whole", "long", "bare")),
        *_aggregated([f"{f}({x})" for f in ("sum", "avg") for x in _QUOTIENTS], "many", ("few", "n % 2500")),
        *_aggregated(["sum(double * gappy * 0)::text", "avg(double * gappy * 0)::text"], "many", ("few", "n")),
        *_aggregated(["sum(double)", "avg(double)", "stddev(gappy)", "var_pop(bare)"], "many", ("few",)),
    ],
    Op.MIN: [*_extremes("min", _SORTED), *_extremes("bool_and", ("flag", "small > 0"))],
    Op.MAX: [*_extremes("max", _SORTED), *_extremes("bool_or", ("flag", "small > 0"))],
    Op.AT_MIN: _extremes("min", ("bare", "-bare", "bare + 0.50")),
    Op.AT_MAX: _extremes("max", ("bare", "-bare", "bare + 0.50")),
    Op.TOTAL: [
        Statement("SELECT few, count(*), count(gappy), avg(gappy), sum(bare), min(bare) FROM many GROUP BY 1"),
        Statement("SELECT count(*), count(tag), count(*) FILTER (WHERE tag = 'absent'), max(bare) FROM many"),
        Statement("SELECT tag, count(*) FILTER (WHERE k > 2490 AND few = 1), sum(few) FROM many GROUP BY ROLLUP (1)"),
        Statement("SELECT count(*), sum(gappy) FROM many WHERE few = 6"),
    ],
    Op.COVARIANCE: _aggregated(
        [
            *(f"round({f}({x})::numeric, 5)" for f in _SPREADS for x in ("double", "double * 0", "gappy::float8")),
            *(
                f"round({f}({pair})::numeric, 5)"
                for f in _REGRESSIONS
                for pair in ("double, fixed", "few, k", "k, few")
            ),
            "round(corr(gappy, bare) FILTER (WHERE k < 900)::numeric, 5)",
        ],
        "many",
        ("few", "k * 0 + n / 4999"),
    ),
    Op.ROW_NUMBER: [
        *_windowed("row_number() OVER (PARTITION BY tag, few ORDER BY gappy DESC, n)"),
        *(
            Statement(
                f"SELECT count(*), sum(n), sum(bare) FROM (SELECT DISTINCT ON {keys} * FROM many ORDER BY {order}) t"
            )
            for keys, order in (
                ("(word, k)", "word, k, gappy NULLS FIRST, n"),
                ("(bare, few)", "few, bare, at DESC, n"),
            )
        ),
        Statement(
            "SELECT count(*), sum(k) FROM many a WHERE "
            "(SELECT n FROM many b WHERE b.k = a.gappy ORDER BY fixed, n LIMIT 1) > 2600"
        ),
    ],
    Op.RANK: _windowed("rank() OVER (PARTITION BY few ORDER BY fixed)", "rank() OVER (ORDER BY bare DESC NULLS LAST)"),
    Op.DENSE_RANK: _windowed("dense_rank() OVER (PARTITION BY tag ORDER BY day DESC)"),
    Op.NTILE: _windowed("ntile(7) OVER (ORDER BY gappy, n)", "ntile(5) OVER (PARTITION BY k ORDER BY n)"),
    Op.LAG: _windowed(*(f"lag({x}) OVER (PARTITION BY few ORDER BY at, n)" for x in ("bare", "tag", "day, 3", "k, 0"))),
    Op.LEAD: _windowed(*(f"lead({x}) OVER (ORDER BY gappy, n)" for x in ("bare, 2", "word", "at"))),
    Op.FIRST_VALUE: _windowed(*(f"first_value(bare) OVER (PARTITION BY tag ORDER BY n {each})" for each in _FRAMES)),
    Op.LAST_VALUE: _windowed(*(f"last_value(tag) OVER (PARTITION BY few ORDER BY n {each})" for each in _FRAMES)),
    Window: [
        ordered("SELECT n, upper(word), count(*) OVER () FROM many WHERE few > 1 ORDER BY gappy, n LIMIT 5"),
        Statement("""
            SELECT shout, count(*), max(label) FROM (
                SELECT initcap(tag) AS shout, initcap(tag) || count(*) AS label,
                       rank() OVER (ORDER BY sum(bare)) AS place
                FROM many GROUP BY 1, k) t WHERE place > 9 AND shout <> 'B' GROUP BY 1"""),
        *_windowed(*(f"{f} OVER (PARTITION BY tag ORDER BY day)" for f in ("sum(bare)", "count(gappy)", "min(at)"))),
        *_windowed(*(f"sum(gappy) FILTER (WHERE few > 1) OVER (ORDER BY n {each})" for each in _FRAMES)),
        *_windowed("max(bare) OVER (PARTITION BY k)", "avg(fixed) OVER (PARTITION BY owner)", "count(*) OVER ()"),
        Statement("""
            SELECT tile, count(*), sum(total) FROM (
                SELECT sum(bare) AS total, ntile(3) OVER (ORDER BY sum(bare), n) AS tile FROM many GROUP BY n
                HAVING count(few) > 0) t GROUP BY 1"""),
    ],
    COARSER: [
        Statement(f"SELECT {outputs} FROM many {where} GROUP BY {keys}")
        for where in ("", "WHERE n + n = 1")
        for outputs, keys in (
            ("few, count(DISTINCT -n), string_agg(DISTINCT tag, ',' ORDER BY tag), sum(length(tag))", "1"),
            ("few, tag, grouping(tag, few), count(DISTINCT -n), count(*), sum(bare)", "CUBE (few, tag)"),
            ("upper(tag), percentile_disc(0.3) WITHIN GROUP (ORDER BY n), count(DISTINCT k)", "ROLLUP (1)"),
            ("few, count(DISTINCT -n), mode() WITHIN GROUP (ORDER BY k / 300 DESC)", "ROLLUP (1)"),
            ("few, mode() WITHIN GROUP (ORDER BY tag) FILTER (WHERE k < 3), count(DISTINCT -n)", "1"),
        )
    ],
    SET_OPERATION: [
        Statement(f"SELECT tag, sum(x) FROM (SELECT tag, gappy AS x FROM many {operator} SELECT {right}) s GROUP BY 1")
        for operator in ("UNION", "INTERSECT", "EXCEPT")
        for right in ("tag, gappy FROM many WHERE few = 1", "word, whole FROM edge")
    ],
    INNER_TEST: [
        Statement(
            "SELECT few, count(DISTINCT k) FILTER (WHERE tag > 'a') FROM many "
            "WHERE NOT EXISTS (SELECT FROM apart WHERE x = many.gappy) GROUP BY 1"
        ),
        Statement(
            "SELECT few, count(DISTINCT k) FILTER (WHERE gappy NOT IN (SELECT x FROM apart WHERE x > 0)) "
            "FROM many GROUP BY 1"
        ),
        Statement("SELECT few, count(DISTINCT -n) FILTER (WHERE upper(tag) = 'A' OR k < 9) FROM many GROUP BY 1"),
        Statement("SELECT sum(CASE WHEN NOT (tag > 'a' AND k > 99) THEN n WHEN tag || few ~ '1' THEN 1 END) FROM many"),
    ],
    SPREAD: [
        Statement("SELECT sum(CASE WHEN flag THEN fixed WHEN NOT flag THEN 0.000 END) FROM lots"),
        Statement("SELECT sum(CASE WHEN flag THEN n ELSE 1 END), count(*) FILTER (WHERE NOT flag) FROM lots"),
        Statement("SELECT max(n) FILTER (WHERE flag), avg(fixed) FILTER (WHERE flag IS NULL) FROM lots WHERE n < 0"),
    ],
    Op.NONZERO: [
        Statement("SELECT sum(CASE WHEN gappy = 0 THEN NULL ELSE k::float8 / gappy END)::real FROM many"),
        Statement("SELECT few, max(double / gappy), min(double / gappy) FROM many WHERE gappy <> 0 GROUP BY 1"),
    ],
    Op.QUOTIENT: numbers.QUOTIENTS
    + _windowed(
        *(
            f"avg({x}) OVER (PARTITION BY {key})"
            for x in ("gappy", "bare", "fixed * 0.001", "n::int8 * n * n")
            for key in ("k", "few")
        )
    ),
    Op.QUOTIENT_SCALE: [
        Reduced("ratio", "sum(fixed / whole)", "sum(bare / 9999.5)"),
        *(
            Statement(f"SELECT n, avg({x}) FROM many GROUP BY 1 HAVING avg({x}) > 9 ORDER BY sum(k) / 7.3, n LIMIT 9")
            for x in ("fixed", "gappy")
        ),
        *(
            Statement(f"SELECT count(*), sum(q), min(q), max(q) FROM (SELECT {each} AS q FROM many GROUP BY n) t")
            for each in ("sum(bare) / nullif(sum(gappy), 0)", "sum(gappy) / nullif(sum(fixed), 0)", "max(n * 3) / 0.7")
        ),
    ],
    Op.ROUND: [
        edge(*(f"round({x}, {n})" for x in ("fixed", "bare", "long") for n in (-2, 0, 1, 4)), "round(bare)"),
        edge(
            "fixed::int",
            "bare::numeric(6, 1)",
            "small::numeric(7, 2)",
            "fixed::numeric(9)",
            "bare::int8",
            "round(bare * fixed, 3) + 1",
            "round(-bare, 1)",
            "round(fixed)",
        ),
    ],
    Op.TRUNCATE: [edge(*(f"trunc({x}, {n})" for x in ("fixed", "bare", "long") for n in (-1, 1, 7)), "trunc(bare)")],
    Op.FLOOR: [
        edge(*(f"{f}({x})" for f in ("floor", "ceil") for x in ("fixed", "bare", "long")), "floor(single)"),
        edge("floor(double)", "floor((double - 0.25) / 7.5) * 7.5 + 0.25", "floor(double / 3)"),
    ],
    Op.ADD_MONTHS: [
        Statement(f"SELECT {count}, sum(({each})::date - day), max({each}) FROM many GROUP BY n % 7")
        for count in ("count(DISTINCT -n)", "count(*)")
        for each in (
            "day + INTERVAL '1 month'",
            "at - INTERVAL '3 years 11 months 2 days 1 us'",
            "at::timestamp + INTERVAL '13 mon'",
        )
    ],
    Op.COUNT_DISTINCT: _aggregated(
        [
            *(f"count(DISTINCT {x})" for x in ("gappy", "fixed", "bare", "double", "word", "day", "at::date", "k * 0")),
            "count(DISTINCT CASE WHEN k % 2 = 0 THEN 1.0 ELSE 1.00 END)",
            "count(DISTINCT gappy) FILTER (WHERE few > 3)",
            "count(DISTINCT floor(fixed / 10))",
            "count(DISTINCT (gappy, tag))",
            "count(DISTINCT n) FILTER (WHERE few > 1)",
            "count(DISTINCT nullif(upper(tag), 'B'))",
        ],
        "many",
        ("few", "n / 100"),
    ),
    Op.PERCENTILE: _percentiles("percentile_disc", ("gappy", "fixed", "double", "day", "at")),
    Op.PERCENTILE_BELOW: _percentiles("percentile_cont", ("gappy", "fixed")),
    Op.PERCENTILE_ABOVE: _percentiles("percentile_cont", ("bare", "double")),
    Joining.INNER: [
        Statement("SELECT count(*) FROM many a WHERE fixed > (SELECT min(bare) FROM many b WHERE b.k = a.gappy)"),
        Statement("SELECT a.few, count(*), sum(b.bare) FROM many a JOIN many b ON a.gappy = b.k GROUP BY 1"),
        Statement("SELECT a.tag, count(*) FROM many a JOIN many b ON a.word = b.word AND a.k < b.k GROUP BY 1"),
        Statement("SELECT count(*), min(b.day) FROM many a JOIN many b ON a.fixed = b.bare"),
        Statement("SELECT label, count(*) FROM many JOIN owner ON gappy = score GROUP BY 1"),
        Statement("""
            SELECT few, count(*), sum(total) FROM many
            JOIN (SELECT k, sum(bare) AS total FROM many GROUP BY 1 HAVING count(gappy) > 1) s USING (k) GROUP BY 1"""),
    ],
    Joining.LEFT: [
        Statement("""
            SELECT b.few, count(*), count(b.n), sum(coalesce(b.bare, 1)) FROM many a
            LEFT JOIN many b ON a.gappy = b.k AND a.few > 1 AND b.few < 4 GROUP BY 1"""),
        Statement("""
            SELECT c, one, count(*) FROM many a
            LEFT JOIN (SELECT k, count(*) AS c, coalesce(max(few), 1) AS one FROM many GROUP BY 1) s ON s.k = a.gappy
            GROUP BY 1, 2"""),
        Statement("SELECT count(*) FROM many a WHERE few > (SELECT count(*) FROM many b WHERE b.k = a.gappy)"),
    ],
    Joining.FULL: [
        Statement("""
            SELECT a.few, count(*), count(b.k)
            FROM many a FULL JOIN many b ON a.gappy = b.k GROUP BY 1""")
    ],
    Joining.SEMI: [
        Statement("SELECT few, count(*) FROM many WHERE gappy IN (SELECT k FROM many WHERE few = 1) GROUP BY 1"),
        Statement("SELECT count(*) FROM many a WHERE EXISTS (SELECT FROM many b WHERE b.k = a.k AND b.few <> a.few)"),
        Statement("SELECT count(*) FROM many WHERE k IN (SELECT gappy FROM many GROUP BY 1 HAVING sum(few) > 6)"),
    ],
    Joining.ANTI: [
        Statement("SELECT few, count(*) FROM many WHERE n NOT IN (SELECT k FROM many WHERE few = 1) GROUP BY 1"),
        Statement(
            "SELECT few, count(*) FROM many a WHERE NOT EXISTS (SELECT FROM many WHERE owner = a.gappy) GROUP BY 1"
        ),
    ],
    TOP: [
        *(
            ordered(f"SELECT n, gappy, bare FROM many ORDER BY {keys}, n LIMIT 9 OFFSET 2")
            for keys in ("gappy", "gappy DESC", "day NULLS FIRST, bare DESC", "fixed DESC NULLS LAST", "bytewise DESC")
        ),
        ordered("SELECT k, sum(fixed) FROM many GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 7"),
        ordered("SELECT gappy, sum(bare) FROM many GROUP BY 1 HAVING count(*) > 1 ORDER BY max(at), 1 LIMIT 7"),
    ],
    TOP_WITH_TIES: [
        Statement("SELECT n, gappy FROM many ORDER BY gappy FETCH FIRST 4 ROWS WITH TIES"),
        ordered("SELECT DISTINCT ON (tag, few) n, bare FROM many ORDER BY few, tag, gappy DESC, upper(word), n"),
        ordered("SELECT DISTINCT ON (1) few, k, sum(bare) FROM many GROUP BY 1, 2 ORDER BY 1, 3, 2 LIMIT 5"),
        ordered("SELECT k, avg(bare) FROM many GROUP BY 1 ORDER BY 2 DESC, k::text LIMIT 5"),
        Statement("SELECT k, count(few) FROM many GROUP BY 1 ORDER BY 2 FETCH FIRST 1 ROW WITH TIES"),
        ordered("SELECT n, word FROM many ORDER BY few DESC, upper(word), n LIMIT 5 OFFSET 3"),
        ordered("SELECT word, count(gappy) FROM many GROUP BY 1, k ORDER BY 2 DESC, upper(word), 1, k LIMIT 5"),
    ],
    UNION_ALL: [
        Statement(
            f"SELECT x, count(DISTINCT k) FROM (SELECT {left} FROM many UNION ALL SELECT {right}) s (x, k) GROUP BY 1"
        )
        for left, right in (
            ("tag, k", "tag, gappy FROM many"),
            ("tag, k", "word, whole FROM edge"),
            ("'all', k", "tag, gappy FROM many WHERE few = 1"),
        )
    ],
    OneOf: [
        *(
            Statement(f"SELECT n FROM edge WHERE {condition}")
            for condition in (
                "upper(word) = 'A'",
                "word > 'a'",
                "length(word) IS DISTINCT FROM 1",
                "padded::text < 'b'",
                "mood > 'sad'",
                "single::text LIKE '%1%'",
                "sign(double) > 0",
                "round(fixed) = 3",
                "isfinite(at) IS NOT TRUE",
                "extract(year FROM day) > 2000",
                "date_trunc('day', local) <= local",
            )
        ),
        Statement("SELECT count(*), sum(k) FROM many WHERE word ~ '[13]'"),
        Statement("SELECT count(*), sum(k) FROM many WHERE to_char(day, 'Dy') IS DISTINCT FROM 'Mon'"),
    ],
    ClassOf: [
        Statement("SELECT initcap(tag), count(DISTINCT k) FROM many GROUP BY 1"),
        Statement("SELECT to_char(day, 'Dy Mon'), count(DISTINCT k) FROM many GROUP BY 1"),
        Statement("SELECT format('%s%s', tag, few / 2), count(DISTINCT k) FROM many GROUP BY 1"),
        Statement("SELECT count(*), sum(k) FROM many WHERE bit_length(tag) / 8 < few"),
        Statement("SELECT initcap(tag), count(DISTINCT k), sum(bare) FROM many GROUP BY 1"),
        Statement("SELECT greatest(tag, 'a'), few::text < '3', count(DISTINCT k) FROM many GROUP BY 1, 2"),
        Statement("SELECT lpad(word, 2), percentile_disc(0.5) WITHIN GROUP (ORDER BY k) FROM many GROUP BY 1"),
        Statement("SELECT nullif(ascii(tag), 0), count(DISTINCT k) FROM many GROUP BY 1 HAVING count(*) > 700"),
    ],
}
