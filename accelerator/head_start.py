"""Running the engine while the probe is still under way.

A statement that came to the same engine query twice running will likely do so again. The early result
is used only if the probe passes and the plan then asks for exactly that query, on that very copy,
with no changes to fold in.
"""

from dataclasses import dataclass
from typing import Self

from rewriter.scalars import EngineQuery
from store.copy import Copy
from store.engine import Columns, Engine, Job
from store.view import View

_Request = tuple[Copy, EngineQuery, int]  # With its row limit.


@dataclass(slots=True)
class Guess:
    request: _Request | None = None  # The statement's first engine query.
    repeated: bool = False


class HeadStart:
    def __init__(self, engine: Engine, guess: Guess) -> None:
        self._guess, self._expected = guess, guess.request
        self._asked: _Request | None = None
        self._job = engine.fetch(*guess.request[1:]) if guess.request and guess.repeated else None
        self._worthwhile = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._job:
            self._job.stop()
        self._guess.request = self._asked if self._worthwhile and not error_type else None
        self._guess.repeated = self._guess.request == self._expected

    def fetch(self, view: View, query: EngineQuery, max_rows: int) -> Job[Columns]:
        """The job is stopped when the next is asked for, or the statement ends."""
        request, early = (view.copy, query, max_rows), self._job
        self._job = view.fetch(query, max_rows, early if self._asked is None and request == self._expected else None)
        if early and early is not self._job:
            early.stop()
        self._asked, self._worthwhile = self._asked or request, self._worthwhile and not view.unmerged_changes
        return self._job
