"""Cache commands in the two protocols. The relay shows pgwide's own settings, and the worker runs the rest.

In the extended protocol, PostgreSQL is given a stand-in to parse, bind and describe, so that names, errors and
lifetimes are its own. Only the Execute is answered here.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from accelerator.interface import postgres_route, read_mode, read_staleness
from pgwire.backend import row_description
from pgwire.batch import Batch
from pgwire.errors import PgError, SqlState
from pgwire.frontend import Execute
from proxy.commands.tables import Result, fields_of
from proxy.commands.verbs import Command, Verb, shown_setting, shows_a_setting_first
from proxy.processes.link import Unanswered
from proxy.processes.messages import ParseCommands, RunCommand
from proxy.relay.relay import Relay
from proxy.relay.statements import Prepared, Routes
from proxy.session.consulting import FORCED_PATIENCE_SECONDS, Consultant
from proxy.session.own_settings import read_setting
from rewriter.refusal import Reason

_WORKER_SECONDS = 30  # A command waits this long for a worker to start. The supervisor ends one that hangs sooner.


@dataclass(slots=True)
class CommandPortal:
    prepared: Prepared
    formats: tuple[int, ...]
    result: Result | None = None


class Console:
    def __init__(self, relay: Relay, consultant: Consultant, routes: Routes, *, cached_database: bool) -> None:
        self._relay, self._consultant, self._routes, self._cached_database = relay, consultant, routes, cached_database
        self.portals: dict[bytes, CommandPortal] = {}

    async def query(self, sql: bytes) -> bool:
        """Answer a simple query whose turn has come. False if it is not one of cache commands after all."""
        if not self._can_answer():
            return False
        sql = self.in_utf8(sql)
        try:
            verbs = await self._verbs_in(sql)
        except PgError as error:
            await self._relay.fail(error)
        else:
            if not verbs:
                return False
            for place, verb in enumerate(verbs):
                if not await self.answer(Command(verb, sql, place)):
                    break
        self._relay.end_query()
        return True

    async def answer(self, command: Command) -> bool:
        """Run a command as one statement of a simple query. Returns False if it failed."""
        if result := await self._run(command):
            description = row_description(fields) if (fields := fields_of(command.verb)) else b""
            self._relay.client.write(description + result.take(0, (), self._relay.codec))
        return result is not None

    def in_utf8(self, sql: bytes) -> bytes:
        with suppress(UnicodeError):  # The parser words that complaint.
            return sql.decode(self._relay.codec).encode()
        return sql

    async def execute(self, execute: Execute) -> None:
        portal = self.portals[execute.portal]
        await self._relay.begin_statement()
        if not self._can_answer() or portal.prepared.settings_version is None:
            self._relay.forward(execute.encode())
            return
        if portal.result is None and portal.prepared.command:
            portal.result = await self._run(portal.prepared.command, execute)
        if portal.result:
            self._relay.client.write(portal.result.take(execute.max_rows, portal.formats, self._relay.codec))

    def _can_answer(self) -> bool:
        return not (self._relay.pipeline.skipping or self._relay.pipeline.lost)

    async def _verbs_in(self, sql: bytes) -> list[Verb]:
        if verb := shown_setting(sql):
            return [verb]
        is_optional = shows_a_setting_first(sql)  # PostgreSQL can make something of such a text.
        for _ in range(2):
            with suppress(Unanswered):
                await self._consultant.wait_for_worker(FORCED_PATIENCE_SECONDS if is_optional else _WORKER_SECONDS)
                verbs: list[Verb] = await self._consultant.ask(ParseCommands(sql), _WORKER_SECONDS)
                return verbs
            if is_optional:
                return []
        raise _no_worker()

    async def _run(self, command: Command, stand_in: Execute | None = None) -> Result | None:
        """Run a command. Returns None if it failed, and the client has been told."""
        if command.verb is not Verb.SHOW_ROUTE:
            self._routes.last = postgres_route(Reason.CACHE_COMMAND)
        try:
            if stand_in:  # PostgreSQL says whether the portal still exists and may run.
                batch = Batch()
                batch.add(stand_in.encode())
                await self._relay.exchange(batch)
                if batch.error:
                    raise batch.error
            return await self._show(command.verb) or await self._run_in_worker(command)
        except PgError as error:
            await self._relay.fail(error)
            return None

    async def _show(self, verb: Verb) -> Result | None:
        complaint = None
        if verb is Verb.SHOW_ROUTE:
            value = self._routes.last
        elif verb is Verb.SHOW_MODE:
            value, complaint = read_mode(await read_setting(self._relay, b"pgwide.mode", may_take_snapshot=False))
        elif verb is Verb.SHOW_STALENESS:
            setting = await read_setting(self._relay, b"pgwide.max_staleness", may_take_snapshot=False)
            seconds, complaint = read_staleness(setting)
            value = setting if seconds else "0"
        else:
            return None
        if complaint:
            self._relay.tell(complaint)
        return Result("SHOW", [(value,)])

    async def _run_in_worker(self, command: Command) -> Result:
        """Have the worker run a command, or the next worker if that one ends. A second may end of the same cause."""
        relay = self._relay
        request = RunCommand(command.sql, command.place, relay.codec, relay.reads_sql_as_we_do, self._cached_database)
        for is_repeated in (False, True):
            try:
                await self._consultant.wait_for_worker(_WORKER_SECONDS)
            except Unanswered:
                break
            with suppress(Unanswered):
                result, _ = await self._consultant.consult(request._replace(is_repeated=is_repeated), _WORKER_SECONDS)
                return cast(Result, result)
        raise _no_worker()


def _no_worker() -> PgError:
    return PgError(
        SqlState.OBJECT_NOT_IN_PREREQUISITE_STATE,
        "pgwide's worker could not run this command",
        detail="It has ended, or has not started again yet. Other statements go to PostgreSQL meanwhile.",
        hint="The proxy's log says why.",
    )
