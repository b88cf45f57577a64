"""Volatile built-in functions are served where the finish calls them as often as PostgreSQL would."""

import pytest

from tests.support.oracle import assert_same

GROUPS = "FROM trip GROUP BY car_id"


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT car_id, count(*) {GROUPS} HAVING random() < 2",
        f"SELECT car_id, count(*) {GROUPS} ORDER BY random()",
        f"SELECT car_id, length(gen_random_uuid()::text), clock_timestamp() > max(day) {GROUPS}",
        f"SELECT n, random() < 2 FROM (SELECT count(*) n {GROUPS}) t",
    ],
)
def test_above_the_grouping(db, sql):
    db.check(sql)


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT car_id, random(), random() + count(*) {GROUPS} ORDER BY 1",
        f"SELECT count(*) {GROUPS} HAVING count(*) > random() * 100",
        "SELECT count(*) FROM trip GROUP BY trip_id, km, day ORDER BY count(*), random() LIMIT 3",
        "SELECT count(*), random() FROM trip WHERE false",
        f"SELECT car_id, to_char(to_timestamp(random() * 1e9), 'Dy HH24:MI') {GROUPS} ORDER BY 1",
    ],
)
def test_it_draws_the_same_numbers(db, sql):
    replies = []
    for client in (db.direct, db.proxied):
        client.must("SELECT setseed(0.5)")
        replies.append(client.must(sql))
        assert client is db.direct or client.route() == "cache:c"
    assert_same(*replies)
    assert db.direct.value("SELECT random()") == db.proxied.value("SELECT random()")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT sum(stops * floor(random())) FROM trip",
        "SELECT count(*) FILTER (WHERE random() < 2) FROM trip",
        "SELECT random() < 2, count(*) FROM trip GROUP BY 1",
        "SELECT random() < 2, count(*) FROM trip GROUP BY random() < 2",
        "SELECT DISTINCT car_id, random() < 2 FROM trip",
        f"SELECT (SELECT random() < 2), count(*) {GROUPS}",
        f"SELECT r = r FROM (SELECT count(*) n {GROUPS}) t, LATERAL (SELECT n * random() r) l",
        f"SELECT set_config('own.seen', 'yes', false), count(*) {GROUPS}",
        f"SELECT setseed(0), count(*) {GROUPS}",
    ],
)
def test_anywhere_else_or_with_a_side_effect(db, sql):
    db.check(sql, "postgres:unsafe_function")


def test_a_cursor_is_not_run_twice(db):
    sql = f"SELECT car_id, random() {GROUPS} ORDER BY 1"
    rows = []
    for client in (db.direct, db.proxied):
        for each in ("BEGIN", "SELECT setseed(0.5)", f"DECLARE c CURSOR FOR {sql}"):
            client.must(each)
        rows.append(client.must("FETCH ALL c").rows)
        client.must("ROLLBACK")
    assert rows[0] == rows[1]
