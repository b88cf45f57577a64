"""The roll-ups to add to one cache, and those to drop."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from advisor.advice import Advice
from advisor.backoff import Backoff
from advisor.design.demands import Demand, Key, home_of
from advisor.design.rollup_design import Choice, Chooser, RollupDesign, existing_rollups
from advisor.design.spelling import identifier, unused_name
from advisor.ledger import Account
from advisor.sizing import GroupCounter
from advisor.workload import Workload
from store.caches.cache import Cache
from store.maintenance.backend import Backend
from store.schema.backend_session import BackendSession
from store.schema.version import CacheVersion


class RollupAdvice:
    def __init__(self, backend: Backend, workload: Workload, backoff: Backoff) -> None:
        self._backend, self._workload, self._backoff = backend, workload, backoff

    async def advise(
        self, cache: Cache, version: CacheVersion, account: Account, room: float
    ) -> tuple[list[Advice], int]:
        """The changes to a cache's roll-ups, and the bytes that its roll-ups will then take."""
        calls = defaultdict[Demand, float](float)
        home = home_of(version.wide)
        for entry in self._workload.entries.values():
            for demand in filter(None, (demand.on(version.wide) for own, demand in entry.demands if own == home)):
                calls[demand] += entry.calls
        name, rollups = cache.definition.name, cache.definition.rollups
        existing = existing_rollups(version.wide)
        keys = set[Key]().union(*(each for demand in calls for each in demand.key_choices), *existing)
        account.groups |= {frozenset(each): rows for each, rows in existing.items()}  # Better than any estimate.

        def choose(txn: BackendSession) -> list[tuple[Choice, str]]:
            groups = GroupCounter(txn, version.layout, keys, account.groups)
            chooser = Chooser(version.wide, calls, groups, account.merges_per_second(version))

            def is_refused(design: RollupDesign) -> bool:
                listed = chooser.listed(design)
                return listed in rollups.values() or rollup_step(name, listed) in self._backoff

            return [
                (each, "" if each.design.name else chooser.listed(each.design))
                for each in chooser.choose(room, is_refused)
            ]

        chosen = await self._backend.read(choose)
        # One that was built on a guess, and that no statement turns out to want, need not wait to go idle.
        unwanted = {each for each in account.added if not cache.rollup_hits[each]}
        chosen = [(choice, listed) for choice, listed in chosen if choice.gain or choice.design.name not in unwanted]
        kept = {choice.design.name for choice, _ in chosen}
        reason = "Others serve its statements, or save more for their size."
        dropped = [drop_rollup(cache, each, reason) for each in rollups if each not in kept]
        advice = [*(dropped if cache.definition.automatic else ()), *_additions(cache, chosen)]
        account.added |= {rollup for each in advice for rollup, listed in each.rollups.items() if listed}
        return advice, sum(choice.design.size for choice, _ in chosen)


def rollup_step(cache: str, listed: str) -> str:
    """What a roll-up is held back as, whatever its name."""
    return f"{cache} ({listed})"


def drop_rollup(cache: Cache, rollup: str, reason: str) -> Advice:
    name = cache.definition.name
    statement = f"ALTER CACHE {identifier(name)} DROP ROLLUP {identifier(rollup)}"
    return Advice(statement, 0, 0, reason, name, rollups={rollup: None})


def _additions(cache: Cache, chosen: list[tuple[Choice, str]]) -> Iterator[Advice]:
    name, taken = cache.definition.name, set(cache.definition.rollups)
    for choice, listed in ((choice, listed) for choice, listed in chosen if listed):
        design = choice.design
        taken.add(rollup := unused_name(_name(design.keys), taken))
        statement = f"ALTER CACHE {identifier(name)} ADD ROLLUP {identifier(rollup)} ({listed})"
        reason = f"{choice.demands} kind(s) of query can read its {design.rows:,.0f} rows, roughly, and not the facts."
        yield Advice(statement, choice.gain, design.size, reason, name, rollups={rollup: listed})


def _name(keys: tuple[Key, ...]) -> str:
    words = (re.findall(r"\w+", key.column.name.replace("pg_catalog", "")) for key in keys)  # Some are expressions.
    return "_".join(["by", *chain.from_iterable(words)]) if keys else "total"
