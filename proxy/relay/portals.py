"""The portals and cursors that hold a finishing query.

PostgreSQL describes their columns as coming from no table, so its descriptions are replaced by the original's.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from accelerator.interface import OpenPortal
from pgwire.backend import Field, decode_fields, row_description
from pgwire.framing import Piece
from proxy.relay.relay import Relay, Watcher

_MAX_PORTALS = 2_000
_FETCH, _REPLACES = (re.compile(rb"\b(%s)\b" % words) for words in (b"fetch|move", b"declare|close"))


class _Entry(NamedTuple):
    portal: OpenPortal
    route: str
    transaction: int | None  # The transaction with which the portal ends. None if it is held.
    cursor_commands: int | None = None  # A count of them. One more may have closed or replaced the portal.


class Portals:
    def __init__(self, relay: Relay) -> None:
        self.by_name: dict[bytes, _Entry] = {}
        self._pipeline = relay.pipeline

    def are_all_closed(self) -> bool:
        """Whether none is open. They are forgotten then, as most end with their transaction and not by name."""
        if self.by_name and not any(map(self._is_open, self.by_name.values())):
            self.by_name = {}
        return not self.by_name

    def add(self, portal: OpenPortal, route: str) -> None:
        kept = [each for each in self.by_name.items() if self._is_open(each[1])]
        self.by_name = dict(kept[-_MAX_PORTALS:])
        self.by_name[portal.name] = _Entry(portal, route, None if portal.is_held else self._pipeline.transactions)

    def forget(self, name: bytes) -> None:
        self.by_name.pop(name, None)

    def route(self, name: bytes) -> str | None:
        return entry.route if (entry := self.by_name.get(name)) and self._is_open(entry) else None

    def describer(self, name: bytes) -> Watcher | None:
        """The watcher for the reply to a Describe of this portal, if it holds a finishing query."""
        return partial(self._described, [self.by_name[name]]) if name in self.by_name else None

    def fetched_by(self, sql: bytes) -> tuple[str, Watcher] | None:
        """The route and the watcher for a text that fetches from these portals. None for any other text."""
        if _FETCH.search(lowered := sql.lower()) and (entries := [self.by_name[n] for n in self._named_in(lowered)]):
            return entries[-1].route, partial(self._described, entries)
        return None

    def bind_fetch(self, name: bytes, sql: bytes) -> None:
        """Have the portal of a FETCH described as its cursor is."""
        for cursor in self._named_in(sql.lower()):
            self.by_name[name] = self.by_name[cursor]

    def forget_replaced(self, sql: bytes) -> None:
        """Note the cursors that a relayed text may close or declare again. They are forgotten if it succeeds."""
        if _REPLACES.search(lowered := sql.lower()):
            for name in self._named_in(lowered):
                self.by_name[name] = self.by_name[name]._replace(cursor_commands=self._pipeline.cursor_commands)

    def _named_in(self, lowered: bytes) -> list[bytes]:
        def is_named(name: bytes) -> bool:
            written = name.lower().replace(b'"', b'""')
            return written in lowered and bool(re.search(rb"(?<!\w)%s(?!\w)" % re.escape(written), lowered))

        return [name for name, entry in self.by_name.items() if name and self._is_open(entry) and is_named(name)]

    def _is_open(self, entry: _Entry) -> bool:
        pipeline = self._pipeline
        is_untouched = entry.cursor_commands in (None, pipeline.cursor_commands)
        return is_untouched and entry.transaction in (None, pipeline.transactions)

    def _described(self, entries: Sequence[_Entry], reply: Piece) -> bytes | None:
        """Replace a RowDescription by the original's, if it is the finish's own: a function can reuse a name unseen."""
        if reply.tag != b"T" or not reply.whole:
            return None
        fields = decode_fields(reply.body)
        for entry in filter(self._is_open, entries):
            if _in_formats(entry.portal.finish, fields) == fields:
                return row_description(_in_formats(entry.portal.original, fields))
        return None


def _in_formats(description: bytes, like: tuple[Field, ...]) -> tuple[Field, ...]:
    own = decode_fields(description[5:])
    return tuple(a._replace(format=b.format) for a, b in zip(own, like, strict=True)) if len(own) == len(like) else own
