"""Reading tables, types, collations, keys and routines from pg_catalog.

The connection's search_path is pg_catalog alone. Call inside one snapshot for a consistent result.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

import asyncpg

from catalog.routines import Routine
from catalog.tables import Column, ForeignKey, Table
from catalog.types import BUILTIN, FIRST_NORMAL_OID, FIRST_USER_OID, Collation, Kind, Type

Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"
Names: TypeAlias = tuple[str, ...]

_TABLES = """
WITH RECURSIVE wanted(oid) AS (
    SELECT unnest($1::oid[])
    UNION SELECT confrelid FROM wanted JOIN pg_constraint k ON conrelid = wanted.oid AND contype = 'f' AND $2
), family(root, oid, detaching) AS (
    SELECT oid, oid, false FROM wanted
    UNION SELECT root, inhrelid, inhdetachpending FROM family JOIN pg_inherits ON inhparent = family.oid
)
SELECT c.oid, n.nspname, c.relname,
       c.relkind = 'r' AND count(*) > 1 AS inherited,
       has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
           AND NOT row_security_active(c.oid) AS readable,
       array_agg(m.oid ORDER BY m.oid) AS members, array_agg(m.relfilenode ORDER BY m.oid) AS files,
       sum(greatest(m.reltuples, m.relpages, 0)) FILTER (WHERE m.relkind = 'r') AS rows,
       CASE WHEN c.relkind = 'v' THEN 'a view'
            WHEN c.relkind = 'm' THEN 'a materialized view'
            WHEN bool_or(m.relkind = 'f') THEN 'held on a foreign server'
            WHEN c.relkind NOT IN ('r', 'p') THEN 'not a table'
            WHEN bool_or(m.relpersistence = 't') THEN 'temporary, or the parent of a temporary table'
            WHEN bool_or(detaching) THEN 'having a partition detached'
            WHEN n.nspname = 'pg_catalog' THEN 'a system catalog'
       END AS obstacle
FROM family JOIN pg_class c ON c.oid = root JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_class m ON m.oid = family.oid
GROUP BY c.oid, c.relname, c.relkind, n.oid, n.nspname
"""

_COLUMNS = """
SELECT attrelid, attname, attnum, atttypid, atttypmod, attnotnull, attgenerated = 'v' AS virtual,
       attcollation <> 0 AS collatable, collisdeterministic,
       CASE WHEN collprovider <> 'd' THEN format('%s.%I', collnamespace::regnamespace, collname) END AS collation,
       getdatabaseencoding() = 'UTF8' AND CASE collprovider
           WHEN 'd' THEN (SELECT datcollate IN ('C', 'POSIX') AND coalesce(to_jsonb(d) ->> 'datlocprovider', 'c') = 'c'
                          FROM pg_database d WHERE datname = current_database())
           ELSE collprovider = 'c' AND collcollate IN ('C', 'POSIX') END AS bytewise
FROM pg_attribute LEFT JOIN pg_collation c ON c.oid = attcollation
WHERE attrelid = ANY($1::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum
"""

_TYPES = """
SELECT t.oid, format('%s.%I', typnamespace::regnamespace, typname) AS name, typtype::text, typbasetype, typtypmod,
       typelem, typnamespace = 'pg_catalog'::regnamespace AND typtype = 'b' AND typname LIKE 'reg%' AS is_alias,
       array_remove(ARRAY[typbasetype, typelem], 0)
           || ARRAY(SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid))
           || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped)
           AS parts,
       ARRAY(SELECT (oid, xmin)::text FROM pg_enum WHERE enumtypid = t.oid
             UNION ALL SELECT (attnum, atttypid)::text FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
             ORDER BY 1)::text AS layout
FROM pg_type t WHERE t.oid = ANY($1::oid[])
"""

_UNIQUE_KEYS = """
SELECT indrelid, indisprimary, (indkey::int2[])[0 : indnkeyatts - 1] AS numbers
FROM pg_index
WHERE indrelid = ANY($1::oid[]) AND indisunique AND indisvalid AND indimmediate AND NOT indisexclusion
  AND indpred IS NULL AND indexprs IS NULL
  AND NOT EXISTS (SELECT FROM pg_opclass WHERE oid = ANY(indclass::oid[]) AND NOT opcdefault)
