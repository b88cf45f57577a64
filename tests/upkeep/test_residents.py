"""Roll-ups in memory: they follow merges, serve only their own version, and keep within the engine's memory."""

import pytest

from tests.support.database import Database
from tests.support.waiting import wait_until
from tests.upkeep.test_added_rollups import ANSWERED, ROLLUPS, add, sales  # noqa: F401
from tests.upkeep.test_aggregate_caches import merge


def is_in_memory(db, sql):
    return "in memory" in dict(db.proxied.must(f"EXPLAIN CACHE {sql}").text).get("runs on", "")


def check_in_memory(db, sql):
    wait_until(lambda: is_in_memory(db, sql))
    db.check(sql)


@pytest.mark.usefixtures("sales")
def test_they_answer_after_every_kind_of_change(db):
    add(db, *ROLLUPS)
    for change in (
        "SELECT",
        "INSERT INTO sale SELECT sale_id + 5000, shop_id, day + 60, at, amount, fee, units FROM sale WHERE units = 1",
        "DELETE FROM sale WHERE amount = 0 OR fee = 1.5 OR day = '2023-12-29' OR shop_id = 4",
        "UPDATE sale SET amount = NULL, paid = NULL WHERE shop_id = 2",
        "UPDATE shop SET region = 'a new one', kind = 'van' WHERE shop_id = 1",
        "UPDATE shop SET kind = kind",  # No wide row changes.
        "UPDATE sale SET fee = 1.23456, amount = -99999 WHERE sale_id = 8",  # The cache is reshaped.
        "DELETE FROM sale",
    ):
        db.direct.must(change)
        for sql in ANSWERED:
            db.check(sql)
        merge(db)
        for sql in ANSWERED:
            check_in_memory(db, sql)


@pytest.mark.usefixtures("sales")
def test_a_roll_up_that_comes_back_has_the_merges_that_it_missed(db):
    add(db, "sums")
    check_in_memory(db, sql := next(iter(ANSWERED)))
    db.proxied.must("ALTER CACHE wide DROP ROLLUP sums")
    db.direct.must("UPDATE sale SET amount = amount + 1")
    merge(db)
    add(db, "sums")
    db.check(sql)
    check_in_memory(db, sql)


def test_an_error_is_raised_only_by_rows_that_pass(db):
    db.direct.must("""
        CREATE TABLE t AS SELECT n, n % 3000 AS k, n % 3 AS d FROM generate_series(1, 9000) n;
        ALTER TABLE t ADD PRIMARY KEY (n); ANALYZE t""")
    db.proxied.must("CREATE CACHE c FOR TABLE t; ALTER CACHE c ADD ROLLUP r (k, d, count(*))")
    check_in_memory(db, "SELECT max(k / d) FROM t WHERE d > 0")
    check_in_memory(db, "SELECT max(CASE WHEN d > 0 THEN k / d END), max(k / d) FILTER (WHERE d = 2) FROM t")
    assert db.check("SELECT max(k / d) FROM t", "postgres").error


def test_one_that_the_memory_has_no_room_for_stays_in_duckdb(server, tmp_path):
    sums = ", ".join(f"sum(n + {more})" for more in range(20))
    with Database(server, tmp_path, "--engine-memory", "128MB") as db:
        db.direct.must("CREATE TABLE t AS SELECT n, n % 9 AS k FROM generate_series(1, 200000) n")
        db.proxied.must("CREATE CACHE c REFRESH ON DEMAND FOR TABLE t")
        db.proxied.must(f"ALTER CACHE c ADD ROLLUP large (n, {sums}); ALTER CACHE c ADD ROLLUP small (k, count(*))")
        db.check(large := "SELECT sum(n + 1) FROM t WHERE n < 9")
        check_in_memory(db, "SELECT count(*) FROM t WHERE k = 1")  # Loads take turns.
        assert not is_in_memory(db, large)
