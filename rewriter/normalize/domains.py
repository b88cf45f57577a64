"""Domains, which turn any correlation or range join into an equality.

A *domain* is the set of values that the outer rows bring to a condition. The inner rows are joined to it by that
condition, and the result to the outer rows by equality. So the inner rows can be grouped by the domain's first:

    days d LEFT JOIN sale s ON s.at >= d.day AND s.at < d.day + 1
    days d LEFT JOIN (sale s JOIN domain m ON s.at >= m.c1 AND s.at < m.c2) ON m.c1 = d.day AND m.c2 = d.day + 1

See Seshadri, Pirahesh and Leung, "Complex Query Decorrelation", ICDE 1996, and Neumann and Kemper, "Unnesting Arbitrary
Queries", BTW 2015.
"""

from collections.abc import Iterator
from dataclasses import replace

from rewriter.logical.nodes import Derived, Expr, FromItem, Join, JoinKind, Ref, Relation, Select
from rewriter.logical.nullability import never_null
from rewriter.logical.trees import (
    free_relations,
    is_row_local,
    position,
    refs,
    renumbered,
    substitute,
)
from rewriter.normalize.decorrelate import Link, Outer, Unlinked


def by_copy(inner: Select, outer: Outer, ids: Iterator[int]) -> Unlinked | None:
    """Unlink a subquery by a copy of the outer rows.

    Condition: the engine computes the copy, which is marked as shared. It then checks that both runs must agree, and
    that equal values of its columns are identical.
    Example: `(SELECT min(t) FROM b WHERE b.k = a.k AND b.t > a.t)` reads `(SELECT DISTINCT k, t FROM a)` too.
    Near miss: a copy of `(SELECT * FROM a LIMIT 5)` may have other rows.
    """
    free = free_relations(inner)
    columns = sorted(
        (each for each in refs(inner) if each.relation in free), key=lambda each: (each.relation, each.name)
    )
    alone = (leaf for leaf in unpadded(outer.source) if {leaf.id} == free and not free_relations(leaf))
    source = next(alone, outer.source)
    rows = Select(tuple(columns), source, conditions_on(source, outer.conditions), distinct=())
    if not columns or inner.source is None or free_relations(rows):
        return None
    domain = Derived(next(ids), renumbered(rows, ids), len(columns), shared=True)
    keys = {each: Ref(domain.id, position(number), each.type) for number, each in enumerate(columns, 1)}
    links = tuple(Link(key, each, each not in never_null(inner.where)) for each, key in keys.items())
    unlinked = substitute(inner, keys)
    return Unlinked(replace(unlinked, source=Join(JoinKind.INNER, domain, unlinked.source or domain)), links)


def unpadded(relation: Relation) -> Iterator[FromItem]:
    """The items of a FROM clause that no outer join pads."""
    match relation:
        case FromItem():
            yield relation
        case Join(JoinKind.INNER | JoinKind.LEFT as kind, left, right):
            yield from unpadded(left)
            yield from unpadded(right) if kind is JoinKind.INNER else ()


def conditions_on(source: Relation, conditions: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Those of the conditions that read nothing but this part of a FROM clause."""
    return tuple(each for each in conditions if is_row_local(each) and refs(each) and not free_relations(source, each))
