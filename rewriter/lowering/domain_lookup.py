"""Lookups: PostgreSQL evaluates an expression once for each value of its operands, and the engine uses the results.

A lookup is exact because the engine lists every combination of values that its rows have. It is made only where those
are few, where equal values print alike, and where the client may be shown them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rewriter.logical.nodes import (
    Construct,
    Expr,
    FromItem,
    Node,
    Placeholder,
    Quantified,
    Ref,
    Scan,
    Select,
    Subquery,
    Syntax,
)
from rewriter.logical.trees import contains, free_relations, is_row_local, position, rebuild, refs, substitute, walk
from rewriter.physical.cardinality import distinct
from rewriter.physical.nodes import (
    BOOLEAN,
    COUNT,
    EngineQuery,
    Lookup,
    LookupQuery,
    Scalar,
    Stored,
    columns_of,
    core,
    fitted_in,
    operands,
    parts,
)

MAX_LOOKUP_VALUES = 6_000

Lower = Callable[[Expr], Scalar | None]


@dataclass(frozen=True, slots=True, eq=False)
class Domain:
    """The table whose values a lookup lists. They pass through the client's session, so it must be allowed them."""

    table: str
    known: Lower  # Its columns.
    rows: Mapping[int, float]  # Of each relation that it stands for.
    can_read: Callable[[Scan], bool]  # In a test's subquery.
    hidden: frozenset[str]  # The engine's columns whose values it may not be shown.

    def test(self, expr: Expr, lower: Lower, *, may_read: bool) -> Lookup | None:
        is_apt = is_row_local(expr) or (may_read and self._is_semi_join(expr))
        found = self._lookup(expr, lower, is_test=True) if is_apt else None
        return found and Lookup(*found, BOOLEAN)

    def number(self, expr: Expr, lower: Lower) -> Lookup | None:
        """A class number, which is the same for two rows exactly where the expression is."""
        found = self._lookup(expr, lower, is_test=False)
        return found and Lookup(*found, COUNT)

    def stand_ins(self, expr: Expr, lower: Lower) -> dict[Expr, Scalar] | None:
        """A stand-in for each operand. Together they give the same result, and have one value for each result."""
        if not (found := self._lookup(expr, lower, is_test=False)):
            return None
        place = found[1].operands.index
        return {part: Lookup(*found, value.physical, place(value)) for part, value in operands_of(expr, lower).items()}

    def _lookup(self, expr: Expr, lower: Lower, *, is_test: bool) -> tuple[tuple[Scalar, ...], LookupQuery] | None:
        own = [column for column in refs(expr) if column.relation in free_relations(expr)]
        if not (own and all(map(self.known, own)) and (is_test or is_row_local(expr))):
            return None
        if contains(Placeholder, expr):
            return None
        lowered = operands_of(expr, lower)
        values = tuple(dict.fromkeys(lowered.values()))
        is_hidden = any(column.name in self.hidden for column in columns_of(*values))
        if is_hidden or fitted_in(*values) or any(value.physical.shown_scale for value in values):
            return None
        subjects, size = tuple(dict.fromkeys(map(core, values))), self._size(lowered)
        shared = next((part for part in parts(values[:1]) if all(_follows(each, part) for each in values)), None)
        if isinstance(shared, Scalar) and distinct(shared) <= size:
            subjects, size = (core(shared),), distinct(shared)
        if size > MAX_LOOKUP_VALUES:
            return None
        columns = {part: Ref(0, position(values.index(value) + 2)) for part, value in lowered.items()}
        domain = EngineQuery(self.table, tuple(dict.fromkeys((*values, *subjects))))
        return subjects, LookupQuery(substitute(expr, columns), values, domain, is_test, size)

    def _is_semi_join(self, expr: Expr) -> bool:
        match expr:
            case Construct(Syntax.NOT, (negated,)):
                return self._is_semi_join(negated)
            case Subquery("EXISTS", Select() as inner) | Quantified("=", "ANY", Ref(), Select() as inner):
                relations = (node for node in walk(inner) if isinstance(node, FromItem))
                return not inner.tail.limit and all(isinstance(x, Scan) and self.can_read(x) for x in relations)
        return False

    def _size(self, lowered: Mapping[Expr, Scalar]) -> float:
        """The estimated number of combinations. The columns of one relation have no more than it has rows."""
        by_relations: dict[frozenset[int], set[Scalar]] = {}
        for part, value in lowered.items():
            by_relations.setdefault(frozenset(column.relation for column in refs(part)), set()).add(value)
        return math.prod(
            min(math.prod(map(distinct, values)), math.prod(self._rows(id_) for id_ in ids))
            for ids, values in by_relations.items()
        )

    def _rows(self, relation: int) -> float:
        return rows + 1 if (rows := self.rows.get(relation, 0)) > 0 else math.inf


def operands_of(expr: Expr, lower: Lower) -> dict[Expr, Scalar]:
    """The largest parts of an expression that the engine can evaluate and group by."""
    lowered: dict[Expr, Scalar] = {}

    def visit(node: Node) -> Node | None:
        is_wanted = isinstance(node, Expr) and refs(node) and is_row_local(node)
        if isinstance(node, Expr) and is_wanted and (value := lower(node)) and not value.physical.has_minus_zero:
            lowered[node] = value
            return node
        return None

    rebuild(expr, visit)
    return lowered


def _follows(value: Scalar, part: object) -> bool:
    """Whether `value` reads its columns only through `part`."""
    return value == part or (not isinstance(value, Stored) and all(_follows(each, part) for each in operands(value)))
