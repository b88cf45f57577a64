"""Time ranges that cut a roll-up's buckets: whole buckets come from the roll-up, and the edges from the wide table."""

import pytest

from tests.support.sales import states
from tests.upkeep.test_aggregate_caches import merge

# From February to April 2024, so with the clock changes of America and of Europe.
SCHEMA = """
CREATE TABLE hit (id int PRIMARY KEY, at timestamptz, local timestamp, day date, kind text, visitor uuid, n int,
    price numeric, ms float8);
INSERT INTO hit SELECT i, at, at AT TIME ZONE 'UTC', DATE '2020-01-01' + i % 1500,
    (ARRAY['view', 'buy', NULL])[1 + i % 3], md5((i / 900 + i % 2)::text)::uuid, nullif(i % 7, 0),
    (ARRAY[1.5, 2, 0.25, NULL])[1 + i % 4], i % 16 / 4.0
FROM generate_series(1, 120000) i,
    LATERAL (SELECT CASE WHEN i % 97 > 0 THEN timestamptz '2024-02-01 00:00+00' + i * interval '59.5 s' END) t(at);
ANALYZE hit;
"""
ROLLUPS = {
    "hourly": "date_bin('1 hour', at, '2000-01-01 00:00+00'), kind, sum(n), sum(price), max(price), sum(ms), min(at)",
    "visitors": "date_bin('1 day', at, '2000-01-01 00:00+00'), visitor, max(kind COLLATE \"C\")",
    "weekly": "date_trunc('week', local), sum(n), count(*) FILTER (WHERE n > 3)",
    "monthly": "date_trunc('month', day::timestamp), sum(n)",
}
RANGES = [
    ("2024-02-10 09:30:00.5+00", "2024-04-02 17:45:10+00"),
    ("2024-03-10 06:59:59.999999+00", "2024-03-31 01:00:00.000001+00"),
    ("2024-02-01 00:00:59.5+00", "2024-02-01 00:02:58.5+00"),  # Each is a fact's time, and they cut the same bucket.
    ("2024-03-05 00:00+00", "2024-03-20 10:10+00"),  # Only one of them cuts.
    ("2024-03-05 10:20+00", "2024-03-05 10:10+00"),
    ("2019-01-01 01:01+00", "2031-01-01 01:01+00"),
]
ANSWERED = [
    "SELECT kind, count(*), sum(n), avg(price), max(price), sum(ms), min(at) FROM hit "
    "WHERE at BETWEEN {0} AND {1} GROUP BY 1",
    "SELECT date_trunc('day', at), count(n) FROM hit WHERE at > {0} AND at < {1} AND kind = 'buy' GROUP BY 1",
    "SELECT count(*) FILTER (WHERE at >= {0}), sum(CASE WHEN at < {1} THEN n END), count(*) FROM hit",
    "SELECT at >= {1}, count(*) FROM hit WHERE at <= {0} OR at >= {1} OR kind = 'buy' GROUP BY 1",
    "SELECT count(DISTINCT visitor), count(*) FROM hit WHERE at >= {0} AND at < {1}",
    "SELECT max(c), count(*) FROM (SELECT visitor, count(*) c FROM hit WHERE at >= {0} AND at < {1} GROUP BY 1) t",
    "SELECT sum(n), count(*) FILTER (WHERE n > 3) FROM hit WHERE local >= {0} AND local <= {1}",
    "SELECT extract(year FROM day), sum(n) FROM hit WHERE day >= {0} AND day < {1} GROUP BY 1",
]


@pytest.fixture(scope="module")
def hits(shared):
    shared.direct.must(SCHEMA)
    shared.proxied.must("CREATE CACHE wide AS SELECT * FROM hit")
    for name, listed in ROLLUPS.items():
        shared.proxied.must(f"ALTER CACHE wide ADD ROLLUP {name} ({listed})")
    yield shared
    for name in states(shared.proxied):
        shared.proxied.must(f"DROP CACHE {name}")
    shared.direct.must("DROP TABLE hit")


def between(sql, bounds):
    return sql.format(*(f"'{each}'" for each in bounds))


def reads_edges(db, sql):
    steps = dict(db.proxied.must(f"EXPLAIN CACHE {sql}").text)
    return "roll-up" in steps and "UNION ALL" in steps["engine"]


@pytest.mark.parametrize("sql", ANSWERED, ids=lambda sql: sql[:60])
def test_any_bounds_are_served(hits, sql):
    for bounds in RANGES:
        hits.check(between(sql, bounds))
    assert reads_edges(hits, between(sql, RANGES[0]))


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Berlin"])
def test_days_in_a_zone_come_from_hours_and_edges(hits, zone):
    sql = ANSWERED[1].replace("'day', at", f"'day', at AT TIME ZONE '{zone}'")
    for bounds in RANGES[:2]:
        hits.check(between(sql, bounds))
        assert reads_edges(hits, between(sql, bounds))


def test_bounds_may_be_parameters_or_come_from_the_clock(hits):
    for bounds in RANGES:
        hits.check(ANSWERED[0].format("$1", "$2"), params=bounds)
    hits.check(sql := "SELECT kind, sum(n) FROM hit WHERE at > now() - interval '50 years' AND at <= now() GROUP BY 1")
    assert reads_edges(hits, sql)


def test_bounds_between_buckets_need_no_edges(hits):
    assert not reads_edges(hits, between(ANSWERED[4], ["2024-03-01 00:00+00", "2024-04-01 00:00+00"]))


def test_edges_follow_commits(hits):
    for change in (
        "INSERT INTO hit SELECT -id, at, local, day, kind, visitor, n, price, ms FROM hit WHERE id % 500 = 0",
        "DELETE FROM hit WHERE at BETWEEN '2024-02-10 09:20+00' AND '2024-02-10 10:20+00'",
    ):
        hits.direct.must(change)
        for _ in range(2):
            hits.check(between(ANSWERED[0], RANGES[0]))
            hits.check(between(ANSWERED[4], RANGES[0]))
            merge(hits)
    assert reads_edges(hits, between(ANSWERED[0], RANGES[0]))
