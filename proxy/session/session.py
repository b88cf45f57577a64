"""The client's side of a session: each message is forwarded at once, or taken aside to be answered here.

The Session owns the inbox and the client's prepared statements, on the event loop. A message that is taken aside
becomes the session's one task. Those after it wait in the inbox until that ends, so the client sees replies in order,
and a full inbox stops the reading of its socket.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Coroutine
from functools import partial
from typing import Any

from accelerator.interface import MAX_SQL_BYTES, SELECT_WORDS, WRAPPING_WORDS, postgres_route
from pgwire.errors import PgError
from pgwire.framing import CONTINUED, Piece, ProtocolError, Splitter
from pgwire.frontend import PORTAL, STATEMENT, SYNC, Bind, Execute, Parse, describe
from proxy.commands.tables import stand_in
from proxy.commands.verbs import COMMAND_WORDS, first_word, lone_command, opens_command
from proxy.processes.worker_link import WorkerLink
from proxy.relay.relay import Relay, Timing, Watcher
from proxy.relay.statements import Prepared, Routes, Statements
from proxy.session.answering import Answering
from proxy.session.console import CommandPortal, Console
from proxy.session.consulting import Consultant
from proxy.session.query_string import QueryString, may_show_a_setting_later
from proxy.session.triage import READING_WORDS, Lane, Shapes, Triage
from rewriter.refusal import Reason

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]

_FETCHING_WORDS = (b"fetch", b"move")
_REMEMBERED_WORDS = READING_WORDS | {*_FETCHING_WORDS, b"set", b"reset", b"discard"}  # The last may change the mode.
_MAX_WAITING, _MAX_WAITING_BYTES = 1_000, 1 << 20


class _Incomplete(Exception):
    """What to do with a message depends on one that has not arrived."""


class Session:
    def __init__(self, relay: Relay, worker: WorkerLink, shapes: Shapes, user: str, *, cached_database: bool) -> None:
        self.relay, self.routes, self.statements = relay, Routes(), Statements()
        self.triage = Triage(shapes, relay, user, cached_database=cached_database)
        self._consultant = Consultant(relay, worker)
        self._answering = Answering(relay, self._consultant, self.triage, self.routes)
        self._portals = self._answering.portals
        self._console = Console(relay, self._consultant, self.routes, cached_database=cached_database)
        self._splitter = Splitter(bulk=b"d")
        self._inbox: deque[Piece] = deque()
        self._is_full = False
        self._task: asyncio.Task[None] | None = None
        self._bound_timing: Watcher | None = None  # For the Execute of the latest Bind, which was relayed.

    @property
    def is_idle(self) -> bool:
        return not (self._task or self._inbox or self.relay.in_transaction) and self.relay.pipeline.between_statements

    @property
    def is_quiet(self) -> bool:
        """Whether nothing is under way, and nothing is held that one more statement could affect."""
        relay, pipeline = self.relay, self.relay.pipeline
        is_busy = self._task or self._inbox or self._answering.block.is_open or pipeline.lost
        if is_busy or b"" in self._console.portals or not pipeline.between_statements:
            return False
        return self._splitter.is_empty and relay.is_between_messages and self._portals.are_all_closed()

    def receive(self, chunk: bytes) -> None:
        self._inbox += self._splitter.feed(chunk)
        self._pump()

    def close(self) -> None:
        self.relay.close()
        self._consultant.close()
        if self._task:
            self._task.cancel()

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
        if (is_full := self._task is not None and self._is_inbox_full()) != self._is_full:
            self._is_full = is_full
            self.relay.client.hold("inbox is full", is_full)

    def _is_inbox_full(self) -> bool:
        return len(self._inbox) > _MAX_WAITING or sum(len(piece.data) for piece in self._inbox) > _MAX_WAITING_BYTES

    def _resume(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            return
        if error := task.exception():  # The connection is in an unknown state.
            if not isinstance(error, ConnectionError):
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
            case b"D" if self._portals.by_name:
                self.relay.forward(piece.data, self._describer(piece.body[:1], piece.body[1:-1]))
                return None
            case b"C" if piece.body[:1] == STATEMENT:
                self.statements.forget(piece.body[1:-1])
            case b"C":
                self._forget_portal(piece.body[1:-1])
            case b"H" if piece.body:  # The server fails it, with no reply that says so, and skips to the next Sync.
                self.relay.pipeline.lost = True
            case b"S" if self._answering.block.is_open:
                self._answering.block.close()
        self.relay.forward(piece.data, continued=piece.tag == CONTINUED)
        return None

    def _on_query(self, piece: Piece) -> Work | None:
        self.statements.forget(b"")
        self._console.portals.pop(b"", None)
        sql = piece.data[5:-1]
        if not self._can_intervene(piece) or piece.data.find(0, 5) != len(piece.data) - 1:
            self.triage.watch(sql)
            self._relay_query(piece, self.triage.shapes.by_reason[Reason.UNSUPPORTED_SQL], timed=False)
            return None
        if first_word(sql) in COMMAND_WORDS and opens_command(sql):
            return self._query(piece, is_command=True)
        self.triage.watch(sql)
        if (lane := self.triage.lane(sql, True)) and not may_show_a_setting_later(sql):
            self._relay_query(piece, lane)
            return None
        return self._query(piece, is_command=False)

    async def _query(self, piece: Piece, *, is_command: bool) -> None:
        await self.relay.begin_statement(waits=is_command or not self.relay.pipeline.will_be_between_statements())
        sql = piece.body[:-1]
        if is_command:
            if await self._console.query(sql):
                return
            self.triage.watch(sql)
        string = QueryString(self.relay, self.triage, self._answering, self._console, self.routes)
        try:
            parts = await string.parts(sql)
        except PgError as error:
            await self.relay.fail(error)
            self.relay.end_query()
            return
        if parts:
            await string.run(parts)
        elif not (lane := self.triage.lane(sql, True)) and first_word(sql) in READING_WORDS:
            await self._answering.query(piece)
        else:
            self._relay_query(piece, lane or self.triage.shapes.by_reason[Reason.NOT_A_SELECT])

    def _relay_query(self, piece: Piece, lane: Lane, *, timed: bool = True) -> None:
        sql, fetched = piece.data[5:-1], None
        if self._portals.by_name:
            fetched = self._portals.fetched_by(sql)
            self._portals.forget(b"")
            self._portals.forget_replaced(sql)
        self.routes.last, watcher = fetched or (lane.route, self._timing(sql, lane) if timed else None)
        self.relay.forward(piece.data, watcher)

    def _on_parse(self, piece: Piece) -> None:
        self.statements.forget(piece.body.partition(b"\0")[0])
        if not self._can_intervene(piece):
            self.relay.forward(piece.data)
            return
        parse = Parse.decode(piece.body)
        prepared = Prepared(parse, first_word(parse.sql))
        message = piece.data
        if prepared.word in COMMAND_WORDS and (command := lone_command(self._console.in_utf8(parse.sql))):
            prepared.command = command
            message = Parse(parse.name, stand_in(command.verb), parse.types).encode()
        if prepared.command or (prepared.word in _REMEMBERED_WORDS and len(parse.sql) <= MAX_SQL_BYTES):
            self.statements.remember(prepared)
        elif self._portals.by_name:
            self._portals.forget_replaced(parse.sql)
        prepared.watcher = partial(self._on_parse_reply, prepared)
        self.relay.forward(message, prepared.watcher)

    def _on_parse_reply(self, prepared: Prepared, reply: Piece) -> None:
        if reply.tag == b"1":  # A SET earlier in the same pipeline is not reported until its end.
            prepared.watcher = None
            prepared.settings_version = -1 if self.relay.pipeline.executed else self.relay.settings_version
            prepared.parsed_after = self.relay.pipeline.executions

    def _describer(self, kind: bytes, name: bytes) -> Watcher | None:
        if kind == PORTAL:
            return self._portals.describer(name)
        prepared = self.statements.get(name)
        fetched = prepared and prepared.word in _FETCHING_WORDS and self._portals.fetched_by(prepared.parse.sql)
        return fetched[1] if fetched else None

    def _on_bind(self, piece: Piece) -> Work | None:
        portal, name = _first_strings(piece)
        self._forget_portal(portal)
        prepared = self.statements.get(name) if self._can_intervene(piece) else None
        sql, word = (prepared.parse.sql, prepared.word) if prepared else (b"", b"")
        if prepared and prepared.command:
            self._console.portals[portal] = CommandPortal(prepared, Bind.decode(piece.body).result_formats)
            self.routes.bound, self._bound_timing = postgres_route(Reason.NOT_A_SELECT), None
            self.relay.forward(piece.data)
            return None
        self.triage.watch(sql + piece.data)
        if not (lane := self.triage.lane(sql, False)):
            assert prepared
            bind = Bind.decode(piece.body)
            return self._answering.portal(
                prepared, bind, [piece, *self._take_execution(portal)], self._only_reads, self._take_sync
            )
        if word in _FETCHING_WORDS:
            self._portals.bind_fetch(portal, sql)
        elif word in WRAPPING_WORDS:
            self._portals.forget_replaced(sql)
        self.routes.bound, self._bound_timing = lane.route, self._timing(sql, lane)
        self.relay.forward(piece.data)
        return None

    def _take_execution(self, portal: bytes) -> list[Piece]:
        """Take the Describe and the Execute of the portal, as far as they come right after its Bind."""
        for count, piece in enumerate(self._inbox):
            is_execute = piece.tag == b"E" and Execute.decode(piece.body).portal == portal
            if is_execute or count or piece.data != describe(PORTAL, portal):
                return [self._inbox.popleft() for _ in range(count + is_execute)]
        raise _Incomplete

    def _take_sync(self) -> bool:
        """Take the next message, if it is here and is a Sync."""
        if is_next := bool(self._inbox) and self._inbox[0].data == SYNC:
            self._inbox.popleft()
        return is_next

    def _only_reads(self) -> bool:
        """Whether the next Sync is here, and nothing before it could begin or end a transaction block."""
        parsed, bound = set(), set()
        for piece in self._inbox:
            name, rest = _first_strings(piece)
            if not piece.whole or piece.tag not in (b"P", b"B", b"D", b"E", b"C", b"H"):
                return piece.tag == b"S"
            if piece.tag == b"P":
                if first_word(rest) not in SELECT_WORDS:
                    return False
                parsed.add(name)
            elif piece.tag == b"B":
                known = self.statements.get(rest)
                if rest not in parsed and not (known and known.word in SELECT_WORDS and known.parsed_after is not None):
                    return False
                bound.add(name)
            elif piece.tag == b"E" and name not in bound:
                return False
        return False

    def _on_execute(self, piece: Piece) -> Work | None:
        portal = piece.body.partition(b"\0")[0]
        if portal in self._console.portals and self._can_intervene(piece):
            return self._console.execute(Execute.decode(piece.body))
        self.routes.last = self._portals.route(portal) or self.routes.bound
        watcher, self._bound_timing = self._bound_timing, None
        self.relay.forward(piece.data, watcher)
        return None

    def _timing(self, sql: bytes, lane: Lane) -> Watcher | None:
        return None if lane.reason is Reason.NOT_A_SELECT else Timing(partial(self.triage.timed, lane, sql))

    def _forget_portal(self, portal: bytes) -> None:
        self._console.portals.pop(portal, None)
        self._portals.forget(portal)

    def _can_intervene(self, piece: Piece) -> bool:
        return piece.whole and not self.relay.pipeline.lost


def _first_strings(piece: Piece) -> tuple[bytes, bytes]:
    first, second, *_ = (*piece.body.split(b"\0", 2), b"")
    return first, second