ORDER BY indexrelid
"""

# A key into a partitioned table also has one row for each partition, which promises nothing alone.
_FOREIGN_KEYS = """
SELECT conrelid, conname, confrelid, conkey, confkey, convalidated AND NOT condeferrable AS enforced
FROM pg_constraint k
WHERE conrelid = ANY($1::oid[]) AND contype = 'f'
  AND NOT EXISTS (SELECT FROM pg_constraint p WHERE p.oid = k.conparentid AND p.conrelid = k.conrelid)
ORDER BY conkey, conname
"""

# An extension's routine for its own base type cannot be chosen for values that the rewriter interprets.
# One that takes a domain can, and would be lost when the domain's values travel as their base type.
# PostgreSQL 14 marks `timezone` of a timetz volatile; later releases have corrected that to stable.
_ROUTINES = f"""
WITH named(name, procedure, is_operator, user_defined) AS (
    SELECT proname, p.oid, false, p.oid >= {FIRST_USER_OID}
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
    WHERE proname = ANY($1::name[]) AND nspname = ANY($3::name[])
    UNION ALL
    SELECT oprname, oprcode, true, o.oid >= {FIRST_USER_OID}
    FROM pg_operator o JOIN pg_namespace n ON n.oid = oprnamespace
    WHERE oprname = ANY($2::name[]) AND nspname = ANY($3::name[])
    UNION ALL
    SELECT ('cast to ' || typname)::name, castfunc, false, true FROM pg_cast c JOIN pg_type t ON t.oid = casttarget
    JOIN pg_proc p ON p.oid = castfunc
    WHERE c.oid >= {FIRST_NORMAL_OID} AND provolatile <> 'i' AND (typname = ANY($4::name[]) OR castcontext = 'i')
), described AS (
    SELECT *, bool_or(prokind = 'a') OVER (PARTITION BY name) AS aggregate,
           EXISTS (SELECT FROM pg_type t WHERE t.oid = ANY(proargtypes::oid[]) AND t.oid >= {FIRST_USER_OID}
                   AND typtype = 'b' AND typelem = 0) AS for_own_type,
           EXISTS (SELECT FROM pg_type t WHERE t.oid = ANY(proargtypes::oid[]) AND typtype = 'd') AS for_domain
    FROM named JOIN pg_proc p ON p.oid = procedure
)
SELECT name, bool_or(aggregate), bool_or(provolatile = 'v' AND (user_defined OR name <> 'timezone')),
       bool_or(proretset), bool_or(user_defined),
       bool_or(user_defined AND (for_domain OR is_operator AND NOT proisstrict
                                 OR (aggregate OR is_operator) AND NOT for_own_type)),
       bool_or(user_defined AND provolatile <> 'i')
