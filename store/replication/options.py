"""What the operator can choose about logical replication."""

import re
from dataclasses import dataclass
from enum import StrEnum, auto

OWN_NAME = re.compile(r"pgwide_[0-9a-f]{12}")


class SlotKind(StrEnum):
    AUTO = auto()  # Persistent only if the server bounds the WAL that a slot retains.
    PERSISTENT = auto()
    TEMPORARY = auto()


@dataclass(frozen=True, slots=True)
class Options:
    instance: str  # The data directory's identity, which keeps two proxies apart.
    slot: SlotKind
    max_slot_lag: int  # In bytes of WAL.
    given_publication: str | None  # A DBA's, which is never altered.

    @property
    def name(self) -> str:
        """Of the slot, of the sessions that use it, and of pgwide's own publication."""
        return f"pgwide_{self.instance}"

    @property
    def publication(self) -> str:
        return self.given_publication or self.name
