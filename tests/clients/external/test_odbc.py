"""psqlODBC. With UseDeclareFetch it sends BEGIN, DECLARE and the first FETCH as one string, as it does for Tableau."""

from contextlib import closing
from urllib.parse import urlsplit

import pyodbc
import pytest

from tests.clients.both_ways import ROUTE, SINCE, daily_since, same_answer
from tests.support.sales import TOTALS

pyodbc.pooling = False


def connect(url, **options):
    parts = urlsplit(url)
    address = {"server": parts.hostname, "port": parts.port, "database": parts.path[1:], "uid": parts.username}
    return closing(pyodbc.connect(driver="{PostgreSQL Unicode}", **address, **options))


@pytest.mark.parametrize("autocommit", [False, True], ids=["autocommit off", "autocommit"])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="defaults"),
        pytest.param({"UseServerSidePrepare": 0}, id="inlined parameters"),
        pytest.param({"UseDeclareFetch": 1, "Fetch": 7}, id="UseDeclareFetch"),
    ],
)
def test_selects(db, options, autocommit):
    """From the second statement of a transaction on, the driver sets savepoints."""

    def use(url):
        with connect(url, autocommit=autocommit, **options) as connection:
            cursor, recent = connection.cursor(), (daily_since("?"), SINCE)
            return [(cursor.execute(*each).description, cursor.fetchall()) for each in [(TOTALS,), recent] * 2]

    same_answer(db, use, cached=4)


def test_the_route(db):
    """Inside a transaction, the previous statement would be the driver's own SAVEPOINT."""
    with connect(db.proxy.url(), autocommit=True) as connection:
        connection.execute("SELECT sum(amount) FROM sale").fetchall()  # The driver would look up a plain column.
        assert connection.execute(ROUTE).fetchval() == "cache:c"
