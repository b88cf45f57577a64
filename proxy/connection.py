"""One client, from its first byte to its last. PostgreSQL conducts the login; it is only relayed."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from pgwire.errors import PgError, SqlState
from pgwire.framing import ProtocolError
from pgwire.frontend import CANCEL_REQUEST, GSS_REQUEST, SSL_REQUEST, Startup
from proxy.endpoint import Endpoint
from proxy.relay import Relay
from proxy.session import Session

if TYPE_CHECKING:
    from proxy.server import Server

log = logging.getLogger(__name__)

_STARTUP_SECONDS = 60


class Connection:
    def __init__(self, proxy: "Server") -> None:
        self.client = Endpoint(self._on_startup_data, self.close)
        self.session: Session | None = None
        self._proxy = proxy
        self._server: Endpoint | None = None
        self._buffer = bytearray()
        self._opening: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(_STARTUP_SECONDS, self.close)

    def close(self, error: PgError | None = None) -> None:
        if self not in self._proxy.connections:
            return
        self._proxy.connections.remove(self)
        self._timer.cancel()
        if error:
            error.severity = "FATAL"
            self.client.write(error.encode())
        if self._opening:
            self._opening.cancel()
        if self.session:
            self.session.close()
        for endpoint in filter(None, (self.client, self._server)):
            endpoint.close()

    def _on_startup_data(self, chunk: bytes) -> None:
        self._buffer += chunk
        try:
            while not self._opening and (packet := Startup.take(self._buffer)):
                if packet.code in (SSL_REQUEST, GSS_REQUEST):
                    self.client.write(b"N")
                else:
                    self.client.hold("connecting", True)
                    self._opening = asyncio.create_task(self._open(packet))
        except ProtocolError as error:
            self.close(PgError(SqlState.PROTOCOL_VIOLATION, str(error)))

    async def _open(self, packet: Startup) -> None:
        if packet.code == CANCEL_REQUEST:  # The keys are PostgreSQL's own, so it gets the request too.
            self._proxy.cancel(packet.body)
        server = Endpoint(lambda _: None, self.close)
        try:
            await self._proxy.connect_upstream(server)
        except OSError as error:
            log.warning("could not connect to PostgreSQL: %s", error)
            detail = error.strerror or "The connection timed out."
            self.close(PgError(SqlState.CONNECTION_FAILURE, "pgwide could not connect to PostgreSQL", detail=detail))
            return
        self._server = server
        server.write(packet.encode())
        if packet.code == CANCEL_REQUEST:
            return
        self._timer.cancel()  # From here PostgreSQL's authentication_timeout applies.
        parameters, accelerator = packet.parameters, self._proxy.accelerator
        database = parameters.get(b"database") or parameters.get(b"user")
        cached = database == accelerator.store.upstream.database.encode() and b"replication" not in parameters
        relay = Relay(self.client, server)
        self.session = Session(relay, accelerator, cached_database=cached)
        self.client.peer, server.peer = server, self.client
        self.client.on_data, server.on_data = (
            self._guarded(self.session.receive),
            self._guarded(relay.receive),
        )
        self.client.hold("connecting", False)
        self.client.on_data(bytes(self._buffer))

    def _guarded(self, receive: Callable[[bytes], None]) -> Callable[[bytes], None]:
        def guarded(chunk: bytes) -> None:
            try:
                receive(chunk)
            except ProtocolError as error:
                self.close(PgError(SqlState.PROTOCOL_VIOLATION, str(error)))

        return guarded
