"""Forms of SELECT that the binder and the split must keep faithful, or refuse."""

import pytest

NESTED_CASE = "amount"
NESTED_COALESCE = "amount"
for _ in range(8):
    NESTED_CASE = f"CASE {NESTED_CASE} {' '.join(f'WHEN {n} THEN {n + 1}' for n in range(7))} END"
    NESTED_COALESCE = f"coalesce(coalesce({NESTED_COALESCE}, city_id), 1)"

NESTED_FIELDS = "SELECT amount AS a FROM sale WHERE sale_id < 99"
for n in range(8):
    NESTED_FIELDS = f"SELECT CASE WHEN a > {n} THEN a ELSE -a END AS a FROM ({NESTED_FIELDS}) t"

LINKS = "".join(f", c{n + 1} AS (SELECT k, a.v + b.v v FROM c{n} a JOIN c{n} b USING (k))" for n in range(11))

ANSWERED = [
    NESTED_FIELDS,
    f"WITH c0 AS (SELECT day k, sum(amount) v FROM sale GROUP BY 1){LINKS} SELECT * FROM c11",
    f"WITH c0 AS (SELECT sale_id k, amount v FROM sale WHERE sale_id < 99){LINKS} SELECT sum(v) FROM c11",
    "SELECT (SELECT name FROM city WHERE city_id = x) FROM (SELECT city_id + 1 AS x FROM sale) s GROUP BY x",
    "SELECT DISTINCT ON (day) day, sale_id FROM (SELECT * FROM sale ORDER BY day, sale_id DESC) t ORDER BY day",
    "SELECT name FROM city c WHERE (SELECT ROW(min(amount), NULL::int) FROM sale WHERE city_id = c.city_id) "
    "= ROW(0, NULL::int)",
    "SELECT name FROM city WHERE EXISTS (SELECT FROM sale WHERE amount < 0 ORDER BY count(*))",
    "SELECT city_id AS amount, count(*) FROM sale GROUP BY amount, city_id",
    "SELECT -city_id AS city_id, count(*) FROM sale GROUP BY 1 ORDER BY city_id LIMIT 1",
    "SELECT city_id::text, count(*) FROM sale GROUP BY 1 ORDER BY count, city_id OFFSET 1",
    "SELECT 'x', 5, count(*) FROM sale GROUP BY 1, 2",
    "SELECT x.b, count(*) FROM sale AS x (a, b) GROUP BY 1",
    "SELECT j.name, count(*) FROM (sale JOIN city USING (city_id)) AS j GROUP BY 1",
    "SELECT c.*, count(*) FROM sale JOIN city c USING (city_id) GROUP BY c.city_id",
    "SELECT CASE amount WHEN 1 THEN 'y' ELSE 'n' END, count(*) FROM sale GROUP BY amount, ROLLUP (amount = 1)",
    "SELECT sum(CASE city_id WHEN 1 THEN amount WHEN '2' THEN 0.5 END) FROM sale",
    "SELECT DISTINCT ON (city_id) city_id, amount FROM sale ORDER BY city_id, amount DESC",
    "SELECT amount / 10, count(*) FROM sale GROUP BY 1 ORDER BY 2 FETCH FIRST 1 ROWS WITH TIES",
    "SELECT sum(count(*)) OVER (w ROWS 1 PRECEDING EXCLUDE TIES) FROM sale GROUP BY day WINDOW w AS (ORDER BY day)",
    "SELECT stddev(amount), percentile_disc(0.5) WITHIN GROUP (ORDER BY amount) FROM sale WHERE day = '2024-01-05'",
    "SELECT (SELECT name FROM city WHERE city.city_id = sale.city_id), count(*) FROM sale GROUP BY city_id",
    "SELECT count(*) FROM sale WHERE amount = ANY (ARRAY[1, 2]) UNION ALL SELECT count(*) FROM city ORDER BY 1",
    "WITH t AS (SELECT day, sum(amount) s FROM sale GROUP BY 1) SELECT day FROM t WHERE s = (SELECT max(s) FROM t)",
    "SELECT count(*) FROM sale WHERE day < now() - interval '1 day 02:00' AND |/ amount + 5 > 3",
    "WITH t AS (SELECT sum(amount / 7.0::float8) s FROM sale) SELECT a.s = b.s FROM t a, t b",
    "SELECT label, count(*) FROM sale JOIN (VALUES (1, 'a'), (2, NULL)) v (city_id, label) USING (city_id) GROUP BY 1",
    "SELECT n, count(sale_id) FROM generate_series(95, 105) n LEFT JOIN sale ON amount = n GROUP BY 1",
    "SELECT step, count(*) FROM sale, generate_series(1, city_id) AS step GROUP BY 1",
    "SELECT k, count(*) FROM (SELECT 2 AS k, 'x' AS t, amount FROM sale) s GROUP BY k, t ORDER BY k",
    "SELECT name, count(one) FROM city LEFT JOIN (SELECT 1 AS one, amount FROM sale) s ON amount = -city_id GROUP BY 1",
    "SELECT count(*) FROM (SELECT max(amount) FROM sale WHERE amount < 0) AS one_row",
    "SELECT name, (SELECT count(*) FROM sale WHERE city_id = city.city_id AND amount < city_id - 1) FROM city",
    "SELECT name, (SELECT max(amount) FROM sale WHERE amount < city.city_id * 10) FROM city",
    "SELECT to_char(day, 'FMMonth YY'), to_char(day + interval '5 h', 'Dy IW HH24'), count(*) FROM sale GROUP BY 1, 2",
    "SELECT to_char(day, 'YYYY-MM'), count(*) FROM sale GROUP BY day",
    "SELECT to_char(t, 'FMDay, ID/D'), to_char(t, 'HH12:MI am'), to_char(t, 'dy HH24'), to_char(t, 'DD D'), count(*) "
    "FROM (SELECT CASE WHEN amount > 3 THEN day + amount * interval '47 min' ELSE 'infinity' END::timestamp t "
    "FROM sale) s GROUP BY 1, 2, 3, 4",
    "SELECT amount FROM sale WHERE day > (SELECT DATE '2024-02-01') EXCEPT SELECT amount * 2 FROM sale",
    "SELECT count(*), max(extract(epoch FROM day::timestamp)) FROM sale WHERE extract(epoch FROM day) > 17e8",
    "SELECT k, name, sum(n), min(day) FROM (SELECT 'a' AS k, name, amount AS n, day FROM sale NATURAL JOIN city "
    "UNION ALL SELECT 'b', 'all', sale_id, day + 400 FROM sale UNION ALL SELECT 'c', name, 1, NULL FROM city) t "
    "GROUP BY 1, 2",
    "SELECT k, sum(n) FROM (SELECT 'a' k, amount n FROM sale UNION ALL SELECT 'b', sale_id FROM sale) t GROUP BY 1",
    "SELECT json_agg(t) FROM (SELECT day, count(*) AS t2, 'x' AS \"a b\" FROM sale GROUP BY 1 ORDER BY 1 DESC) t",
    "SELECT name, mode() WITHIN GROUP (ORDER BY amount / 7 DESC) FILTER (WHERE day > '2024-01-09'), "
    "mode() WITHIN GROUP (ORDER BY day) FROM city LEFT JOIN sale ON amount < city.city_id * 9 - 9 GROUP BY ROLLUP (1)",
    "WITH p AS (SELECT 5 AS n, 'x' AS t, DATE '2024-01-09' AS d) SELECT t, n, count(*), (SELECT d FROM p) "
    "FROM p JOIN sale ON amount > n WHERE day > d GROUP BY t, n ORDER BY n",
    "SELECT name, count(n) FROM city c LEFT JOIN (sale CROSS JOIN (SELECT 1 AS n) p) ON amount = -c.city_id GROUP BY 1",
    "SELECT count(DISTINCT sale_id), count(DISTINCT city.city_id) FROM sale JOIN city ON amount < city.city_id",
    "SELECT json_agg(t) FROM (SELECT day AS t FROM sale GROUP BY 1 ORDER BY 1) t",
    "WITH s AS (SELECT day AS t, NULL::int AS u FROM sale WHERE amount = 1) SELECT row_to_json(s) FROM s",
    "SELECT to_json(s) FROM (SELECT max(amount) FROM sale WHERE amount < 0) s",
    "SELECT array_agg(day) FROM (SELECT day FROM sale GROUP BY 1 ORDER BY sum(amount) DESC, 1 LIMIT 5) t",
    "SELECT c, jsonb_object_agg(day, n) FROM (SELECT city_id c, day, count(*) n FROM sale GROUP BY 1, 2) t GROUP BY c",
    "SELECT v.big, sum(twice) FROM sale, LATERAL (SELECT amount > 9 AS big, amount * 2) AS v (big, twice) GROUP BY 1",
    "SELECT name, s.* FROM city c, LATERAL "
    "(SELECT count(*), max(day) FROM sale WHERE city_id = c.city_id AND amount < 0) s",
    "SELECT name, s.* FROM city c LEFT JOIN LATERAL (SELECT 1, sale_id FROM sale WHERE city_id = c.city_id AND "
    "city_id > 1 ORDER BY amount DESC, 2 LIMIT 2) s ON true ORDER BY 1, 3",
    "SELECT name, s.* FROM city c CROSS JOIN LATERAL (SELECT day, sum(amount) FROM sale WHERE city_id = c.city_id "
    "GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 3) s ORDER BY 1, 2",
    "SELECT count(*) FROM city c, LATERAL (SELECT 1 FROM sale WHERE amount < c.city_id) AS t",
    "SELECT x FROM sale CROSS JOIN LATERAL (SELECT day IS NULL x) t RIGHT JOIN city ON false",
    "SELECT x FROM sale, LATERAL (SELECT amount AS x) t GROUP BY ROLLUP (x) ORDER BY 1",
    "SELECT name, (SELECT day FROM sale WHERE city_id = c.city_id ORDER BY amount, sale_id LIMIT 1) FROM city c",
    "WITH best AS (SELECT day, sum(amount) FROM sale GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 5) "
    "SELECT json_agg(t) FROM (SELECT * FROM best ORDER BY day DESC) t",
    "SELECT array_agg(sale_id) FROM (SELECT sale_id FROM sale WHERE sale_id < 99 ORDER BY 1 DESC) t",
    f"SELECT sum({NESTED_CASE}), sum({NESTED_COALESCE}) FROM sale",
]
REFUSED = {
    "SELECT count(*) FROM sale WHERE random() >= 0": "unsafe_function",
    "SELECT pg_typeof(amount), count(*) FROM sale GROUP BY 1": "unsafe_function",
    "SELECT array_agg(amount) FROM sale WHERE sale_id < 99": "order_dependent",
    "SELECT ARRAY(SELECT sale_id FROM sale WHERE amount = 1)": "order_dependent",
    "SELECT sale_id, row_number() OVER () FROM sale WHERE amount = 1": "order_dependent",
    "SELECT sale_id FROM sale LIMIT 3": "order_dependent",
    "SELECT count(*) FROM sale" + "".join(f" JOIN sale s{n} USING (sale_id)" for n in range(40)) + " WHERE false": (
        "unsupported_sql"
    ),
    "SELECT day, day::date FROM sale GROUP BY ROLLUP (day, day::date) ORDER BY 1, 2": "unsupported_sql",
    "SELECT count(xmin) FROM sale": "unsupported_sql",
    "SELECT (SELECT max(sale.amount)) FROM sale": "unsupported_sql",
    "SELECT 1 FROM sale WINDOW w AS (ORDER BY sum(amount))": "unsupported_sql",
    "SELECT jsonb_object_agg(day, 1) FROM (SELECT day FROM sale GROUP BY day, city_id) t": "order_dependent",
    "SELECT " + "+".join(["1"] * 120) + " FROM sale WHERE sale_id = 1": "unsupported_sql",
}


