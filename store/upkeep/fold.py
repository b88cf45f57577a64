"""Folding a delta into one engine query, writing nothing.

The added rows are reduced here, and their partial rows appended: the finish aggregates them all again. The
engine's own query changes only if it would have read a row that is gone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import pyarrow

from rewriter.scalars import EngineQuery
from store.engine import Rows
from store.layout import Layout, Part
from store.mirror import select_list
from store.upkeep.delta import Parts, Unmerged
from store.upkeep.interpreter import Misfit, Program


@dataclass(frozen=True, slots=True)
class Fold:
    """Its methods raise Unmerged if they come to a value that the plan did not allow for."""

    layout: Layout
    query: EngineQuery
    added: list[Parts]
    removed: list[Parts]

    def stored_rows(self) -> Rows | None:
        """What the engine must read, or None if its whole table will do."""
        try:
            gone = [parts[0] for parts in _program(self.layout, self.query).passing(self.removed) if parts[0]]
        except Misfit as error:
            raise Unmerged from error
        if not gone:
            return None
        layout, fact = self.layout, self.layout.mirror(0)
        keys = fact.conversions(fact.key)
        del keys["present"]
        texts = {
            fact.stored[name].name: pyarrow.array([row[at] for row in gone], pyarrow.string())
            for at, name in enumerate(fact.stored)
            if name in (fact.key or ())
        }
        same = " AND ".join(f'stored."{name}" = gone."gone {key}"' for key, name in layout.identity.items())
        relation = f"(SELECT {select_list({f'gone {key}': keys[key] for key in layout.identity})} FROM batch) gone"
        return Rows(f"{layout.table} stored ANTI JOIN {relation} ON {same}", {"batch": pyarrow.table(texts)})

    def partial_rows(self) -> list[tuple[str | None, ...]]:
        try:
            return _program(self.layout, self.query).run(self.added)
        except Misfit as error:
            raise Unmerged from error


@lru_cache(256)
def _program(layout: Layout, query: EngineQuery) -> Program[Parts]:
    def column(name: str) -> Callable[[Parts], str | None]:
        _, role, source, part = layout.outputs[name]
        if source is None:
            return lambda parts: "f" if parts[role] is None else "t"
        at = list(layout.mirror(role).stored).index(source)

        def text(parts: Parts) -> str | None:
            return None if (row := parts[role]) is None else row[at]  # type: ignore[return-value]

        def scale(parts: Parts) -> str | None:
            return None if (number := text(parts)) is None else str(len(number.partition(".")[2]))

        return scale if part is Part.SCALE else text

    return Program(query, column)
