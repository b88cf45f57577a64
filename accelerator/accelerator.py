"""The accelerator, which takes one statement through parse, probe, freshness check, plan, reduce and finish.

One serves all connections. Its state, and that of the plan cache, the routing times and the misses, belongs to the
event loop. Statements interleave at each await, so a statement keeps what is its own in an `Execution`.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from accelerator import routing
from accelerator.execution import Execution, Outliers, Reduced
from accelerator.interface import Answer, ClientConnection, Cursor, Miss, Mode, OpenPortal, PassThrough, Request
from accelerator.misses import Misses
from accelerator.plan_cache.analysis import Planned
from accelerator.plan_cache.cache import Parsed, Planner
from accelerator.plan_cache.speculation import Speculation
from accelerator.routing import RelayedTimes, RouteTimes
from accelerator.savings import Savings
from accelerator.session.facts import read_clearance
from accelerator.session.finish import Finish
from accelerator.session.injected import InjectedSession
from accelerator.session.labels import LabelCheck
from accelerator.session.probe import Probe, glance, probe
from accelerator.verify.sampling import Attempted, Sampler
from advisor.advice import Policy
from advisor.advisor import Advisor
from catalog.tables import Table
from catalog.types import FIRST_USER_OID
from pgwire.errors import PgError
from rewriter.lowering.session_inputs import Reading, Records
from rewriter.matching.cache_schema import WideTable
from rewriter.planner import Plan
from rewriter.refusal import Reason, Refusal
from store.caches.freshness import ReadViews, Requirement
from store.caches.registry import Store
from store.overlay.pending_rows import Unmerged
from store.overlay.read_view import Fetch, Overtaken
from store.postgres.snapshot import Snapshot
from store.schema.redaction import Widened

log = logging.getLogger(__name__)

_ATTEMPTS = 3  # A statement that waited for one merge can be overtaken by the next.


class Declined(NamedTuple):
    pass_through: PassThrough
    on_answered: Callable[[float], object]  # To be told how many seconds PostgreSQL took.


def cache_route(plan: Plan) -> str:
    return "cache:" + ",".join(cache.name for cache in plan.caches)


class Accelerator:
    def __init__(self, store: Store, policy: Policy, verify_sample: float = 0) -> None:
        self.store = store
        self.advisor = Advisor(store, policy)
        self.misses = Misses(self.advisor.workload)
        self.savings = Savings()
        self.sampler = Sampler(store, verify_sample)
        self._planner = Planner(store)
        self._labels = LabelCheck()
        self._relayed_times = RelayedTimes()

    async def answer(self, client: ClientConnection, request: Request) -> Answer | Declined:
        """Answer a select from a cache, or say why not. Raises PgError if the statement has failed for good."""
        parsed, started, injected = None, time.monotonic(), InjectedSession(client)
        try:
            parsed = await self._planner.parse(request.sql)
            if self.sampler.draws():
                await self.sampler.check(client, request, parsed.shape.text, partial(self._attempt, parsed=parsed))
                started, injected = time.monotonic(), InjectedSession(client)
            return await self._from_cache(injected, request, parsed)
        except Refusal as refusal:
            if parsed is None:
                return Declined(
                    PassThrough(refusal.reason), partial(self.misses.add_relayed, request.sql, refusal.reason)
                )
            constants, wasted = parsed.constants(request), time.monotonic() - started
            history = parsed.shape.histories.of(injected.role or "", self.store.generation)
            if injected.seconds_left is not None and (record := history.record(constants)):
                record.failed(refusal, wasted)
            # An error's text may quote a value.
            detail = None if refusal.reason is Reason.ERROR else refusal.detail
            miss = Miss(parsed.shape.text, refusal.reason, detail, refusal.hint)

        def on_answered(seconds: float) -> None:
            if request.runs_at_once:
                history.timed_in_postgres(constants, seconds)
            self.misses.add(miss, wasted + seconds)
            self.savings.add(parsed.shape.text, -wasted)
            self.advisor.workload.note(parsed.shape.text, request.sql, seconds, miss.reason, parsed.shape.sighting)

        return Declined(PassThrough(miss.reason, has_probed=True, deadline=injected.shortened_deadline), on_answered)

    def note_relayed(self, sql: bytes, user: str, reason: Reason, seconds: float) -> None:
        """Learn from a select that PostgreSQL answered without its being offered here."""
        if (shape := self.misses.add_relayed(sql, reason, seconds)) and reason is Reason.NO_CACHE:
            self._relayed_times.add(shape, user, seconds)

    async def _attempt(self, injected: InjectedSession, request: Request, parsed: Parsed) -> Attempted:
        async with _abandoned_on_failure(injected):
            with Speculation(
                self.store.backend, parsed.prediction, partial(self._planner.predict, parsed)
            ) as speculation:
                execution, reduced = await self._reduce(injected, request, parsed, speculation, explaining=False)
                finish = await execution.finish(reduced)
        return execution, finish, [fetch for fetch, _ in reduced]

    async def _from_cache(self, injected: InjectedSession, request: Request, parsed: Parsed) -> Answer:
        execution, finish, fetches = await self._attempt(injected, request, parsed)
        injected.raise_if_interrupted()
        # The client need not wait for this. It runs before the task of any later statement.
        asyncio.get_running_loop().call_soon(self._count, parsed, execution, fetches, time.monotonic())
        self.savings.add(parsed.shape.text, execution.record.postgres_seconds - injected.seconds_spent)
        return _answer(cache_route(execution.planned.plan), request, execution.probe, finish, parsed.shape.text)

    def _count(self, parsed: Parsed, execution: Execution, fetches: list[Fetch], ended: float) -> None:
        execution.record.served(seconds := ended - execution.started)
        plan, tables = execution.planned.plan, {table for fetch in fetches for table in fetch.query.tables}
        for wide in plan.caches:
            self.store.count_hit(wide, tables)
        parsed.shape.sighting.reads_wide = any(wide.table in tables for wide in plan.caches)
        self.advisor.workload.note(parsed.shape.text, execution.request.sql, seconds, None, parsed.shape.sighting)

    async def rehearse(self, client: ClientConnection, sql: bytes) -> tuple[Execution, Reduced]:
        """Do all that answering a select takes, except to run its finish. Raises a Refusal."""
        parsed = await self._planner.parse(sql)
        with Speculation(self.store.backend, parsed.prediction, lambda: None) as speculation:
            async with _abandoned_on_failure(injected := InjectedSession(client)):
                outcome = await self._reduce(injected, Request(sql), parsed, speculation, explaining=True)
                injected.next_batch.tidy()
                await injected.send(last=True)
        return outcome

    async def _reduce(
        self, injected: InjectedSession, request: Request, parsed: Parsed, speculation: Speculation, *, explaining: bool
    ) -> tuple[Execution, Reduced]:
        store, started = self.store, time.monotonic()
        session, record = await self._probe_and_estimate(injected, request, parsed, explaining=explaining)
        parsed.shape.sighting.schemas = session.schemas
        forced = session.mode is Mode.FORCE
        if explaining:
            await store.read_view_names()
        if not (caches := store.mentioned_in(request.sql)):
            raise self._no_cache(session)
        if not forced:
            record.check_worth_it()
        waits = forced or explaining
        injected.limit_attempt(None if waits else record.budget)
        patience = routing.FORCED_PATIENCE_SECONDS if waits else record.patience
        snapshot = Snapshot(session.snapshot, store.upstream.epoch)
        requirement = Requirement(snapshot, started, session.max_staleness, patience, waits, session.is_repeatable)

        for attempts_left in reversed(range(_ATTEMPTS)):
            async with injected.interruptible():
                views = await store.freshness.views(caches, requirement)
            cached = _tables_of(views.by_table)
            # Later rows need privileges that are no older, and a cache may have been built since they were read.
            if views.snapshot.text != session.snapshot or not cached.keys() <= session.may_read.keys():
                session = await self._probe(injected, request, parsed, cached, with_plan=False)
            clearance = await read_clearance(injected, session, cached)
            widened: Widened = ()
            reading = Reading.NARROW if clearance.restricted else parsed.shape.reading
            begun: list[Execution] = []  # Those of the statement's questions, and then its own.
            begin = partial(self._begin, begun, injected, request, session, views, record, patience)
            try:
                while True:
                    try:
                        ask = partial(_answer_question, begin, speculation)
                        planned = await self._planner.plan(
                            injected, request, parsed, session, views, clearance, widened, ask, reading
                        )
                        parsed.shape.sighting.planned = planned.plan, planned.query
                        execution = await begin(planned)
                        reduced = await execution.reduce(speculation)
                    except Outliers as outliers:
                        widened += outliers.columns
                    except Refusal as refusal:
                        following = begun[-1].planned.next_reading if begun else None
                        if refusal.reason is not Reason.ENGINE_ERROR or not following or following <= reading:
                            raise
                        injected.next_batch.tidy()
                        reading = following
                    else:
                        if reading is Reading.WIDE and not clearance.restricted:
                            parsed.shape.reading = reading
                        return execution, reduced
            except Unmerged:
                wait = partial(store.freshness.settle, views, begun[-1].planned.plan.caches)
            except Overtaken as overtaken:
                wait = partial(store.freshness.outlast, views, overtaken.wide)
            injected.next_batch.tidy()
            async with injected.interruptible():
                if not (attempts_left and await wait(patience)):
                    break
        raise _behind()

    async def _begin(
        self,
        begun: list[Execution],
        injected: InjectedSession,
        request: Request,
        session: Probe,
        views: ReadViews,
        record: RouteTimes,
        patience: float,
        planned: Planned,
    ) -> Execution:
        """Start to carry out a plan, if that is worth it, and wait for its caches' pending rows."""
        plan, max_rows = planned.plan, routing.MAX_PARTIAL_ROWS
        if session.mode is not Mode.FORCE and plan.reductions:
            max_rows = record.affordable_rows(plan, self._latency(plan, views))
        execution = Execution(self.store, injected, request, session, planned, views, record, max_rows, patience)
        begun.append(execution)
        async with injected.interruptible():
            if not await self.store.freshness.pending_rows_ready(views, plan.caches, patience):
                raise _behind()
        return execution

    async def _probe_and_estimate(
        self, injected: InjectedSession, request: Request, parsed: Parsed, *, explaining: bool
    ) -> tuple[Probe, RouteTimes]:
        """Probe the session and find the statement's times. Only the same role's history may refuse it unprobed."""
        histories, constants, generation = parsed.shape.histories, parsed.constants(request), self.store.generation
        record = histories.of(role := histories.last_role, generation).record(constants)
        if record and not explaining and record.prefers_postgres:
            mode = await glance(injected)
            record = histories.of(role := injected.role or "", generation).record(constants)
            if record and mode is not Mode.FORCE:
                record.check_worth_it()
        cached = _tables_of(cache.version.wide for cache in self.store.mentioned_in(request.sql) if cache.version)
        session = await self._probe(injected, request, parsed, cached, with_plan=not record)
        history = histories.of(session.role, generation)
        if record := record if session.role == role else history.record(constants):
            return session, record
        if not session.postgres_plan:
            session = await self._probe(injected, request, parsed, cached, with_plan=True)
        relayed = self._relayed_times.of(parsed.shape.text, session.role)
        return session, history.estimated(constants, routing.estimated_seconds(session.postgres_plan), relayed)

    async def _probe(
        self,
        injected: InjectedSession,
        request: Request,
        parsed: Parsed,
        cached: Mapping[int, Table],
        *,
        with_plan: bool,
    ) -> Probe:
        lc_monetary = self.store.upstream.lc_monetary
        return await probe(injected, request, parsed.statement, cached, self._labels, lc_monetary, with_plan=with_plan)

    def _latency(self, plan: Plan, views: ReadViews) -> float:
        versions = [view.version for view in views.by_table.values()]
        return sum(self.store.backend.least_seconds(versions, each.tables_read) for each in plan.reductions)

    def _no_cache(self, session: Probe) -> Refusal:
        if untested := self.store.upstream.untested:
            return Refusal(Reason.NO_CACHE, f"{untested.message}.", untested.hint)
        if all(oid < FIRST_USER_OID for oid in session.oids.values()):
            return Refusal(Reason.NO_CACHE, "The statement reads no table that could be cached.")
        return Refusal(
            Reason.NO_CACHE, "No cache has one of these tables as its fact.", "CREATE CACHE name FOR TABLE fact."
        )


