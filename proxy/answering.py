"""Giving a select to the accelerator, and its outcome to the client in the protocol that it used."""

from functools import partial

from accelerator.accelerator import Accelerator, Answer, PassThrough, postgres_route
from accelerator.probe import Request
from pgwire.backend import FAILED
from pgwire.batch import Reply
from pgwire.errors import PgError
from pgwire.framing import Piece, frame
from pgwire.frontend import SYNC, Bind, Execute
from proxy.relay import Relay, Watcher, timing
from proxy.statements import Prepared, Routes
from rewriter.refusal import Reason


class Answering:
    def __init__(self, relay: Relay, accelerator: Accelerator, routes: Routes) -> None:
        self._relay, self._accelerator, self._routes = relay, accelerator, routes
        self.portals: dict[bytes, bytes] = {}  # That hold a finishing query, with the original's RowDescription.
        self._portal_epoch = 0  # In which those were bound.

    async def query(self, query: Piece) -> None:
        outcome = await self._accelerate(Request(query.body[:-1]))
        if isinstance(outcome, PassThrough):
            self._relay.forward(query.data, timing(outcome.on_answered))
        else:
            self._relay.end_query(outcome.description + outcome.rows if isinstance(outcome, Answer) else b"")

    async def portal(self, prepared: Prepared, bind: Bind, pieces: list[Piece]) -> None:
        """`pieces` are the Bind, perhaps a Describe, and the Execute."""
        relay, parse, max_rows = self._relay, prepared.parse, Execute.decode(pieces[-1].body).max_rows
        outcome = await self._accelerate(Request(parse.sql, bind, parse.types, parse.name, max_rows), prepared)
        if isinstance(outcome, PassThrough):
            self._routes.bound = self._routes.last
            for piece in pieces:
                relay.forward(piece.data, timing(outcome.on_answered) if piece is pieces[-1] else None)
        elif isinstance(outcome, Answer):
            described = len(pieces) == 3
            relay.client.write(frame(b"2") + outcome.description * described + outcome.rows)
            if self._portal_epoch != relay.pipeline.portal_epoch:
                self._portal_epoch, self.portals = relay.pipeline.portal_epoch, {}
            self.portals[bind.portal] = outcome.description

    def describer(self, portal: bytes) -> Watcher | None:
        """What to do to the reply to a later Describe, so that it is the original's."""
        return partial(self._describe_as, self.portals[portal], self._portal_epoch) if portal in self.portals else None

    def _describe_as(self, original: bytes, epoch: int, reply: Piece) -> bytes | None:
        return original if reply.tag == b"T" and epoch == self._relay.pipeline.portal_epoch else None

    async def _accelerate(self, request: Request, prepared: Prepared | None = None) -> Answer | PassThrough | PgError:
        """An error has already been sent."""
        await self._relay.begin_statement()
        if reason := self._obstacle(prepared):
            self._routes.last = postgres_route(reason)
            return PassThrough(reason, partial(self._accelerator.misses.add_relayed, request.sql, reason))
        try:
            outcome = await self._accelerator.answer(self._relay, request)
        except PgError as error:
            self._routes.last = postgres_route(Reason.ERROR)
            await self._relay.fail(error)
            return error
        if isinstance(outcome, PassThrough) and not prepared:  # PostgreSQL 18 takes no simple query in our pipeline.
            self._relay.forward(SYNC, Reply())
        self._routes.last = outcome.route if isinstance(outcome, Answer) else postgres_route(outcome.reason)
        return outcome

    def _obstacle(self, prepared: Prepared | None) -> Reason | None:
        relay, pipeline = self._relay, self._relay.pipeline
        if pipeline.skipping or pipeline.status == FAILED:
            return Reason.ERROR
        if pipeline.lost or not pipeline.between_statements:
            return Reason.PIPELINE
        if not relay.reads_sql_as_we_do:
            return Reason.SESSION_SETTING
        return Reason.PREPARED_STATEMENT if prepared and prepared.settings_version != relay.settings_version else None
