"""The sockets on which clients connect. Each relay has its own on one port, and Linux spreads clients among them."""

import os
import socket
from contextlib import ExitStack

from proxy.config.settings import Address

BACKLOG = 1_024


def listening_sockets(address: Address, relays: int, stack: ExitStack) -> list[list[socket.socket]]:
    """For each relay, a socket on each of the host's addresses. Raises OSError."""
    sockets: list[list[socket.socket]] = [[] for _ in range(relays)]
    port = address.port
    for family, kind, protocol, _, found in dict.fromkeys(socket.getaddrinfo(*address, type=socket.SOCK_STREAM)):
        for number, own in enumerate(sockets):
            own.append(listener := stack.enter_context(socket.socket(family, kind, protocol)))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            if family == socket.AF_INET6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
            # The first binds as sole owner, and so fails if another pgwide has the port. Then it lets the others in.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, number > 0)
            listener.bind((found[0], port, *found[2:]))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, relays > 1)
            listener.listen(BACKLOG)  # At once: the port is not taken until then.
            port = listener.getsockname()[1]
    return sockets


def reason_of(error: OSError) -> str:
    """Why an address could not be bound, without the address."""
    return str(error.strerror) if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
