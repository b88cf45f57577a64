"""Running the engine while the probe is still under way.

A statement that came to the same engine query twice running will likely do so again. The early result
is used only if the probe passes and the plan then asks for exactly that query, on that very copy.
"""

from dataclasses import dataclass
from typing import Self

from rewriter.scalars import EngineQuery
from store.engine import Columns, Engine


@dataclass(slots=True)
class Guess:
    request: tuple[EngineQuery, int] | None = None  # The statement's first engine query, and its row limit.
    repeated: bool = False


class HeadStart:
    def __init__(self, engine: Engine, guess: Guess) -> None:
        self._engine, self._guess = engine, guess
        self._expected = guess.request
        self._asked: tuple[EngineQuery, int] | None = None
        self._early = engine.fetch(*guess.request) if guess.request and guess.repeated else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._discard()
        self._guess.request = None if error_type else self._asked
        self._guess.repeated = self._guess.request == self._expected

    async def fetch(self, query: EngineQuery, max_rows: int) -> Columns:
        self._asked = self._asked or (query, max_rows)
        if self._early and self._expected == (query, max_rows):
            return await self._early.result()
        self._discard()
        return await self._engine.fetch(query, max_rows).result()

    def _discard(self) -> None:
        if self._early:
            self._early.stop()
        self._early = None
