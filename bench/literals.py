"""Queries whose literals are drawn afresh for each run, so that no peer gains by remembering a text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random
from typing import Self

from bench.workload import Query, Template

Values = Mapping[str, object]

_PLACEHOLDER = re.compile(r"\{(\w+)=([^}]*)\}")
_ATTEMPTS_PER_TEXT = 100  # Enough to find the whole of a domain that is too small.


def template(query: Query, draw_values: Callable[[Random], Values]) -> Template:
    """In the query's text, `{year=1993}` is the drawn value `year`, which is 1993 in the fixed query."""

    def draw(random: Random) -> Query:
        values = draw_values(random)
        return replace(query, sql=_PLACEHOLDER.sub(lambda found: str(values[found[1]]), query.sql))

    return Template(replace(query, sql=_PLACEHOLDER.sub(r"\2", query.sql)), draw)


@dataclass(frozen=True)
class Draws:
    """One template's queries, a run or a round each.

    No two are alike, unless the domain is too small. Then it is divided between training and timing, and each
    repeats its own share. So a timed text is one of training only if the template has no other.
    """

    training: tuple[Query, ...]
    timed: tuple[Query, ...]

    @classmethod
    def of(cls, template: Template, seed: int, rounds: int, runs: int) -> Self:
        random, wanted = Random(f"{seed} {template.fixed.name}"), rounds + runs
        distinct: dict[Query, None] = {}
        for _ in range(wanted * _ATTEMPTS_PER_TEXT):
            distinct[template.draw(random)] = None
            if len(distinct) == wanted:
                break
        pool = list(distinct)
        split = max(1, len(pool) * runs // wanted)
        return cls(tuple(islice(cycle(pool[split:] or pool), rounds)), tuple(islice(cycle(pool[:split]), runs)))

    @classmethod
    def as_published(cls, template: Template, runs: int) -> Self:
        return cls((), (template.fixed,) * runs)

    @property
    def varies(self) -> bool:
        return len({*self.training, *self.timed}) > 1

    @property
    def repeats(self) -> bool:
        return len(set(self.timed)) < len(self.timed)


def describe(draws: Sequence[Draws], seed: int) -> str:
    varied = [one for one in draws if one.varies]
    sentences = [f"drawn with `--seed {seed}`; {len(varied)} of {len(draws)} queries vary"]
    if any(one.training for one in draws):
        sentences.append("None of those was timed on a text that training had used")
        if fixed := len(draws) - len(varied):
            sentences.append(f"The other {fixed} have one text, in training and in every run")
    if repeating := [one.timed[0].name for one in varied if one.repeats]:
        sentences.append(f"Too few values for a new text in every run: {', '.join(repeating)}")
    return ". ".join(sentences)
