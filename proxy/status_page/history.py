"""The last hour of traffic, as samples of its running totals. The relays do no work for it."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from proxy.traffic import Latencies, Route, Traffic, by_route

_WINDOW_SECONDS = 3_600
_STEP_SECONDS = 5


class Sample(NamedTuple):
    at: float  # On the monotonic clock.
    totals: dict[Route, Latencies]

    def since(self, earlier: "Sample") -> dict[Route, Latencies]:
        return {route: total.since(earlier.totals[route]) for route, total in self.totals.items()}


class History:
    def __init__(self, traffic: Sequence[Traffic]) -> None:
        self._traffic = traffic
        self._samples = deque([self._sample()], maxlen=_WINDOW_SECONDS // _STEP_SECONDS + 1)

    def until_now(self) -> list[Sample]:
        """The samples, oldest first, ending with a new one. There are at least two."""
        return [*self._samples, self._sample()]

    async def keep(self) -> None:
        """Take samples until cancelled."""
        while True:
            await asyncio.sleep(_STEP_SECONDS)
            self._samples.append(self._sample())

    def _sample(self) -> Sample:
        return Sample(time.monotonic(), by_route(self._traffic))
