"""Whether PostgreSQL may use nested loops for the joins of a finish.

It has no statistics of partial rows. After a few conditions it expects one, and may then run the other side of a join
again for each of thousands. Without nested loops a join takes linear time, but reads all of a table in which an index
would have found a few rows. So the worst that loops could cost is weighed against what hashing is sure to cost.
"""

from dataclasses import dataclass
from itertools import chain

from rewriter.logical.nodes import (
    Derived,
    Join,
    Node,
    Partial,
    Quantified,
    Query,
    Ref,
    Scan,
    Select,
    SetOperation,
    Subquery,
)
from rewriter.logical.trees import conjuncts, free_relations, nodes_of, refs, walk

_FEW_TO_LOOP_OVER = 50
_FEW_PAIRS = 100_000  # A loop compares these in a few milliseconds, as it would hash as many rows.
_HASHED_PER_ROW = 1_000  # Rows of a table, for each partial row. Past this, looking each up in an index is far faster.


@dataclass(frozen=True, slots=True)
class FinishJoins:
    """What a finish joins its partial rows to. Each number counts rows of PostgreSQL's own tables."""

    indexed: float  # An index has a column that they are joined on.
    unindexed: float
    correlated: float  # They are joined in a subquery that is run for each outer row.
    pairs_partial_rows: bool

    def are_hashed(self, rows: int) -> bool:
        """Whether to forbid nested loops, given how many partial rows there are."""
        at_worst = rows * (self.unindexed + rows * self.pairs_partial_rows)
        if at_worst > _FEW_PAIRS + self.indexed + self.unindexed + rows * self.correlated:
            return True
        return rows >= _FEW_TO_LOOP_OVER and not self.correlated and self.indexed <= _HASHED_PER_ROW * rows


def joins_of(finish: Query) -> FinishJoins | None:
    """None if a finish has no joins."""
    if not _has_joins(finish):
        return None
    selects = list(nodes_of(Select, finish))
    correlated = set(nodes_of(Scan, *(each for each in selects if free_relations(each) and _has_joins(each))))
    others = set(nodes_of(Scan, finish)) - correlated
    joined_on = _joined_on(selects, finish)
    indexed = {each for each in others if not joined_on.isdisjoint(_indexed_columns(each))}
    readers = len(list(nodes_of(Partial, finish))) + sum(each.shared for each in nodes_of(Derived, finish))
    return FinishJoins(_rows(indexed), _rows(others - indexed), _rows(correlated), readers > 1)


def _joined_on(selects: list[Select], finish: Query) -> set[Ref]:
    """The columns that a table may be looked up by: in a condition on two relations, or given by a subselect."""
    conditions = chain(*(each.where for each in selects), *(each.on for each in nodes_of(Join, finish)))
    joining = (each for each in conjuncts(conditions) if len({column.relation for column in refs(each)}) > 1)
    return refs(*joining, *(output for each in selects if each is not finish for output in each.outputs))


def _indexed_columns(scan: Scan) -> list[Ref]:
    return [Ref(scan.id, column.name) for column in scan.table.columns if column.is_indexed]


def _rows(scans: set[Scan]) -> float:
    return sum(each.table.rows for each in scans)


def _has_joins(query: Query) -> bool:
    return any(map(_is_join, walk(query)))


def _is_join(node: Node) -> bool:
    match node:
        case Join() | Subquery("EXISTS") | Quantified(candidates=Select() | SetOperation()):
            return True
    return False
