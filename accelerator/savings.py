"""The time that caches have saved clients, and the time that trying has lost them. It belongs to the event loop."""

from heapq import nlargest

from accelerator.interface import Saving

_MOST_ENTRIES = 500


class Savings:
    def __init__(self) -> None:
        self.total = Saving("")
        self._entries: dict[str, Saving] = {}

    def ranked(self, count: int) -> list[Saving]:
        """The statements to which pgwide makes the most difference, for better or worse."""
        return nlargest(count, self._entries.values(), key=_weight)

    def add(self, statement: str, gain: float) -> None:
        """Count a statement that took `gain` seconds less than PostgreSQL alone would have. That may be negative."""
        if statement not in self._entries:
            if len(self._entries) >= _MOST_ENTRIES:
                del self._entries[min(self._entries.values(), key=_weight).statement]
            self._entries[statement] = Saving(statement)
        for each in (self.total, self._entries[statement]):
            each.calls += 1
            each.saved += max(gain, 0)
            each.lost += max(-gain, 0)


def _weight(saving: Saving) -> float:
    return saving.saved + saving.lost
