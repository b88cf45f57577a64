"""Tables as logical replication sees them: how their rows are identified, and whether they are published."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from catalog.introspect import Connection
from pgwire.pgoutput import Relation

# With FULL, the primary key still identifies a row, and does so more cheaply than all its values.
_KEY = """
SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid
WHERE indrelid = c.oid AND indisvalid AND indimmediate AND attnum = ANY((indkey::int2[])[0 : indnkeyatts - 1])
  AND CASE relreplident WHEN 'n' THEN false WHEN 'i' THEN indisreplident ELSE indisprimary END
"""
_UNSENT = "attgenerated <> '' AND attgenerated::text IS DISTINCT FROM to_jsonb(p) ->> 'pubgencols'"

# Whether UPDATE and DELETE work on the table `c` while the publication `p` holds it.
TAKES_UPDATES = f"""(
    (relreplident = 'f' OR EXISTS ({_KEY}))
    AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped AND {_UNSENT}
                    AND CASE relreplident WHEN 'f' THEN current_setting('server_version_num')::int >= 180000
                        ELSE attname IN ({_KEY}) END))
"""

# Not by pg_publication_tables, which would wait for a lock on any published table.
_LEAVES = f"""
WITH RECURSIVE family(root, oid) AS (
    SELECT oid, oid FROM unnest($1::oid[]) AS oid
    UNION SELECT root, inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid
)
SELECT root, c.oid, format('%I.%I', nspname, relname) AS name, relfilenode, relpersistence = 'p' AS logged,
       relreplident = 'f' AS is_full, {TAKES_UPDATES} AS takes_updates, ARRAY({_KEY} ORDER BY attname) AS key,
       a.*, line.oids AS line, r.direct IS TRUE AS direct,
       (puballtables OR r.versions IS NOT NULL OR s.versions IS NOT NULL) AND r.narrowed IS NOT TRUE
           AND NOT (pubviaroot AND relispartition)
           AND pubinsert AND pubupdate AND pubdelete AND pubtruncate AS published,
       concat_ws('/', p.oid, p.xmin, r.versions, s.versions,
                 (SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
                 ARRAY(SELECT xmin FROM pg_inherits WHERE inhrelid = ANY(line.oids) ORDER BY inhrelid, inhseqno))
           AS membership
FROM family JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
LEFT JOIN pg_publication p ON pubname = $2,
LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid))) AS line(oids),
LATERAL (SELECT coalesce(array_agg(attname ORDER BY attnum) FILTER (WHERE NOT ({_UNSENT})), '{{{{}}}}') AS names,
                coalesce(array_agg(atttypid ORDER BY attnum) FILTER (WHERE NOT ({_UNSENT})), '{{{{}}}}') AS types,
                md5(concat(array_agg(xmin ORDER BY attnum))) AS attributes
         FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS a,
LATERAL (SELECT array_agg((oid, xmin) ORDER BY oid) AS versions, bool_or(prrelid = c.oid) AS direct,
                bool_or(coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL) AS narrowed
         FROM pg_publication_rel r WHERE prpubid = p.oid AND prrelid = ANY(line.oids)) AS r,
LATERAL (SELECT {{schemas}}) AS s(versions)
WHERE relkind <> 'p' ORDER BY root, c.oid
"""
# A table that leaves a published schema and returns has a new row in pg_depend.
_SCHEMAS = """
(SELECT array_agg((s.oid, d.xmin) ORDER BY s.oid, objid) FROM pg_publication_namespace s
 JOIN pg_depend d ON (refclassid, refobjid) = ('pg_namespace'::regclass::oid, pnnspid)
 WHERE pnpubid = p.oid AND classid = 'pg_class'::regclass AND objid = ANY(line.oids))
"""


@dataclass(frozen=True, slots=True)
class Leaf:
    """A table that holds rows: a plain one, a partition, or a parent or child by inheritance."""

    name: str = field(compare=False)  # Qualified and quoted.
    relation: Relation  # What the stream must say of it.
    key: tuple[str, ...]
    full: bool
    logged: bool
    takes_updates: bool
    published: bool  # With every row, column and kind of change.
    membership: str  # Changes if it is without its publication, its parent or its primary key, even for a moment.
    direct: bool  # It is in the publication by name, which keeps it from being made UNLOGGED.
    line: tuple[int, ...]  # Itself, and the partitioned tables above it.
    file: int = field(compare=False)
    attributes: str = field(compare=False)  # Changes with any column's type, name or privileges.

    @property
    def oid(self) -> int:
        return self.relation.oid

    def continues(self, earlier: "Leaf") -> bool:
        """Whether the stream has told of every change to its rows since `earlier`.

        A new file comes of TRUNCATE, which is streamed; of VACUUM FULL, which changes no row; of
        ALTER TYPE ... USING, which also touches an attribute; or of a spell as UNLOGGED.
        """
        return self == earlier and (
            self.file == earlier.file or (self.direct and self.attributes == earlier.attributes)
        )


@dataclass(frozen=True, slots=True)
class Source:
    """A table, by its leaves. A partitioned one may have none."""

    leaves: tuple[Leaf, ...] = ()

    @property
    def key(self) -> tuple[str, ...]:
        """The columns that identify a row within its leaf. None, if rows are told apart by value alone."""
        keys = {leaf.key for leaf in self.leaves}
        return keys.pop() if len(keys) == 1 else ()

    def streams(self, column: str) -> bool:
        return all(column in dict(leaf.relation.columns) for leaf in self.leaves)

    def continues(self, earlier: "Source") -> bool:
        return len(self.leaves) == len(earlier.leaves) and all(map(Leaf.continues, self.leaves, earlier.leaves))


Sources = dict[int, Source]  # By the table's OID.


def leaves_of(sources: Sources) -> list[Leaf]:
    return list({leaf.oid: leaf for source in sources.values() for leaf in source.leaves}.values())


async def read_sources(connection: Connection, oids: Iterable[int], publication: str) -> Sources:
    leaves: dict[int, list[Leaf]] = {oid: [] for oid in oids}
    sql = _LEAVES.format(schemas=_SCHEMAS if connection.get_server_version().major >= 15 else "NULL")
    for row in await connection.fetch(sql, list(leaves), publication):
        identity = tuple(name for name in row["names"] if row["is_full"] or name in row["key"])
        leaves[row["root"]].append(
            Leaf(
                row["name"],
                Relation(row["oid"], tuple(zip(row["names"], row["types"], strict=True)), identity),
                tuple(row["key"]),
                row["is_full"],
                row["logged"],
                row["takes_updates"],
                bool(row["published"]),
                row["membership"],
                row["direct"],
                tuple(row["line"]),
                row["relfilenode"],
                row["attributes"],
            )
        )
    return {oid: Source(tuple(found)) for oid, found in leaves.items()}
