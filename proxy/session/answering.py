"""Giving a select to the accelerator, and its outcome to the client in the protocol that it used."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from accelerator.accelerator import Accelerator
from accelerator.interface import WRAPPING_WORDS, Answer, Cursor, PassThrough, Request, postgres_route
from accelerator.session.wrappers import unwrap
from pgwire.backend import FAILED, IN_TRANSACTION
from pgwire.batch import Batch, Reply
from pgwire.errors import PgError
from pgwire.framing import Piece, frame
from pgwire.frontend import SYNC, Bind, Execute
from proxy.command_syntax import first_word
from proxy.logs import audit
from proxy.relay.implicit_block import ImplicitBlock
from proxy.relay.portals import Portals
from proxy.relay.relay import Relay, Timing
from proxy.relay.statements import Prepared, Routes
from proxy.traffic import Traffic
from rewriter.refusal import Reason

Outcome = Answer | PassThrough | PgError  # An error has already been sent.

_BIND_COMPLETE, _NO_DATA = frame(b"2"), frame(b"n")


class Answering:
    def __init__(self, relay: Relay, accelerator: Accelerator, traffic: Traffic, routes: Routes) -> None:
        self._relay, self._accelerator, self._traffic, self._routes = relay, accelerator, traffic, routes
        self.portals = Portals(relay)
        self.block = ImplicitBlock(relay)

    async def query(self, query: Piece) -> None:
        """Answer or relay a simple query of one statement, whose turn has come."""
        relay, outcome = self._relay, await self.statement(query.body[:-1])
        if isinstance(outcome, PassThrough):
            relay.forward(query.data, Timing(outcome.on_answered))
            await relay.finish_by(outcome.deadline)
        elif isinstance(outcome, PgError):
            relay.end_query()
        elif outcome.portal and not relay.in_transaction and not await self._sync():
            self._routes.last = postgres_route(Reason.ERROR)
            relay.forward(query.data)
        else:
            relay.end_query(outcome.description + outcome.rows + outcome.completion)

    async def statement(self, sql: bytes, offset: int = 0) -> Outcome:
        """Offer one statement to the accelerator. After a pass-through, the server is ready for a simple query."""
        outcome = await self._accelerate(Request(sql, offset=offset), self.obstacle())
        if isinstance(outcome, PassThrough) and outcome.has_probed:  # PostgreSQL 18 takes none within a pipeline.
            self._relay.forward(SYNC, Reply())
        return outcome

    async def portal(self, prepared: Prepared, bind: Bind, pieces: list[Piece], only_reads: Callable[[], bool]) -> None:
        """Answer or relay a Bind of the extended protocol.

        `pieces` are the Bind, and perhaps a Describe and an Execute.

        `only_reads` says whether the Sync has come, with nothing but selects before it.
        """
        relay, parse = self._relay, prepared.parse
        execute = pieces[-1] if pieces[-1].tag == b"E" else None
        max_rows = Execute.decode(execute.body).max_rows if execute else None
        await relay.begin_statement()
        try:
            await self._settle_pipeline(prepared, only_reads)
        except PgError as error:
            await self._fail(error)
            return
        request = Request(parse.sql, bind, parse.types, parse.name, max_rows)
        outcome = await self._accelerate(request, self.obstacle(prepared))
        if isinstance(outcome, PassThrough):
            self._routes.bound = self._routes.last
            for piece in pieces:
                relay.forward(piece.data, Timing(outcome.on_answered) if piece is execute else None)
            await relay.finish_by(outcome.deadline)
        elif isinstance(outcome, Answer):
            description = (outcome.description or _NO_DATA) * any(piece.tag == b"D" for piece in pieces)
            relay.client.write(_BIND_COMPLETE + description + outcome.rows + outcome.completion)
            relay.pipeline.executed |= not outcome.leaves_nothing

    def obstacle(self, prepared: Prepared | None = None) -> Reason | None:
        relay, pipeline = self._relay, self._relay.pipeline
        if pipeline.skipping or pipeline.status == FAILED:
            return Reason.ERROR
        if pipeline.lost or not pipeline.between_statements:
            return Reason.PIPELINE
        if not relay.reads_sql_as_we_do:
            return Reason.SESSION_SETTING
        return Reason.PREPARED_STATEMENT if prepared and prepared.settings_version != relay.settings_version else None

    async def _settle_pipeline(self, prepared: Prepared, only_reads: Callable[[], bool]) -> None:
        """End a pipeline that has only read with a hidden Sync, so that the server reports what it has set.

        Within a transaction block a Sync ends nothing. Outside one, an implicit block is opened if only selects follow.
        """
        relay, pipeline = self._relay, self._relay.pipeline
        if pipeline.between_statements or not pipeline.has_only_read:
            return
        was_just_parsed = prepared.parsed_after == pipeline.executions
        if pipeline.status == IN_TRANSACTION:
            await self._sync()
        elif prepared.word != b"declare" and only_reads():
            await self.block.open()
        if was_just_parsed and pipeline.between_statements:
            prepared.settings_version = relay.settings_version

    async def _sync(self) -> bool:
        """Send a Sync unseen by the client.

        False if it fails: outside a block it commits, running a cursor WITH HOLD.
        """
        batch = Batch()
        batch.add(SYNC)
        await self._relay.exchange(batch)
        return batch.error is None

    async def _accelerate(self, request: Request, obstacle: Reason | None) -> Outcome:
        sql, started = request.sql, time.monotonic()
        if first_word(sql) in WRAPPING_WORDS and not obstacle:
            request, obstacle = await self._unwrapped(request)
        if obstacle:
            outcome: Answer | PassThrough = PassThrough(
                obstacle, partial(self._accelerator.misses.add_relayed, sql, obstacle)
            )
        else:
            try:
                outcome = await self._accelerator.answer(self._relay, request)
            except PgError as error:
                error.position = error.position and error.position + request.offset
                await self._fail(error)
                return error
        if isinstance(outcome, PassThrough):
            self._routes.last = postgres_route(outcome.reason)
            self.portals.forget_replaced(sql)
            return replace(outcome, on_answered=partial(self._count_passed, outcome, time.monotonic() - started))
        self._traffic.from_cache.add(time.monotonic() - started)
        self._routes.last = outcome.route
        if outcome.portal:
            self.portals.add(outcome.portal, outcome.route)
        audit(self._relay, outcome, request)
        return outcome

    def _count_passed(self, outcome: PassThrough, wasted: float, seconds: float) -> None:
        self._traffic.from_postgres[outcome.reason].add(wasted + seconds)
        outcome.on_answered(seconds)

    async def _unwrapped(self, request: Request) -> tuple[Request, Reason | None]:
        if request.max_rows is None:
            return request, Reason.PIPELINE
        if not (found := await asyncio.to_thread(unwrap, request.sql)):
            return request, Reason.NOT_A_SELECT
        wrapping = found.wrapping
        if isinstance(wrapping, Cursor):
            is_error = not (wrapping.is_held or self._relay.in_transaction)
        else:
            is_error = bool(request.bind.values)
        inner = replace(request, sql=found.select, wrapping=wrapping, offset=request.offset + found.offset)
        return inner, Reason.ERROR if is_error else None

    async def _fail(self, error: PgError) -> None:
        self._routes.last = postgres_route(Reason.ERROR)
        await self._relay.fail(error)
