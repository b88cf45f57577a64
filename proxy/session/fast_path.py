"""The fast path, for most of an application's traffic: one statement that goes straight to PostgreSQL, and its reply.

That is a simple query, or the Bind, Execute and Sync of the unnamed portal, perhaps after an unnamed Parse, all in one
read. Such an exchange leaves a quiet session as it found it but for its transaction's status, so neither side is cut
into messages or shown to the session. At anything else, the session is told what is in flight, and takes over.
Only the two sockets' callbacks and `shut` change the state.
"""

import struct
from collections.abc import Callable
from functools import partial
from time import monotonic

from accelerator.interface import LEAST_MISS_SECONDS
from pgwire.frontend import PORTAL, SYNC, Execute, describe
from proxy.relay.relay import Timing
from proxy.session.session import Session
from proxy.session.triage import Lane

_HEADER = struct.Struct("!Bi").unpack_from
_QUERY, _PARSE, _BIND, _READY = b"QPBZ"
_PLAIN_REPLIES = frozenset(b"12TnDCI")
# What may follow the Bind, with the tags of all those messages.
_ENDINGS = {Execute().encode() + SYNC: b"BES", describe(PORTAL, b"") + Execute().encode() + SYNC: b"BDES"}
_LEAST_BYTES = 7  # A header and two names.


class FastPath:
    def __init__(
        self, session: Session, to_session: Callable[[bytes], None], to_relay: Callable[[bytes], None]
    ) -> None:
        self._session, self._pipeline, self._routes = session, session.relay.pipeline, session.routes
        self._statements = session.statements.by_name
        self._lane_of, self._timed = session.triage.quick_lane, session.triage.timed
        self._to_session, self._to_relay = to_session, to_relay
        self._write_to_client, self._write_to_server = (
            session.relay.client.unchecked_write,
            session.relay.server.unchecked_write,
        )
        self._is_shut = False
        self._status = 0  # The transaction's status, while the session is known to be quiet.
        self._in_flight: tuple[Lane, bytes, bytes, float] | None = None  # With its text, its tags and its start.

    def from_client(self, chunk: bytes) -> None:
        if not self._in_flight and len(chunk) >= _LEAST_BYTES and (self._status or self._enter()):
            tag, length = _HEADER(chunk)
            if tag == _QUERY:
                sql, tags = chunk[5:-1], b"Q" if length == len(chunk) - 1 else None
            else:
                sql, tags = self._extended(chunk, tag, length + 1)
            if tags and (lane := self._lane_of(sql, tag == _QUERY)):
                try:
                    self._write_to_server(chunk)
                except RuntimeError:  # That socket has just been lost, and the session is about to be closed.
                    return
                self._in_flight, self._routes.last = (lane, sql, tags, monotonic()), lane.route
                if tag != _BIND:
                    self._statements.pop(b"", None)
                return
        self._leave()
        self._to_session(chunk)

    def from_server(self, chunk: bytes) -> None:
        if in_flight := self._in_flight:
            at, last = 0, len(chunk) - 6
            while at < last:
                tag, length = _HEADER(chunk, at)
                if tag not in _PLAIN_REPLIES or length < 4:
                    break
                at += 1 + length
            if at == last and chunk[at] == _READY:
                self._in_flight = None
                try:
                    self._write_to_client(chunk)
                except RuntimeError:
                    return
                if chunk[-1] != self._status:
                    self._status = chunk[-1]
                    self._pipeline.became_ready(chunk[-1:])
                lane, sql, _, started = in_flight
                if (seconds := monotonic() - started) < LEAST_MISS_SECONDS and not lane.excess:
                    lane.count(seconds)
                else:
                    self._timed(lane, sql, seconds)
                return
        self._leave()
        self._to_relay(chunk)

    def shut(self) -> None:
        """Leave the fast path for good, so that the session sees everything."""
        self._is_shut = True
        self._leave()

    def _extended(self, chunk: bytes, tag: int, end: int) -> tuple[bytes, bytes | None]:
        """The text and the tags of a whole exchange whose first message ends at `end`. No tags if it is not one."""
        if chunk[5] or not _LEAST_BYTES <= end <= len(chunk) - _LEAST_BYTES or b"pgwide" in chunk:
            return b"", None
        string = chunk[6 : chunk.find(0, 6)]
        if tag == _BIND:
            prepared = self._statements.get(string)
            return prepared.parse.sql if prepared else b"", _ENDINGS.get(chunk[end:])
        next_tag, length = _HEADER(chunk, end)
        if tag != _PARSE or next_tag != _BIND or length < _LEAST_BYTES or chunk[end + 5] or chunk[end + 6]:
            return b"", None
        tags = _ENDINGS.get(chunk[end + 1 + length :])
        return string, tags and b"P" + tags

    def _enter(self) -> bool:
        if not self._is_shut and self._session.is_quiet:
            self._status = self._pipeline.status[0]
        return bool(self._status)

    def _leave(self) -> None:
        self._status = 0
        if in_flight := self._in_flight:
            lane, sql, tags, started = in_flight
            self._in_flight, timing = None, Timing(partial(self._timed, lane, sql), started)
            for at in range(len(tags)):
                self._pipeline.sent(tag := tags[at : at + 1], timing if tag in b"QE" else None)
