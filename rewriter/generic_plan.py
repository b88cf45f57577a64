"""Reusing a statement's tree and plan when only the constants in its filters have changed.

A dashboard sends the same statements all day, with other dates and other values. The binder marks each literal in
a WHERE or an ON with its place among the statement's literals, and each engine query remembers which conditions
its filter came from. Only those are lowered again, and only what rests on their values is checked again.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from rewriter.logical.nodes import NULL, Derived, Expr, Join, Literal, Node, Query, Select
from rewriter.logical.trees import N, is_row_local, nodes_of, rebuild, rebuild_below, walk
from rewriter.lowering.session_inputs import SessionInputs, TraitWanted, ZoneWanted, session_requests
from rewriter.matching.cache_schema import WideTable
from rewriter.physical.implication import implies
from rewriter.physical.nodes import EngineQuery, Inexact, require
from rewriter.planner import Plan
from rewriter.select_planner import lookups_of


def slots_in(node: Node) -> set[int]:
    """The places, among a statement's literals, of those in this tree that may be swapped."""
    return {each.slot for each in walk(node) if isinstance(each, Literal) and each.slot is not None}


def with_literals(tree: N, literals: Mapping[int, Literal]) -> N:
    return rebuild(tree, lambda node: literals.get(node.slot) if isinstance(node, Literal) and node.slot else None)


@dataclass(frozen=True, slots=True)
class Outline:
    """A logical tree split into the conditions of its filters, in order, and all the rest."""

    conditions: tuple[Expr, ...]
    constants: tuple[tuple[Expr, ...], ...]  # That each needs PostgreSQL to evaluate.
    slots: tuple[set[int], ...]  # In each.
    rest: Query
    other_constants: tuple[Expr, ...]
    other_slots: set[int]

    @classmethod
    def of(cls, query: Query) -> "Outline":
        conditions = tuple(_conditions(query))
        rest = rebuild(query, _without_conditions)
        constants, slots = tuple(map(_constants, conditions)), tuple(map(slots_in, conditions))
        return cls(conditions, constants, slots, rest, session_requests(rest).constants.outputs, slots_in(rest))

    @property
    def all_constants(self) -> tuple[Expr, ...]:
        return tuple(dict.fromkeys(chain(self.other_constants, *self.constants)))

    def with_literals(self, literals: Mapping[int, Literal]) -> "Outline | None":
        """The outline with other literals, or None if one of them is outside its conditions."""
        if not self.other_slots.isdisjoint(literals):
            return None
        conditions, constants = list(self.conditions), list(self.constants)
        for at, slots in enumerate(self.slots):
            if not slots.isdisjoint(literals):
                conditions[at] = with_literals(conditions[at], literals)
                constants[at] = constants[at] and _constants(conditions[at])
        return replace(self, conditions=tuple(conditions), constants=tuple(constants))


def replanned(
    plan: Plan, old: tuple[Outline, SessionInputs], new: tuple[Outline, SessionInputs], caches: Sequence[WideTable]
) -> Plan | None:
    """Adapt one statement's plan to another of its shape, or return None.

    Condition: they differ only in conditions that the engine applies, and each cache's filter is still implied.
    Example: the plan for `WHERE day >= '2024-01-01'` serves `WHERE day >= '2024-02-01'`.
    Near miss: it does not serve `WHERE day >= '2020-01-01'` if the cache holds only the days from 2023 on.
    """
    (before, had), (after, has) = old, new
    if not plan.is_generic or (had.types, had.circumstances) != (has.types, has.circumstances):
        return None
    if before.rest != after.rest or any(had.constants[each] != has.constants[each] for each in before.other_constants):
        return None
    if any(cache.filter or cache.rollups for cache in caches if cache not in plan.caches):  # It might do better now.
        return None
    changes = {
        was: now
        for was, now, constants in zip(before.conditions, after.conditions, after.constants, strict=True)
        if (was is not now and was != now) or any(had.constants[each] != has.constants[each] for each in constants)
    }
    occurrences = Counter(before.conditions)
    taken = {each.condition for reduction in plan.reductions for q in reduction.query.queries() for each in q.origins}
    if not all(occurrences[condition] == 1 and condition in taken for condition in changes):
        return None
    try:
        queries = [_refiltered(reduction.query, changes, has, plan.caches) for reduction in plan.reductions]
    except (Inexact, TraitWanted, ZoneWanted):
        return None
    pairs = zip(plan.reductions, queries, strict=True)
    return replace(plan, reductions=tuple(replace(each, query=q, lookups=lookups_of(q)) for each, q in pairs))


def _refiltered(
    query: EngineQuery, changes: Mapping[Expr, Expr], session_inputs: SessionInputs, caches: Sequence[WideTable]
) -> EngineQuery:
    terms = list(query.filter)
    for origin in query.origins:
        if origin.condition in changes:
            for term in origin.terms:
                terms.remove(term)
            terms += origin.lower(changes[origin.condition], session_inputs)
    require(all(implies(terms, term) for cache in caches if cache.table == query.table for term in cache.filter))
    changed = replace(query, filter=tuple(terms), origins=())
    return changed.with_nested(lambda nested: _refiltered(nested, changes, session_inputs, caches))


def _constants(condition: Expr) -> tuple[Expr, ...]:
    """The constants in a condition that PostgreSQL must evaluate. Its literals' kinds decide if there are any."""
    return session_requests(Select((), where=(condition,))).constants.outputs


def _conditions(query: Query) -> Iterator[Expr]:
    """Those of a shared CTE come twice, as its readers may differ in whether the engine applies them."""
    for node in chain(walk(query), walk(*(each for each in nodes_of(Derived, query) if each.shared))):
        listed = node.where if isinstance(node, Select) else node.on if isinstance(node, Join) else ()
        yield from (each for each in listed if is_row_local(each))


def _without_conditions(node: Node) -> Node | None:
    def blanked(listed: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(NULL if is_row_local(each) else each for each in listed)

    if isinstance(node, Select):
        return rebuild_below(replace(node, where=blanked(node.where)), _without_conditions)
    return rebuild_below(replace(node, on=blanked(node.on)), _without_conditions) if isinstance(node, Join) else None
