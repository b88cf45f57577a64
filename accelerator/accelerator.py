"""One statement's way: parse, probe, prove the cache current, plan, reduce, finish."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from accelerator import routing
from accelerator.detour import ClientConnection, Detour
from accelerator.execution import Execution
from accelerator.head_start import HeadStart
from accelerator.planner import Parsed, Planner
from accelerator.probe import Mode, Request, is_forced, probe
from pgwire.errors import PgError
from rewriter.plan import Plan
from rewriter.refusal import Reason, Refusal
from rewriter.scalars import EngineQuery
from store.engine import Columns
from store.freshness import Demand
from store.snapshot import Snapshot
from store.store import Store
from store.upkeep.delta import Unmerged
from store.view import Overtaken

log = logging.getLogger(__name__)

_ATTEMPTS = 3  # A statement that waited for one merge can be overtaken by the next.


@dataclass(frozen=True, slots=True)
class Answer:
    route: str
    description: bytes  # The original's RowDescription.
    rows: bytes  # DataRows, then CommandComplete or PortalSuspended.


def postgres_route(reason: Reason) -> str:
    return f"postgres:{reason}"


class Accelerator:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._planner = Planner(store)

    async def answer(self, client: ClientConnection, request: Request) -> Answer:
        """Raises Refusal if the original is to be sent, and PgError if the statement has failed for good."""
        parsed = await self._planner.parse(request.sql)
        with HeadStart(self.store.engine, parsed.guess) as head_start:
            async with _detour(client) as detour:
                execution, reduced = await self._reduce(detour, request, parsed, head_start, explaining=False)
                rows = await execution.finish([column for _, columns in reduced for column in columns])
        detour.raise_if_interrupted()
        plan = execution.planned.plan
        for wide in plan.caches:
            self.store.count_hit(wide.name)
        return Answer(_cache_route(plan), execution.probe.description.data, rows.data)

    async def explain(self, client: ClientConnection, sql: bytes) -> list[tuple[str, str]]:
        """Everything but the finish is really done, so this says what would happen, to one who may run it."""
        try:
            parsed = await self._planner.parse(sql)
            with HeadStart(self.store.engine, parsed.guess) as head_start:
                async with _detour(client) as detour:
                    execution, reduced = await self._reduce(detour, Request(sql), parsed, head_start, explaining=True)
                    detour.next_batch.tidy()
                    await detour.send(last=True)
        except Refusal as refusal:
            if refusal.reason is Reason.ERROR and isinstance(refusal.__cause__, PgError):
                raise refusal.__cause__ from None
            hint = [("hint", refusal.hint)] if refusal.hint else []
            return [("route", postgres_route(refusal.reason)), ("reason", refusal.detail), *hint]

        plan = execution.planned.plan
        lines = [("route", _cache_route(plan))]
        for reduction, (query, columns) in zip(plan.reductions, reduced, strict=True):
            lines.append(("cache", f"{reduction.cache.name}, on {reduction.cache.shape.roles[0].table.name}"))
            lines += [("proof", step) for step in reduction.proof]
            with suppress(Unmerged, Overtaken):
                if await execution.views.by_table[reduction.cache].fold(query):
                    lines.append(("folded in", "commits that are not merged yet"))
            lines += [("lookup", lookup.sql) for lookup in reduction.lookups]
            lines += [("engine", self.store.engine.explain(query)), ("partial rows", str(len(columns[0])))]
        lines += [("joined back", scan.table.name) for scan in plan.joined_back]
        return [*lines, ("finish", plan.finish)]

    async def _reduce(
        self, detour: Detour, request: Request, parsed: Parsed, head_start: HeadStart, *, explaining: bool
    ) -> tuple[Execution, list[tuple[EngineQuery, Columns]]]:
        store, started = self.store, time.monotonic()
        if not (explaining or parsed.needs_cost) and routing.is_cheap(parsed.cost) and not await is_forced(detour):
            routing.check_worth_planning(parsed.cost)
        session = await probe(
            detour, request, parsed.statement, store.upstream.lc_monetary, with_cost=parsed.needs_cost
        )
        if session.cost is not None:
            parsed.learn_cost(session.cost)
        forced = session.mode is Mode.FORCE
        if not (caches := store.mentioned_in(request.sql)):
            raise Refusal(
                Reason.NO_CACHE,
                "No cache has one of these tables as its fact.",
                "CREATE CACHE name FOR TABLE fact.",
            )
        if not forced:
            routing.check_worth_planning(parsed.cost)
        waits = forced or explaining
        patience = routing.FORCED_PATIENCE_SECONDS if waits else routing.patience(parsed.cost)
        demand = Demand(
            Snapshot(session.snapshot, store.upstream.epoch), started, session.max_staleness, patience, waits
        )

        for attempts_left in reversed(range(_ATTEMPTS)):
            async with detour.interruptible():
                views = await store.freshness.views(caches, demand)
            if views.snapshot.text != session.snapshot:  # Later rows need privileges that are no older.
                session = await probe(detour, request, parsed.statement, store.upstream.lc_monetary, with_cost=False)
            planned = await self._planner.plan(detour, request, parsed, session, views)
            max_rows = routing.MAX_PARTIAL_ROWS if forced else routing.affordable_rows(planned.plan, parsed.cost)
            execution = Execution(store, detour, request, session, planned, views, max_rows, patience)
            async with detour.interruptible():
                if not await store.freshness.deltas_ready(views, planned.plan.caches, patience):
                    break
            try:
                return execution, await execution.reduce(head_start)
            except Unmerged:
                wait = partial(store.freshness.settle, views, planned.plan.caches)
            except Overtaken as overtaken:
                wait = partial(store.freshness.outlast, views, overtaken.wide)
            detour.next_batch.tidy()
            async with detour.interruptible():
                if not (attempts_left and await wait(patience)):
                    break
        raise Refusal(Reason.BEHIND, "The cache has not caught up with the latest commits.", "Try again shortly.")


@asynccontextmanager
async def _detour(client: ClientConnection) -> AsyncIterator[Detour]:
    """Whatever goes wrong on our side, bugs included, costs the client speed and nothing else."""
    detour = Detour(client)
    try:
        yield detour
    except (PgError, ConnectionError):
        raise
    except Refusal as refusal:
        if refusal.reason is Reason.ENGINE_ERROR:
            log.warning("engine query failed: %s", refusal.__cause__)
        await detour.abandon()
        raise
    except Exception as error:
        log.exception("could not accelerate a statement")
        await detour.abandon()
        raise Refusal(Reason.ERROR, "pgwide failed.", "The proxy's log says why.") from error


def _cache_route(plan: Plan) -> str:
    return "cache:" + ",".join(cache.name for cache in plan.caches)
