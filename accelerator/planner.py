"""From a probed statement to a plan: the rewriter's stages, with PostgreSQL asked in between."""

import time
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
from store.builder import Copy
from store.store import Store
from store.upstream import Snapshot

MAX_SQL_BYTES = 256 << 10
_COST_LIFETIME_SECONDS = 60


@dataclass(slots=True, eq=False)
class Parsed:
    """A statement's text, and what has been learned about it."""

    statement: Statement
    cost: float = 0
    cost_expires: float = 0
    guess: Guess = field(default_factory=Guess)
    routines: tuple[tuple[Snapshot, tuple[str, ...]] | None, tuple[Routine, ...]] = None, ()

    @property
    def needs_cost(self) -> bool:
        return time.monotonic() >= self.cost_expires

    def learn_cost(self, cost: float) -> None:
        self.cost, self.cost_expires = cost, time.monotonic() + _COST_LIFETIME_SECONDS


@dataclass(slots=True, eq=False)
class Planned:
    plan: Plan
    reads_postgres: bool  # Its finish may see rows, through a table or a user's function.
    exceeds_rows: int = -1  # It has been seen to give more partial rows than this.


@dataclass(frozen=True, slots=True, eq=False)
class _Analysed:
    bound: Bound
    needs: Needs
    constants_sql: bytes
    types_sql: bytes
    reads_sql: tuple[bytes, ...]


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

    async def plan(
        self,
        detour: Detour,
        request: Request,
        parsed: Parsed,
        probe: Probe,
        snapshot: Snapshot,
        copies: list[Copy],
    ) -> Planned:
        try:
            by_oid = await self._store.tables(probe.oids.values(), snapshot, copies)
            routines = await self._routines(parsed, snapshot, probe.schemas)
        except PgError as error:  # On the service role's connection, so not the client's error.
            raise Refusal(Reason.NOT_READY, "pgwide cannot read the catalog.") from error
        tables = {name: by_oid[oid] for name, oid in probe.oids.items() if oid in by_oid}
        analysed = await self._analysed.get(
            (parsed, tuple(tables.items()), routines), lambda: _analyse(parsed.statement, tables, routines)
        )
        answers = await _ask(detour, request, analysed, probe.parameter_types)
        caches = [copy.wide for copy in copies]

        def make_plan() -> Planned:
            made = plan(analysed.bound, caches, answers, self._store.engine.capabilities)
            return Planned(made, bool(made.joined_back) or any(routine.user_defined for routine in routines))

        known = (*answers.constants.values(), *answers.types.values(), answers.parameter_types)
        return await self._planned.get((analysed, *caches, *known), make_plan)

    async def _routines(self, parsed: Parsed, snapshot: Snapshot, schemas: tuple[str, ...]) -> tuple[Routine, ...]:
        """The catalog cannot have changed while the snapshot has not."""
        key, routines = parsed.routines
        if key != (snapshot, schemas):
            statement = parsed.statement
            found = await self._store.upstream.routines(
                statement.functions, statement.operators, schemas + statement.schemas
            )
            routines = tuple(sorted(found, key=lambda routine: routine.name))
            parsed.routines = (snapshot, schemas), routines
        return routines


def _analyse(statement: Statement, tables: dict[str, Table], routines: tuple[Routine, ...]) -> _Analysed:
    check_routines(statement, routines)
    bound = bind(statement, tables, frozenset(routine.name for routine in routines if routine.aggregate))
    wanted = needs(bound.query)
    constants, types, *reads = (render(each).encode() for each in (wanted.constants, wanted.types, *wanted.reads))
    return _Analysed(bound, wanted, constants, types, tuple(reads))


async def _ask(detour: Detour, request: Request, analysed: _Analysed, parameter_types: tuple[int, ...]) -> Answers:
    constants, typed = analysed.needs.constants.outputs, analysed.needs.types.outputs
    for sql in analysed.reads_sql:
        detour.next_batch.run(sql)
    if not constants and not typed and not analysed.reads_sql:
        return Answers(parameter_types=parameter_types)
    values = Bind(formats=request.bind.formats, values=request.bind.values, result_formats=(BINARY,))
    description, rows = detour.next_batch.query(analysed.constants_sql, parameter_types, values)
    types = detour.next_batch.describe(analysed.types_sql, parameter_types)
    await detour.send()
    evaluated = (Constant(field.type_oid, data) for field, data in zip(description.fields, rows.rows[0], strict=True))
    return Answers(
        dict(zip(constants, evaluated, strict=True)),
        {expr: field.type_oid for expr, field in zip(typed, types.fields, strict=True)},
        parameter_types,
    )
