"""Stage 4: put a cache in the place of the joins that it shares with a query.

1. Find the connected joins that they share (`roles`).
2. Prove that the cache's other joins are preserved on those (`laws`).
3. Leave the query's remaining tables to be joined back.
4. Check that the cache's filter is implied, and give the engine what it can take of the query's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rewriter.implication import implies
from rewriter.joins import FullJoin, Group, equated, reduce_outer_joins
from rewriter.laws import at_least_once, at_most_once, leaves_none_out
from rewriter.needs import Answers, is_row_local
from rewriter.nulls import never_null
from rewriter.refusal import Reason, Refusal
from rewriter.roles import RoleMap
from rewriter.scalars import Capabilities, Scalar, Stored
from rewriter.tree import Expr, Partial, Ref, Scan, refs
from rewriter.wide_table import WideTable

MAX_LOOKUP_VALUES = 5_000
_PARTIAL_IDS = 1_000  # Above any id that the binder gives.


@dataclass(frozen=True, slots=True)
class Lookup:
    """A filter that the engine cannot evaluate, on a column with few values: PostgreSQL tests each once."""

    condition: Expr
    column: Stored


@dataclass(frozen=True, slots=True, eq=False)
class Match:
    joins: Group  # The whole FROM clause, with `partial` in the place of the matched tables.
    partial: Partial
    roles: RoleMap
    filter: tuple[Scalar, ...]
    lookups: tuple[Lookup, ...]
    nullable: bool  # An outer join may pad the partial rows' side.
    proof: tuple[str, ...]

    @property
    def cache(self) -> WideTable:
        return self.roles.cache

    def covers(self, columns: set[Ref]) -> bool:
        return bool(columns) and all(self.roles.role_of(column.relation) is not None for column in columns)


def best_match(
    joins: Group, used: set[Ref], caches: Sequence[WideTable], answers: Answers, capabilities: Capabilities
) -> Match | Refusal:
    """The match that leaves PostgreSQL the least to read, or the refusal that came closest to one."""
    outcomes = [
        _match(joins.copy(), scan, RoleMap(cache, used, answers, capabilities))
        for cache in caches
        for group in joins.groups()
        for scan in group.scans
        if scan.table == cache.shape.roles[0].table and scan.is_whole_table
    ]
    if matches := [outcome for outcome in outcomes if isinstance(outcome, Match)]:
        return max(matches, key=_merit)
    facts = ", ".join(sorted({cache.shape.roles[0].table.name for cache in caches}))
    return (
        outcomes[0]
        if outcomes
        else Refusal(
            Reason.FACT_MISSING,
            f"A cache answers only joins that include its fact table ({facts}).",
            "CREATE CACHE ... FOR TABLE the largest table in the query.",
        )
    )


def _merit(match: Match) -> tuple[float, int, int]:
    scans = match.roles.scans.values()
    return sum(scan.table.rows for scan in scans), len(scans), -match.cache.rows


def _match(joins: Group, fact: Scan, roles: RoleMap) -> Match | Refusal:
    cache = roles.cache
    if missing := roles.missing_column(fact, 0):
        return Refusal(
            Reason.COLUMN_MISSING,
            f'Cache "{cache.name}" lacks the column {fact.table.name}.{missing.name}.',
            "Add the column to the cache's select list. If it is generated, use REFRESH ON DEMAND or EVERY.",
        )
    proof = list(_full_joins_to_left(joins, fact, cache))
    group = next(each for each in joins.groups() if fact in each.scans)
    conditions = roles.map_inner(group, fact)
    group.left_joined = [nullable for nullable in group.left_joined if not roles.map_left(nullable)]

    not_null = filter(None, map(roles.in_cache, never_null(group.conditions)))
    known_not_null = {source for column in not_null for source in cache.shape.sources(column)}
    for index in range(1, len(cache.shape.roles)):
        step = _prove_role(roles, index, known_not_null)
        if isinstance(step, Refusal):
            return step
        proof.append(step)

    terms = [flag for role in sorted(roles.inner) for flag in cache.matched(role)]
    lookups, group.conditions = [], []
    for condition in conditions:
        if lowered := roles.lowering.lower(condition):
            terms.append(lowered)
        elif lookup := _lookup(condition, roles):
            lookups.append(lookup)
        else:
            group.conditions.append(condition)
    if not all(implies(terms, term) for term in cache.filter):
        return Refusal(
            Reason.FILTER_NOT_IMPLIED,
            f'The query may need rows that the filter of cache "{cache.name}" left out.',
            "Repeat the cache's filter in the query, or create a cache without it.",
        )
    if cache.filter:
        proof.append("the query's filter implies the cache's")

    partial = Partial(_PARTIAL_IDS + fact.id)
    group.inner = [partial, *(item for item in group.inner if item not in roles.scans.values())]
    return Match(joins, partial, roles, tuple(terms), tuple(lookups), group is not joins, tuple(proof))


def _prove_role(roles: RoleMap, index: int, known_not_null: set[Ref]) -> str | Refusal:
    """Account for one of the cache's joins. Proofs for single joins compose by the chain and star laws."""
    role = roles.cache.shape.roles[index]
    parents = {source.relation for source, _ in role.link}
    if index in roles.scans:
        law = "shared" if parents <= roles.scans.keys() else "transitivity"
        if index in roles.inner or not role.required:
            return f"{law}: the query joins {role.name} as the cache does"
        kept = at_least_once(roles.cache, index, known_not_null)
        return kept if isinstance(kept, Refusal) else f"equivalence: LEFT JOIN {role.name} is an inner join, as {kept}"

    once = at_most_once(roles.cache, index)
    if isinstance(once, Refusal):
        return once
    kept = at_least_once(roles.cache, index, known_not_null) if role.required else "the join is LEFT"
    if isinstance(kept, Refusal):
        return kept
    return f"{'star' if parents == {0} else 'chain'}: {role.name} only adds columns, as {once} and {kept}"


def _full_joins_to_left(joins: Group, fact: Scan, cache: WideTable) -> Iterator[str]:
    for group in list(joins.groups()):
        for join in group.full_joins:
            for side, other in ((join.left, join.right), (join.right, join.left)):
                index = _role_joined(join, side, other, fact, cache)
                if index and not isinstance(reason := leaves_none_out(cache, index), Refusal):
                    group.make_left(join, side)
                    reduce_outer_joins(joins)
                    yield f"equivalence: the FULL JOIN is preserved on {fact.table.name}, as {reason}"
                    return


def _role_joined(join: FullJoin, side: Group, other: Group, fact: Scan, cache: WideTable) -> int | None:
    """The role that `other` is, if the join is exactly the cache's, between two unfiltered tables."""
    if side.inner != [fact] or side.conditions or other.conditions or len(other.inner) > 1 or not other.scans:
        return None
    (scan,) = other.scans
    on = {frozenset(equated(condition) or ()) for condition in join.on}
    for index, role in enumerate(cache.shape.roles):
        link = {frozenset((Ref(fact.id, source.name), Ref(scan.id, own.name))) for source, own in role.link}
        if role.table == scan.table and scan.is_whole_table and link == on:
            return index
    return None


def _lookup(condition: Expr, roles: RoleMap) -> Lookup | None:
    columns = refs(condition)
    column = roles.value(columns.pop()) if len(columns) == 1 and is_row_local(condition) else None
    if not isinstance(column, Stored) or column.form.shown_scale:
        return None
    return Lookup(condition, column) if roles.cache.distinct[column.name] <= MAX_LOOKUP_VALUES else None
