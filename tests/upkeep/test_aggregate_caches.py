"""Aggregate caches: what their roll-ups answer, how they follow commits, and their Parquet files."""

from decimal import Decimal

import pyarrow.parquet
import pytest

from tests.support.waiting import wait_until

SCHEMA = """
CREATE TABLE shop (shop_id int PRIMARY KEY, region text, kind text NOT NULL);
CREATE TABLE sale (
    sale_id int PRIMARY KEY, shop_id int REFERENCES shop, day date NOT NULL, at timestamptz NOT NULL,
    amount numeric(8, 2), fee numeric, units int NOT NULL, paid bool);
INSERT INTO shop VALUES (1, 'north', 'mall'), (2, 'north', 'web'), (3, NULL, 'web'), (4, 'south', 'mall');
INSERT INTO sale SELECT i, nullif(i % 5, 0), DATE '2023-12-01' + i % 90,
    TIMESTAMPTZ '2024-03-01' + i * INTERVAL '17 min',
    nullif(i % 101, 7) / 4.0, round(i % 13 / 8.0, i % 3), i % 10, nullif(i % 3, 0) = 1 FROM generate_series(1, 3000) i;
"""
JOINED = "FROM sale LEFT JOIN shop USING (shop_id)"
CUBE = f"""
    SELECT region, kind, day, count(*) AS n, sum(amount) AS revenue, avg(units) AS mean, min(amount), max(fee),
        sum(fee), stddev(units), bool_and(paid), sum(amount) FILTER (WHERE units > 4),
        sum(CASE WHEN paid THEN units ELSE 0 END), GROUPING_ID() AS grouping_id
    {JOINED} GROUP BY CUBE (region, kind, day)"""
# Each with the columns of the smallest grouping set that can answer it.
ROLLED_UP = {
    "SELECT count(*), sum(amount), avg(amount), min(amount), max(fee), sum(fee) FROM sale": "",
    f"SELECT region, count(*), variance(units), stddev_pop(units), bool_and(paid) {JOINED} GROUP BY 1": "region",
    "SELECT region, sum(units) FROM sale JOIN shop USING (shop_id) GROUP BY 1": "region",
    f"SELECT kind, region, grouping(region), sum(fee) {JOINED} GROUP BY ROLLUP (1, 2)": "region kind",
    f"SELECT count(DISTINCT kind), max(kind) {JOINED} WHERE region IS NULL": "region kind",
    f"SELECT count(*), sum(amount) {JOINED} WHERE kind = 'none'": "kind",
    "SELECT date_trunc('week', day), sum(CASE WHEN units > 4 THEN amount END) FROM sale GROUP BY 1": "day",
    "SELECT extract(year FROM day), sum(CASE WHEN paid THEN units ELSE 0 END) FROM sale GROUP BY 1": "day",
    f"SELECT sum(CASE kind WHEN 'web' THEN amount ELSE 0 END), count(*) FILTER (WHERE kind > 'n') {JOINED}": "kind",
    f"SELECT count(kind), sum(CASE WHEN kind = 'web' THEN 1 ELSE 0.0 END) {JOINED}": "kind",
    f"SELECT max(n) FROM (SELECT count(*) AS n {JOINED} WHERE upper(kind) = 'WEB' GROUP BY day) t": "kind day",
}


def rollup_of(db, sql):
    """The columns that it is grouped by, or None if the detail rows are read."""
    found = dict(db.proxied.must(f"EXPLAIN CACHE {sql}").text).get("roll-up")
    return found and " ".join(name for name in ("region", "kind", "day", "at") if f"_{name}" in found)


def merge(db):
    return {name: rows for name, _, rows, *_ in db.proxied.must("SHOW CACHES").text}


@pytest.fixture
def sales(db):
    db.direct.must(SCHEMA)
    return db


def test_a_cube_answers_from_its_smallest_sufficient_set_through_every_kind_of_change(sales):
    sales.proxied.must(f"CREATE CACHE wide FOR TABLE sale; CREATE CACHE cube AS {CUBE}")
    for change in (
        "SELECT",
        "INSERT INTO sale SELECT sale_id + 5000, shop_id, day + 60, at, amount, fee, units FROM sale WHERE units = 1",
        "DELETE FROM sale WHERE amount = 0 OR fee = 1.5 OR day = '2023-12-09'",
        "UPDATE shop SET region = 'west', kind = 'van' WHERE shop_id = 1",
        "UPDATE sale SET fee = 1.23456, amount = -99999 WHERE sale_id = 8",
        "TRUNCATE sale",
    ):
        sales.direct.must(change)
        for sql in ROLLED_UP:
            sales.check(sql)
        merge(sales)
        for sql, columns in ROLLED_UP.items():
            sales.check(sql, "cache" if change == "TRUNCATE sale" else "cache:cube")
            assert change == "TRUNCATE sale" or rollup_of(sales, sql) == columns, sql


def test_two_spellings_of_one_measure_follow_commits(sales):
    sql = """SELECT day, count(*) FILTER (WHERE paid AND units > 1), count(*) FILTER (WHERE units > 1 AND paid)
        FROM sale GROUP BY day"""
    sales.proxied.must(f"CREATE CACHE c AS {sql}")
    sales.direct.must("UPDATE sale SET units = 0 WHERE sale_id < 100")
    merge(sales)
    sales.check(sql)
    assert rollup_of(sales, sql) == "day"


