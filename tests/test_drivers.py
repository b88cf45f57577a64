"""Real clients log in as themselves, manage caches and get cached answers."""

import datetime
import subprocess

import asyncpg
import psycopg
import pytest

from proxy.demo.postgres import ThrowawayServer
from tests.support.database import Database
from tests.support.sales import TOTALS, create_sales

ROUTE = "SHOW pgwide.last_route"
SINCE = datetime.date(2024, 2, 1)


def test_psql(shared_sales):
    def psql(url, *statements):
        options = [part for statement in statements for part in ("-c", statement)]
        command = [shared_sales.server.bin_dir / "psql", "-XqAt", "-v", "ON_ERROR_STOP=1", url, *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    forced = psql(shared_sales.proxy.url(), "SET pgwide.mode = force", r"\d sale", TOTALS, ROUTE)
    assert forced == psql(shared_sales.url, r"\d sale", TOTALS) + "cache:c\n"


@pytest.mark.parametrize("binary", [False, True])
def test_psycopg(shared_sales, binary):
    sql = "SELECT city_id, avg(amount) FROM sale WHERE day >= %s AND amount = ANY(%s) GROUP BY 1 ORDER BY 1"
    with (
        psycopg.connect(shared_sales.url) as direct,
        psycopg.connect(shared_sales.proxy.url(), options="-c pgwide.mode=force") as proxied,
    ):
        for amount in range(8):  # From the sixth run on, both statements are prepared.
            values = (SINCE, [amount, 50])
            assert proxied.execute(sql, values, binary=binary).fetchall() == direct.execute(sql, values).fetchall()
            assert proxied.execute(ROUTE, binary=binary).fetchone() == ("cache:c",)


async def test_asyncpg(shared_sales):
    direct = await asyncpg.connect(shared_sales.url)
    proxied = await asyncpg.connect(shared_sales.proxy.url(), server_settings={"pgwide.mode": "force"})
    sql = "SELECT day, sum(amount) FROM sale WHERE day >= $1 GROUP BY 1 ORDER BY 1"
    try:
        expected = await direct.fetch(sql, SINCE)
        assert await proxied.fetchrow(sql, SINCE) == expected[0]
        assert await proxied.fetchval(ROUTE) == "cache:c"
        async with proxied.transaction():
            assert [row async for row in proxied.cursor(sql, SINCE, prefetch=7)] == expected
            assert await proxied.fetchval(ROUTE) == "cache:c"
        assert (await proxied.fetchrow("SHOW CACHES"))["rows"] == 30000
    finally:
        await direct.close()
        await proxied.close()


def test_postgres_conducts_the_login(tmp_path):
    hba = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
    with ThrowawayServer(hba=hba) as server, Database(server, tmp_path) as db:
        create_sales(db).direct.must("CREATE ROLE ann LOGIN PASSWORD 'secret'; GRANT SELECT ON sale, city TO ann")
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            psycopg.connect(db.proxy.url(user="ann"), password="wrong")
        with psycopg.connect(db.proxy.url(user="ann"), password="secret", options="-c pgwide.mode=force") as ann:
            assert len(ann.execute(TOTALS).fetchall()) == 3
            assert ann.execute(ROUTE).fetchone() == ("cache:c",)
