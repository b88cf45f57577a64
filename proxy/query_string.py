"""A simple query of several statements, run one by one so that a cache can answer those that are selects."""

import asyncio
from functools import partial

from accelerator.accelerator import Accelerator, Answer, PassThrough, postgres_route
from accelerator.planner import MAX_SQL_BYTES
from accelerator.statement_forms import SELECT_WORDS, WRAPPING_WORDS, Part, opens_a_block, split
from pgwire.batch import Reply
from pgwire.errors import PgError, with_position_moved
from pgwire.framing import Piece, frame
from pgwire.frontend import SYNC
from proxy.answering import Answering
from proxy.relay import Relay, Watcher, timing
from proxy.statements import Routes
from rewriter.refusal import Reason


def may_hold_a_later_select(sql: bytes) -> bool:
    return b";" in sql and b"select" in sql.partition(b";")[2].lower()


class QueryString:
    def __init__(self, relay: Relay, accelerator: Accelerator, answering: Answering, routes: Routes) -> None:
        self._relay, self._store, self._answering, self._routes = relay, accelerator.store, answering, routes
        self._completion = b""  # The last statement's is not sent unless the commit succeeds.
        self._failed = False

    async def parts(self, sql: bytes) -> list[Part]:
        """None if it is one statement, or must be relayed whole."""
        if b";" not in sql.rstrip(b"; \t\r\n") or len(sql) > MAX_SQL_BYTES or self._answering.obstacle():
            return []
        parts = await asyncio.to_thread(split, sql, in_transaction=self._relay.in_transaction)
        return parts if any(map(self._may_be_cached, parts)) else []

    async def run(self, parts: list[Part]) -> None:
        relay, block = self._relay, self._answering.block
        self._routes.last = postgres_route(Reason.NOT_A_SELECT)
        try:
            if not (relay.in_transaction or opens_a_block(parts)):
                await block.open()
            for part in parts:
                if not self._failed:
                    self._complete()
                    relay.raise_if_cancelled()
                    await self._run(part)
        except PgError as error:
            await relay.fail(error)
        if block.is_open:
            block.close()
            await relay.drain()
            self._failed |= block.failed_to_commit
        if not self._failed:
            self._complete()
        relay.end_query()

    def _may_be_cached(self, part: Part) -> bool:
        return part.word in SELECT_WORDS + WRAPPING_WORDS and bool(self._store.mentioned_in(part.sql))

    async def _run(self, part: Part) -> None:
        relay, portals = self._relay, self._answering.portals
        watcher = None
        if self._may_be_cached(part):
            outcome = await self._answering.statement(part.sql, part.offset)
            if not isinstance(outcome, PassThrough):
                if isinstance(outcome, Answer):
                    relay.client.write(outcome.description + outcome.rows)
                    self._completion = outcome.completion
                self._failed = isinstance(outcome, PgError)
                relay.forward(SYNC, Reply())
                await relay.drain()
                return
            watcher = timing(outcome.on_answered)
        elif fetched := portals.fetched_by(part.sql):
            self._routes.last, watcher = fetched
        portals.forget_replaced(part.sql)
        relay.forward(frame(b"Q", part.sql + b"\0"), partial(self._as_part, part.offset, watcher))
        await relay.drain()

    def _as_part(self, offset: int, watcher: Watcher | None, reply: Piece) -> bytes | None:
        replaced = watcher(reply) if watcher else None
        if reply.tag == b"C":
            self._completion = reply.data
        elif reply.tag in (b"E", b"N"):
            self._failed |= reply.tag == b"E"
            return with_position_moved(reply, offset)
        return b"" if reply.tag in (b"C", b"Z") else replaced

    def _complete(self) -> None:
        self._relay.client.write(self._completion)
        self._completion = b""
