"""ALTER CACHE ... ADD ROLLUP: what such a roll-up answers, how it follows commits, and bad ones."""

import pytest

from tests.upkeep.test_aggregate_caches import JOINED, SCHEMA, merge

HALF_HOURS = "date_bin('30 minutes', at, '2000-01-01 00:00+00')"
ROLLUPS = {
    "sums": "region, kind, sum(amount), sum(units * 2 - 1), count(paid)",  # These are subtracted from.
    "extremes": "day, min(amount), sum(fee)",
    "halves": f"{HALF_HOURS}, sum(units)",
}
ANSWERED = {
    f"SELECT region, sum(amount), count(paid), avg(units * 2 - 1) {JOINED} WHERE kind = 'web' GROUP BY 1": "region",
    "SELECT kind, count(*), sum(amount) FROM sale JOIN shop USING (shop_id) GROUP BY 1": "region",
    "SELECT date_trunc('month', day), min(amount), sum(fee) FROM sale WHERE day > '2023-12-20' GROUP BY 1": "day",
    "SELECT at::date, sum(units) FROM sale GROUP BY 1": "sale_at",
}
BY_TIME = (
    "SELECT date_trunc('day', at), date_trunc('week', at), count(*) FROM sale GROUP BY 1, 2",
    "SELECT extract(hour FROM at), extract(dow FROM at), sum(units) FROM sale GROUP BY 1, 2",
    "SELECT (at + INTERVAL '90 minutes')::date, (at - INTERVAL '1 day')::date, count(*) FROM sale GROUP BY 1, 2",
    "SELECT count(*) FROM sale WHERE at BETWEEN '2024-03-09 00:00' AND '2024-03-31 23:59:59.999999'",
    "SELECT count(*) FROM sale WHERE at::date = '2024-03-31' OR extract(day FROM at) = 10",
)


def rollup_of(db, sql):
    return dict(db.proxied.must(f"EXPLAIN CACHE {sql}").text).get("roll-up", "")


def add(db, *names):
    for name in names:
        db.proxied.must(f"ALTER CACHE wide ADD ROLLUP {name} ({ROLLUPS[name]})")


@pytest.fixture
def sales(db):
    db.direct.must(SCHEMA)
    db.proxied.must("CREATE CACHE wide FOR TABLE sale")
    return db


def test_they_answer_through_every_kind_of_change(sales):
    add(sales, *ROLLUPS)
    for change in (
        "SELECT",
        "INSERT INTO sale SELECT sale_id + 5000, shop_id, day + 60, at, amount, fee, units FROM sale WHERE units = 1",
        "DELETE FROM sale WHERE amount = 0 OR fee = 1.5 OR day = '2023-12-29' OR shop_id = 4",
        "UPDATE sale SET amount = NULL, paid = NULL WHERE shop_id = 2",  # Its sum is NULL again, not 0.
        "UPDATE shop SET region = 'west', kind = 'van' WHERE shop_id = 1",
        "UPDATE sale SET fee = 1.23456, amount = -99999 WHERE sale_id = 8",
    ):
        sales.direct.must(change)
        for sql in ANSWERED:
            sales.check(sql)
        merge(sales)
        for sql, column in ANSWERED.items():
            sales.check(sql)
            assert column in rollup_of(sales, sql), sql


@pytest.mark.parametrize(
    ("zone", "is_divided"),
    [("UTC", True), ("Europe/Berlin", True), ("America/St_Johns", True), ("Asia/Kathmandu", False)],
)
def test_half_hours_of_utc_serve_each_zone_that_they_divide(sales, zone, is_divided):
    add(sales, "halves")
    try:
        for client in (sales.direct, sales.proxied):
            client.must(f"SET TimeZone = '{zone}'")
        for sql in BY_TIME:
            sales.check(sql)
            assert bool(rollup_of(sales, sql)) == is_divided, sql
        for sql in (
            "SELECT count(*) FROM sale WHERE at >= '2024-03-09 00:10'",
            "SELECT (at + INTERVAL '10 minutes')::date, count(*) FROM sale GROUP BY 1",
            "SELECT extract(minute FROM at), count(*) FROM sale GROUP BY 1",
        ):
            sales.check(sql)
            assert not rollup_of(sales, sql), sql
    finally:
        for client in (sales.direct, sales.proxied):
            client.must("RESET TimeZone")


def test_one_is_made_from_the_wide_table_and_can_be_dropped(sales):
    sql = next(iter(ANSWERED))
    (before,) = sales.proxied.must("SHOW CACHES").text
    add(sales, "sums")
    (after,) = sales.proxied.must("SHOW CACHES").text
    assert after[:-1] == before[:-1]  # With the time at which its rows were copied.
    assert "sums (5 rows)" in after[-1]
    sales.proxied.must("REFRESH CACHE wide")
    assert rollup_of(sales, sql)
    sales.proxied.must("alter cache WIDE drop rollup SUMS")
    sales.check(sql)
    assert not rollup_of(sales, sql)


def test_adding_one_leaves_no_error_in_the_servers_log(sales, server):
    start = server.log_path.stat().st_size
    add(sales, *ROLLUPS)
    assert b"ERROR" not in server.log_path.read_bytes()[start:]


def test_a_snapshot_can_have_one(sales):
    sales.proxied.must("DROP CACHE wide; CREATE CACHE wide REFRESH ON DEMAND FOR TABLE sale")
    add(sales, "sums")
    sales.check(sql := next(iter(ANSWERED)))
    assert rollup_of(sales, sql)


def test_bad_ones_leave_nothing(sales):
    add(sales, "sums")
    sales.proxied.must("CREATE CACHE narrow AS SELECT day FROM sale")
    before = (sales.data_dir / "caches.json").read_text()
    for command, sqlstate in {
        "wide ADD ROLLUP sums (day)": "42710",
        "wide DROP ROLLUP other": "42704",
        "none ADD ROLLUP r (day)": "42704",
        "wide ADD ROLLUP r ()": "42601",
        "wide ADD ROLLUP r (day, sum(amount)": "42601",
        "wide ADD ROLLUP r (day FROM shop UNION SELECT day)": "42703",
        "wide ADD ROLLUP r (dya)": "42703",
        "wide ADD ROLLUP r (shop_id)": "42702",
        "wide ADD ROLLUP r (sum(region))": "42883",
        "wide ADD ROLLUP r (day + day, count(*))": "42883",
        "wide ADD ROLLUP r (day, $1)": "42P02",
        "wide ADD ROLLUP r (DISTINCT day)": "0A000",
        "wide ADD ROLLUP r (rank() OVER (ORDER BY day))": "0A000",
        "wide ADD ROLLUP r ((SELECT 1 FROM shop LIMIT 1))": "0A000",
        "narrow ADD ROLLUP r (day, sum(amount))": "0A000",
    }.items():
        assert sales.proxied.simple(f"ALTER CACHE {command}").sqlstate == sqlstate, command
    assert (sales.data_dir / "caches.json").read_text() == before