async def _answer_question(
    begin: Callable[[Planned], Awaitable[Execution]], speculation: Speculation, question: Planned
) -> Records | None:
    return await (await begin(question)).records(speculation)


def _tables_of(caches: Iterable[WideTable]) -> dict[int, Table]:
    return {role.table.oid: role.table for cache in caches for role in cache.schema.roles}


def _behind() -> Refusal:
    return Refusal(Reason.BEHIND, "The cache has not caught up with the latest commits.", "Try again shortly.")


@asynccontextmanager
async def _abandoned_on_failure(injected: InjectedSession) -> AsyncIterator[None]:
    """Undo the injected statements on any failure of ours, bugs included, so that it costs the client only speed."""
    try:
        yield
    except (PgError, ConnectionError):
        raise
    except Refusal as refusal:
        if refusal.reason is Reason.ENGINE_ERROR:
            log.warning("engine query failed: %s", refusal.__cause__, extra={"literals": _root_cause(refusal)})
        await injected.abandon()
        raise
    except Exception as error:
        log.exception("could not accelerate a statement")
        await injected.abandon()
        raise Refusal(Reason.ERROR, "pgwide failed.", "The proxy's log says why.") from error


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _answer(route: str, request: Request, session: Probe, finish: Finish, shape: str) -> Answer:
    wrapping, original, pieces = request.wrapping, session.description.data, finish.result.pieces
    portal, own = None, finish.description.pieces[-1].data
    if isinstance(wrapping, Cursor):
        portal = OpenPortal(wrapping.name, own, original, wrapping.is_held)
    elif request.prepared_as is not None and not wrapping:
        portal = OpenPortal(request.bind.portal, own, original, is_held=False)
    completion = pieces[-1].data if pieces else b""
    is_spent = request.runs_at_once and not finish.result.suspended and not request.bind.portal
    leaves_nothing = is_spent and not session.is_repeatable
    return Answer(route, b"" if wrapping else original, completion, portal, leaves_nothing, session.role, shape)
