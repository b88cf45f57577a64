"""From a probed statement to a plan: the rewriter's stages, with PostgreSQL asked in between."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from accelerator.detour import Detour
from accelerator.head_start import Guess
from accelerator.memo import Memo
from accelerator.probe import Probe, Request
from catalog.routines import Routine
from catalog.tables import Table
from pgwire.errors import PgError
from pgwire.frontend import BINARY, Bind
from rewriter.bind import Bound, bind
from rewriter.needs import Answers, Constant, Needs, needs
from rewriter.parse import Statement, parse
from rewriter.plan import Plan, plan
from rewriter.refusal import Reason, Refusal, unsupported
from rewriter.render import render
from rewriter.routines import check_routines
from rewriter.tree import Call, Cast, Expr, Parameter, walk
from store.freshness import Views
from store.store import Store

MAX_SQL_BYTES = 256 << 10
_COST_LIFETIME_SECONDS = 60


@dataclass(slots=True, eq=False)
class Parsed:
    """A statement's text, and what has been learned about it."""

    statement: Statement
    cost: float = 0
    cost_expires: float = 0
    guess: Guess = field(default_factory=Guess)
    routines: tuple[Hashable, tuple[Routine, ...]] = None, ()

    @property
    def needs_cost(self) -> bool:
        return time.monotonic() >= self.cost_expires

    def learn_cost(self, cost: float) -> None:
        self.cost, self.cost_expires = cost, time.monotonic() + _COST_LIFETIME_SECONDS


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
    reads_sql: tuple[bytes, ...]
    types: dict[Expr, int] | None = None  # Kept if the tables alone decide them.


class Planner:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._parsed: Memo[Parsed] = Memo()
        self._analysed: Memo[_Analysed] = Memo()
        self._planned: Memo[Planned] = Memo()

    async def parse(self, sql: bytes) -> Parsed:
        if len(sql) > MAX_SQL_BYTES:
            raise unsupported("A statement this long")
        try:
            return await self._parsed.get(sql, lambda: Parsed(parse(sql.decode())))
        except UnicodeError as error:
            raise Refusal(Reason.ERROR, "The statement is not valid UTF-8.") from error

    async def plan(self, detour: Detour, request: Request, parsed: Parsed, probe: Probe, views: Views) -> Planned:
        async with detour.interruptible():
            try:
                by_oid = await self._store.tables(probe.oids.values(), views)
                routines = await self._routines(parsed, views.catalog_version, probe.schemas)
            except PgError as error:  # On the service role's connection, so not the client's error.
                raise Refusal(Reason.NOT_READY, "pgwide cannot read the catalog.") from error
            tables = {name: by_oid[oid] for name, oid in probe.oids.items() if oid in by_oid}
            analysed = await self._analysed.get(
                (parsed, tuple(tables.items()), routines), lambda: _analyse(parsed.statement, tables, routines)
            )
        constants, types = await _ask(detour, request, analysed, probe.parameter_types)
        answers = Answers(constants, types, probe.parameter_types, any(each.user_defined for each in routines))
        caches = list(views.by_table)

        def make_plan() -> Planned:
            made = plan(analysed.bound, caches, answers, self._store.engine.capabilities)
            return Planned(made, any(each.may_read_tables for each in routines))

        known = (*answers.constants.values(), *answers.types.values(), answers.parameter_types)
        async with detour.interruptible():
            return await self._planned.get((analysed, *caches, *known), make_plan)

    async def _routines(self, parsed: Parsed, version: Hashable, schemas: tuple[str, ...]) -> tuple[Routine, ...]:
        key, routines = parsed.routines
        if key != (version, schemas):
            statement = parsed.statement
            names = statement.functions, statement.operators, statement.cast_types
            routines = tuple(await self._store.upstream.routines(schemas + statement.schemas, *names))
            parsed.routines = (version, schemas), routines
        return routines


def _analyse(statement: Statement, tables: dict[str, Table], routines: tuple[Routine, ...]) -> _Analysed:
    check_routines(statement, routines)
    bound = bind(statement, tables, frozenset(routine.name for routine in routines if routine.aggregate))
    wanted = needs(bound.query)
    constants, types, *reads = (render(each).encode() for each in (wanted.constants, wanted.types, *wanted.reads))
    return _Analysed(bound, wanted, constants, types, tuple(reads))


async def _ask(
    detour: Detour, request: Request, analysed: _Analysed, parameter_types: tuple[int, ...]
) -> tuple[dict[Expr, Constant], dict[Expr, int]]:
    batch, wanted = detour.next_batch, analysed.needs
    queued = len(batch.requests)
    for sql in analysed.reads_sql:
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
