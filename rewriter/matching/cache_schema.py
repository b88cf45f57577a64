"""A cache as the matcher sees it: a tree of table roles, and what was counted when it was built.

Within a cache, a `Ref`'s relation is the index of a role.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from catalog.tables import Catalog, Table
from catalog.types import Kind
from rewriter.logical.nodes import Aggregate, Call, Expr, Operator, Quantified, Ref
from rewriter.logical.trees import refs, substitute, walk
from rewriter.lowering.session_inputs import SessionInputs
from rewriter.physical.clustering import Order, order_of
from rewriter.physical.nodes import Op, Operation, Scalar, Stored, columns_of, only_where, parts


@dataclass(frozen=True, slots=True)
class TableRole:
    """One use of a table: the city of the user and the city of the store are two roles."""

    name: str
    table: Table
    link: tuple[tuple[Ref, Ref], ...] = ()  # (column of an earlier role, own column), all equal.
    required: bool = True  # An inner join. Otherwise LEFT, with a flag that says whether it matched.


@dataclass(frozen=True, slots=True)
class Grouping:
    """What an aggregate cache computes of its wide table."""

    keys: tuple[Expr, ...]  # In the order in which they are first written.
    sets: tuple[tuple[Expr, ...], ...]
    aggregates: tuple[Aggregate, ...]


@dataclass(frozen=True, slots=True)
class RollupSchema:
    """A roll-up that was added to a cache."""

    name: str
    keys: tuple[Expr, ...]  # It is sorted by these.
    aggregates: tuple[Aggregate, ...]


@dataclass(frozen=True, slots=True)
class CacheSchema:
    """What a cache stores. The first role is the fact, and a required role links only to required ones."""

    roles: tuple[TableRole, ...]
    columns: tuple[Ref, ...]
    conditions: tuple[Expr, ...] = ()  # Over required roles.
    cluster_by: tuple[Ref, ...] = ()
    grouping: Grouping | None = None
    outputs: tuple[tuple[str, Expr], ...] = ()  # The definition's select list.
    holds_more: bool = False  # Than its definition, even if the engine can evaluate all its conditions.
    rollups: tuple[RollupSchema, ...] = ()

    @property
    def computed(self) -> tuple[Expr, ...]:
        """The keys and aggregates of all the cache's roll-ups."""
        parts: list[Grouping | RollupSchema] = [*filter(None, [self.grouping]), *self.rollups]
        return tuple(expr for part in parts for expr in (*part.keys, *part.aggregates))

    @property
    def listed(self) -> tuple[Expr, ...]:
        """The definition's select list, with its keys and aggregates."""
        parts = (*self.grouping.keys, *self.grouping.aggregates) if self.grouping else ()
        return (*(expr for _, expr in self.outputs), *parts)

    def source(self, column: Ref) -> Ref | None:
        """The column that this one is joined to, if it is part of its role's link."""
        return next((source for source, own in self.roles[column.relation].link if own == column), None)

    def sources(self, column: Ref) -> Iterator[Ref]:
        """The column and those it is joined to in turn. All are equal wherever it is not NULL."""
        yield column
        if source := self.source(column):
            yield from self.sources(source)

    def stand_in(self, column: Ref) -> Ref | None:
        """The column that a join key can be read from, and so need not be stored: its source, if identical."""
        source = self.source(column)
        if source and source.type and column.type and column.type.equal_means_identical(source.type):
            return source if source.type.collation == column.type.collation else None
        return None

    def ancestry(self, role: int) -> set[int]:
        """The role, and those that must have matched for it to match."""
        return {role}.union(*(self.ancestry(source.relation) for source, _ in self.roles[role].link))

    def describe(self, column: Ref) -> str:
        return f"{self.roles[column.relation].name}.{column.name}"


@dataclass(frozen=True, slots=True)
class JoinStats:
    """The duplicates and orphans counted in one role's join, before any filter. Constraints can lie; these cannot.

    Proofs only ask whether a count is zero. After incremental maintenance, one that is not zero need not be exact.
    """

    repeated: int = 0  # Key values that more than one of the role's rows has.
    unmatched: int = 0  # Rows that reached the join and found nothing.
    orphans: int = 0  # Those of them with no NULL in the key.
    unreferenced: int | None = None  # The role's rows that nothing joins to, if a key promises none.


