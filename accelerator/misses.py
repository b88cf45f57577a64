"""The selects that went to PostgreSQL, by shape, with no literals. They belong to the event loop."""

from accelerator.fingerprint import fingerprint
from accelerator.interface import LEAST_MISS_SECONDS, MAX_SQL_BYTES, Miss
from advisor.workload import Workload
from rewriter.refusal import Reason

_MOST_ENTRIES = 500
_MOST_CHARACTERS = 2_000
_UNCACHED = (Reason.NO_CACHE, Reason.FACT_MISSING, Reason.COLUMN_MISSING, Reason.FILTER_NOT_IMPLIED)
_NO_MISS = (Reason.MODE_OFF, Reason.OTHER_DATABASE, Reason.NOT_A_SELECT)


class Misses:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._entries: dict[str, Miss] = {}

    def ranked(self) -> list[Miss]:
        fixes = {shape[:_MOST_CHARACTERS]: fix for shape, fix in self._workload.fixes().items()}
        for miss in (each for each in self._entries.values() if each.reason in _UNCACHED):
            miss.hint = fixes.get(miss.statement, miss.hint)
        return sorted(self._entries.values(), key=lambda miss: -miss.seconds)

    def add(self, miss: Miss, seconds: float) -> None:
        if miss.reason in _NO_MISS or not miss.statement:
            return
        key = miss.statement[:_MOST_CHARACTERS]
        if key not in self._entries and len(self._entries) >= _MOST_ENTRIES:
            del self._entries[min(self._entries, key=lambda each: self._entries[each].seconds)]
        entry = self._entries.setdefault(key, Miss(key, miss.reason))
        entry.reason, entry.detail, entry.hint = miss.reason, miss.detail, miss.hint
        entry.calls += 1
        entry.seconds += seconds

    def add_relayed(self, sql: bytes, reason: Reason, seconds: float) -> str | None:
        """Count a select that has not been parsed, if it was slow, and return its shape."""
        if seconds >= LEAST_MISS_SECONDS and len(sql) <= MAX_SQL_BYTES and (printed := fingerprint(sql)):
            self.add(Miss(printed.shape, reason), seconds)
            self._workload.note(printed.shape, sql, seconds, reason)
            return printed.shape
        return None
