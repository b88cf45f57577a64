"""`pgwide serve`: what the supervisor opens, which processes it starts, and how it stops them.

Each child is a fork, and imports what only it needs. So a relay has no parser and no engine, and no fault in one of
those can end a session.
"""

import logging
import os
import resource
import socket
from contextlib import ExitStack, closing, suppress
from functools import partial

from catalog.definitions import DataDirectory
from proxy.config.settings import Address, Settings, StartupError
from proxy.processes.board import Board
from proxy.processes.child import RELAY, STATUS_PAGE, WORKER, Parent
from proxy.processes.supervisor import Supervisor
from proxy.relay_process import run_relay
from proxy.server import SPARE_CONNECTIONS, Quota
from proxy.traffic import Traffic
from proxy.transport.endpoint import is_loopback
from proxy.transport.listeners import listening_sockets, reason_of
from proxy.transport.login import Logins

log = logging.getLogger(__name__)

_OWN_FILES = 200


def serve(settings: Settings) -> None:
    """Run until SIGINT or SIGTERM. Raises StartupError or DataDirectoryError if it cannot begin."""
    os.umask(0o077)  # The data directory holds users' rows.
    logins, max_connections = Logins(settings), _make_room_for(settings.max_connections)
    board, traffic = Board(settings.relays), [Traffic() for _ in range(settings.relays)]
    with ExitStack() as stack:
        directory = stack.enter_context(closing(DataDirectory(settings.data_dir)))
        is_private = directory.make_private()
        listeners = _listeners(settings, stack)
        supervisor = stack.enter_context(Supervisor(board))
        database = supervisor.start(WORKER, partial(_work, settings, directory))
        if supervisor.is_stopping:
            log.info("stopping")
            return
        if settings.http:
            supervisor.start(STATUS_PAGE, partial(_show_status, settings, database, board, traffic))
        for number, sockets in enumerate(listeners):
            quota = Quota(board, number, max_connections)
            job = partial(run_relay, logins, database, sockets, quota, traffic[number], board)
            supervisor.start(RELAY, job, on_end=partial(quota.set_used, 0))
        if not supervisor.is_stopping:
            address = Address(*listeners[0][0].getsockname()[:2])
            supervisor.announce()
            log.info('listening on %s for database "%s" at %s', address, database, settings.upstream_address)
            _warn_of_risks(settings, address, max_connections, is_private)
            supervisor.serve()
        if not supervisor.is_interrupted:
            supervisor.drain(settings.drain_timeout)
        log.info("stopping")


async def _work(settings: Settings, directory: DataDirectory, parent: Parent) -> None:
    from proxy.worker.main import run_worker

    await run_worker(settings, directory, parent)


async def _show_status(settings: Settings, database: str, board: Board, traffic: list[Traffic], parent: Parent) -> None:
    from proxy.status_page.site import run_status_page

    await run_status_page(settings, database, board, traffic, parent)


def _listeners(settings: Settings, stack: ExitStack) -> list[list[socket.socket]]:
    """Each relay's sockets. The supervisor keeps them open, so clients wait for a new relay and are not refused."""
    try:
        return listening_sockets(settings.listen, settings.relays, stack)
    except OSError as error:
        raise StartupError(f"cannot listen on {settings.listen}: {reason_of(error)}") from error


def _make_room_for(connections: int) -> int:
    """Raise the limit on open files, and return how many connections fit. Each takes two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * (connections + SPARE_CONNECTIONS) + _OWN_FILES
    for wanted in (hard, needed):  # Some systems report a hard limit that they do not grant.
        if wanted > soft >= 0:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
    return connections if not 0 <= soft < needed else max(1, (soft - _OWN_FILES) // 2 - SPARE_CONNECTIONS)


def _warn_of_risks(settings: Settings, address: Address, max_connections: int, is_private: bool) -> None:
    if not is_loopback(address.host) and not settings.tls_cert:
        log.warning("clients' connections are not encrypted: pass --tls-cert and --tls-key")
    if not is_loopback(address.host) and settings.allow_trust:
        log.warning("--allow-trust: a trust rule for this host admits anyone who can reach %s", address)
    if max_connections < settings.max_connections:
        log.warning("the limit on open files leaves room for %d connections: raise ulimit -n", max_connections)
    if not is_private:
        log.warning('other accounts can use data directory "%s": give pgwide one of its own', settings.data_dir)
