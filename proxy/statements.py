"""What the proxy remembers of a client's prepared statements."""

import re
from dataclasses import dataclass

from pgwire.frontend import Parse
from proxy.commands.syntax import Command

_MAX_STATEMENTS = 2_000
# PostgreSQL turns these literals into times when it parses a statement, not when it runs it.
_MOMENTS = re.compile(rb"'[^']*\b(now|today|tomorrow|yesterday)\b[^']*'", re.IGNORECASE)


@dataclass(slots=True)
class Prepared:
    parse: Parse
    command: Command | None = None
    readings: int | None = None  # The session's count when the server accepted it; None until it has.

    @property
    def names_a_moment(self) -> bool:
        return _MOMENTS.search(self.parse.sql) is not None


class Statements:
    """Forgetting one is always safe: it is then only relayed."""

    def __init__(self) -> None:
        self._by_name: dict[bytes, Prepared] = {}

    def get(self, name: bytes) -> Prepared | None:
        return self._by_name.get(name)

    def remember(self, prepared: Prepared) -> None:
        self._by_name[prepared.parse.name] = prepared
        if len(self._by_name) > _MAX_STATEMENTS:  # DEALLOCATE goes unseen.
            self.forget(next(iter(self._by_name)))

    def forget(self, name: bytes) -> None:
        self._by_name.pop(name, None)
