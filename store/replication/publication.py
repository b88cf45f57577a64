"""The publication: pgwide's own, which it keeps to what caches need, or a DBA's, which it only reads.

Its own names each leaf, so that a new partition or child is never published unchecked.
"""

import asyncio
import logging
from collections.abc import Collection

from catalog.introspect import Connection
from catalog.sources import TAKES_UPDATES, Sources, leaves_of, read_sources
from pgwire.errors import PgError, SqlState
from store.replication.obstacles import check_tables
from store.replication.options import Options
from store.upstream import KeptConnection, Upstream

log = logging.getLogger(__name__)

_OPTIONS = "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
_IS_COMPLETE = """
SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot FROM pg_publication WHERE pubname = $1
"""
_SURPLUS = f"""
SELECT * FROM (SELECT c.oid::regclass::text, c.oid = ANY($2::oid[]) AS wanted, {TAKES_UPDATES} AS takes_updates
               FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
               WHERE pubname = $1) AS members
WHERE NOT (wanted AND takes_updates) ORDER BY takes_updates
"""
_UNPUBLISH_TIMEOUT = "1500ms"  # Just over the default deadlock_timeout, after which an autovacuum gives way.


class Publication:
    def __init__(self, upstream: Upstream, kept: KeptConnection, options: Options) -> None:
        self._upstream, self._kept, self._options = upstream, kept, options
        self._altering = asyncio.Lock()

    async def check(self, connection: Connection, oids: Collection[int]) -> Sources:
        """Raises Obstacle unless these tables are published, or could be."""
        sources = await read_sources(connection, oids, self._options.publication)
        await check_tables(connection, sources, self._options)
        return sources

    async def add(self, connection: Connection, oids: Collection[int]) -> Sources:
        """Raises Obstacle, having changed nothing, if that would break a table's UPDATE or DELETE."""
        name = self._options.name
        if self._options.given_publication:
            return await self.check(connection, oids)
        async with self._altering:
            await connection.execute("BEGIN READ WRITE")
            if (is_complete := await connection.fetchval(_IS_COMPLETE, name)) is None:
                await connection.execute(f"CREATE PUBLICATION {name} WITH ({_OPTIONS})")
            elif not is_complete:
                await connection.execute(f"ALTER PUBLICATION {name} SET ({_OPTIONS})")
            for leaf in leaves_of(await read_sources(connection, oids, name)):
                if not leaf.published:
                    if leaf.direct:  # Someone has given it a row filter or a column list.
                        await connection.execute(f"ALTER PUBLICATION {name} DROP TABLE ONLY {leaf.name}")
                    await connection.execute(f"ALTER PUBLICATION {name} ADD TABLE ONLY {leaf.name}")
            # Now that the tables are locked, their keys stay as they are until this commits.
            sources = await self.check(connection, oids)
            await connection.execute("COMMIT")
        return sources

    async def narrow(self, wanted: Collection[int], users: Collection[object]) -> None:
        """Unpublish what is not wanted, and what has lost its key. Both arguments may change while this waits."""
        name = self._options.name
        async with self._altering:
            if not users:
                await self._drop()
                return
            async with self._kept.held() as connection:
                surplus = await connection.fetch(_SURPLUS, name, list(wanted))
            for table, _, takes_updates in surplus:
                try:
                    async with self._upstream.connection() as (connection, _):
                        await connection.execute(
                            f"BEGIN READ WRITE; SET LOCAL lock_timeout = '{_UNPUBLISH_TIMEOUT}'; "
                            f"ALTER PUBLICATION {name} DROP TABLE ONLY {table}; COMMIT"
                        )
                except PgError as error:
                    if takes_updates or error.sqlstate == SqlState.UNDEFINED_OBJECT:
                        raise
                    # Its updates are failing. This takes no lock on it, and costs every cache a reload.
                    log.warning(
                        "dropping the publication, as %s has no key and cannot be unpublished: %s", table, error
                    )
                    await self._drop()
                    return

    async def _drop(self) -> None:
        async with self._upstream.connection() as (connection, _):
            await drop_publication(connection, self._options.name)


async def drop_publication(connection: Connection, name: str) -> None:
    if await connection.fetchval(_IS_COMPLETE, name) is not None:
        await connection.execute(f"BEGIN READ WRITE; DROP PUBLICATION {name}; COMMIT")
