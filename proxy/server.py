"""The running proxy: what it opens, in which order, and how it stops."""

import asyncio
import gc
import hmac
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing

from accelerator.accelerator import Accelerator
from catalog.definitions import DataDirectory
from pgwire.errors import PgError, SqlState
from proxy.connection import Connection
from proxy.endpoint import Endpoint
from proxy.settings import Address, Settings, StartupError
from store.engine import Engine
from store.replication.options import Options
from store.store import Store
from store.upstream import Upstream

log = logging.getLogger(__name__)

_STOP_SECONDS = 3

_CONNECT_SECONDS = 10


class Server:
    def __init__(self, upstream_address: Address, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.connections: set[Connection] = set()
        self._upstream_address = upstream_address

    def accept(self) -> Endpoint:
        connection = Connection(self)
        self.connections.add(connection)
        return connection.client

    async def connect_upstream(self, endpoint: Endpoint) -> None:
        loop, (host, port) = asyncio.get_running_loop(), self._upstream_address
        async with asyncio.timeout(_CONNECT_SECONDS):
            if host.startswith("/"):
                await loop.create_unix_connection(lambda: endpoint, f"{host}/.s.PGSQL.{port}")
            else:
                await loop.create_connection(lambda: endpoint, host, port)

    def cancel(self, key: bytes) -> None:
        for relay in (connection.session.relay for connection in self.connections if connection.session):
            if relay.cancel_key and hmac.compare_digest(relay.cancel_key, key):
                relay.cancel()

    def disconnect_all(self) -> None:
        for connection in list(self.connections):
            connection.close(PgError(SqlState.ADMIN_SHUTDOWN, "terminating connection because pgwide is stopping"))


async def serve(settings: Settings) -> None:
    """Run until SIGINT or SIGTERM. Raises StartupError or DataDirectoryError if it cannot begin."""
    loop = asyncio.get_running_loop()
    _tune_interpreter()
    os.umask(0o077)  # The data directory holds users' rows.
    async with AsyncExitStack() as stack:
        directory = DataDirectory(settings.data_dir)
        stack.callback(directory.close)
        definitions = directory.load()

        upstream = await stack.enter_async_context(opened_upstream(settings))
        engine = Engine(directory.path, settings.engine_memory)
        stack.callback(engine.close)
        options = Options(directory.instance(), settings.slot, settings.max_slot_lag, settings.publication or None)
        store = Store(directory, upstream, engine, options)
        stack.push_async_callback(_stop_other_tasks)
        stack.push_async_callback(store.close)
        stack.push_async_callback(_stop_other_tasks)
        server = Server(settings.upstream_address, Accelerator(store))
        stack.callback(server.disconnect_all)
        try:
            listener = await loop.create_server(server.accept, *settings.listen, backlog=1024)
        except OSError as error:
            reason = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
            raise StartupError(f"cannot listen on {settings.listen}: {reason}") from error
        stack.callback(listener.close)
        store.start(definitions)

        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stopping.set)
        address = Address(*listener.sockets[0].getsockname()[:2])
        log.info('listening on %s for database "%s" at %s', address, upstream.database, settings.upstream_address)
        if not ipaddress.ip_address(address.host).is_loopback:
            log.warning("clients reach PostgreSQL from this host, without TLS: pg_hba.conf must not trust it")
        await stopping.wait()
        log.info("stopping")


@asynccontextmanager
async def opened_upstream(settings: Settings) -> AsyncIterator[Upstream]:
    with closing(Upstream(settings.upstream.get_secret_value())) as upstream:
        try:
            await upstream.open()
        except (PgError, ValueError) as error:
            raise StartupError(f"cannot use PostgreSQL at {settings.upstream_address}: {error}") from error
        yield upstream


def _tune_interpreter() -> None:
    sys.setswitchinterval(0.0005)  # How long a thread that decodes changes may keep the clients waiting.
    gc.freeze()
    gc.set_threshold(50_000)  # Rows are tuples without cycles. Searching them for some was a quarter of a merge.


async def _stop_other_tasks() -> None:
    """Sessions and builds must let go of the engine before it closes."""
    cancelled, is_overdue = {task for task in asyncio.all_tasks() if task.cancelling()}, False
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            if task not in cancelled or is_overdue:  # A library can swallow a cancel that meets a timeout or an error.
                task.cancel()
        cancelled = tasks
        is_overdue = bool((await asyncio.wait(tasks, timeout=_STOP_SECONDS))[1])
