"""The normal form of a FROM clause, in which the way its joins were written no longer shows.

Any tree of joins is a cross product, then a sequence of LEFT joins, then a filter: inner joins and
filters commute with a LEFT join on its preserved side. Only a FULL join stays a unit.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce

from catalog.types import TEXT, Kind
from rewriter.logical.nodes import (
    Cast,
    Derived,
    Expr,
    FromItem,
    Join,
    JoinKind,
    Operator,
    Ref,
    Relation,
    Scan,
    Select,
    Series,
)
from rewriter.logical.nullability import never_null
from rewriter.logical.trees import free_relations


@dataclass(eq=False, slots=True)
class Group:
    """Inner-joined items, the groups that are LEFT joined to them, and a filter.

    Under a LEFT join, `conditions` also holds that join's ON: filtering its nullable side is the same.
    """

    inner: list[FromItem | FullJoin] = field(default_factory=list)
    left_joined: list[Group] = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)

    def groups(self) -> Iterator[Group]:
        """This group and those nested in it, all of which are on the nullable side of some join."""
        yield self
        for join in self.full_joins:
            yield from join.left.groups()
            yield from join.right.groups()
        for group in self.left_joined:
            yield from group.groups()

    @property
    def scans(self) -> list[Scan]:
        return [item for item in self.inner if isinstance(item, Scan)]

    @property
    def full_joins(self) -> list[FullJoin]:
        return [item for item in self.inner if isinstance(item, FullJoin)]

    @property
    def ids(self) -> set[int]:
        return {item.id for group in self.groups() for item in group.inner if not isinstance(item, FullJoin)}

    @property
    def contents(self) -> Hashable:
        """A value that is equal for equal groups."""
        inner = ((x.left.contents, x.right.contents, *x.on) if isinstance(x, FullJoin) else x for x in self.inner)
        return tuple(inner), tuple(each.contents for each in self.left_joined), tuple(self.conditions)

    def copy(self) -> Group:
        inner = [
            FullJoin(item.left.copy(), item.right.copy(), item.on) if isinstance(item, FullJoin) else item
            for item in self.inner
        ]
        return Group(inner, [group.copy() for group in self.left_joined], list(self.conditions))

    def absorb(self, other: Group, position: int) -> None:
        """Inner-join another group, whose LEFT joins take the given place among ours."""
        self.inner += other.inner
        self.left_joined[position:position] = other.left_joined
        self.conditions += other.conditions

    def make_left(self, join: FullJoin, preserved: Group) -> None:
        """Replace a FULL join by a LEFT join that keeps one of its sides."""
        nullable = join.right if preserved is join.left else join.left
        nullable.conditions += join.on
        preserved.left_joined.append(nullable)
        self.inner.remove(join)
        self.absorb(preserved, 0)


@dataclass(eq=False, slots=True)
class FullJoin:
    left: Group
    right: Group
    on: list[Expr]


def normalise(source: Relation, where: Iterable[Expr]) -> Group:
    """The normal form of a FROM clause and its WHERE, with outer joins reduced."""
    group = _flatten(source)
    group.conditions += where
    reduce_outer_joins(group)
    return group


def _flatten(relation: Relation) -> Group:
    if not isinstance(relation, Join):
        assert isinstance(relation, FromItem)
        return Group([relation])
    left, right = _flatten(relation.left), _flatten(relation.right)
    if relation.kind is JoinKind.FULL:
        return Group([FullJoin(left, right, list(relation.on))])
    right.conditions += relation.on
    if relation.kind is JoinKind.LEFT:
        left.left_joined.append(right)
    else:
        left.absorb(right, len(left.left_joined))
    return left


def reduce_outer_joins(top: Group) -> None:
    """Make LEFT joins inner, and FULL joins LEFT, where a filter discards every row that the join padded.

    Condition: the filter rejects NULLs in a column of the nullable side.
    Example: `a LEFT JOIN b ON p WHERE b.x > 0` becomes `a JOIN b ON p WHERE b.x > 0`.
    Near miss: `WHERE coalesce(b.x, 1) > 0` keeps the padded rows.

    See Galindo-Legaria and Rosenthal, "Outerjoin Simplification and Reordering for Query Optimization", TODS 1997.
    """
    while any(_reduce_one(group) for group in top.groups()):
        pass


def _reduce_one(group: Group) -> bool:
    present = {ref.relation for ref in never_null(group.conditions)}
    for position, nullable in enumerate(group.left_joined):
        padded = {id_ for earlier in group.left_joined[:position] for id_ in earlier.ids}
        must_follow = any(isinstance(item, Series) and free_relations(item) & padded for item in nullable.inner)
        if present & nullable.ids and not must_follow:
            group.absorb(group.left_joined.pop(position), position)
            return True
    for join in group.full_joins:
        for side in (join.left, join.right):
            if present & side.ids:
                group.make_left(join, side)
                return True
    return False


def is_in_order(top: Group) -> bool:
    """Whether each function and LATERAL subselect comes after all that it reads. Inner joins come before LEFT ones."""
    for group in top.groups():
        later = group.ids
        for item in group.inner:
            later -= Group([item]).ids
            if isinstance(item, FromItem) and free_relations(item) & later:
                return False
    return True


def denormalise(group: Group) -> tuple[Relation, tuple[Expr, ...]]:
    """The group as joins again, and the conditions that none of those joins could take."""
    waiting, unjoined = list(group.conditions), group.ids
    relation: Relation | None = None
    for item in group.inner:
        unjoined -= Group([item]).ids
        right = item if not isinstance(item, FullJoin) else _full_join(item)
        if relation is None:
            relation = right
            continue
        # A condition goes to the first join that has its columns, unless it also needs an enclosing group's.
        on = [c for c in waiting if free_relations(c) <= group.ids - unjoined]
        waiting = [c for c in waiting if c not in on]
        relation = Join(JoinKind.INNER, relation, right, tuple(on))
    assert relation is not None
    for nullable in group.left_joined:
        relation = Join(JoinKind.LEFT, relation, *denormalise(nullable))
    return relation, tuple(waiting)


def _full_join(join: FullJoin) -> Relation:
    left, right = (_filtered(*denormalise(side), -min(side.ids)) for side in (join.left, join.right))
    return Join(JoinKind.FULL, left, right, tuple(join.on))


def _filtered(relation: Relation, conditions: tuple[Expr, ...], spare_id: int) -> Relation:
    """Filter one side of a FULL join. It has no WHERE of its own, so it is joined to one empty row instead."""
    return Join(JoinKind.INNER, relation, Derived(spare_id, Select(()), 0), conditions) if conditions else relation


def crossed(relations: Iterable[Relation]) -> Relation:
    return reduce(lambda left, right: Join(JoinKind.INNER, left, right), relations)


def never_null_columns(relation: Relation | None) -> Iterator[Expr]:
    """The columns of a FROM clause that are declared NOT NULL, and that no outer join pads."""
    match relation:
        case Scan(id_, table):
            yield from (Ref(id_, column.name) for column in table.columns if column.not_null)
        case Join(JoinKind.INNER | JoinKind.LEFT as kind, left, right):
            yield from never_null_columns(left)
            yield from never_null_columns(right) if kind is JoinKind.INNER else ()


def equated(condition: Expr) -> tuple[Ref, Ref] | None:
    """The two columns that a condition equates, if `=` between their types is an equivalence."""
    if not isinstance(condition, Operator) or condition.name != "=":
        return None
    match tuple(map(_without_relabel, condition.args)):
        case Ref() as a, Ref() as b if a.type and b.type and a.type.equates(b.type):
            return a, b
    return None


def _without_relabel(expr: Expr) -> Expr:
    match expr:
        case Cast(Ref(type=type_) as column, TEXT.name) if type_ and type_.kind is Kind.TEXT:
            return column
    return expr


def equivalence_classes(pairs: Iterable[tuple[Ref, Ref] | None]) -> dict[Ref, list[Ref]]:
    """Map each column in the pairs to all that they make equal to it, itself included."""
    classes: dict[Ref, list[Ref]] = {}
    for a, b in filter(None, pairs):
        merged = list(dict.fromkeys(classes.get(a, [a]) + classes.get(b, [b])))
        classes.update(dict.fromkeys(merged, merged))
    return classes