FROM described GROUP BY name ORDER BY name
"""

_VIEWS_ABOVE = """
WITH RECURSIVE above(root, oid) AS (
    SELECT oid, oid FROM unnest($1::oid[]) AS oid
    UNION
    SELECT root, ev_class FROM above
    JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = above.oid
        AND classid = 'pg_rewrite'::regclass
    JOIN pg_rewrite r ON r.oid = objid
)
SELECT root, array_agg(relname ORDER BY relname) FROM above JOIN pg_class USING (oid) WHERE relkind = 'v' GROUP BY 1
"""

_XML, _ACLITEM = 142, 1033


async def read_tables(connection: Connection, oids: Iterable[int], *, follow_keys: bool) -> dict[int, Table]:
    """The tables that still exist and, with `follow_keys`, all that their foreign keys reach."""
    relations = {row["oid"]: row for row in await connection.fetch(_TABLES, list(oids), follow_keys)}
    attributes = await connection.fetch(_COLUMNS, list(relations))
    types = await _read_types(connection, {row["atttypid"] for row in attributes})
    columns: dict[int, dict[int, Column]] = {oid: {} for oid in relations}
    for row in attributes:
        column = Column(row["attname"], row["attnum"], _column_type(row, types), row["attnotnull"])
        columns[row["attrelid"]][column.number] = column

    tables = {
        oid: Table(
            oid,
            row["nspname"],
            row["relname"],
            tuple(columns[oid].values()),
            members=tuple(row["members"]),
            files=tuple(row["files"]),
            obstacle=row["obstacle"],
            readable=row["readable"],
            rows=row["rows"] or 0,
        )
        for oid, row in relations.items()
    }
    for row in await connection.fetch(_UNIQUE_KEYS, list(tables)):
        table = tables[row["indrelid"]]
        key = frozenset(columns[table.oid][number].name for number in row["numbers"])
        if row["indisprimary"]:
            table = replace(table, primary_key=key)
        if not relations[table.oid]["inherited"]:  # A parent's keys do not bind its children's rows.
            table = replace(table, unique_keys=(*table.unique_keys, key))
        tables[table.oid] = table
    for row in await connection.fetch(_FOREIGN_KEYS, list(tables) if follow_keys else []):
        table, target = tables[row["conrelid"]], row["confrelid"]
        pairs = frozenset(
            (columns[table.oid][own].name, columns[target][other].name)
            for own, other in zip(row["conkey"], row["confkey"], strict=True)
        )
        enforced = row["enforced"] and not relations[table.oid]["inherited"]
        foreign_key = ForeignKey(row["conname"], target, pairs, enforced)
        tables[table.oid] = replace(table, foreign_keys=(*table.foreign_keys, foreign_key))
    return tables


async def read_routines(
    connection: Connection, schemas: Names, functions: Names, operators: Names = (), cast_types: Names = ()
) -> list[Routine]:
    return [Routine(*row) for row in await connection.fetch(_ROUTINES, functions, operators, schemas, cast_types)]


async def read_view_names(connection: Connection, tables: Iterable[int]) -> dict[int, list[str]]:
    """For each table that has any, the views that read it."""
    return {table: names for table, names in await connection.fetch(_VIEWS_ABOVE, list(tables))}  # noqa: C416


async def _read_types(connection: Connection, oids: set[int]) -> dict[int, asyncpg.Record]:
    """These types and all that they are made of."""
    types: dict[int, asyncpg.Record] = {}
    while oids:
        rows = await connection.fetch(_TYPES, list(oids))
        types.update((row["oid"], row) for row in rows)
        oids = {part for row in rows for part in row["parts"]} - types.keys()
    return types


def _column_type(attribute: asyncpg.Record, types: dict[int, asyncpg.Record]) -> Type:
    row, typmod = types[attribute["atttypid"]], attribute["atttypmod"]
    while row["typtype"] == "d":
        row, typmod = types[row["typbasetype"]], row["typtypmod"]
    oid = row["oid"]
    parts = [row]
    for part in parts:
        parts.extend(types[inner] for inner in part["parts"])

    # regclass and its kin print a name that can change under us, and xml prints less than it holds.
    carrier = None
    if row["is_alias"]:
        carrier = "pg_catalog.oid"
    elif row["typelem"] and types[row["typelem"]]["is_alias"]:
        carrier = "pg_catalog.oid[]"
    elif oid == _XML:
        carrier = "pg_catalog.text"
    unfaithful = any(part["is_alias"] or part["oid"] in (_XML, _ACLITEM) for part in parts)

    collation = None
    if attribute["collatable"]:
        collation = Collation(attribute["collation"], attribute["collisdeterministic"], attribute["bytewise"])
    kind = BUILTIN[oid].kind if oid in BUILTIN else Kind.ENUM if row["typtype"] == "e" else Kind.OPAQUE
    return Type(
        oid,
        row["name"],
        kind,
        typmod,
        collation,
        carrier,
        portable=not attribute["virtual"] and (carrier is not None or not unfaithful),
        domain=attribute["atttypid"] if attribute["atttypid"] != oid else 0,
        version="".join(part["layout"] for part in parts),
        parts=tuple(part["oid"] for part in parts if part["oid"] >= FIRST_USER_OID),
    )