@pytest.mark.parametrize("sql", ANSWERED, ids=lambda sql: sql[:70])
def test_answered(shared_sales, sql):
    assert shared_sales.check(sql).error is None


@pytest.mark.parametrize("sql", REFUSED, ids=lambda sql: sql[:70])
def test_refused(shared_sales, sql):
    assert shared_sales.proxied.must(sql).rows == shared_sales.direct.must(sql).rows
    assert shared_sales.proxied.route() == f"postgres:{REFUSED[sql]}"


def test_a_subselect_keeps_its_order(shared_sales):
    inner = "SELECT sale_id, sum(amount) AS total FROM sale GROUP BY 1 ORDER BY 1 DESC"
    shared_sales.check(f"SELECT * FROM ({inner}) t WHERE total = 7", ordered=True)


def test_text_nested_deep_enough_to_crash_the_parser_never_reaches_it(shared_sales):
    sql = "SELECT " + "+".join(["1"] * 120_000) + " FROM sale"
    assert shared_sales.check(sql, route=None).sqlstate == "54001"


def test_statements_that_write_or_lock_are_relayed(sales):
    for sql in ("SELECT * FROM sale WHERE sale_id = 1 FOR UPDATE", "WITH d AS (DELETE FROM other) TABLE sale"):
        sales.proxied.must(sql)
        assert sales.proxied.route() == "postgres:not_a_select"
