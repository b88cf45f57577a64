"""A relay process: it holds sessions, and does nothing slow."""

import asyncio
import socket
from contextlib import AsyncExitStack, suppress

from proxy.processes.board import Board
from proxy.processes.child import RELAY, WORKER, Order, Parent
from proxy.processes.worker_link import WorkerLink
from proxy.server import Quota, Server
from proxy.session.triage import Shapes
from proxy.traffic import Traffic
from proxy.transport.listeners import BACKLOG
from proxy.transport.login import Logins

_WORKER_SECONDS = 1  # Until the worker has said which tables are cached, every statement would pass through.


async def run_relay(
    logins: Logins,
    database: str,
    sockets: list[socket.socket],
    quota: Quota,
    traffic: Traffic,
    board: Board,
    parent: Parent,
) -> None:
    """Serve the clients that connect to these sockets, until told to stop."""
    worker = WorkerLink(board.worker_pulse)
    server = Server(logins, database, worker, Shapes(worker, traffic), quota)

    async def link_to(kind: str, end: socket.socket) -> None:
        if kind == WORKER:
            await worker.connect(end)
        elif kind == RELAY:
            await server.link_to_relay(end)
        else:
            end.close()

    async def drain() -> None:
        await parent.orders[Order.DRAIN].wait()
        await server.drain()
        board.is_drained[quota.relay] = True

    parent.listen(link_to)
    with suppress(TimeoutError):
        await asyncio.wait_for(worker.is_up.wait(), _WORKER_SECONDS)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(server.disconnect_all)
        for each in sockets:
            listener = await asyncio.get_running_loop().create_server(server.accept, sock=each, backlog=BACKLOG)
            stack.callback(listener.close)
        stack.callback(asyncio.create_task(drain()).cancel)
        parent.say_ready()
        await parent.orders[Order.STOP].wait()
        for each in sockets:  # The other processes have copies, so closing would leave new clients waiting.
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
