"""pgwide's own publication. It names each leaf, so that a new partition or child is never published unchecked."""

from collections.abc import Collection

from catalog.introspect import Connection
from catalog.sources import TAKES_UPDATES, Sources, leaves_of, read_sources
from store.replication.obstacles import check_tables
from store.replication.options import Options

_OPTIONS = "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
_IS_COMPLETE = """
SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot FROM pg_publication WHERE pubname = $1
"""
_SURPLUS = f"""
SELECT c.oid::regclass::text FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
JOIN pg_class c ON c.oid = prrelid WHERE pubname = $1 AND NOT (c.oid = ANY($2::oid[]) AND {TAKES_UPDATES})
"""


async def publish(connection: Connection, sources: Sources, options: Options) -> None:
    """Raises Obstacle, having changed nothing, if that would break a table's UPDATE or DELETE."""
    name = options.name
    await connection.execute("BEGIN READ WRITE")
    if (is_complete := await connection.fetchval(_IS_COMPLETE, name)) is None:
        await connection.execute(f"CREATE PUBLICATION {name} WITH ({_OPTIONS})")
    elif not is_complete:
        await connection.execute(f"ALTER PUBLICATION {name} SET ({_OPTIONS})")
    for leaf in leaves_of(await read_sources(connection, sources, name)):
        if not leaf.published:
            if leaf.direct:  # Someone has given it a row filter or a column list.
                await connection.execute(f"ALTER PUBLICATION {name} DROP TABLE ONLY {leaf.name}")
            await connection.execute(f"ALTER PUBLICATION {name} ADD TABLE ONLY {leaf.name}")
    # Now that the tables are locked, their keys stay as they are until this commits.
    await check_tables(connection, await read_sources(connection, sources, name), options)
    await connection.execute("COMMIT")


async def surplus(connection: Connection, name: str, wanted: Collection[int]) -> list[str]:
    """The published tables that no cache needs, and those whose updates now fail for lack of a key."""
    return [table for (table,) in await connection.fetch(_SURPLUS, name, list(wanted))]


async def unpublish(connection: Connection, name: str, table: str) -> None:
    await connection.execute(f"BEGIN READ WRITE; ALTER PUBLICATION {name} DROP TABLE ONLY {table}; COMMIT")


async def drop_publication(connection: Connection, name: str) -> None:
    if await connection.fetchval(_IS_COMPLETE, name) is not None:
        await connection.execute(f"BEGIN READ WRITE; DROP PUBLICATION {name}; COMMIT")