@dataclass(frozen=True, eq=False)
class Rollup:
    """A wide table, grouped. It has a column for each of these keys and measures of that table."""

    table: str  # In the engine.
    keys: Mapping[Scalar, Stored]  # It is sorted by these.
    measures: Mapping[Hashable, Stored]  # By `measure_identity`.
    rows: int  # Roughly.
    largest_sum: int  # That the engine can hold, as a `PhysicalType.bound`.
    name: str | None = None  # If it was added by one.
    is_beside_wide: bool = False  # One query may read both it and the wide table.

    @cached_property
    def columns(self) -> frozenset[str]:
        """The columns of the wide table that the roll-up's keys read."""
        return frozenset(column.name for column in columns_of(*self.keys))

    @property
    def held(self) -> list[Stored]:
        """Its own columns."""
        return [*self.keys.values(), *self.measures.values()]

    @cached_property
    def order(self) -> Order:
        return order_of(self.keys)

    @cached_property
    def tests(self) -> frozenset[Operation]:
        """The tests against constants within its keys and measures."""
        identities: Iterable[Any] = self.measures
        within = parts([*self.keys, *(each for _, args, terms in identities for each in (*args, *terms))])
        tests = (each for each in within if isinstance(each, Operation) and each.physical.kind is Kind.BOOLEAN)
        return frozenset(each for each in tests if len(each.args) > 1 and not columns_of(*each.args[1:]))


def measure_identity(op: Op, args: tuple[Scalar, ...], filter_terms: Iterable[Scalar]) -> Hashable:
    return op, args, frozenset(filter_terms)


@dataclass(frozen=True, slots=True, eq=False)
class WideTable:
    """A cache as it was built: its schema, its columns in the engine, its join statistics and its roll-ups."""

    name: str
    table: str  # In the engine.
    schema: CacheSchema
    catalog: Catalog
    stored: Mapping[Ref, Stored]
    flags: Mapping[int, Stored]  # For each role that is not required: whether it matched.
    filter: tuple[Scalar, ...]  # What every row passed.
    join_stats: tuple[JoinStats, ...]
    rows: int  # Roughly.
    rollups: tuple[Rollup, ...] = ()
    dimensions: tuple[WideTable, ...] = ()  # Its other tables' mirrors, each as a cache of that table alone.
    hidden: frozenset[str] = frozenset()  # The engine's columns that the session may not read in every row.
    expressions: Mapping[Expr, Ref] = field(default_factory=dict)  # The stored ones, each with its key in `stored`.

    @property
    def order(self) -> Order:
        return order_of(self.stored[column] for column in self.schema.cluster_by)

    def matched(self, role: int) -> tuple[Scalar, ...]:
        """The test of whether the role matched; none if it did in every row."""
        can_fail = role in self.flags and any(self.join_stats[each].unmatched for each in self.schema.ancestry(role))
        return (self.flags[role],) if can_fail else ()

    def stored_expressions(self, fact: int, session_inputs: SessionInputs) -> dict[Expr, Stored]:
        """The stored expressions, over the relation with id `fact`, whose functions a session takes for built-in."""
        return {
            substitute(expr, {each: replace(each, relation=fact) for each in refs(expr)}): self.stored[column]
            for expr, column in self.expressions.items()
            if all(session_inputs.is_builtin(n) for n in walk(expr) if isinstance(n, Call | Operator | Quantified))
        }

    def value(self, column: Ref, *, matched: bool = False) -> Scalar | None:
        """The column in the engine, or None if the cache lacks it. `matched`: only where its role did."""
        if column in self.stored:
            return self.stored[column]
        source = self.schema.stand_in(column)
        if source is None or (value := self.value(source, matched=True)) is None:
            return None
        type_ = self.schema.roles[column.relation].table.column(column.name).type
        guard = () if matched else self.matched(column.relation)
        return only_where(guard, value, replace(value.physical, type=type_))
