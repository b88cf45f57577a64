"""asyncpg, which describes a named statement and waits, and then reads binary rows from portals."""

import asyncio
import io

import asyncpg

from tests.clients.both_ways import DAILY, ROUTE, SINCE, daily_since, same_answer
from tests.support.sales import TOTALS

RECENT = daily_since("$1")


def connected(url, use):
    async def run():
        connection = await asyncpg.connect(url)
        try:
            return await use(connection)
        finally:
            await connection.close()

    return asyncio.run(run())


def check(db, use, cached=1):
    same_answer(db, lambda url: connected(url, use), cached)


def test_fetch_and_fetchrow_share_a_statement(db):
    async def use(connection):
        return [await fetch(RECENT, SINCE) for fetch in (connection.fetchrow, connection.fetch, connection.fetchval)]

    check(db, use, cached=3)


def test_prepared(db):
    async def use(connection):
        statement = await connection.prepare(RECENT)
        return statement.get_parameters(), statement.get_attributes(), await statement.fetch(SINCE)

    check(db, use)


def test_fetchmany_binds_several_times_under_one_sync(db):
    sql = "SELECT count(*) FROM sale WHERE amount > $1"
    check(db, lambda connection: connection.fetchmany(sql, [(10,), (20,), (30,)]), cached=3)


def test_iterating_over_a_cursor(db):
    async def use(connection):
        async with connection.transaction():
            return [row async for row in connection.cursor(RECENT, SINCE, prefetch=7)]

    check(db, use)


def test_a_cursor_that_is_bound_before_it_is_read(db):
    async def use(connection):
        async with connection.transaction():
            cursor = await connection.cursor(RECENT, SINCE)
            return await cursor.fetchrow(), await cursor.forward(5), await cursor.fetch(100)

    check(db, use)


def test_copy_of_a_select(db):
    async def use(connection):
        return await connection.copy_from_query(DAILY, output=(file := io.BytesIO())), file.getvalue()

    check(db, use)


def test_a_pool_resets_its_connection(db):
    async def use(url):
        async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool:
            return [await pool.fetch(TOTALS) for _ in range(2)]

    same_answer(db, lambda url: asyncio.run(use(url)), cached=2)


def test_cache_commands(db):
    async def use(connection):
        await connection.fetch(TOTALS)
        return await connection.fetchval(ROUTE), (await connection.fetchrow("SHOW CACHES"))["rows"]

    assert connected(db.proxy.url(), use) == ("cache:c", 30_000)
