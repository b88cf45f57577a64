"""A bounded memo for the rewriter's pure stages, which run off the event loop."""

import asyncio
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

    async def get(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        try:
            outcome = self._entries[key]
            self._entries.move_to_end(key)
        except KeyError:
            outcome = self._entries[key] = await asyncio.to_thread(_outcome, compute)
            if len(self._entries) > _ENTRIES:
                self._entries.popitem(last=False)
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.reason, outcome.detail, outcome.hint)
        return outcome


def _outcome(compute: Callable[[], Result]) -> Result | Refusal:
    try:
        return compute()
    except Refusal as refusal:
        return refusal.with_traceback(None)
    except RecursionError:
        return unsupported("Nesting this deep")
