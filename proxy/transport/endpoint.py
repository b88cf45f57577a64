"""One socket of a session, with back-pressure: it is not read while its peer cannot be written."""

import asyncio
import ipaddress
import select
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from pgwire.tls import Tls

_PEER_IS_FULL = "peer is full"
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}  # Names vary by system.
_WATCH_SECONDS = 1
_LINGER_SECONDS = 60


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Endpoint(asyncio.Protocol):
    """A socket on the event loop. `on_data` and `write` deal in plaintext, with TLS or without."""

    transport: asyncio.Transport

    def __init__(self, on_data: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self.on_data, self.on_close = on_data, on_close
        self.peer: Endpoint | None = None
        self.tls: Tls | None = None
        self.failure: Exception | None = None
        self.address: tuple[str, int] | None = None  # The other end's address, over TCP.
        self.is_local = False  # The other end is on this machine.
        self.is_watched = False  # A hang-up closes it even while it is held, and what was not read is lost.
        self._holds: set[str] = set()
        self._is_open = self._is_unwanted = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_private(self) -> bool:
        """Whether what is written stays off the network, or crosses it encrypted."""
        return self.tls is not None or self.is_local

    @property
    def is_flushed(self) -> bool:
        return not self._is_open or not self.transport.get_write_buffer_size()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self._is_open = cast(asyncio.Transport, transport), True
        if self._is_unwanted:
            self.close()
            return
        raw = transport.get_extra_info("socket")
        if raw.family == socket.AF_UNIX:
            self.is_local = True
        elif address := transport.get_extra_info("peername"):
            self.address, self.is_local = address[:2], is_loopback(address[0])
            with suppress(OSError):  # It may be reset already.
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name in _KEEPALIVE.keys() & vars(socket).keys():
                    raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    def start_tls(self, tls: Tls, received: bytes = b"") -> None:
        """Begin the handshake. `on_data` is called, perhaps with no data, when it is complete."""
        self.tls = tls
        self.data_received(received)

    def deliver_to(self, on_data: Callable[[bytes], None]) -> None:
        """Set `on_data` for good. Without TLS the transport then calls it directly, which every statement gains by."""
        self.on_data = on_data
        if self.tls is None and self._is_open:
            self.data_received = on_data  # type: ignore[assignment, method-assign]
            self.transport.set_protocol(self)

    @property
    def unchecked_write(self) -> Callable[[bytes], None]:
        """A faster `write`, which may raise RuntimeError once the socket has been closed."""
        return self.write if self.tls else self.transport.write

    def data_received(self, data: bytes) -> None:
        if (tls := self.tls) is None:
            self.on_data(data)
            return
        was_established = tls.is_established
        try:
            data = tls.decrypt(data)
        except ssl.SSLError as error:
            self.failure = error
            self.close()
            return
        self._send(tls.replies())
        if data or tls.is_established != was_established:
            self.on_data(data)
        if tls.has_ended:
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_open, self.failure = False, self.failure or exc
        self.tls = None  # The collector is slow to reach a closed session, and does not see OpenSSL's memory.
        if self._timer:
            self._timer.cancel()
        self.on_close()

    def pause_writing(self) -> None:
        if self.peer:
            self.peer.hold(_PEER_IS_FULL, True)

    def resume_writing(self) -> None:
        if self.peer:
            self.peer.hold(_PEER_IS_FULL, False)

    def hold(self, reason: str, held: bool) -> None:
        """Add or remove a reason not to read. Reading stops for as long as there is any."""
        was_held = bool(self._holds)
        (self._holds.add if held else self._holds.discard)(reason)
        if was_held != bool(self._holds) and not self.transport.is_closing():
            (self.transport.resume_reading if was_held else self.transport.pause_reading)()
            if held and self.is_watched and not self._timer:
                self._timer = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)

    def write(self, data: bytes) -> None:
        if data and self._is_open and not self.transport.is_closing():
            if self.tls is None:
                self.transport.write(data)
            elif self.tls.is_established:
                self.transport.write(self.tls.encrypt(data))

    def close(self) -> None:
        """Close the socket. What has been written is still delivered, if the other end takes it within a minute."""
        self._is_unwanted = True
        if not self._is_open:
            return
        if self.tls:
            self._send(self.tls.goodbye())
        self.transport.close()
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.transport.abort)

    def _send(self, data: bytes) -> None:
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def _watch(self) -> None:
        """Poll a held socket for a hang-up: unread, it sees neither the end of its input nor a failed keepalive."""
        self._timer = None
        if not self._holds or self.transport.is_closing():
            return
        # What was sent before an orderly close is still owed to a peer that is merely slow. Errors always show.
        events = 0 if self._holds == {_PEER_IS_FULL} else getattr(select, "POLLRDHUP", 0)
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), events)
        if poll.poll(0):
            self.transport.abort()
        else:
            self._timer = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)
