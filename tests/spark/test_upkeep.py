"""Each kind of change, checked before it has become a delta file and after."""

import pytest

from tests.support.comparison import Way, compare
from tests.support.waiting import wait_until
from tests.upkeep import conftest as shared_fixtures
from tests.upkeep import test_added_rollups as added
from tests.upkeep import test_aggregate_caches as cubes
from tests.upkeep import test_rows as rows
from tests.upkeep import test_stored_expressions as stored

db, sales = shared_fixtures.db, cubes.sales

NONE, DIMENSIONS, ALL = "0", "25", "1000000"  # Which tables are small enough for the proxy to work on.

IN_THE_PROXY = ("DuckDB", "the kernel")  # The latter once the roll-up is loaded.


@pytest.fixture(scope="module", params=[NONE, ALL])
def shared(server, tmp_path_factory, request):
    """A statement is asked in one way only: the protocol has nothing to do with the engine, and each takes a job."""

    def check(sql, route="cache"):
        def ask():
            reply, taken = compare(database.direct, database.proxied, Way.SIMPLE, sql)
            return taken != "postgres:behind" and (reply, taken)  # A merge can take longer than `force` waits.

        reply, taken = wait_until(ask, timeout=180)
        assert route is None or f"{taken}:".startswith(f"{route}:"), f"the route is {taken}\nof: {sql}"
        return reply

    with shared_fixtures.Database(server, tmp_path_factory.mktemp("upkeep"), "--local-rows", request.param) as database:
        database.check = check
        yield database


def check_whole(db, name):
    assert {outcome for _, outcome, *_ in db.proxied.must(f"VERIFY CACHE {name}").text} == {"same"}


@pytest.mark.parametrize("shared", [NONE, ALL, DIMENSIONS], indirect=True)
def test_facts_and_dimensions(db):
    rows.follow(db, rows.SNOWFLAKE, "FOR TABLE sale")
    rows.check_each(db, rows.WRITES, rows.QUERIES[0])
    assert db.proxied.must("SHOW CACHES").text[0][2] == "1"
    check_whole(db, "c0")


test_a_table_without_a_key_is_a_bag = rows.test_a_table_without_a_key_is_a_bag
test_a_dimension_change_reaches_the_new_facts_of_a_bag = rows.test_a_dimension_change_reaches_the_new_facts_of_a_bag
test_partitions = rows.test_partitions_with_their_own_column_order
test_one_table_in_several_roles = rows.test_one_table_in_several_roles
test_orphans = rows.test_orphans_end_the_proofs_that_rest_on_a_foreign_key
test_any_value_can_arrive_later = rows.test_any_value_can_arrive_later
test_a_sum_that_overflows = cubes.test_a_sum_that_outgrows_the_engine_fails_the_cube_at_once_and_says_why
test_a_parquet_file = cubes.test_the_parquet_file_has_the_definitions_rows_and_follows_commits


def test_toasted_values_that_an_update_leaves_alone(db):
    rows.test_toasted_values_that_an_update_leaves_alone(db, "DEFAULT")


def test_a_filter_and_keys_that_each_engine_spells_its_own_way(db):
    schema = """CREATE TABLE d (k numeric PRIMARY KEY, name text);
        CREATE TABLE t (id uuid PRIMARY KEY, k numeric(4, 1) REFERENCES d, at timestamptz, n int);
        INSERT INTO d VALUES (1, 'one'), (2.5, 'more'), ('NaN', 'none');
        INSERT INTO t SELECT md5(i::text)::uuid, 1, '2024-03-01 00:00Z', i FROM generate_series(1, 20) i"""
    kept = "FROM t JOIN d USING (k) WHERE id > '80000000-0000-0000-0000-000000000000' AND at >= '2024-02-01 00:00Z'"
    rows.follow(db, schema, f"AS SELECT id, at, name, n {kept}")
    writes = (
        "INSERT INTO t SELECT md5(i::text)::uuid, 2.5, 'infinity', i FROM generate_series(21, 30) i",
        "UPDATE t SET at = '2024-01-31 23:59:59.999999Z' WHERE n % 4 = 0",
        "UPDATE d SET name = 'uno' WHERE k = 1",
    )
    rows.check_each(db, writes, f"SELECT name, id, at, n {kept}")
    check_whole(db, "c0")


def test_stored_expressions(db):
    db.direct.must(stored.SCHEMA)
    stored.cache(db, stored.BUCKET, stored.ROOT)
    for change in (*stored.CHANGES[:2], "INSERT INTO visit (id, price) VALUES (-1, -1)"):
        db.direct.must(change)
        db.check(f"SELECT {stored.BUCKET}, sum({stored.ROOT}) FROM visit WHERE id >= 0 GROUP BY 1")
    check_whole(db, "c")


def test_added_rollups(sales):
    sales.proxied.must("CREATE CACHE wide FOR TABLE sale")
    added.test_they_answer_through_every_kind_of_change(sales)
    check_whole(sales, "wide")


def test_small_rollups_are_read_in_duckdb_and_kept_in_step(sales):
    sales.proxied.must(f"CREATE CACHE cube AS {cubes.CUBE}")
    for change in (
        "INSERT INTO sale SELECT sale_id + 5000, shop_id, day + 60, at, amount, fee, units FROM sale WHERE units = 1",
        "DELETE FROM sale WHERE amount = 0 OR fee = 1.5 OR day = '2023-12-09'",
        "UPDATE shop SET region = 'west', kind = 'van' WHERE shop_id = 1",
    ):
        sales.direct.must(change)
        cubes.merge(sales)
        for sql in cubes.ROLLED_UP:
            sales.check(sql)
            assert dict(sales.proxied.must(f"EXPLAIN CACHE {sql}").text)["runs on"].startswith(IN_THE_PROXY), sql
    check_whole(sales, "cube")


def test_a_change_to_a_large_table_is_folded_in_by_asking_spark_for_its_rows(db):
    schema = """CREATE TABLE t (id uuid PRIMARY KEY, n int);
        INSERT INTO t SELECT lpad(i::text, 32, '0')::uuid, i FROM generate_series(1, 1000010) i"""
    rows.follow(db, schema, "FOR TABLE t")
    db.direct.must("UPDATE t SET n = 0 WHERE n < 4")
    db.check("SELECT sum(n) FROM t")
    assert "folded in" in dict(db.proxied.must("EXPLAIN CACHE SELECT sum(n) FROM t").text)


def test_a_rollup_that_grows_large_is_left_to_spark(db):
    schema = """CREATE TABLE t (k int PRIMARY KEY, id uuid, n int);
        INSERT INTO t SELECT i, md5((i % 3)::text)::uuid, i FROM generate_series(1, 999990) i"""
    rows.follow(db, schema, "AS SELECT id, n, count(*) FROM t GROUP BY 1, 2")
    sql = "SELECT id, count(*) FROM t WHERE n % 2 = 0 AND id > '00000000-0000-0000-0000-000000000001' GROUP BY 1"
    for write, engine in (
        ("DELETE FROM t WHERE k < 3", IN_THE_PROXY),
        ("INSERT INTO t SELECT -i, md5('x')::uuid, i FROM generate_series(1, 20) i", "Spark"),
        ("UPDATE t SET n = 2 WHERE k < 9", "Spark"),
    ):
        rows.check_each(db, [write], sql)
        lines = dict(db.proxied.must(f"EXPLAIN CACHE {sql}").text)
        assert (lines["runs on"].startswith(engine), "roll-up" in lines) == (True, True)
