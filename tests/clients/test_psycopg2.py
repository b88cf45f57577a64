"""psycopg2, which writes parameters into simple queries."""

import io
from contextlib import closing

import psycopg2
import pytest

from tests.clients.both_ways import DAILY, SINCE, daily_since, same_answer
from tests.support.sales import TOTALS


def check(db, use, cached=1, **session):
    def connected(url):
        with closing(psycopg2.connect(url)) as connection:
            connection.set_session(**session)
            return use(connection)

    same_answer(db, connected, cached)


def result(cursor, sql, values=None):
    cursor.execute(sql, values)
    rows = list(cursor)
    return rows, [(*column, column.table_oid, column.table_column) for column in cursor.description]


@pytest.mark.parametrize(
    "session", [{}, {"autocommit": True}, {"readonly": True}, {"isolation_level": "REPEATABLE READ"}], ids=str
)
def test_select(db, session):
    check(db, lambda connection: result(connection.cursor(), daily_since("%s"), [SINCE]), **session)


@pytest.mark.parametrize("autocommit", [False, True])
def test_several_statements_in_one_string(db, autocommit):
    sql = "SET TimeZone = 'Asia/Tokyo'; SELECT day::timestamptz, count(*) FROM sale GROUP BY 1 ORDER BY 1"
    check(db, lambda connection: result(connection.cursor(), sql), autocommit=autocommit)


@pytest.mark.parametrize("held", [False, True])
def test_named_cursor(db, held):
    """Django declares one WITH HOLD, outside any transaction."""

    def use(connection):
        with connection.cursor("days", withhold=held) as cursor:
            cursor.itersize = 7
            return result(cursor, DAILY)

    check(db, use, autocommit=held)


def test_copy_of_a_select(db):
    def use(connection):
        connection.cursor().copy_expert(f"COPY ({TOTALS}) TO STDOUT WITH CSV HEADER", file := io.StringIO())
        return file.getvalue()

    check(db, use)
