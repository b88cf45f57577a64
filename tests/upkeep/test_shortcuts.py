"""What is done just before and after the engine runs: tests on a dimension's mirror, plain roll-ups, long results."""

import pytest

from tests.support.explained import unwrapped
from tests.upkeep.test_aggregate_caches import merge

SETUP = r"""
    CREATE TABLE maker (id int PRIMARY KEY, note text);
    CREATE TABLE part (id int PRIMARY KEY, maker_id int, name text, code char(8));
    CREATE TABLE line (id int PRIMARY KEY, part_id bigint, kind int, amount numeric(9, 2), weight float8, at date,
                       label text, is_paid boolean, span interval, doc jsonb);
    INSERT INTO maker SELECT n, repeat('m', 300) || nullif(n, 2) FROM generate_series(1, 4) n;
    INSERT INTO part SELECT n, n % 6, repeat('p', 300) || nullif(n % 10, 0), 'c' || n FROM generate_series(1, 50) n;
    INSERT INTO line
    SELECT n, nullif(n % 55, 7), n % 3, nullif(n % 17, 0) / 4.0, nullif(n % 5, 0) / 4.0, date '2024-01-01' + n % 99,
           (ARRAY['', 'NULL', 'a"b', 'a\b', '{x, y}', ' é ', NULL])[n % 7 + 1], nullif(n % 3, 0) = 1,
           make_interval(hours => n % 50), jsonb_build_object('k', '"' || n)
    FROM generate_series(1, 3000) n;
    ANALYZE"""
JOINS = "line LEFT JOIN part ON part.id = part_id LEFT JOIN maker ON maker.id = maker_id"
ON_THE_MIRROR = (
    "name LIKE '%3'",
    "name NOT LIKE '%3'",
    "(name LIKE '%3' OR name LIKE '%4') AND kind <> 1",
    "note LIKE '%1' AND name NOT LIKE '%7'",
)
ON_EACH_FACT = ("name IS NULL", "name LIKE '%3' OR name IS NULL", "name LIKE '%3' OR kind = 1")


def engine_sql(db, sql):
    return unwrapped(" ".join(text for step, text in db.proxied.must(f"EXPLAIN CACHE {sql}").text if step == "engine"))


@pytest.fixture
def lines(db):
    db.direct.must(SETUP)
    db.proxied.must(f"CREATE CACHE wide AS SELECT line.*, name, code, note FROM {JOINS}")
    return db


def test_a_dimensions_text_is_tested_on_its_mirror(lines):
    selects = {
        f"SELECT kind, count(*), sum(amount) FROM {JOINS} WHERE {test} GROUP BY 1": test in ON_THE_MIRROR
        for test in (*ON_THE_MIRROR, *ON_EACH_FACT)
    }
    assert {sql: "SEMI JOIN" in engine_sql(lines, sql) for sql in selects} == selects
    for change in (
        "INSERT INTO line VALUES (0, 3, 0, 1), (-1, 54, 0, 1)",
        "UPDATE part SET name = name || '3' WHERE id IN (1, 2); DELETE FROM part WHERE id = 13",
        "INSERT INTO part VALUES (54, 1, repeat('p', 300) || '3')",
    ):
        lines.direct.must(change)
        for sql in selects:
            lines.check(sql)
        merge(lines)
    for sql in selects:
        lines.check(sql)


def test_a_roll_up_with_the_querys_keys_is_not_grouped_again(lines):
    lines.proxied.must("ALTER CACHE wide ADD ROLLUP r (part_id, kind, sum(amount), min(weight))")
    inner = "SELECT part_id, count(*) n, sum(amount) s, min(weight) w FROM line WHERE {} GROUP BY 1"
    outer = "SELECT l.id, n, s, w FROM line l JOIN ({}) t USING (part_id) WHERE amount * 80 < s ORDER BY 1 LIMIT 9"
    for test, is_grouped in (("kind = 1", False), ("kind IN (1, 2)", True), ("kind = 9", False)):
        lines.check(sql := outer.format(inner.format(test)), ordered=True)
        assert ('GROUP BY "line.part_id"' in engine_sql(lines, sql)) == is_grouped
        lines.check(inner.format(test))


def test_long_results_have_each_type_as_short_ones_do(lines):
    """The first run of each is fetched by row, and the later ones through Arrow."""
    keys = "line.id, amount, weight, at, label, label || line.id, is_paid, span, doc, code, name"
    for change in ("SELECT", "INSERT INTO line (id, label) VALUES (0, 'new')"):
        lines.direct.must(change)
        for test in ("kind IS DISTINCT FROM 1", "kind = 9"):
            lines.check(f"SELECT {keys}, count(*) FROM {JOINS} WHERE {test} GROUP BY {keys}")
