"""pgjdbc, which Metabase, Tableau, Looker and DBeaver use."""

from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

from tests.clients.both_ways import DAILY, ROUTE, SINCE, daily_since, output_of, same_answer
from tests.support.certificates import Authority, tls_server
from tests.support.database import Database
from tests.support.front_door import IS_ENCRYPTED
from tests.support.sales import TOTALS, create_sales

DRIVER = "/usr/share/java/postgresql.jar"
RECENT = daily_since("?"), str(SINCE)
READ_UNCOMMITTED, REPEATABLE_READ = 1, 4  # As java.sql.Connection numbers them.


@pytest.fixture(scope="module")
def jdbc(tmp_path_factory):
    """Runs JdbcClient, and returns its lines. `options` are the driver's, and `properties` the program's."""
    classes = tmp_path_factory.mktemp("classes")
    output_of("javac", "-cp", DRIVER, "-d", classes, Path(__file__).with_name("JdbcClient.java"))

    def run(url, *arguments, options=None, **properties):
        parts = urlsplit(url)
        login = urlencode({"user": parts.username} | (options or {}))
        flags = [f"-D{name}={value}" for name, value in properties.items()]
        address = f"jdbc:postgresql://{parts.hostname}:{parts.port}{parts.path}?{login}"
        return output_of("java", "-cp", f"{DRIVER}:{classes}", *flags, "JdbcClient", address, *arguments).splitlines()

    return run


@pytest.mark.parametrize(
    ("properties", "rows"),
    [
        pytest.param({}, 29, id="defaults"),
        pytest.param({"maxRows": 5}, 5, id="setMaxRows"),
        pytest.param({"transaction": True}, 29, id="autocommit off"),
        pytest.param({"transaction": True, "readOnly": True}, 29, id="read only"),
        pytest.param({"transaction": True, "fetchSize": 7}, 29, id="fetch size"),
        pytest.param({"transaction": True, "fetchSize": 7, "maxRows": 10}, 10, id="fetch size and setMaxRows"),
        pytest.param({"transaction": True, "isolation": REPEATABLE_READ}, 29, id="repeatable read"),
        pytest.param({"transaction": True, "options": {"autosave": "always"}}, 29, id="autosave"),
        pytest.param({"options": {"preferQueryMode": "simple"}}, 29, id="simple protocol"),
        pytest.param({"isolation": READ_UNCOMMITTED, "maxRows": 2000, "describeParameters": True}, 29, id="Metabase"),
    ],
)
def test_select(db, jdbc, properties, rows):
    lines = same_answer(db, lambda url: jdbc(url, *RECENT, **properties))
    assert sum(line.startswith("row") for line in lines) == rows


@pytest.mark.parametrize("properties", [{}, {"transaction": True}], ids=["autocommit", "autocommit off"])
def test_the_switch_to_binary_on_the_sixth_run(db, jdbc, properties):
    lines = same_answer(db, lambda url: jdbc(url, *RECENT, runs=8, **properties), cached=8)
    assert [line.split()[-1] for line in lines if line.startswith("column avg")] == ["text"] * 5 + ["binary"] * 3


@pytest.mark.parametrize("transaction", [False, True])
def test_several_statements_in_one_string(db, jdbc, transaction):
    """The driver splits it, and sends the parts under one Sync."""
    sql = f"SET TimeZone = 'Asia/Tokyo'; {TOTALS}; {DAILY}"
    same_answer(db, lambda url: jdbc(url, sql, transaction=transaction), cached=2)


def test_the_route(db, jdbc):
    assert "row cache:c" in jdbc(db.proxy.url(), f"{TOTALS}; {ROUTE}")


def test_a_default_login_by_scram_with_tls_on_both_sides(jdbc, tmp_path):
    """The proxy has a certificate of its own, and the driver takes TLS wherever it is offered."""
    authority = Authority(tmp_path)
    hba = "host all postgres 127.0.0.1/32 trust\nhostssl all ann 127.0.0.1/32 scram-sha-256\n"
    certificate, key = map(str, authority.issue("proxy"))
    with (
        tls_server(authority, authority.issue("postgres"), hba) as server,
        Database(server, tmp_path / "pgwide", "--tls-cert", certificate, "--tls-key", key) as db,
    ):
        create_sales(db).direct.must("""
            CREATE ROLE ann LOGIN PASSWORD 'secret'; GRANT SELECT ON sale, city TO ann;
            ALTER ROLE ann SET pgwide.mode = force""")
        login = {"user": "ann", "password": "secret"}
        same_answer(db, lambda url: jdbc(url, TOTALS, options=login))
        assert "row true" in jdbc(db.proxy.url(), IS_ENCRYPTED, options=login | {"sslmode": "require"})
        with pytest.raises(AssertionError, match="password authentication failed"):
            jdbc(db.proxy.url(), TOTALS, options=login | {"password": "wrong"})