def test_what_no_roll_up_has_is_read_from_the_detail_rows_or_from_postgres(sales):
    sales.proxied.must("CREATE CACHE c AS SELECT day, sum(amount) FROM sale WHERE units BETWEEN 2 AND 7 GROUP BY 1")
    assert merge(sales)["c"] == sales.direct.value("SELECT count(DISTINCT day) FROM sale WHERE units BETWEEN 2 AND 7")
    for where, route, rollup in (
        ("units >= 2 AND units <= 7 AND day IN ('2024-01-01', '2024-01-09')", "cache", "day"),
        ("units IN (3, 4)", "cache", None),
        ("units > 1 AND units < 9", "postgres:filter_not_implied", None),
        ("units = 3 AND paid", "postgres:column_missing", None),
    ):
        sales.check(sql := f"SELECT sum(amount) FROM sale WHERE {where}", route)
        assert rollup_of(sales, sql) == rollup


def test_days_of_one_zone_roll_up_only_for_that_zone_and_only_whole(sales):
    def in_zone(zone):
        for client in (sales.direct, sales.proxied):
            client.must(f"SET TimeZone = '{zone}'")

    in_zone("America/New_York")
    sales.proxied.must("CREATE CACHE c AS SELECT at::date, sum(units) FROM sale GROUP BY 1")
    monthly = "SELECT date_trunc('month', at), sum(units) FROM sale WHERE at >= '{}' GROUP BY 1"
    for zone, start, rollup in (
        ("America/New_York", "2024-03-11", "at"),
        ("America/New_York", "2024-03-11 00:30", None),
        ("Europe/Berlin", "2024-03-11", None),
    ):
        in_zone(zone)
        sales.check(monthly.format(start))
        assert rollup_of(sales, monthly.format(start)) == rollup


def test_the_parquet_file_has_the_definitions_rows_and_follows_commits(sales):
    select = f"SELECT region, kind, count(*) AS n, sum(amount) AS revenue, {{}} AS g {JOINED} GROUP BY CUBE (1, 2)"
    notices = sales.proxied.must(f"CREATE CACHE c USING parquet AS {select.format('GROUPING_ID()')}").notices
    file = sales.data_dir / "parquet" / "c" / "data.parquet"
    assert any(str(file) in notice["M"] for notice in notices)

    def is_current():
        """It opens the file once. `read_table` would twice, and the file may be replaced in between."""
        rows = sales.direct.must(select.format("GROUPING(region, kind)")).text
        expected = [(a, b, int(n), Decimal(total), int(g)) for a, b, n, total, g in rows]
        stored = [tuple(row.values()) for row in pyarrow.parquet.ParquetFile(file).read().to_pylist()]
        return sorted(stored, key=repr) == sorted(expected, key=repr)

    assert pyarrow.parquet.read_schema(file).names == ["region", "kind", "n", "revenue", "g"]
    assert is_current()
    sales.direct.must("DELETE FROM sale WHERE shop_id = 4")
    merge(sales)
    wait_until(is_current)
    sales.proxied.must("DROP CACHE c")
    assert not file.parent.exists()


def test_a_parquet_file_says_what_it_lacks_and_never_changes_its_columns(sales):
    select = f"SELECT upper(kind) AS kind, sum(fee), stddev(units) {JOINED} GROUP BY 1"
    told = " ".join(
        each.get("D", "") for each in sales.proxied.must(f"CREATE CACHE c USING parquet AS {select}").notices
    )
    assert "compute: stddev." in told and "by the operands of kind." in told
    file = sales.data_dir / "parquet" / "c" / "data.parquet"
    assert pyarrow.parquet.read_schema(file).names == ["kind_operand", "sum"]
    sales.direct.must("UPDATE sale SET fee = 'NaN' WHERE sale_id = 1")
    wait_until(lambda: "Cannot keep" in sales.proxied.must("SHOW CACHES").text[0][-1])
    assert not file.exists()
    sales.check(select, "cache:c")


def test_a_wide_table_can_be_parquet_too(sales):
    sales.proxied.must('CREATE CACHE "../w" USING parquet FOR TABLE sale')
    (file,) = (sales.data_dir / "parquet").glob("*/data.parquet")
    table = pyarrow.parquet.read_table(file)
    assert (table.num_rows, str(table.schema.field("sale_at").type)) == (3000, "timestamp[us, tz=UTC]")
    assert set(table["shop_region"].to_pylist()) == {"north", "south", None}
    sales.proxied.must('DROP CACHE "../w"')


def test_a_sum_that_outgrows_the_engine_fails_the_cube_at_once_and_says_why(shared):
    sql, start = "SELECT g, sum(n) FROM huge GROUP BY 1", len(shared.log())
    shared.direct.must(
        "CREATE TABLE huge (g int, n numeric(38, 10), id serial PRIMARY KEY); INSERT INTO huge VALUES (1, 1)"
    )
    shared.proxied.must(f"CREATE CACHE c AS {sql}")
    shared.direct.must("INSERT INTO huge VALUES (1, 9e27), (1, 9e27)")
    wait_until(lambda: "too large for the engine" in shared.proxied.must("SHOW CACHES").text[0][-1], timeout=180)
    shared.check(sql, "postgres")
    assert shared.proxied.simple("REFRESH CACHE c").sqlstate == "22003"
    assert "will try again" not in shared.log()[start:]
    shared.proxied.must("DROP CACHE c")
    shared.direct.must("DROP TABLE huge")
