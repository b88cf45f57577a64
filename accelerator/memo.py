"""A bounded memo for the rewriter's pure stages, which run off the event loop."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from rewriter.refusal import Refusal, unsupported

Result = TypeVar("Result")

_ENTRIES = 512


class Memo(Generic[Result]):
    """Remembers refusals as well as results. It holds plans, never answers."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Result | Refusal] = OrderedDict()
        self._lock = threading.Lock()

    async def get(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        known = self._known(key)
        return await asyncio.to_thread(self.now, key, compute) if known is None else _result(known)

    def now(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """On the caller's own thread."""
        if (outcome := self._known(key)) is None:
            outcome = _outcome(compute)
            with self._lock:
                self._entries[key] = outcome
                if len(self._entries) > _ENTRIES:
                    self._entries.popitem(last=False)
        return _result(outcome)

    def _known(self, key: Hashable) -> Result | Refusal | None:
        with self._lock:
            if (outcome := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return outcome


def _outcome(compute: Callable[[], Result]) -> Result | Refusal:
    try:
        return compute()
    except Refusal as refusal:
        return refusal.with_traceback(None)
    except RecursionError:
        return unsupported("Nesting this deep")


def _result(outcome: Result | Refusal) -> Result:
    if isinstance(outcome, Refusal):
        raise outcome.again()
    return outcome
