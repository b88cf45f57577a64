"""From a probed statement to a plan: the rewriter's stages, with PostgreSQL asked in between."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from accelerator.detour import Detour
from accelerator.head_start import Guess
from accelerator.memo import Memo
from accelerator.probe import Probe, Request
from accelerator.routing import Record
from accelerator.session_facts import read_shadowed_types, read_views, read_zone
from accelerator.shape import spelling
from catalog.routines import Routine
from pgwire.errors import PgError
from pgwire.frontend import BINARY, Bind
from rewriter.bind import Bound, Names, bind
from rewriter.needs import Answers, Constant, Needs, ZoneWanted, needs, privilege_checks
from rewriter.parse import Statement, parse
from rewriter.plan import Plan, plan
from rewriter.refusal import Reason, Refusal, unsupported
from rewriter.render import render
from rewriter.routines import check_routines
from rewriter.simplify import simplify
from rewriter.tree import Call, Cast, Expr, Parameter, walk
from rewriter.views import by_name
from store.freshness import Views
from store.store import Store

MAX_SQL_BYTES = 256 << 10


@dataclass(slots=True, eq=False)
class Shape:
    """What has been learned of the statements that differ only in their literals."""

    text: str
    record: Record = field(default_factory=Record)
    routines: tuple[Hashable, tuple[Routine, ...]] = None, ()


@dataclass(slots=True, eq=False)
class Parsed:
    """A statement, whatever its comments."""

    statement: Statement
    shape: Shape
    guess: Guess = field(default_factory=Guess)
    setback: tuple[Hashable, float, Refusal] | None = None  # For which caches and until when it is not tried again.


@dataclass(slots=True, eq=False)
class Planned:
    plan: Plan
    calls_readers: bool  # A user's function in it may read tables, at any of its steps.
    exceeds_rows: int = -1  # It has been seen to give more partial rows than this.

    @property
    def reads_postgres(self) -> bool:
        return self.calls_readers or bool(self.plan.joined_back)


@dataclass(slots=True, eq=False)
class _Analysed:
    bound: Bound
    needs: Needs
    constants_sql: bytes
    types_sql: bytes
    checks_sql: tuple[bytes, ...]
    types: dict[Expr, int] | None = None  # Kept if the tables alone decide them.


class Planner:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_text: Memo[Parsed] = Memo()
        self._parsed: Memo[Parsed] = Memo()
        self._shapes: Memo[Shape] = Memo()
        self._analysed: Memo[_Analysed] = Memo()
        self._planned: Memo[Planned | ZoneWanted] = Memo()

    async def parse(self, sql: bytes) -> Parsed:
        if len(sql) > MAX_SQL_BYTES:
            raise unsupported("A statement this long")

        def read() -> Parsed:
            bare, shape = spelling(sql)
            known = self._shapes.now(shape or sql, lambda: Shape(shape))
            return self._parsed.now(bare, lambda: Parsed(parse(sql.decode()), known))

        try:
            return await self._by_text.get(sql, read)
        except UnicodeError as error:
            raise Refusal(Reason.ERROR, "The statement is not valid UTF-8.") from error

    async def plan(self, detour: Detour, request: Request, parsed: Parsed, probe: Probe, views: Views) -> Planned:
        analysed, routines = await self._analyse(detour, parsed, probe, views)
        constants, types = await _ask(detour, request, analysed, probe.parameter_types)
        user_routines = frozenset(each.name for each in routines if each.user_defined)
        answers = Answers(constants, types, probe.parameter_types, user_routines, can_ask=True)
        caches = list(views.by_table)

        def make_plan() -> Planned | ZoneWanted:
            try:
                made = plan(analysed.bound, caches, answers, self._store.engine.capabilities)
            except ZoneWanted as wanted:
                return ZoneWanted(wanted.name, wanted.years)
            return Planned(made, any(each.may_read_tables for each in routines))

        known = (analysed, *caches, *answers.constants.values(), *answers.types.values(), answers.parameter_types)
        while True:
            async with detour.interruptible():
                outcome = await self._planned.get((*known, *answers.zones.items()), make_plan)
            if isinstance(outcome, Planned):
                return outcome
            answers = replace(answers, zones={**answers.zones, outcome: await read_zone(detour, probe, outcome)})

    async def _analyse(
        self, detour: Detour, parsed: Parsed, probe: Probe, views: Views
    ) -> tuple[_Analysed, tuple[Routine, ...]]:
        uncached = {oid for oid in probe.oids.values() if not any(oid in wide.catalog for wide in views.by_table)}
        reached = await read_views(detour, probe, uncached) if uncached else ()
        relations = by_name(probe.oids, reached)
        oids = probe.oids | {name: each.oid for name, each in relations.items()}
        definitions = {
            name: (each.table, (await self.parse(each.definition.encode())).statement)
            for name, each in relations.items()
            if each.definition
        }
        statement = (
            parsed.statement.with_views(each for _, each in definitions.values()) if reached else parsed.statement
        )
        shadowed = await read_shadowed_types(detour, probe, statement.cast_types)
        async with detour.interruptible():
            try:
                by_oid = await self._store.tables([oid for name, oid in oids.items() if name not in definitions], views)
                routines = await self._routines(parsed.shape, statement, views.catalog_version, probe.schemas)
            except PgError as error:  # On the service role's connection, so not the client's error.
                raise Refusal(Reason.NOT_READY, "pgwide cannot read the catalog.") from error
            tables = {name: by_oid[oid] for name, oid in oids.items() if oid in by_oid}

            def analyse() -> _Analysed:
                check_routines(statement, routines)
                aggregates = frozenset(routine.name for routine in routines if routine.aggregate)
                seals = any(each.is_hidden for each in reached)
                return _analysed(bind(statement, Names(tables, aggregates, definitions, seals, shadowed)))

            key = parsed, tuple(tables.items()), tuple(relations.items()), reached, routines, shadowed
            return await self._analysed.get(key, analyse), routines

    async def _routines(
        self, shape: Shape, statement: Statement, version: Hashable, schemas: tuple[str, ...]
    ) -> tuple[Routine, ...]:
        names = schemas + statement.schemas, statement.functions, statement.operators, statement.cast_types
        key, routines = shape.routines
        if key != (version, names):
            routines = tuple(await self._store.upstream.routines(*names))
            shape.routines = (version, names), routines
        return routines


def _analysed(bound: Bound) -> _Analysed:
    checks = tuple(render(each).encode() for each in privilege_checks(bound.query))
    wanted = needs((simple := replace(bound, query=simplify(bound.query))).query)
    return _Analysed(simple, wanted, render(wanted.constants).encode(), render(wanted.types).encode(), checks)


async def _ask(
    detour: Detour, request: Request, analysed: _Analysed, parameter_types: tuple[int, ...]
) -> tuple[dict[Expr, Constant], dict[Expr, int]]:
    batch, wanted = detour.next_batch, analysed.needs
    queued = len(batch.requests)
    for sql in analysed.checks_sql:
        batch.run(sql)
    evaluated = described = None
    if wanted.constants.outputs:
        values = Bind(formats=request.bind.formats, values=request.bind.values, result_formats=(BINARY,))
        evaluated = batch.query(analysed.constants_sql, parameter_types, values)
    if wanted.types.outputs and analysed.types is None:
        described = batch.describe(analysed.types_sql, parameter_types)
    if len(batch.requests) > queued:
        await detour.send()

    constants, types = {}, analysed.types or {}
    if evaluated:
        fields, (row,) = evaluated[0].fields, evaluated[1].rows
        for expr, column, data in zip(wanted.constants.outputs, fields, row, strict=True):
            constants[expr] = Constant(column.type_oid, data)
    if described:
        types = {expr: column.type_oid for expr, column in zip(wanted.types.outputs, described.fields, strict=True)}
        if not any(isinstance(node, Parameter | Call | Cast) for node in walk(wanted.types)):
            analysed.types = types
    return constants, types
