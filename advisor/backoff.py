"""Steps that failed or were undone are not taken again for a while, which doubles each time."""

import time
from collections.abc import Mapping

from advisor.design.spelling import digest

_FIRST_SECONDS = 60
_MOST_KEYS = 10_000


class Backoff:
    def __init__(self) -> None:
        self._held: dict[str, tuple[float, float]] = {}  # By digest: until when, and for how long.

    def hold(self, step: str) -> None:
        if len(self._held) >= _MOST_KEYS:
            del self._held[min(self._held, key=self._held.__getitem__)]
        seconds = self._next_wait(step, _FIRST_SECONDS)
        self._held[digest(step)] = time.monotonic() + seconds, seconds

    def __contains__(self, step: str) -> bool:
        return time.monotonic() < self._held.get(digest(step), (0, 0))[0]

    def waits(self, under_way: Mapping[str, float]) -> dict[str, tuple[float, float]]:
        """What is left of each wait, and its length. A step under way gets one too, in case it ends the process."""
        now = time.monotonic()
        held = {key: (max(until - now, 0), seconds) for key, (until, seconds) in self._held.items()}
        return held | {digest(step): (wait := self._next_wait(step, least), wait) for step, least in under_way.items()}

    def resume(self, waits: Mapping[str, tuple[float, float]]) -> None:
        self._held = {key: (time.monotonic() + left, seconds) for key, (left, seconds) in waits.items()}

    def release(self, step: str) -> None:
        self._held.pop(digest(step), None)

    def _next_wait(self, step: str, least: float) -> float:
        return max(2 * self._held.get(digest(step), (0, 0))[1], least)
