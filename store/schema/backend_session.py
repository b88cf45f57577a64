"""The caches' tables as one job sees them, wherever they are held. Calls block."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager

from rewriter.matching.cache_schema import Rollup
from rewriter.physical.nodes import Nested
from store.engine.sessions import Session
from store.engine.standard_sql import Portable
from store.kernel.journal import Journal
from store.schema.layout import Layout
from store.schema.mirror import Mirror


class BackendSession(ABC):
    """One job's access to a backend. Selects are in its dialect. Writes commit with `session`, always DuckDB's."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.journal = Journal()

    def begin(self) -> None:
        self.session.begin()

    def commit(self) -> None:
        self.session.commit()

    def interrupt(self) -> None:
        """Stop the work under way. This is called from another thread."""
        self.session.interrupt()

    def expect(self, guard: str | None) -> None:
        """Raise unless this transaction sees the cache version that has this guard."""
        if guard:
            self.session.execute(f"SELECT {guard}").fetchall()

    @abstractmethod
    def counts(self, select: Portable) -> tuple[int, ...]:
        """Run a select of counts, and return its one row."""

    @abstractmethod
    def pulled(self, select: str) -> AbstractContextManager[str]:
        """A select's rows, as a relation that `session` can read."""

    @abstractmethod
    def matching(
        self, mirror: Mirror, test: Portable, limit: int, *, is_likely_more: bool
    ) -> AbstractContextManager[str]:
        """A mirror's rows that pass a test, as in `pulled`. May raise ResultTooLarge if they exceed the limit."""

    @abstractmethod
    def evaluated(self, nested: Nested) -> AbstractContextManager[str]:
        """An engine query's rows, as in `pulled`."""

    @abstractmethod
    def create(self, table: str, select: str) -> int:
        """Create or replace a table, and return its number of rows."""

    @abstractmethod
    def create_wide(self, layout: Layout) -> int:
        """Create the wide table from its mirrors, clustered, and return its number of rows."""

    @abstractmethod
    def create_rollup(self, rollup: Rollup, select: str) -> int:
        """Create a roll-up's table, sorted by its keys, and return its number of rows."""

    @abstractmethod
    def replicas(self) -> Collection[str]:
        """The tables that are held elsewhere, and of which `session` has a copy under the same name."""

    @abstractmethod
    def bytes_used(self, tables: Iterable[str]) -> int: ...
