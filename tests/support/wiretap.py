"""A port that leads to a server, and notes the messages that pass on each connection."""

import socket
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import groupby

from tests.support.front_door import GSS_REQUEST, SSL_REQUEST, read_message
from tests.support.wire import frame


@dataclass
class Traffic:
    """Messages as (tag, body). Each is noted before it is passed on."""

    sent: list = field(default_factory=list)
    received: list = field(default_factory=list)
    gate: threading.Lock = field(default_factory=threading.Lock)  # While it is held, no ReadyForQuery passes.

    @property
    def batches(self):
        """How often the proxy has sent statements of its own, and waited for the replies."""
        flushed = groupby(self.sent, lambda message: message[0] == b"H")
        return sum(any(b"pgwide_" in body for _, body in messages) for _, messages in flushed)

    @property
    def errors(self):
        return [body for tag, body in self.received if tag == b"E"]


class Wiretap:
    def __init__(self, server):
        self._port, self._by_pid = server.port, {}
        self._listener = socket.create_server(("127.0.0.1", 0))

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def url(self, database, user):
        return f"postgresql://{user}@127.0.0.1:{self._listener.getsockname()[1]}/{database}"

    def listen_to(self, client):
        """What passes from now on for a client of the proxy."""
        self._by_pid[client.pid] = traffic = Traffic()
        return traffic

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while (packet := _startup_packet(near)) in (SSL_REQUEST, GSS_REQUEST):
                near.sendall(b"N")
            far.sendall(packet)
            pids = []
            threading.Thread(target=self._carry, args=(near, far, pids, "sent"), daemon=True).start()
            self._carry(far, near, pids, "received")

    def _carry(self, source, sink, pids, direction):
        with suppress(OSError):
            while message := read_message(source):
                if direction == "received" and message[0] == b"K":
                    pids.append(int.from_bytes(message[1][:4]))
                if traffic := pids and self._by_pid.get(pids[0]):
                    getattr(traffic, direction).append(message)
                    with traffic.gate if message[0] == b"Z" else nullcontext():
                        pass
                sink.sendall(frame(*message))
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def _startup_packet(client):
    length = client.recv(4, socket.MSG_WAITALL)
    return length + client.recv(max(int.from_bytes(length) - 4, 0), socket.MSG_WAITALL)
