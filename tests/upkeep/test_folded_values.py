"""Rows that are folded in are reduced by the kernel. It must agree with PostgreSQL on all that the engine may run."""

import pytest

from tests.support.waiting import wait_until
from tests.test_values import COLUMNS

HELD = {name: each for name, each in COLUMNS.items() if name not in ("relation", "long_words")}
EXPRESSIONS = (
    "n / 4",
    "(n - 9) / 4",
    "(n - 9) % 4",
    "-positive * n + 1",
    "fixed * bare - n",
    "bare + fixed",
    "n::float8",
    "coalesce(bare, n)",
    "CASE WHEN flag THEN bare WHEN NOT flag THEN 0.0 END",
)
CONDITIONS = (
    "flag OR n > 9",
    "NOT (flag AND n > 9)",
    "flag IS NOT TRUE",
    "n NOT IN (1, 2, NULL)",
    f"n IN {tuple(range(0, 3000, 2))}",  # Too many for the kernel, so the engine is lent the rows.
    "bare IN (1.50, 2.25, 0)",
    "single > double",
    "single = 0.1::float4",
    "day < TIMESTAMP '9999-12-31 00:00:00.5'",
    "moment > '2024-03-10 07:00:00.2+00'",
    "moment <= '2024-03-10 07:00:00.251+00'",
    "words LIKE '%'",
    "words LIKE 'a%b%c'",
    "words LIKE '%L%L'",
    "words LIKE 'NUL%LL'",
    "words NOT LIKE 'a'",
    "upper(words) = 'A'",
    "double::text LIKE '0%'",
)


@pytest.fixture
def folded(db):
    db.direct.must(f"""
        CREATE TYPE mood AS ENUM ('sad', 'ok', 'a b'); CREATE TYPE pair AS (n int, s text);
        CREATE DOMAIN positive AS int CHECK (VALUE > 0);
        CREATE TABLE t (n int PRIMARY KEY, {", ".join(f"{name} {type_}" for name, (type_, _) in HELD.items())})""")
    for n in range(24):
        row = [str(n), *((*texts, None)[n % (len(texts) + 1)] for _, texts in HELD.values())]
        placeholders = ", ".join(f"${number}" for number in range(1, len(row) + 1))
        assert db.direct.extended(f"INSERT INTO t VALUES ({placeholders})", row).error is None
    db.proxied.must("ALTER TABLE t ADD touched int DEFAULT 0")
    db.proxied.must("CREATE CACHE c REFRESH ON COMMIT FOR TABLE t")

    def is_folded():
        return "folded in" in dict(db.proxied.must("EXPLAIN CACHE SELECT count(*) FROM t").text)

    def attempt(sql):
        """Most rows are replaced, and some stay, so each answer is part the kernel's and part the engine's."""
        if not is_folded():
            db.direct.must("UPDATE t SET touched = touched + 1 WHERE n < 20")
        assert db.check(sql).error is None
        return is_folded()

    return lambda sql: wait_until(lambda: attempt(sql))


def test_values_and_comparisons(folded):
    folded("SELECT * FROM t")
    for column, (_, texts) in HELD.items():
        if column not in ("raw", "pair"):
            literals = ["'" + text.replace("'", "''") + "'" for text in texts]
            tests = [f"{column} {op} {each}" for op in ("=", "<", ">=", "IS DISTINCT FROM") for each in literals]
            folded(f"SELECT count({column}), {', '.join(f'count(*) FILTER (WHERE {test})' for test in tests)} FROM t")


def test_aggregates_and_expressions(folded):
    for x in ("small", "big", "fixed", "bare", "double", *EXPRESSIONS):
        folded(f"SELECT n % 3, sum({x}), avg({x}), min({x}), max({x}) FILTER (WHERE flag) FROM t GROUP BY 1")
        folded(f"SELECT ({x})::text, count(*) FROM t GROUP BY 1")
    folded("SELECT min(day), max(moment), min(bytewise), max(single), bool_and(flag), bool_or(flag) FROM t WHERE n < 9")
    for condition in CONDITIONS:
        folded(f"SELECT sum(n), count(*) FROM t WHERE {condition}")


def test_a_group_with_stored_and_folded_rows_is_one_group(folded):
    """With nothing folded in, its finish would not group."""
    folded("SELECT flag, count(*), sum(n), max(day) FROM t GROUP BY flag HAVING count(*) > 1")
