"""One socket of a session, with back-pressure: it is not read while its peer cannot be written."""

import asyncio
from collections.abc import Callable
from typing import cast


class Endpoint(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_data: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self.on_data, self.on_close = on_data, on_close
        self.peer: Endpoint | None = None
        self._holds: set[str] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.on_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_close()

    def pause_writing(self) -> None:
        if self.peer:
            self.peer.hold("peer is full", True)

    def resume_writing(self) -> None:
        if self.peer:
            self.peer.hold("peer is full", False)

    def hold(self, reason: str, held: bool) -> None:
        """Reading stops for as long as there is any reason for it to."""
        was_held = bool(self._holds)
        (self._holds.add if held else self._holds.discard)(reason)
        if was_held != bool(self._holds) and not self.transport.is_closing():
            (self.transport.resume_reading if was_held else self.transport.pause_reading)()

    def write(self, data: bytes) -> None:
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def close(self) -> None:
        """What has been written is still delivered."""
        self.transport.close()
