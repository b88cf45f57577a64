"""What EXPLAIN CACHE and SHOW CACHE MISSES say: the cause of a refusal, its hint, and the engine's SQL."""

import subprocess
import sys

import duckdb
import pytest

from accelerator.engine_sql import laid_out
from tests.support.database import FORCE, Database

SCHEMA = """
CREATE TABLE shop (shop_id int PRIMARY KEY, "Größe" int NOT NULL);
CREATE TABLE sale (id int PRIMARY KEY, shop_id int NOT NULL REFERENCES shop, amount int, note text, grants aclitem);
INSERT INTO shop VALUES (1, 10), (2, 20), (3, 30);
INSERT INTO sale SELECT i, 1 + i % 3, i % 100, 'n' || i FROM generate_series(1, 251000) i;
CREATE TABLE other AS SELECT 1 AS n;
CREATE VIEW receipts AS SELECT note AS label, amount * 7 AS paid FROM sale WHERE id <> 4711;
CREATE VIEW digests AS SELECT md5(note) AS digest FROM sale;
CREATE VIEW lists AS SELECT shop_id, array_agg(note) AS listed FROM sale GROUP BY 1;
ANALYZE shop, sale, other;
"""
CAUSES = {
    "SELECT count(*) FROM sale WHERE md5(note) < 'abc'": "md5(sale.note) stayed in PostgreSQL, as ",
    "SELECT upper(shop_id::text), sum(sqrt(s.id)) FROM sale s GROUP BY 1": "sqrt(s.id) stayed in PostgreSQL, as ",
    "SELECT lpad(note, 9), count(*) FROM sale GROUP BY 1": "lpad(sale.note, ?) stayed in PostgreSQL, as ",
    "SELECT id, max(upper(shop_id::text)) FROM sale GROUP BY 1": "it groups by sale.id, which has many values",
    "SELECT sum(id), mode() WITHIN GROUP (ORDER BY id) FROM sale": "mode() WITHIN GROUP (ORDER BY sale.id) stayed",
    "SELECT count(*), string_agg(note, ',' ORDER BY id) FROM sale": "string_agg(sale.note, ? ORDER BY sale.id) stayed",
    "SELECT count(*) FROM sale JOIN other ON sqrt(id + n) > 0": "other.n)) > ?) stayed in PostgreSQL, as it reads a",
    "SELECT id FROM sale": "the select neither groups nor limits its rows",
    "SELECT id FROM sale ORDER BY md5(note) LIMIT 3": "md5(sale.note) stayed in PostgreSQL, as ",
    "SELECT max(md5(x)) FROM (SELECT DISTINCT note AS x FROM sale) t": "it groups by sale.note",
}


@pytest.fixture(scope="module")
def db(server, tmp_path_factory):
    with Database(server, tmp_path_factory.mktemp("explained")) as database:
        database.direct.must(SCHEMA)
        database.proxied.must("CREATE CACHE c FOR TABLE sale")
        database.proxied.must('ALTER CACHE c ADD ROLLUP r ("Größe", sum(amount))')
        yield database


def explained(client, sql):
    return dict(client.must(f"EXPLAIN CACHE {sql}").text)


@pytest.mark.parametrize("sql", CAUSES)
def test_too_many_rows_names_its_cause(db, sql):
    steps = explained(db.proxied, sql)
    assert steps["route"] == "postgres:too_many_rows"
    assert CAUSES[sql] in steps["reason"]
    assert "force" not in steps["hint"]


def test_force_is_suggested_only_if_its_limit_might_do(db):
    auto = db.connect()
    assert "force" not in explained(auto, "SELECT id FROM sale")["hint"]
    sql = "SELECT max(md5(note)) FROM sale WHERE id < 200000"
    assert "force" in explained(auto, sql)["hint"]
    assert explained(db.proxied, sql)["route"] == "cache:c"


