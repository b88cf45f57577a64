"""What keeps a cache from following every commit, each with its fix. Nothing here changes the server."""

import re

from catalog.introspect import Connection
from catalog.sources import Leaf, Sources
from catalog.tables import quote_identifier
from pgwire.errors import PgError, SqlState
from store.replication.options import Options

# Earlier minor releases can lose changes that follow ALTER PUBLICATION.
_OLDEST_MINOR = {14: 18, 15: 13, 16: 9, 17: 5}
_SERVER = """
SELECT current_setting('wal_level') AS wal_level, pg_is_in_recovery() AS standby, quote_ident(session_user) AS role,
       current_setting('server_version_num')::int AS version, current_setting('synchronous_standby_names') AS standbys,
       EXISTS (SELECT FROM pg_roles WHERE rolname = session_user AND (rolsuper OR rolreplication)
               OR rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER')) AS may_stream,
       (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> $1)
           < current_setting('max_replication_slots')::int AS has_slot,
       (SELECT count(*) FROM pg_stat_replication WHERE application_name <> $1)
           < current_setting('max_wal_senders')::int AS has_sender,
       EXISTS (SELECT FROM pg_publication WHERE pubname = $2) AS has_publication,
       has_database_privilege(current_database(), 'CREATE') AS may_create, quote_ident(current_database()) AS database
"""
_NOT_OWNED = """
SELECT oid::regclass::text, relowner::regrole::text, quote_ident(session_user) FROM pg_class
WHERE oid = ANY($1::oid[]) AND NOT pg_has_role(relowner, 'USAGE')
"""
_UNIQUE_INDEX = """
SELECT quote_ident(relname) FROM pg_index JOIN pg_class ON oid = indexrelid
WHERE indrelid = $1 AND indisunique AND indisvalid AND indimmediate AND indpred IS NULL AND indexprs IS NULL
  AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY(indkey)
                  AND (NOT attnotnull OR attgenerated <> ''))
"""
_OR_BY_A_DBA = "Or have the owner create a publication, and name it in --publication."


class Obstacle(PgError):
    def __init__(self, detail: str, hint: str) -> None:
        message = "the cache cannot follow commits"
        super().__init__(SqlState.OBJECT_NOT_IN_PREREQUISITE_STATE, message, detail=detail, hint=hint)
        self.reason = detail.removesuffix(".")


async def check_server(connection: Connection, options: Options) -> None:
    (server,) = await connection.fetch(_SERVER, options.name, options.publication)
    major, minor = divmod(server["version"], 10_000)
    if server["standby"]:
        raise Obstacle("The server is a standby.", "Point pgwide at the primary.")
    if server["wal_level"] != "logical":
        hint = "ALTER SYSTEM SET wal_level = logical, and restart PostgreSQL."
        raise Obstacle(f"wal_level is {server['wal_level']}.", hint)
    if minor < _OLDEST_MINOR.get(major, 0):
        detail = f"Logical decoding in PostgreSQL {major}.{minor} can lose changes."
        raise Obstacle(detail, f"Upgrade to {major}.{_OLDEST_MINOR[major]} or later.")
    check_standby_names(server["standbys"], options)
    if not server["may_stream"]:
        raise Obstacle("The service role may not use replication.", f"ALTER ROLE {server['role']} REPLICATION.")
    for free, setting in (("has_slot", "max_replication_slots"), ("has_sender", "max_wal_senders")):
        if not server[free]:
            raise Obstacle(f"The server has reached {setting}.", "Raise it, and restart PostgreSQL.")
    if options.given_publication and not server["has_publication"]:
        name = quote_identifier(options.publication)
        raise Obstacle(f"Publication {name} does not exist.", f"CREATE PUBLICATION {name}.")
    if not (server["has_publication"] or server["may_create"]):
        hint = f"GRANT CREATE ON DATABASE {server['database']} TO {server['role']}. {_OR_BY_A_DBA}"
        raise Obstacle("The service role may not create a publication.", hint)


def check_standby_names(setting: str, options: Options) -> None:
    """Commits would wait for our acknowledgements, and take them for a real standby's."""
    if {"*", options.name} & set(re.split(r'[\s,()"]+', setting.lower())):
        raise Obstacle(
            "synchronous_standby_names would make pgwide a synchronous standby.", "List the real standbys by name."
        )


async def check_tables(connection: Connection, sources: Sources, options: Options) -> None:
    for source in sources.values():
        key = next((leaf.key for leaf in source.leaves if leaf.key), ())
        for leaf in source.leaves:
            if not (leaf.key == key or all(each.full for each in source.leaves)):
                raise _unlike_its_fellows(leaf, key)
            await _check_leaf(connection, leaf, options)
    unpublished = [leaf.oid for source in sources.values() for leaf in source.leaves if not leaf.published]
    for table, owner, role in await connection.fetch(_NOT_OWNED, unpublished):
        raise Obstacle(f"Only its owner may publish {table}.", f"GRANT {owner} TO {role}. {_OR_BY_A_DBA}")


def _unlike_its_fellows(leaf: Leaf, key: tuple[str, ...]) -> Obstacle:
    columns = ", ".join(map(quote_identifier, key))
    add_key = f"ALTER TABLE {leaf.name} ADD PRIMARY KEY ({columns})."
    return Obstacle(
        f"{leaf.name} has no replica identity on ({columns}), as its fellow partitions or children have.",
        "Give them all the same key, or REPLICA IDENTITY FULL." if leaf.key else add_key,
    )


async def _check_leaf(connection: Connection, leaf: Leaf, options: Options) -> None:
    if not leaf.logged:
        raise Obstacle(f"{leaf.name} is UNLOGGED.", f"ALTER TABLE {leaf.name} SET LOGGED.")
    if not leaf.takes_updates:
        breaks = "so publishing it would make its UPDATE and DELETE fail"
        index = await connection.fetchval(_UNIQUE_INDEX, leaf.oid)
        alter = f"ALTER TABLE {leaf.name} REPLICA IDENTITY {f'USING INDEX {index}' if index else 'FULL'}."
        if leaf.full or leaf.key:
            hint = alter if index else "Identify its rows by a primary key of ordinary columns."
            raise Obstacle(f"The replica identity of {leaf.name} has a generated column, {breaks}.", hint)
        raise Obstacle(f"{leaf.name} has no replica identity, {breaks}.", f"Add a primary key, or {alter}")
    if options.given_publication and not leaf.published:
        name = quote_identifier(options.publication)
        raise Obstacle(
            f"Publication {name} does not publish every change to {leaf.name}.",
            f"ALTER PUBLICATION {name} ADD TABLE ONLY {leaf.name}. It needs all four kinds of change, "
            "and no row filter, column list or publish_via_partition_root.",
        )
