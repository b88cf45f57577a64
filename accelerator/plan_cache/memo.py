"""A bounded memo for the rewriter's pure stages, which run off the event loop."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Generic, TypeVar

from accelerator.plan_cache.threads import PlanningThreads
from rewriter.refusal import Refusal, unsupported

Result = TypeVar("Result")

_ENTRIES = 512


class Memo(Generic[Result]):
    """The latest results of one stage, refusals included. A lock guards the entries, but not computing one.

    A stage that may be slow is given `threads`. Statements then share a computation, which outlives their waiting.
    """

    def __init__(self, threads: PlanningThreads | None = None) -> None:
        self._threads = threads
        self._under_way: dict[Hashable, asyncio.Task[Result | Refusal]] = {}
        self._entries: OrderedDict[Hashable, Result | Refusal] = OrderedDict()
        self._lock = threading.Lock()

    async def get(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Recall a result, or compute it in a thread."""
        if (known := self._known(key)) is not None:
            return _result(known)
        if self._threads is None:
            return await asyncio.to_thread(self.now, key, compute)
        if key not in self._under_way:
            task = self._under_way[key] = asyncio.create_task(self._compute(self._threads, key, compute))
            task.add_done_callback(lambda _: self._forget(key))
        return _result(await asyncio.shield(self._under_way[key]))

    def now(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Recall a result, or compute it on the caller's thread."""
        if (known := self._known(key)) is None:
            self._remember(key, known := outcome(compute))
        return _result(known)

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _remember(self, key: Hashable, known: Result | Refusal) -> None:
        with self._lock:
            self._entries[key] = known
            if len(self._entries) > _ENTRIES:
                self._entries.popitem(last=False)

    async def _compute(
        self, threads: PlanningThreads, key: Hashable, compute: Callable[[], Result]
    ) -> Result | Refusal:
        try:
            known = await threads.run(partial(outcome, compute))
        except TimeoutError:
            known = unsupported("A statement that takes this long to plan")
        self._remember(key, known)
        return known

    def _forget(self, key: Hashable) -> None:
        if not (task := self._under_way.pop(key)).cancelled():
            task.exception()  # Its statements may all have left.

    def _known(self, key: Hashable) -> Result | Refusal | None:
        with self._lock:
            if (known := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return known


def outcome(compute: Callable[[], Result]) -> Result | Refusal:
    """A stage's result, or its refusal in a form that may be kept."""
    try:
        return compute()
    except Refusal as refusal:
        return refusal.with_traceback(None)
    except RecursionError:
        return unsupported("Nesting this deep")


def _result(known: Result | Refusal) -> Result:
    if isinstance(known, Refusal):
        raise known.again()
    return known
