"""A link between two of pgwide's processes: notes, and calls during which both ends may go on talking.

Messages are pickled. That is safe as a link is one end of a socket pair, which has no address for anyone to connect to.
Everything here belongs to the event loop, and messages are handled in the order in which they were sent.
"""

import asyncio
import logging
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable, Coroutine
from itertools import count
from typing import Any, Self, cast

from pgwire.errors import PgError

log = logging.getLogger(__name__)

_LENGTH = struct.Struct("!I")
_NOTE, _OPEN, _TO_CALLEE, _HANG_UP, _TO_CALLER, _RESULT, _ERROR = range(7)


class Unanswered(Exception):
    """The other process has ended, has stalled, or has failed to carry out a call."""


class Call:
    """One end of a call. The caller uses it as a context: to leave before the result is to cancel the callee's task."""

    def __init__(self, link: "Link", number: int, direction: int) -> None:
        self.is_over = False
        self.result: Any = None
        self.on_message: Callable[[Any], None] = self.deliver
        self._link, self._number, self._direction = link, number, direction
        self._inbox: deque[Any] = deque()
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_awaited(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._link.outgoing.pop(self._number, None):
            self._link.write(_HANG_UP, self._number, None)

    def send(self, message: object) -> None:
        if not self.is_over:
            self._link.write(self._direction, self._number, message)

    async def receive(self) -> Any:
        """The other end's next message, or None once `result` is there. Raises the callee's PgError, or Unanswered."""
        while not (self._inbox or self.is_over):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._inbox:
            return self._inbox.popleft()
        if self._error:
            raise self._error
        return None

    def deliver(self, message: object) -> None:
        self._inbox.append(message)
        self._wake()

    def end(self, result: object = None, error: Exception | None = None) -> None:
        if not self.is_over:
            self.is_over, self.result, self._error = True, result, error
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Link(asyncio.Protocol):
    """One end of a link. Its owner sets the three handlers, and then connects it."""

    def __init__(self) -> None:
        self.on_note: Callable[[Any], None] = lambda _: None
        self.on_call: Callable[[Any, Call], Coroutine[Any, Any, object]] | None = None
        self.on_close: Callable[[], None] = lambda: None
        self.outgoing: dict[int, Call] = {}
        self._incoming: dict[int, tuple[Call, asyncio.Task[None]]] = {}
        self._numbers = count()
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()

    @property
    def is_backed_up(self) -> bool:
        """Whether the other end has yet to read all that the socket can hold."""
        return self._transport is not None and self._transport.get_write_buffer_size() > 0

    async def connect(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def notify(self, note: object) -> None:
        self.write(_NOTE, 0, note)

    def call(self, request: object) -> Call:
        call = Call(self, number := next(self._numbers), _TO_CALLEE)
        if self._transport:
            self.outgoing[number] = call
            self.write(_OPEN, number, request)
        else:
            call.end(error=Unanswered())
        return call

    def write(self, kind: int, number: int, payload: object) -> None:
        if self._transport and not self._transport.is_closing():
            data = pickle.dumps((kind, number, payload), pickle.HIGHEST_PROTOCOL)
            self._transport.write(_LENGTH.pack(len(data)) + data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            try:
                self._dispatch(*message)
            except Exception:  # The transport would close, and nothing would link the two processes again.
                log.exception("could not handle a message from another process")

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        while self.outgoing:
            self.outgoing.popitem()[1].end(error=Unanswered())
        for number in list(self._incoming):
            self._hang_up(number)
        self.on_close()

    def _dispatch(self, kind: int, number: int, payload: Any) -> None:
        if kind == _NOTE:
            self.on_note(payload)
        elif kind == _OPEN:
            assert self.on_call
            call = Call(self, number, _TO_CALLER)
            self._incoming[number] = call, asyncio.create_task(self._carry_out(number, self.on_call(payload, call)))
        elif kind == _HANG_UP:
            self._hang_up(number)
        elif kind == _TO_CALLEE:
            if number in self._incoming:
                self._incoming[number][0].on_message(payload)
        elif kind == _TO_CALLER:
            if number in self.outgoing:
                self.outgoing[number].on_message(payload)
        elif number in self.outgoing:
            self.outgoing.pop(number).end(*((payload, None) if kind == _RESULT else (None, payload)))

    async def _carry_out(self, number: int, work: Coroutine[Any, Any, object]) -> None:
        try:
            self.write(_RESULT, number, await work)
        except (PgError, Unanswered) as error:
            self.write(_ERROR, number, error)
        except (ConnectionError, asyncio.CancelledError):  # Unless the caller has hung up, it is still waiting.
            self.write(_ERROR, number, Unanswered())
        except Exception:
            log.exception("could not carry out a call from another process")
            self.write(_ERROR, number, Unanswered())
        finally:
            self._incoming.pop(number, None)

    def _hang_up(self, number: int) -> None:
        if number in self._incoming:
            call, task = self._incoming[number]
            call.end(error=ConnectionResetError("the caller has hung up"))  # A library can swallow the cancel.
            asyncio.get_running_loop().call_soon(task.cancel)  # Once it has begun, so that it can clean up.
