"""The plan cache: it runs `rewriter.pipeline` on a probed statement, and asks PostgreSQL for what each stage needs.

Each stage is remembered. A statement that differs from an earlier one in its comments skips them all, and one that
differs in its filters' constants takes over that one's tree and plan.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial

from accelerator.fingerprint import Fingerprint, Fingerprinter, fingerprint, without_literals
from accelerator.interface import MAX_SQL_BYTES, Request
from accelerator.plan_cache.analysis import Analysed, GenericStatement, Planned
from accelerator.plan_cache.memo import Memo
from accelerator.plan_cache.resolution import KnownRoutines, Resolver, reading_the_catalog
from accelerator.plan_cache.speculation import Prediction
from accelerator.plan_cache.threads import PlanningThreads
from accelerator.routing import Histories
from accelerator.session.facts import read_shadowed_types, read_zone
from accelerator.session.injected import InjectedSession
from accelerator.session.probe import Probe
from advisor.workload import Sighting
from catalog.collations import Trait
from catalog.privileges import Clearance
from catalog.types import RECORDS
from pgwire.frontend import BINARY, Bind
from rewriter.binder.context import Names
from rewriter.binder.parse import Statement, is_moment, parse
from rewriter.binder.routines.bodies import BodyWanted
from rewriter.binder.routines.checks import Effects
from rewriter.binder.routines.overloads import Overloads
from rewriter.logical.deparse import render
from rewriter.logical.nodes import Call, Cast, Expr, Parameter, Select
from rewriter.logical.trees import refs, walk
from rewriter.lowering.session_inputs import Constant, Reading, Records, SessionInputs, TraitWanted, ZoneWanted
from rewriter.matching.cache_schema import WideTable
from rewriter.pipeline import analyze, plan
from rewriter.planner import AnswerWanted, Plan, Progress
from rewriter.refusal import Reason, Refusal, unsupported
from store.caches.freshness import ReadViews
from store.caches.registry import Store
from store.schema.redaction import Widened, redaction, rows_of

_MOST_GENERICS = 8
_SHORT_SQL_BYTES = 4 << 10  # Up to here, a variant is made on the event loop.

Ask = Callable[[Planned], Awaitable[Records | None]]  # Carries out a question's plan.


@dataclass(slots=True, eq=False)
class Shape:
    """A statement without its literals, and what has been learned from running the statements that have that shape."""

    text: str
    histories: Histories = field(default_factory=Histories)
    sighting: Sighting = field(default_factory=Sighting)
    last: tuple[GenericStatement, Prediction] | None = None  # What its latest statement was made from, and came to.
    routines: KnownRoutines = field(default_factory=KnownRoutines)
    reading: Reading = Reading.NARROW  # To try first, for a role that may read all.


@dataclass(slots=True, eq=False)
class Parsed:
    """A parsed statement, shared by all texts that differ only in their comments."""

    sql: bytes
    fingerprint: Fingerprint | None
    statement: Statement  # Its tree may be another's of the same template.
    shape: Shape
    prediction: Prediction = field(default_factory=Prediction)

    @property
    def is_short(self) -> bool:
        return len(self.sql) <= _SHORT_SQL_BYTES

    def constants(self, request: Request) -> Hashable:
        return hash((self.fingerprint and self.fingerprint.literals, request.bind.values))


class Planner:
    """The memos of each stage, shared by all sessions. It is called on the event loop; slow stages run in threads."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._resolver = Resolver(store)
        self._fingerprinter = Fingerprinter()
        self._by_text: Memo[Parsed] = Memo()
        self._parsed: Memo[Parsed] = Memo()
        self._shapes: Memo[Shape] = Memo()
        self._templates: Memo[Statement] = Memo()
        self._generics: Memo[deque[GenericStatement]] = Memo()
        self._analysed: Memo[Analysed] = Memo(threads := PlanningThreads())
        self._planned: Memo[Planned | AnswerWanted | TraitWanted | ZoneWanted] = Memo(threads)

    async def parse(self, sql: bytes) -> Parsed:
        if len(sql) > MAX_SQL_BYTES:
            raise unsupported("A statement this long")

        def read(printed: Fingerprint | None) -> Parsed:
            if printed is None:
                return Parsed(sql, None, parse(sql.decode()), Shape(without_literals(sql)))
            return self._parsed.now((printed.template, printed.literals), lambda: self._first_seen(sql, printed))

        def as_variant() -> Parsed | None:
            printed = self._fingerprinter.fingerprint(sql) if len(sql) <= _SHORT_SQL_BYTES else None
            return read(printed) if printed and self._templates.has_result(printed.template) else None

        try:
            return await self._by_text.get(sql, lambda: read(fingerprint(sql)), as_variant)
        except UnicodeError as error:
            raise Refusal(Reason.ERROR, "The statement is not valid UTF-8.") from error

    def _first_seen(self, sql: bytes, printed: Fingerprint) -> Parsed:
        try:
            statement = self._templates.now(printed.template, lambda: parse(sql.decode()))
        except Refusal:  # It may have been for a literal.
            statement = parse(sql.decode())
        texts = (each.decode() for each in printed.literals)  # Escapes could spell any word.
        statement = replace(statement, names_a_moment=any(is_moment(text) or text[0] in "Ee" for text in texts))
        return Parsed(sql, printed, statement, self._shapes.now(shape := printed.shape, lambda: Shape(shape)))

    def predict(self, parsed: Parsed) -> None:
        """Predict a new variant's engine query, supposing that all is as it was for its shape's last statement.

        The prediction is not trusted: each stage's result is only remembered under what it was made for.
        """
        if not (parsed.shape.last and parsed.fingerprint and parsed.is_short):
            return
        generic, last = parsed.shape.last
        if not (last.request and generic.planned and generic.fits(parsed.fingerprint)):
            return
        caches, earlier = generic.planned
        analysed = self._analysed.peek((parsed, generic.meaning), partial(generic.variant, parsed.fingerprint))
        if analysed and not analysed.requests.constants.outputs:
            session_inputs = earlier.basis[1]
            shortcut = partial(earlier.for_variant, analysed, session_inputs, caches)
            planned = self._planned.peek(_plan_key(analysed, caches, session_inputs), shortcut)
            if isinstance(planned, Planned) and not (first := planned.plan.reductions[0]).lookups:
                prediction = parsed.prediction
                prediction.request = first.query, last.request[1]
                prediction.latest, prediction.repeated = last.latest, True
                parsed.shape.last = generic, prediction  # If it goes to PostgreSQL, the next is not begun early.

    async def plan(
        self,
        injected: InjectedSession,
        request: Request,
        parsed: Parsed,
        probe: Probe,
        views: ReadViews,
        clearance: Clearance,
        widened: Widened,
        ask: Ask,
        reading: Reading,
    ) -> Planned:
        """Plan a statement. A session that may not read all that the caches hold is planned on redacted caches."""
        plan_on = partial(self._plan, injected, request, parsed, probe, views, clearance, reading=reading)
        if not clearance.restricted:
            return await plan_on(tuple(views.by_table), ask)
        redacted = redaction(tuple(view.version.layout for view in views.by_table.values()), clearance, widened)
        if not redacted.real:
            detail = (
                "The cache's filter cannot be compared with the query's without knowing what the role may not read."
            )
            raise Refusal(Reason.FILTER_NOT_IMPLIED, detail, "Create a cache without that filter.")

        def ask_real(question: Planned) -> Awaitable[Records | None]:
            return ask(question.made_on(redacted))

        try:
            planned = await plan_on(tuple(redacted.real), ask_real)
        except Refusal as refusal:
            if refusal.reason not in (Reason.NO_UNIQUE_KEY, Reason.NO_FOREIGN_KEY):
                raise
            detail = "No declared key proves one of the cache's joins, and the role may not read all that it joins."
            raise Refusal(
                refusal.reason, detail, "Declare the join's keys, or join that table in the query too."
            ) from None
        return planned.made_on(redacted)

    async def _plan(
        self,
        injected: InjectedSession,
        request: Request,
        parsed: Parsed,
        probe: Probe,
        views: ReadViews,
        clearance: Clearance,
        caches: tuple[WideTable, ...],
        ask: Ask,
        reading: Reading,
    ) -> Planned:
        analysed = await self._analyse(injected, parsed, probe, views, clearance)
        _check_effects(analysed.effects, request)
        _check_records(analysed, probe)
        user_routines, calls_readers = analysed.effects.user_routines, analysed.effects.may_read_tables
        constants, types = await _ask(injected, request, analysed, probe.parameter_types)
        generic = analysed.generic
        parsed.shape.last = (generic, parsed.prediction) if generic and not clearance.restricted else None
        earlier = generic.planned[1] if generic and generic.planned and generic.planned[0] == caches else None
        zones = {each: await read_zone(injected, probe, each) for each in (earlier.basis[1].zones if earlier else ())}
        traits = {each: await self._trait(injected, each) for each in (earlier.basis[1].traits if earlier else ())}
        session_inputs = SessionInputs(
            constants,
            types,
            probe.parameter_types,
            user_routines,
            zones,
            can_ask=True,
            collation=self._store.upstream.collation,
            traits=traits,
            user_casts=analysed.effects.user_casts,
            reading=reading,
        )

        progress = Progress()

        def as_variant() -> Planned | None:
            return earlier and earlier.for_variant(analysed, session_inputs, caches)

        def make_plan() -> Planned | AnswerWanted | TraitWanted | ZoneWanted:
            if not parsed.is_short and (variant := as_variant()):
                return variant
            engine = replace(self._store.backend.dialect.CAPABILITIES, checks_fit=bool(clearance.restricted))
            if not isinstance(made := plan(analysed.bound, caches, session_inputs, engine, progress), Plan):
                return made
            unasked = replace(session_inputs, answers={})
            planned = Planned(made, analysed.bound.query, (analysed, unasked), calls_readers)
            if session_inputs.answers and not request.runs_at_once:  # Others may get the answers that it did not.
                return planned
            if session_inputs.answers and not made.questions:  # They were of no use, so are not asked again.
                self._planned.remember(_plan_key(analysed, caches, unasked), planned)
            if generic:
                generic.planned = caches, planned
            return planned

        while True:
            key = _plan_key(analysed, caches, session_inputs)
            if (outcome := self._planned.peek(key, as_variant if parsed.is_short else lambda: None)) is None:
                async with injected.interruptible():
                    outcome = await self._planned.get(key, make_plan)
            if isinstance(outcome, Planned):
                return outcome
            if isinstance(outcome, AnswerWanted):
                records = await ask(Planned(outcome.plan, Select(()), (analysed, session_inputs), calls_readers))
                session_inputs = replace(session_inputs, answers={**session_inputs.answers, outcome.question: records})
            elif isinstance(outcome, ZoneWanted):
                zones = {**zones, outcome: await read_zone(injected, probe, outcome)}
            else:
                traits = {**traits, outcome: await self._trait(injected, outcome)}
            session_inputs = replace(session_inputs, zones=zones, traits=traits)

    async def _trait(self, injected: InjectedSession, wanted: TraitWanted) -> Trait | None:
        async with injected.interruptible():
            with reading_the_catalog():
                return await self._store.upstream.trait(wanted.collation, wanted.name)

    async def _analyse(
        self, injected: InjectedSession, parsed: Parsed, probe: Probe, views: ReadViews, clearance: Clearance
    ) -> Analysed:
        while True:
            try:
                return await self._analyse_with_known_bodies(injected, parsed, probe, views, clearance)
            except BodyWanted as wanted:
                parsed.shape.routines.called.add(wanted.oid)

    async def _analyse_with_known_bodies(
        self, injected: InjectedSession, parsed: Parsed, probe: Probe, views: ReadViews, clearance: Clearance
    ) -> Analysed:
        found = await self._resolver.resolve(injected, probe, parsed.statement, views, parsed.shape.routines)
        oids = found.oids | {name: each.oid for name, each in found.relations.items()}
        statement, definitions, routines = found.everything, found.views, found.routines
        shadowed = await read_shadowed_types(injected, probe, statement.cast_types)
        async with injected.interruptible():
            with reading_the_catalog():
                by_oid = await self._store.tables([oid for name, oid in oids.items() if name not in definitions], views)
                if probe.is_repeatable:  # Nothing shows whether their constraints are as old as its snapshot.
                    by_oid |= {oid: by_oid[oid].without_constraints() for oid in by_oid.keys() - _held(views)}
            tables = {name: by_oid[oid] for name, oid in oids.items() if oid in by_oid}

            if clearance.restricted:
                tables = {name: replace(table, rows=rows_of(table, clearance)) for name, table in tables.items()}

            meaning: tuple[Hashable, ...] = tuple(tables.items()), found.meaning, shadowed, clearance
            if routines.types:  # There are overloads to choose among.
                meaning = *meaning, probe.schemas, probe.parameter_types
            printed = parsed.fingerprint

            def generics() -> deque[GenericStatement]:
                return self._generics.now((printed and printed.template, meaning), lambda: deque(maxlen=_MOST_GENERICS))

            def as_variant() -> Analysed | None:
                """Adapt a generic statement whose names mean the same. Its routines have been checked already."""
                variants = (generic.variant(printed) for generic in list(generics())) if printed else ()
                return next(filter(None, variants), None)

            def in_full() -> Analysed:
                if not parsed.is_short and (variant := as_variant()):
                    return variant
                overloads = Overloads(routines, probe.schemas, probe.parameter_types)
                aggregates = frozenset(x.name for x in overloads.reachable(statement.schemas) if x.is_aggregate)
                seals_views = any(each.is_hidden for each in found.reached)
                names = Names(
                    tables,
                    aggregates,
                    definitions,
                    seals_views,
                    shadowed,
                    routines.casts,
                    overloads=overloads,
                    checks_calls=True,
                    bodies=found.bodies,
                    unread_bodies=found.deferred,
                )
                own = replace(found.statement, tree=parse(parsed.sql.decode()).tree)
                bound, checks, requests = analyze(own, names, printed.slots if printed else {})
                analysed = Analysed(lambda: bound, requests, tuple(render(each).encode() for each in checks))
                if printed:
                    analysed.generic = GenericStatement(printed, analysed, meaning)
                    generics().appendleft(analysed.generic)
                return analysed

            shortcut = as_variant if parsed.is_short else lambda: None
            return await self._analysed.get((parsed, meaning), in_full, shortcut)


