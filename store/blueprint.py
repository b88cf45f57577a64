"""Reading a cache's definition against the database as it is now."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import asyncpg

from catalog.definitions import Definition
from catalog.introspect import Connection, read_routines, read_tables
from catalog.sources import Sources
from catalog.tables import Catalog, Column, Table
from pgwire.errors import PgError, SqlState
from pgwire.framing import Reader
from rewriter import define
from rewriter.bind import bind
from rewriter.needs import Answers, Constant, needs
from rewriter.parse import Statement, parse
from rewriter.refusal import Refusal
from rewriter.render import render
from rewriter.tree import Call, Construct, Expr, Ref, Select, Syntax
from rewriter.wide_table import Shape
from store.replication.obstacles import Obstacle

_RESOLVE = "SELECT ARRAY(SELECT pg_catalog.to_regclass(n)::int8 FROM pg_catalog.unnest($1::pg_catalog.text[]) AS n)"


@dataclass(frozen=True, slots=True, eq=False)
class Blueprint:
    shape: Shape
    catalog: Catalog
    named: tuple[Table, ...]  # What the definition's names mean.
    notes: tuple[str, ...]

    @property
    def tables(self) -> list[Table]:
        return list(dict.fromkeys(role.table for role in self.shape.roles))

    def same_catalog(self, other: "Blueprint") -> bool:
        return self.named == other.named and self.catalog == other.catalog

    def columns(self, table: Table) -> list[Column]:
        """Those that the wide table is derived from."""
        roles = self.shape.roles
        used = (*self.shape.columns, *(column for role in roles for pair in role.link for column in pair))
        names = {column.name for column in used if roles[column.relation].table == table}
        return [column for column in table.columns if column.name in names]

    def as_streamed(self, sources: Sources) -> "Blueprint":
        """Without the columns that the stream omits, or prints unfaithfully. Raises Obstacle if one is needed."""
        shape = self.shape

        def is_streamed(column: Ref) -> bool:
            table = shape.roles[column.relation].table
            return sources[table.oid].streams(column.name) and not table.column(column.name).type.carrier

        needed = [column for role in shape.roles for pair in role.link for column in pair]
        needed += [Ref(n, name) for n, role in enumerate(shape.roles) for name in sources[role.table.oid].key]
        for column in needed:
            if not is_streamed(column):
                detail = f"The stream does not carry {shape.describe(column)}, which is a key."
                raise Obstacle(detail, "Use REFRESH ON DEMAND or EVERY.")
        notes = tuple(
            f"Column {shape.describe(column)} is left out: the stream does not carry it. REFRESH ON DEMAND keeps it."
            for column in shape.columns
            if not is_streamed(column)
        )
        columns, cluster_by = (tuple(filter(is_streamed, each)) for each in (shape.columns, shape.cluster_by))
        return replace(self, shape=replace(shape, columns=columns, cluster_by=cluster_by), notes=self.notes + notes)


def parse_definition(definition: Definition) -> Statement:
    try:
        return parse(_select(definition))
    except Refusal as refusal:
        raise _cannot_cache(refusal) from refusal


async def draw(connection: Connection, definition: Definition) -> Blueprint:
    """Call inside a transaction."""
    async with _as_its_creator(connection, definition):
        try:
            await connection.prepare(_select(definition))  # PostgreSQL words the error, if there is one.
        except asyncpg.InsufficientPrivilegeError as error:
            raise _unreadable(str(error)) from error
        statement = parse_definition(definition)
        oids = await connection.fetchval(_RESOLVE, statement.relations)
    catalog = await read_tables(connection, filter(None, oids), follow_keys=True)
    named = {name: catalog[oid] for name, oid in zip(statement.relations, oids, strict=True) if oid in catalog}
    for table in named.values():
        _check_cacheable(table)
    routines = await read_routines(connection, ("pg_catalog",), statement.functions)
    try:
        bound = bind(statement, named, frozenset(each.name for each in routines if each.aggregate))
    except Refusal as refusal:
        raise _cannot_cache(refusal) from refusal
    draft = define.from_select(bound) if definition.select else define.for_table(bound.scans[0].table, catalog)
    return Blueprint(draft.shape(definition.cluster_by), catalog, tuple(named.values()), tuple(draft.notes))


def filter_constants(shape: Shape) -> tuple[Expr, ...]:
    return needs(Select((), where=shape.conditions)).constants.outputs


async def evaluate_constants(connection: Connection, definition: Definition, shape: Shape) -> Answers:
    """The values of the constants in the cache's filter. `now()` is the time of this build."""
    if not (constants := filter_constants(shape)):
        return Answers()
    row = Call("record_send", (Construct(Syntax.ROW, constants),), "pg_catalog")
    async with _as_its_creator(connection, definition):
        reader = Reader(await connection.fetchval(render(Select((row,)))))
    values = [Constant(reader.unsigned(4), reader.value()) for _ in range(reader.unsigned(4))]
    return Answers(dict(zip(constants, values, strict=True)))


@asynccontextmanager
async def _as_its_creator(connection: Connection, definition: Definition) -> AsyncIterator[None]:
    await connection.execute("SAVEPOINT settings")
    await connection.execute(
        "SELECT set_config(name, value, true) FROM unnest($1::text[], $2::text[]) AS t(name, value)",
        list(definition.settings),
        list(definition.settings.values()),
    )
    yield
    await connection.execute("ROLLBACK TO settings")


def _select(definition: Definition) -> str:
    return definition.select or f"TABLE {definition.fact}"


def _check_cacheable(table: Table) -> None:
    if table.obstacle:
        raise PgError(
            SqlState.WRONG_OBJECT_TYPE,
            f'cannot cache "{table.name}"',
            detail=f"It is {table.obstacle}.",
            hint="Name ordinary or partitioned tables.",
        )
    if not table.readable:
        raise _unreadable(f'permission denied to cache table "{table.name}"')


def _unreadable(message: str) -> PgError:
    return PgError(
        SqlState.INSUFFICIENT_PRIVILEGE,
        message,
        detail="The service role must be able to read every row and column of the table.",
        hint="Grant it USAGE on the schema and SELECT on the table, and BYPASSRLS if the table has row security.",
    )


def _cannot_cache(refusal: Refusal) -> PgError:
    hint = "A cache is columns of joined tables, with an optional WHERE."
    return PgError(SqlState.FEATURE_NOT_SUPPORTED, "cannot cache this select", detail=refusal.detail, hint=hint)