def test_a_miss_has_the_cause_without_its_literals(db):
    db.proxied.must("SELECT count(*) FROM sale WHERE replace(note, 'secret', '4711')::varchar(4711) < 'hidden'")
    (miss,) = (row for row in db.proxied.must("SHOW CACHE MISSES").text if "replace" in row[3])
    assert "replace(sale.note, ?, ?)" in miss[4]
    assert not any(literal in " ".join(miss[3:]) for literal in ("secret", "4711", "hidden"))


def test_what_depends_on_the_order_of_rows_is_named(db):
    steps = explained(db.proxied, "SELECT array_agg(id ORDER BY id), string_agg(note, 'x') FROM sale")
    assert steps["reason"] == "string_agg(sale.note, ?) depends on the order in which rows are read."


def test_the_inside_of_a_view_is_not_shown(db):
    db.direct.must(f"CREATE ROLE {db.name}_clerk LOGIN; GRANT SELECT ON receipts, digests, lists TO {db.name}_clerk")
    clerk = db.connect(user=f"{db.name}_clerk", **FORCE)
    for sql, named in (
        ("SELECT max(md5(label)) FROM receipts", "md5(receipts.label) stayed"),
        ("SELECT max(digest) FROM digests", 'view "digests"'),
        ("SELECT listed FROM lists", 'View "lists"'),
    ):
        steps = explained(clerk, sql)
        assert named in steps["reason"]
        assert not any(word in str(steps) for word in ("sale", "note", "amount", "4711", "array_agg"))


@pytest.mark.parametrize("sql", ["SELECT 1", "SELECT count(*) FROM pg_class", "SELECT count(grants) FROM sale"])
def test_no_hint_where_no_cache_would_help(db, sql):
    assert set(explained(db.proxied, sql)) == {"route", "reason"}


def test_a_cache_is_suggested_for_a_table_without_one(db):
    assert explained(db.proxied, "SELECT count(*) FROM other")["hint"].startswith("CREATE CACHE")


def test_a_rollups_columns_have_the_users_names(db):
    steps = explained(db.proxied, 'SELECT "Größe", sum(amount) FROM sale JOIN shop USING (shop_id) GROUP BY 1')
    lines = steps["engine"].splitlines()
    assert lines[:2] == ['SELECT "shop.Größe"::VARCHAR,', '  sum("sum of sale.amount")::VARCHAR']
    assert lines[-1] == 'GROUP BY "shop.Größe"'


def test_nested_queries_have_the_users_names_and_still_run(db):
    sql = "SELECT max(total) FROM (SELECT id, sum(amount) AS total FROM sale GROUP BY 1) t"
    engine = explained(db.proxied, sql)["engine"]
    assert "#" not in engine
    assert 'max("q2: sum of sale.amount")' in engine
    with duckdb.connect() as engine_of_ours:
        (table,) = (line.split()[1] for line in engine.splitlines() if line.strip().startswith('FROM "'))
        engine_of_ours.execute(f'CREATE TABLE {table} AS FROM (VALUES (1, 2), (1, 3)) t("sale.id", "sale.amount")')
        assert engine_of_ours.execute(engine).fetchall() == [("5",)]


@pytest.mark.parametrize("dialect", ["duckdb", "spark"])
def test_laying_out_changes_only_white_space_and_names(dialect):
    sql = (
        """SELECT "a#1", CASE WHEN x AND y THEN 'FROM' END FROM (SELECT f(1, 2) AS "a#1" FROM t) LEFT JOIN u ON p"""
        """ WHERE x IS DISTINCT FROM ', "a#1" AND ' AND y GROUP BY 1"""
    )
    assert laid_out(sql, dialect, {"a#1": "b"}).splitlines() == [
        'SELECT "b",',
        "  CASE WHEN x AND y THEN 'FROM' END",
        'FROM (SELECT f(1, 2) AS "b"',
        "    FROM t)",
        "LEFT JOIN u",
        "  ON p",
        """WHERE x IS DISTINCT FROM ', "a#1" AND '""",
        "  AND y",
        "GROUP BY 1",
    ]


def test_starting_does_not_import_sqlglot():
    script = "import sys, proxy.worker.main; print('accelerator.engine_sql' in sys.modules, 'sqlglot' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"
