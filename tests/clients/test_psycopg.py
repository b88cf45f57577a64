"""psycopg 3, which binds parameters on the server."""

from contextlib import suppress

import psycopg
import pytest

from tests.clients.both_ways import DAILY, ROUTE, SINCE, daily_since, same_answer
from tests.support.sales import TOTALS

RECENT = daily_since("%s")
either_format = pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])


def check(db, use, cached=1, **options):
    def connected(url):
        with psycopg.connect(url, **options) as connection:
            return use(connection)

    return same_answer(db, connected, cached)


def result(cursor):
    return cursor.fetchall(), list(map(tuple, cursor.description)), cursor.statusmessage


@pytest.mark.parametrize("autocommit", [False, True])
def test_select(db, autocommit):
    check(db, lambda connection: result(connection.execute(TOTALS)), autocommit=autocommit)


@either_format
def test_prepared_from_the_sixth_run(db, binary):
    sql = "SELECT city_id, avg(amount) FROM sale WHERE day >= %s AND amount = ANY(%s) GROUP BY 1 ORDER BY 1"
    with psycopg.connect(db.url) as direct, psycopg.connect(db.proxy.url()) as proxied:
        for amount in range(8):
            want, got = (result(each.execute(sql, (SINCE, [amount, 50]), binary=binary)) for each in (direct, proxied))
            assert got == want
            assert proxied.execute(ROUTE, binary=binary).fetchone() == ("cache:c",)


def test_prepared_again_after_a_rollback(db):
    """The driver sends DEALLOCATE ALL then."""

    def use(connection):
        first = result(connection.execute(RECENT, [SINCE], prepare=True))
        connection.rollback()
        return first, result(connection.execute(RECENT, [SINCE], prepare=True))

    check(db, use, cached=2)


@pytest.mark.parametrize("autocommit", [False, True])
def test_pipeline(db, autocommit):
    def use(connection):
        with connection.pipeline():
            cursors = [connection.execute(*each) for each in [(TOTALS,), ("SELECT 1",), (RECENT, [SINCE])]]
        return list(map(result, cursors))

    check(db, use, cached=2, autocommit=autocommit)


def test_an_error_in_a_pipeline_skips_the_rest(db):
    def use(connection):
        with pytest.raises(psycopg.errors.DivisionByZero), connection.pipeline():
            before = connection.execute(TOTALS)
            connection.execute("SELECT 1 / 0")
            connection.execute(DAILY)
        return result(before), result(connection.execute(DAILY))

    check(db, use, cached=2, autocommit=True)


@either_format
def test_server_cursor(db, binary):
    def use(connection):
        with connection.cursor("days", binary=binary) as cursor:
            cursor.itersize = 7
            return cursor.execute(RECENT, [SINCE]).description, list(cursor)

    check(db, use)


def test_server_cursor_that_scrolls_after_its_transaction(db):
    def use(connection):
        with connection.cursor("days", scrollable=True, withhold=True) as cursor:
            first = cursor.execute(DAILY).fetchmany(10)
            connection.commit()
            cursor.scroll(-5)
            return first, cursor.fetchall()

    check(db, use)


def test_a_fetch_has_the_route_of_its_cursor(db):
    with psycopg.connect(db.proxy.url()) as connection, connection.cursor("days") as cursor:
        cursor.execute(DAILY)
        connection.execute("SELECT 1")
        cursor.fetchone()
        assert connection.execute(ROUTE).fetchone() == ("cache:c",)


@pytest.mark.parametrize("format_", ["text", "csv", "binary"])
def test_copy_of_a_select(db, format_):
    def use(connection):
        cursor = connection.cursor()
        with cursor.copy(f"COPY ({RECENT}) TO STDOUT (FORMAT {format_})", [SINCE]) as copy:
            data = b"".join(copy)
        return data, cursor.rowcount

    check(db, use)


def test_copy_from_the_client(db):
    def use(connection):
        connection.execute("CREATE TEMP TABLE note (n int, words text)")
        with connection.cursor().copy("COPY note FROM STDIN") as copy:
            for number in range(3000):
                copy.write_row((number, f"{number}\té" * 100))
        with suppress(InterruptedError), connection.cursor().copy("COPY note FROM STDIN") as copy:
            copy.write_row((0, "abandoned"))
            raise InterruptedError
        digest = "SELECT count(*), md5(string_agg(words, '' ORDER BY n)) FROM note"
        return result(connection.execute(digest)), result(connection.execute(TOTALS))

    check(db, use, autocommit=True)


def test_repeatable_read(db):
    def use(connection):
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        return [result(connection.execute(sql)) for sql in (TOTALS, DAILY)]

    check(db, use, cached=2)


@pytest.mark.parametrize("encoding", ["LATIN1", "WIN1252", "GB18030"])
def test_another_client_encoding_passes_through(db, encoding):
    sql = "SELECT name AS café, count(*) FROM sale JOIN city USING (city_id) WHERE name IN ('Évry', %s) GROUP BY 1"
    rows, *_ = check(db, lambda connection: result(connection.execute(sql, ["Nîmes"])), 0, client_encoding=encoding)
    assert rows == [("Évry", 10_000)]


def test_notices(db):
    def use(connection):
        heard = []
        connection.add_notice_handler(lambda it: heard.append((it.severity, it.message_primary, it.message_hint)))
        connection.execute("DO $$ BEGIN RAISE NOTICE 'é' USING HINT = 'a hint'; RAISE WARNING 'two'; END $$")
        return result(connection.execute(TOTALS)), heard

    assert len(check(db, use)[1]) == 2


def test_notifications_reach_an_idle_session_and_a_busy_one(db):
    def use(connection):
        connection.execute("LISTEN news")
        db.direct.must("NOTIFY news, 'idle'")
        heard = list(connection.notifies(timeout=30, stop_after=1))
        with connection.transaction():
            db.direct.must("NOTIFY news, 'busy'")
            totals = result(connection.execute(TOTALS))
        heard += connection.notifies(timeout=30, stop_after=1)
        return totals, [each.payload for each in heard]

    assert check(db, use, autocommit=True)[1] == ["idle", "busy"]
