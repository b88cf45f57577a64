"""An endpoint before its session begins, when it is read a message at a time by a coroutine."""

import asyncio
import ssl
from collections.abc import Callable
from typing import TypeVar

from pgwire.tls import Tls
from proxy.transport.endpoint import Endpoint

T = TypeVar("T")

_UNREAD_BYTES = 1 << 14


class Channel:
    """An endpoint with a buffer of what it has received. Nothing leaves `buffer` unless it is asked for."""

    def __init__(self) -> None:
        self.endpoint = Endpoint(self._on_data, self._on_close)
        self.buffer = bytearray()
        self.is_closed = False
        self.on_close: Callable[[], None] = lambda: None
        self._changed = asyncio.Event()

    async def until(self, find: Callable[[bytearray], T | None]) -> T:
        """Wait for `find` to return something true. It must bound the buffer. Raises OSError if the input ends."""
        while not (found := find(self.buffer)):
            if self.is_closed:
                failure = self.endpoint.failure
                raise failure if isinstance(failure, OSError) else ConnectionResetError("the connection was closed")
            self.endpoint.hold("unread", False)
            self._changed.clear()
            await self._changed.wait()
        return found

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> Tls:
        """Do the TLS handshake. Whatever is in the buffer is taken for it, so no plaintext outlives this call."""
        tls, received = Tls(context, server_name), bytes(self.buffer)
        self.buffer.clear()
        if not self.is_closed:
            self.endpoint.start_tls(tls, received)
        await self.until(lambda _: tls.is_established)
        return tls

    def hand_over(self, on_data: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        """Give the endpoint to these callbacks, which get everything, beginning with what has already happened."""
        self.endpoint.on_close = on_close
        self.endpoint.deliver_to(on_data)
        self.endpoint.hold("unread", False)
        unread, self.buffer = bytes(self.buffer), bytearray()
        if unread:
            on_data(unread)
        if self.is_closed:
            on_close()

    def _on_data(self, data: bytes) -> None:
        self.buffer += data
        self.endpoint.hold("unread", len(self.buffer) > _UNREAD_BYTES)
        self._changed.set()

    def _on_close(self) -> None:
        self.is_closed = True
        self._changed.set()
        self.on_close()
