"""Running the engine while the probe is still under way.

A statement that came to the same engine query twice running will likely do so again. The early result
is used only if the probe passes and the plan then asks for exactly that query, on that very copy.
"""

from dataclasses import dataclass
from typing import Self

from rewriter.scalars import EngineQuery
from store.engine import Columns, Engine, Job


@dataclass(slots=True)
class Guess:
    request: tuple[EngineQuery, int] | None = None  # The statement's first engine query, and its row limit.
    repeated: bool = False


class HeadStart:
    def __init__(self, engine: Engine, guess: Guess) -> None:
        self._engine, self._guess = engine, guess
        self._expected = guess.request
        self._asked: tuple[EngineQuery, int] | None = None
        self._job = engine.fetch(*guess.request) if guess.request and guess.repeated else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stop()
        self._guess.request = None if error_type else self._asked
        self._guess.repeated = self._guess.request == self._expected

    def fetch(self, query: EngineQuery, max_rows: int) -> Job[Columns]:
        """The job is stopped when the next is asked for, or the statement ends."""
        if not (self._job and self._asked is None and self._expected == (query, max_rows)):
            self._stop()
            self._job = self._engine.fetch(query, max_rows)
        self._asked = self._asked or (query, max_rows)
        return self._job

    def _stop(self) -> None:
        if self._job:
            self._job.stop()