def _held(views: ReadViews) -> set[int]:
    return {oid for wide in views.by_table for oid in wide.catalog}


def _check_effects(effects: Effects, request: Request) -> None:
    if request.is_trial and effects.user_routines:
        raise Refusal(Reason.UNSAFE_FUNCTION, "A user's function may have effects, whatever it is declared to be.")
    if effects.is_volatile and (request.is_trial or not request.runs_at_once or request.max_rows):
        raise Refusal(Reason.UNSAFE_FUNCTION, "The statement would be tried first, and calls a volatile function.")


def _check_records(analysed: Analysed, probe: Probe) -> None:
    """In binary, a record has the type of each field. In the finish, a domain's value has its base type."""
    if any(each.type_oid in RECORDS for each in probe.fields) and any(
        column.type and column.type.domain for column in refs(analysed.bound.query)
    ):
        raise unsupported("Returning a record, in a statement that reads a domain,")


def _plan_key(analysed: Analysed, caches: tuple[WideTable, ...], session_inputs: SessionInputs) -> Hashable:
    values = *session_inputs.constants.values(), *session_inputs.types.values()
    answers = ((question, records and records.digest) for question, records in session_inputs.answers.items())
    return analysed, caches, session_inputs.circumstances, *values, *answers


async def _ask(
    injected: InjectedSession, request: Request, analysed: Analysed, parameter_types: tuple[int, ...]
) -> tuple[dict[Expr, Constant], dict[Expr, int]]:
    """Run a statement's privilege checks in its session, and fetch the constants and types that planning needs."""
    batch, wanted = injected.next_batch, analysed.requests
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
        await injected.send()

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
