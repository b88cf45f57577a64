"""Telling, at one scan, whether a table has been written."""

from typing import NamedTuple

from catalog.introspect import Connection
from catalog.tables import Table


class Checksum(NamedTuple):
    """Of the row versions, not of their values: any write changes it, while VACUUM FREEZE does not."""

    rows: int
    hash: int
    files: tuple[int, ...]  # In a new file, the same versions can hold other values.


async def checksum(connection: Connection, table: Table) -> Checksum:
    sql = f"SELECT count(*), coalesce(sum(hashtidextended(ctid, xmin::text::bigint)), 0) FROM {table.qualified_name}"
    ((rows, hash_),) = await connection.fetch(sql)
    return Checksum(rows, int(hash_), table.files)
