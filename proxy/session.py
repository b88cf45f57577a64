"""The client's side of a session: each message is forwarded at once, or taken aside to be answered here.

While one is taken aside, those after it wait in the inbox, so the client sees replies in order.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from accelerator.accelerator import Accelerator, Answer, postgres_route
from accelerator.planner import MAX_SQL_BYTES
from accelerator.probe import Request
from pgwire.backend import FAILED, ready_for_query, row_description
from pgwire.batch import Batch, Reply
from pgwire.errors import PgError
from pgwire.framing import CONTINUED, Piece, ProtocolError, Splitter, frame
from pgwire.frontend import PORTAL, STATEMENT, SYNC, Bind, Execute, Parse, close, describe
from proxy.commands.run import CommandRunner
from proxy.commands.syntax import Command, Verb, first_word, parse_commands
from proxy.commands.tables import Result, fields_of, stand_in
from proxy.relay import Relay
from proxy.statements import Prepared, Statements
from rewriter.refusal import Reason, Refusal

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]

_SELECT_WORDS = (b"select", b"with", b"table", b"(")
_MAX_WAITING, _MAX_WAITING_BYTES = 1_000, 1 << 20


@dataclass(slots=True)
class _CommandPortal:
    prepared: Prepared
    formats: tuple[int, ...]
    result: Result | None = None


class _Incomplete(Exception):
    """What to do with a message depends on one that has not arrived."""


class Session:
    def __init__(self, relay: Relay, accelerator: Accelerator, *, cached_database: bool) -> None:
        self.relay = relay
        self._accelerator, self._cached_database = accelerator, cached_database
        self._commands = CommandRunner(relay, accelerator, cached_database=cached_database)
        self._splitter = Splitter(bulk=b"d")
        self._inbox: deque[Piece] = deque()
        self._task: asyncio.Task[None] | None = None
        self._statements = Statements()
        self._command_portals: dict[bytes, _CommandPortal] = {}
        self._finishing_portals: dict[bytes, bytes] = {}  # With the RowDescription of the original.
        self._portal_epoch = 0  # In which those were bound.
        self._route = postgres_route(Reason.NO_STATEMENT)
        self._bound_route = self._route

    def receive(self, chunk: bytes) -> None:
        self._inbox += self._splitter.feed(chunk)
        self._pump()

    def close(self) -> asyncio.Task[None] | None:
        """Returns the work that is being stopped, if any."""
        if self._task:
            self._task.cancel()
        return self._task

    def _pump(self) -> None:
        while self._inbox and not self._task:
            piece = self._inbox.popleft()
            try:
                work = self._dispatch(piece)
            except _Incomplete:
                self._inbox.appendleft(piece)
                break
            except ProtocolError:  # PostgreSQL words the complaint.
                self.relay.forward(piece.data)
                continue
            if work:
                self._task = asyncio.create_task(work)
                self._task.add_done_callback(self._resume)
        self.relay.flush()
        waiting = len(self._inbox) > _MAX_WAITING or sum(len(piece.data) for piece in self._inbox) > _MAX_WAITING_BYTES
        self.relay.client.hold("inbox is full", waiting and self._task is not None)

    def _resume(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            return
        if error := task.exception():  # The connection is in an unknown state.
            log.error("closing a session after an internal error", exc_info=error)
            self.relay.client.close()
            return
        self._task = None
        self._pump()

    def _dispatch(self, piece: Piece) -> Work | None:
        """Forward the message, or return the work that will deal with it."""
        match piece.tag:
            case b"Q":
                return self._on_query(piece)
            case b"P":
                self._on_parse(piece)
                return None
            case b"B":
                return self._on_bind(piece)
            case b"E":
                return self._on_execute(piece)
            case b"D" if piece.body[:1] == PORTAL and (original := self._finishing_portals.get(piece.body[1:-1])):
                self.relay.forward(piece.data, partial(self._describe_as, original, self._portal_epoch))
                return None
            case b"C" if piece.body[:1] == STATEMENT:
                self._statements.forget(piece.body[1:-1])
            case b"C":
                self._forget_portal(piece.body[1:-1])
        self.relay.forward(piece.data, continued=piece.tag == CONTINUED)
        return None

    def _describe_as(self, original: bytes, epoch: int, reply: Piece) -> bytes | None:
        return original if reply.tag == b"T" and epoch == self.relay.pipeline.portal_epoch else None

    def _on_query(self, piece: Piece) -> Work | None:
        self._statements.forget(b"")
        sql = piece.body[:-1]
        if self._can_intervene(piece) and piece.data.find(b"\0", 5) == len(piece.data) - 1:
            if commands := parse_commands(sql):
                return self._run_commands(piece, commands)
            if not (reason := self._why_not(sql)):
                return self._answer_query(piece, sql)
        else:
            reason = Reason.UNSUPPORTED_SQL
        self._route = postgres_route(reason)
        self.relay.forward(piece.data)
        return None

    def _on_parse(self, piece: Piece) -> None:
        self._statements.forget(piece.body.partition(b"\0")[0])
        if not self._can_intervene(piece):
            self.relay.forward(piece.data)
            return
        parse = Parse.decode(piece.body)
        prepared = Prepared(parse)
        message = piece.data
        if commands := parse_commands(parse.sql, only_one=True):
            # PostgreSQL keeps the statement and its portals, and describes them, for a stand-in.
            prepared.command = commands[0]
            message = Parse(parse.name, stand_in(commands[0].verb), parse.types).encode()
        if commands or (first_word(parse.sql) in _SELECT_WORDS and len(parse.sql) <= MAX_SQL_BYTES):
            self._statements.remember(prepared)
        self.relay.forward(message, partial(self._on_parse_reply, prepared))

    def _on_parse_reply(self, prepared: Prepared, reply: Piece) -> None:
        if reply.tag == b"1":  # A SET earlier in the same pipeline is not reported until its end.
            prepared.settings_version = -1 if self.relay.pipeline.executed else self.relay.settings_version

    def _on_bind(self, piece: Piece) -> Work | None:
        portal, name, *_ = (*piece.body.split(b"\0", 2), b"")
        self._forget_portal(portal)
        prepared = self._statements.get(name) if self._can_intervene(piece) else None
        reason = self._why_not(prepared.parse.sql if prepared else b"")
        if prepared and prepared.command:
            self._command_portals[portal] = _CommandPortal(prepared, Bind.decode(piece.body).result_formats)
        elif prepared and not reason:
            bind = Bind.decode(piece.body)
            if rest := self._take_execution(portal):
                return self._answer_portal(prepared, bind, [piece, *rest])
            reason = Reason.PIPELINE
        self._bound_route = postgres_route(reason or Reason.NO_CACHE)
        self.relay.forward(piece.data)
        return None

    def _take_execution(self, portal: bytes) -> list[Piece]:
        """Take the Execute that follows a Bind, and any Describe between them. Else take nothing."""
        taken = []
        for piece in self._inbox:
            taken.append(piece)
            if piece.tag == b"E" and Execute.decode(piece.body).portal == portal:
                return [self._inbox.popleft() for _ in taken]
            if len(taken) > 1 or piece.data != describe(PORTAL, portal):
                return []
        raise _Incomplete

    def _on_execute(self, piece: Piece) -> Work | None:
        portal = piece.body.partition(b"\0")[0]
        if portal in self._command_portals and self._can_intervene(piece):
            return self._run_command_portal(piece, Execute.decode(piece.body))
        if portal not in self._finishing_portals:
            self._route = self._bound_route
        self.relay.forward(piece.data)
        return None

    def _forget_portal(self, portal: bytes) -> None:
        self._command_portals.pop(portal, None)
        self._finishing_portals.pop(portal, None)

    def _can_intervene(self, piece: Piece) -> bool:
        return piece.whole and not self.relay.pipeline.lost

    def _why_not(self, sql: bytes) -> Reason | None:
        if not self._cached_database:
            return Reason.OTHER_DATABASE
        if first_word(sql) not in _SELECT_WORDS:
            return Reason.NOT_A_SELECT
        return None if self._accelerator.store.mentioned_in(sql) else Reason.NO_CACHE

    async def _accelerate(self, request: Request, prepared: Prepared | None = None) -> Answer | PgError | None:
        """None if the original is to be forwarded."""
        relay, pipeline = self.relay, self.relay.pipeline
        await relay.begin_statement()
        try:
            if pipeline.lost or not pipeline.between_statements or pipeline.status == FAILED:
                raise Refusal(Reason.ERROR if pipeline.skipping or pipeline.status == FAILED else Reason.PIPELINE, "")
            if not relay.reads_sql_as_we_do:
                raise Refusal(Reason.SESSION_SETTING, "")
            if prepared and prepared.settings_version != relay.settings_version:
                raise Refusal(Reason.PREPARED_STATEMENT, "")
            answer = await self._accelerator.answer(relay, request)
        except Refusal as refusal:
            self._route = postgres_route(refusal.reason)
            return None
        except PgError as error:
            self._route = postgres_route(Reason.ERROR)
            await relay.fail(error)
            return error
        self._route = answer.route
        return answer

    async def _answer_query(self, query: Piece, sql: bytes) -> None:
        outcome = await self._accelerate(Request(sql))
        if outcome is None:
            self.relay.forward(query.data)
            return
        self._end_query(outcome.description + outcome.rows if isinstance(outcome, Answer) else b"")

    async def _answer_portal(self, prepared: Prepared, bind: Bind, pieces: list[Piece]) -> None:
        parse, max_rows = prepared.parse, Execute.decode(pieces[-1].body).max_rows
        outcome = await self._accelerate(Request(parse.sql, bind, parse.types, parse.name, max_rows), prepared)
        if outcome is None:
            self._bound_route = self._route
            for piece in pieces:
                self.relay.forward(piece.data)
        elif isinstance(outcome, Answer):
            described = len(pieces) == 3
            self.relay.client.write(frame(b"2") + outcome.description * described + outcome.rows)
            if self._portal_epoch != self.relay.pipeline.portal_epoch:
                self._portal_epoch, self._finishing_portals = self.relay.pipeline.portal_epoch, {}
            self._finishing_portals[bind.portal] = outcome.description

    async def _run_commands(self, query: Piece, commands: list[Command]) -> None:
        await self.relay.begin_statement()
        if self.relay.pipeline.skipping or self.relay.pipeline.lost:
            self.relay.forward(query.data)
            return
        for command in commands:
            if not (result := await self._run(command)):
                break
            fields = fields_of(command.verb)
            self.relay.client.write((row_description(fields) if fields else b"") + result.take(0, ()))
        self._end_query()

    async def _run_command_portal(self, piece: Piece, execute: Execute) -> None:
        portal = self._command_portals[execute.portal]
        await self.relay.begin_statement()
        if self.relay.pipeline.skipping or self.relay.pipeline.lost or portal.prepared.settings_version is None:
            self.relay.forward(piece.data)
            return
        if portal.result is None and portal.prepared.command:
            portal.result = await self._run(portal.prepared.command, execute)
        if portal.result:
            self.relay.client.write(portal.result.take(execute.max_rows, portal.formats))

    async def _run(self, command: Command, stand_in_execute: Execute | None = None) -> Result | None:
        """None if it failed, and the client has been told."""
        last_route = self._route
        if command.verb is not Verb.SHOW_ROUTE:
            self._route = postgres_route(Reason.CACHE_COMMAND)
        try:
            if stand_in_execute:  # PostgreSQL says whether the portal still exists and may run.
                batch = Batch()
                batch.add(stand_in_execute.encode())
                await self.relay.exchange(batch)
                if batch.error:
                    raise batch.error
            return await self._commands.run(command, last_route)
        except PgError as error:
            await self.relay.fail(error)
            return None

    def _end_query(self, answer: bytes = b"") -> None:
        """A simple query destroys the unnamed statement and portal, and ends like a Sync.

        After an answer there is nothing to commit and the status is known, so the client need not wait.
        """
        if answer:
            self.relay.client.write(answer + ready_for_query(self.relay.pipeline.status))
        self.relay.forward(close(STATEMENT, b""), Reply())
        self.relay.forward(close(PORTAL, b""), Reply())
        self.relay.forward(SYNC, Reply() if answer else None)
