"""A simple query of several statements, run one by one so that a cache can answer those that are selects."""

import re
from contextlib import suppress
from functools import partial

from accelerator.interface import (
    BEGINNING_WORDS,
    MAX_SQL_BYTES,
    SELECT_WORDS,
    WRAPPING_WORDS,
    Part,
    postgres_route,
)
from pgwire.batch import Reply
from pgwire.errors import PgError, with_position_moved
from pgwire.framing import Piece, frame
from pgwire.frontend import SYNC
from proxy.commands.verbs import lone_command
from proxy.processes.link import Unanswered
from proxy.processes.messages import Split
from proxy.relay.relay import Relay, Timing, Watcher
from proxy.relay.statements import Routes
from proxy.session.answering import Answering, Passed, Served
from proxy.session.console import Console
from proxy.session.triage import Triage
from rewriter.refusal import Reason

_LATER_SHOW = re.compile(rb";\s*show\s+pgwide", re.IGNORECASE)


def may_show_a_setting_later(sql: bytes) -> bool:
    return b"pgwide" in sql and _LATER_SHOW.search(sql) is not None


class QueryString:
    def __init__(self, relay: Relay, triage: Triage, answering: Answering, console: Console, routes: Routes) -> None:
        self._relay, self._triage, self._answering, self._console = relay, triage, answering, console
        self._routes = routes
        self._completion = b""  # Held back: the last statement's is not sent unless the commit succeeds.
        self._failed = False

    async def parts(self, sql: bytes) -> list[Part]:
        """The statements to run one by one. Empty if the text is one statement, or must be relayed whole.

        Raises PgError if the client cancels.
        """
        if b";" not in sql.rstrip(b"; \t\r\n") or len(sql) > MAX_SQL_BYTES or self._answering.obstacle():
            return []
        with suppress(Unanswered):
            is_needed = may_show_a_setting_later(sql)  # PostgreSQL does not know pgwide.last_route.
            parts: list[Part] = await self._answering.ask(Split(sql, self._relay.in_transaction), is_needed=is_needed)
            return parts if any(self._may_be_cached(each) or lone_command(each.sql) for each in parts) else []
        return []

    async def run(self, parts: list[Part]) -> None:
        relay, block = self._relay, self._answering.block
        try:
            if not (relay.in_transaction or parts[0].word in BEGINNING_WORDS):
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
        return part.word in SELECT_WORDS + WRAPPING_WORDS and self._triage.may_be_cached(part.sql)

    async def _run(self, part: Part) -> None:
        """Run one statement.

        Only one that reads changes the route: drivers wrap theirs in BEGIN, SAVEPOINT and such.
        """
        if command := lone_command(part.sql):
            self._failed = not await self._console.answer(command)
        elif not self._may_be_cached(part):
            self._triage.watch(part.sql)
            fetched = self._answering.portals.fetched_by(part.sql)
            if fetched or part.word in SELECT_WORDS:
                self._routes.last = fetched[0] if fetched else postgres_route(Reason.NO_CACHE)
            self._relay_part(part, fetched and fetched[1])
        elif isinstance(outcome := await self._answering.statement(part.sql, part.offset), Passed):
            self._relay_part(part, Timing(outcome.on_answered))
            await self._relay.finish_by(outcome.deadline)
        elif isinstance(outcome, Served):
            self._relay.client.write(outcome.answer.description + outcome.rows)
            self._completion = outcome.answer.completion
        else:
            self._failed = True
        self._relay.forward(SYNC, Reply())
        await self._relay.drain()

    def _relay_part(self, part: Part, watcher: Watcher | None) -> None:
        self._answering.portals.forget_replaced(part.sql)
        self._relay.forward(frame(b"Q", part.sql + b"\0"), partial(self._as_part, part.offset, watcher))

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
