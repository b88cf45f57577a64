"""The finish groups the partial rows again, unless each group is one of them."""

import pytest

from tests.support.database import Database

SCHEMA = """
CREATE TABLE t (id int PRIMARY KEY, k int, word text, label varchar(5) COLLATE "C", n int, big bigint,
    fixed numeric(6, 2), bare numeric, x float8, zero float8, day date);
INSERT INTO t SELECT i, nullif(i % 4, 0), (ARRAY['a', 'A', 'b'])[1 + i % 3], 'l' || i % 5,
    CASE WHEN i % 4 <> 1 THEN i % 7 END, 4611686018427387904 + i, i / 8.0, (ARRAY[1.0, 1.00, 2])[1 + i % 3], i / 4.0,
    (ARRAY['0', '-0'])[1 + i % 2]::float8, DATE '2024-01-01' + i FROM generate_series(1, 120) i;
ANALYZE t;
"""
ONE_ROW_EACH = [
    "SELECT k, word, count(*), count(n), sum(n), sum(big), sum(fixed), sum(x) FROM t GROUP BY 1, 2",
    "SELECT k, avg(n), avg(fixed), avg(x), variance(n), sum(n) / count(*) FROM t GROUP BY k",
    "SELECT k, min(n), max(big), min(fixed), max(x), max(day) FROM t GROUP BY k",
    "SELECT date_trunc('month', day::timestamp), sum(n) FILTER (WHERE k = 2) FROM t GROUP BY 1",
    "SELECT k FROM t GROUP BY k HAVING sum(n) > 60 OR sum(n) IS NULL",
    "SELECT k, rank() OVER (ORDER BY sum(id)), sum(count(*)) OVER () FROM t GROUP BY k HAVING k > 1",
    "SELECT DISTINCT count(*) FROM t GROUP BY k",
    "SELECT big, pg_catalog.sum(DISTINCT big) / 7 FROM t GROUP BY big",
    "SELECT DISTINCT ON (k) k, word FROM t GROUP BY k, word ORDER BY k, sum(id) DESC",
    "SELECT k, count(*) FROM t WHERE id < 0 GROUP BY k",
]
GROUPED_AGAIN = [
    "SELECT upper(word), count(*) FROM t GROUP BY 1",
    "SELECT k, count(DISTINCT n) FROM t GROUP BY k",
    "SELECT k, sum(n) FROM t GROUP BY k, upper(word)",
    "SELECT k, pg_catalog.sum(DISTINCT fixed) FROM t GROUP BY k",
    "SELECT k, sum(n) FILTER (WHERE k::text ~ '2') FROM t GROUP BY k",
    "SELECT k, pg_catalog.sum(DISTINCT k) / 2 FROM t GROUP BY k",
    "SELECT k, pg_catalog.count(DISTINCT k) FROM t GROUP BY k",
    "SELECT k, (SELECT sum(column1) FROM (VALUES (1), (2)) v WHERE column1 < k) FROM t GROUP BY k",
    "SELECT v FROM (VALUES (1), (9)) t(v) WHERE v NOT IN (SELECT n FROM t WHERE n > 0 GROUP BY n HAVING sum(k) > 0)",
    "SELECT k, sum(n) FROM t GROUP BY ROLLUP (k)",
    "SELECT k, grouping(k), sum(n) FROM t GROUP BY k",
    "SELECT k, max(label) FROM t GROUP BY k",
    "SELECT k, array_agg(DISTINCT k), count(*) FROM t GROUP BY k",
    "SELECT k, sum(n) FROM t, (VALUES (1), (2)) v GROUP BY k",
    "SELECT count(*) FROM t GROUP BY bare",
    "SELECT count(*) FROM t GROUP BY zero",
]


@pytest.fixture(scope="module")
def db(server, tmp_path_factory):
    with Database(server, tmp_path_factory.mktemp("finish")) as database:
        database.direct.must(SCHEMA)
        database.proxied.must("CREATE CACHE c FOR TABLE t")
        yield database


@pytest.mark.parametrize("sql", ONE_ROW_EACH + GROUPED_AGAIN, ids=lambda sql: sql[:70])
def test_the_finish_groups_only_where_it_must(db, sql):
    assert db.check(sql).error is None
    finish = dict(db.proxied.must(f"EXPLAIN CACHE {sql}").text)["finish"]
    assert ("GROUP BY" in finish) == (sql in GROUPED_AGAIN), finish


def test_an_aggregate_of_no_rows_keeps_its_one_row(db):
    assert db.check("SELECT count(*), sum(n) FROM t WHERE id < 0").text == [("0", None)]


def test_a_condition_on_a_key_stays_beside_having(shared_sales):
    sql = "SELECT sale_id FROM sale WHERE to_hex(sale_id) > 'f' GROUP BY 1 HAVING to_hex(sum(amount)) > '3'"
    shared_sales.check(sql)
    finish = dict(shared_sales.proxied.must(f"EXPLAIN CACHE {sql}").text)["finish"]
    assert finish.count("to_hex") == 2 and "GROUP BY" not in finish, finish
