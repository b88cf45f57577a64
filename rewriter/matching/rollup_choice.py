"""Choosing the roll-ups that an engine query reads, once for all the arguments that lead to the same choice.

`at >= ?` can be tested on a roll-up by day only if its argument is a midnight. So a query keeps a few choices, each
with the guards that it rests on, and with the steps that turn its arguments into those of the roll-up's query.
"""

from collections import deque
from functools import lru_cache
from typing import Any, NamedTuple

from rewriter.matching.cache_schema import WideTable
from rewriter.matching.rollup_match import rolled_up
from rewriter.physical.nodes import EngineQuery
from rewriter.physical.parameters import Arguments, Step, Trace, parameters_in, replay, retraced

_MOST_CHOICES = 8


class _Choice(NamedTuple):
    query: EngineQuery
    derived: list[Any]  # The samples of the arguments that it adds.
    steps: list[Step]


def on_rollups(
    query: EngineQuery, caches: tuple[WideTable, ...], arguments: Arguments
) -> tuple[EngineQuery, Arguments]:
    """`rolled_up`, remembered. Returns the query to run, and its arguments."""
    if not any(cache.rollups for cache in caches):
        return query, arguments
    choices = _choices(query, caches, len(arguments))
    for choice in choices:
        if not choice.steps:
            return choice.query, arguments
        if replay(choice.steps, extended := [*arguments, *choice.derived]):
            return choice.query, extended
    trace = Trace(arguments)
    run = rolled_up(retraced(query, trace) if arguments else query, caches)
    steps = trace.close(each.number for each in parameters_in(run))
    choices.appendleft(_Choice(run, trace.samples[len(arguments) :], steps))
    return run, trace.samples


@lru_cache(1024)
def _choices(query: EngineQuery, caches: tuple[WideTable, ...], given: int) -> deque[_Choice]:
    return deque(maxlen=_MOST_CHOICES)
