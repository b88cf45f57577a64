"""Cache commands in the two protocols.

In the extended one, PostgreSQL is given a stand-in to parse, bind and describe, so that names, errors and
lifetimes are its own. Only the Execute is answered here.
"""

from contextlib import suppress
from dataclasses import dataclass

from accelerator.interface import postgres_route
from pgwire.backend import row_description
from pgwire.batch import Batch
from pgwire.errors import PgError
from pgwire.framing import Piece
from pgwire.frontend import Execute
from proxy.command_syntax import Command, Verb, parse_commands
from proxy.commands.run import CommandRunner
from proxy.commands.tables import Result, fields_of
from proxy.relay.relay import Relay
from proxy.relay.statements import Prepared, Routes
from rewriter.refusal import Reason


@dataclass(slots=True)
class CommandPortal:
    prepared: Prepared
    formats: tuple[int, ...]
    result: Result | None = None


class Console:
    def __init__(self, relay: Relay, runner: CommandRunner, routes: Routes) -> None:
        self._relay, self._runner, self._routes = relay, runner, routes
        self.portals: dict[bytes, CommandPortal] = {}

    async def query(self, query: Piece, commands: list[Command]) -> None:
        if not await self._takes_its_turn():
            self._relay.forward(query.data)
            return
        for command in commands:
            if not await self.answer(command):
                break
        self._relay.end_query()

    async def answer(self, command: Command) -> bool:
        """Run a command as one statement of a simple query. Returns False if it failed."""
        if result := await self._run(command):
            description = row_description(fields) if (fields := fields_of(command.verb)) else b""
            self._relay.client.write(description + result.take(0, (), self._relay.codec))
        return result is not None

    def commands_in(self, sql: bytes, *, only_one: bool = False) -> list[Command]:
        with suppress(UnicodeError):  # The parser words that complaint.
            sql = sql.decode(self._relay.codec).encode()
        return parse_commands(sql, only_one=only_one)

    async def execute(self, execute: Execute) -> None:
        portal = self.portals[execute.portal]
        if not await self._takes_its_turn() or portal.prepared.settings_version is None:
            self._relay.forward(execute.encode())
            return
        if portal.result is None and portal.prepared.command:
            portal.result = await self._run(portal.prepared.command, execute)
        if portal.result:
            self._relay.client.write(portal.result.take(execute.max_rows, portal.formats, self._relay.codec))

    async def _takes_its_turn(self) -> bool:
        await self._relay.begin_statement()
        return not (self._relay.pipeline.skipping or self._relay.pipeline.lost)

    async def _run(self, command: Command, stand_in: Execute | None = None) -> Result | None:
        """Run a command. Returns None if it failed, and the client has been told."""
        last_route = self._routes.last
        if command.verb is not Verb.SHOW_ROUTE:
            self._routes.last = postgres_route(Reason.CACHE_COMMAND)
        try:
            if stand_in:  # PostgreSQL says whether the portal still exists and may run.
                batch = Batch()
                batch.add(stand_in.encode())
                await self._relay.exchange(batch)
                if batch.error:
                    raise batch.error
            return await self._runner.run(command, last_route)
        except PgError as error:
            await self._relay.fail(error)
            return None
