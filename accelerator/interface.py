"""What a relay and the accelerator say to each other about one statement.

They run in different processes, so this module loads no parser and no engine, and its values are plain data.
"""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple, Protocol

from catalog.durations import parse_duration
from pgwire.batch import Batch
from pgwire.errors import PgError, warning
from pgwire.frontend import NO_VALUES, Bind
from rewriter.refusal import Reason

MAX_SQL_BYTES = 256 << 10
LEAST_MISS_SECONDS = 0.005  # A select that was only relayed is not read unless it took this long.
SELECT_WORDS = (b"select", b"with", b"table", b"values", b"(")
WRAPPING_WORDS = (b"declare", b"copy")
BEGINNING_WORDS = (b"begin", b"start")


class Mode(StrEnum):
    AUTO = auto()
    FORCE = auto()
    OFF = auto()


@dataclass(frozen=True, slots=True)
class Cursor:
    name: bytes
    is_held: bool
    before: bytes  # All that precedes the select.


@dataclass(frozen=True, slots=True)
class CopyOut:
    after: bytes  # All that follows the select's closing parenthesis.


class Part(NamedTuple):
    """One statement of a query string."""

    sql: bytes
    word: bytes  # Its first.
    offset: int  # The characters before it.


class Unwrapped(NamedTuple):
    select: bytes
    wrapping: Cursor | CopyOut
    offset: int  # The characters before the select.


@dataclass(frozen=True, slots=True)
class Request:
    """A client's statement with the values to run it on. A simple query has no `prepared_as`."""

    sql: bytes
    bind: Bind = NO_VALUES
    types: tuple[int, ...] = ()
    prepared_as: bytes | None = None
    max_rows: int | None = 0  # None if it is only bound: the client will execute it later.
    wrapping: Cursor | CopyOut | None = None  # What `sql` was taken out of.
    offset: int = 0  # The characters before `sql` in the client's text.
    is_trial: bool = False  # It will be run again, so it must call nothing that could have an effect.

    @property
    def runs_at_once(self) -> bool:
        return self.max_rows is not None and not isinstance(self.wrapping, Cursor)


class OpenPortal(NamedTuple):
    """A portal or a cursor that holds the finishing query, with the RowDescription of each."""

    name: bytes
    finish: bytes
    original: bytes
    is_held: bool  # It outlives its transaction.


class Answer(NamedTuple):
    """A cache's answer but for its rows, which the relay has kept from the Execute of the client's portal."""

    route: str
    description: bytes  # The original's RowDescription, if it has one.
    completion: bytes  # CommandComplete or PortalSuspended, if it was executed.
    portal: OpenPortal | None
    leaves_nothing: bool  # No later statement would notice if its transaction ended.
    role: str
    shape: str


class PassThrough(NamedTuple):
    """The decision to send the client's own statement to PostgreSQL."""

    reason: Reason
    has_probed: bool = False  # Then the server has not had a Sync.
    deadline: float | None = None  # On the event loop's clock, if statement_timeout would come too late.


@dataclass(slots=True)
class Miss:
    """The selects of one shape that went to PostgreSQL, with the latest reason."""

    statement: str
    reason: Reason
    detail: str | None = None
    hint: str | None = None
    calls: int = 0
    seconds: float = 0


@dataclass(slots=True)
class Saving:
    """The seconds that the selects of one shape have saved and lost, against PostgreSQL alone."""

    statement: str
    calls: int = 0
    saved: float = 0
    lost: float = 0

    @property
    def digest(self) -> str:
        """A short name for the statement, the same in every run."""
        return sha256(self.statement.encode()).hexdigest()[:8]


class ClientConnection(Protocol):
    """A client's connection to PostgreSQL, with no request of the client's outstanding.

    The accelerator is given the same object for all statements of one session.
    """

    @property
    def in_transaction(self) -> bool: ...

    async def exchange(self, batch: Batch) -> None:
        """Send the batch and fill in its replies, unseen by the client."""

    def tell(self, notice: PgError) -> None: ...

    def raise_if_cancelled(self) -> None: ...

    def cancellable(self) -> AbstractAsyncContextManager[None]:
        """Open a block in which a cancel request from the client stops the work and raises PgError."""


@lru_cache
def postgres_route(reason: Reason) -> str:
    return f"postgres:{reason}"


def read_mode(setting: str) -> tuple[Mode, PgError | None]:
    try:
        return Mode(setting.strip().lower() or Mode.AUTO), None
    except ValueError:
        hint = "Available values: auto, force, off."
        return Mode.OFF, warning(f'invalid value for parameter "pgwide.mode": "{setting}", so it is off', hint=hint)


def read_staleness(setting: str) -> tuple[float, PgError | None]:
    try:
        return parse_duration(setting) if setting.strip() else 0, None
    except ValueError:
        message = f'invalid value for parameter "pgwide.max_staleness": "{setting}", so it is 0'
        return 0, warning(message, hint="Write a length of time, such as '30s' or '5 min'.")
