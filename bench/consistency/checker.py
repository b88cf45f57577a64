"""Judges answers by what the writers were told, and keeps the score. Any thread may call it."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from bench.consistency.books import BOOKS, Counts, Journal
from bench.consistency.reads import Read
from bench.peers import is_cached
from bench.workload import Row


@dataclass
class Score:
    reads: int = 0
    from_cache: int = 0
    calm_reads: int = 0  # Between faults.
    calm_misses: int = 0
    commits: int = 0
    misses: Counter[str] = field(default_factory=Counter)  # By route.
    faults: Counter[str] = field(default_factory=Counter)
    stale: list[str] = field(default_factory=list)
    torn: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def calm_share(self) -> float:
        return 1 - self.calm_misses / self.calm_reads if self.calm_reads else 0

    @property
    def cache_share(self) -> float:
        """Of the reads that had a worker. Between faults, `calm_share` counts those that lacked one too."""
        return self.from_cache / max(self.reads - self.misses["postgres:worker_down"], 1)

    @property
    def is_clean(self) -> bool:
        return not (self.stale or self.torn or self.errors)


class Checker:
    """An answer must hold every commit acknowledged before it was asked for, and none that was never sent."""

    def __init__(self, counts: Counts) -> None:
        self.score = Score()
        self._lock = threading.Lock()
        self.rebase(counts)

    def rebase(self, counts: Counts) -> None:
        """Accept that the server has lost commits. No client may be at work."""
        self._sent, self._acknowledged = dict(counts), dict(counts)

    def sending(self, journal: Journal, book: int, commits: int) -> None:
        with self._lock:
            self._sent[journal, book] = max(self._sent[journal, book], commits)

    def acknowledge(self, journal: Journal, book: int, commits: int) -> None:
        with self._lock:
            self._acknowledged[journal, book] = max(self._acknowledged[journal, book], commits)
            self.score.commits += 1

    def acknowledged(self) -> Counts:
        with self._lock:
            return dict(self._acknowledged)

    def check(self, read: Read, rows: Sequence[Row], route: str, floor: Counts) -> None:
        """`floor` is what `acknowledged` returned before the read was sent."""
        shown: dict[object, int] = {}
        for book, commits, *_ in rows:
            shown[book] = max(shown.get(book, 0), int(str(commits)))

        torn = [f"the row {row} does not balance" for row in rows if row[2] != 0]
        if read.rows not in (None, len(rows)):
            torn.append(f"it has {len(rows)} rows, not {read.rows}")
        stale = []
        with self._lock:
            for book in range(BOOKS):
                least, most = floor[read.journal, book], self._sent[read.journal, book]
                if book not in shown:
                    torn.append(f"book {book} is missing")
                elif shown[book] < least:
                    stale.append(f"book {book} shows commit {shown[book]}, after {least} was acknowledged")
                elif shown[book] > most:  # As from a cache that outlived a restore.
                    stale.append(f"book {book} shows commit {shown[book]}, but the server has at most {most}")

            score = self.score
            score.reads += 1
            if is_cached(route):
                score.from_cache += 1
            else:
                score.misses[route] += 1
            for findings, problems in ((score.stale, stale), (score.torn, torn)):
                if problems:
                    findings.append(f'"{read.name}" from {route}: {problems[0]}')
