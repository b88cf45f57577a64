"""What one merge did to the roll-ups that are held in memory, noted while it runs. Calls block."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow

from rewriter.matching.cache_schema import Rollup
from store.engine.sessions import Session
from store.kernel.arrow import read_table

_MOST_GROUPS = 1_000_000


class Change(NamedTuple):
    rollup: Rollup  # As the merge's layout has it, whose dictionaries have the new codes.
    touched: pyarrow.Table  # The keys of the groups that are gone or replaced.
    regrouped: pyarrow.Table  # The groups that take their place.


@dataclass(slots=True)
class Journal:
    """A roll-up with no entry may have changed in any way, and must be read again."""

    wanted: Container[str] = ()  # Tables.
    entries: dict[str, Change | None] = field(default_factory=dict)  # None if the table is as it was.

    def note_unchanged(self, tables: Iterable[str]) -> None:
        self.entries |= dict.fromkeys(tables)

    def note_staged(self, rollup: Rollup, session: Session) -> None:
        """Note the change in the temporary tables `touched` and `regrouped`."""
        if rollup.table in self.wanted:
            touched = read_table(session, rollup.keys.values(), f"touched LIMIT {_MOST_GROUPS}")
            if touched.num_rows < _MOST_GROUPS:
                self.entries[rollup.table] = Change(rollup, touched, read_table(session, rollup.held, "regrouped"))
