"""The rewriter's last stages in order: match and split each select of a statement, then render."""

from collections.abc import Sequence
from dataclasses import dataclass

from catalog.types import INT4
from rewriter.bind import Bound
from rewriter.joins import normalise
from rewriter.match import Lookup, Match, best_match
from rewriter.needs import Answers
from rewriter.partials import PartialRows
from rewriter.refusal import Reason, Refusal, unsupported
from rewriter.render import render
from rewriter.row_order import depends_on_row_order, order_dependent
from rewriter.scalars import Capabilities, EngineQuery, Stored
from rewriter.split import split
from rewriter.tree import Node, Partial, Ref, Scan, Select, free_relations, rebuild, refs, walk
from rewriter.wide_table import WideTable


@dataclass(frozen=True, slots=True)
class LookupQuery:
    """`sql` takes an array of positions and one of the column's values, and returns the positions that pass."""

    column: Stored
    sql: str


@dataclass(frozen=True, slots=True)
class Reduction:
    """One engine query, still to be narrowed by the answers to its lookups."""

    cache: WideTable
    query: EngineQuery
    lookups: tuple[LookupQuery, ...]
    proof: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    reductions: tuple[Reduction, ...]
    finish: str  # Takes the client's parameters, then each column of each reduction as an array.
    joined_back: tuple[Scan, ...]  # What the finish reads from PostgreSQL's own tables.

    @property
    def caches(self) -> list[WideTable]:
        return sorted({reduction.cache for reduction in self.reductions}, key=lambda cache: cache.name)


def plan(bound: Bound, caches: Sequence[WideTable], answers: Answers, capabilities: Capabilities) -> Plan:
    if any(map(depends_on_row_order, walk(bound.query))):
        raise order_dependent()
    planner = _Planner(caches, answers, capabilities)
    finish = rebuild(bound.query, planner.rewrite_block)
    if not planner.partials:
        raise min(planner.refusals, key=lambda refusal: refusal.reason is Reason.FACT_MISSING)

    parameters = len(answers.parameter_types)
    reductions = {
        rows.match.partial.id: Reduction(
            rows.match.cache,
            rows.query,
            tuple(_lookup_query(lookup, parameters) for lookup in rows.match.lookups),
            rows.match.proof,
        )
        for rows in planner.partials
    }
    types = {id_: [output.form.type for output in each.query.outputs] for id_, each in reductions.items()}
    return Plan(
        tuple(reductions.values()),
        render(finish, types, parameters, bound.names),
        tuple(node for node in walk(finish) if isinstance(node, Scan)),
    )


class _Planner:
    def __init__(self, caches: Sequence[WideTable], answers: Answers, capabilities: Capabilities) -> None:
        self._caches, self._answers, self._capabilities = caches, answers, capabilities
        self._done: dict[Select, Select] = {}  # GROUP BY 1 repeats a subquery, which must stay the same.
        self.partials: list[PartialRows] = []
        self.refusals = [Refusal(Reason.FACT_MISSING, "The statement reads no table.")]

    def rewrite_block(self, node: Node) -> Select | None:
        if not isinstance(node, Select):
            return None
        if node not in self._done:
            self._done[node] = rebuild(node, lambda inner: None if inner is node else self.rewrite_block(inner))
            try:
                self._done[node] = self._rewrite(self._done[node])
            except Refusal as refusal:
                self.refusals.insert(-1, refusal)
        return self._done[node]

    def _rewrite(self, select: Select) -> Select:
        if select.source is None:
            return select
        if free_relations(select):
            raise unsupported("Reading a cache in a correlated subquery")
        joins, used = normalise(select.source, select.where), refs(select)
        matches: list[Match] = []
        while isinstance(found := best_match(joins, used, self._caches, self._answers, self._capabilities), Match):
            matches.append(found)
            joins = found.joins
        if not matches:
            raise found
        finish, partials = split(select, matches, self._answers)
        self.partials += partials
        return finish


def _lookup_query(lookup: Lookup, parameters: int) -> LookupQuery:
    position, value = Ref(0, "c1"), Ref(0, "c2")
    condition = rebuild(lookup.condition, lambda node: value if isinstance(node, Ref) else None)
    select = Select((position,), Partial(0), (condition,))
    return LookupQuery(lookup.column, render(select, {0: [INT4, lookup.column.form.type]}, parameters))
