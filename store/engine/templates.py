"""The SQL of a query with parameters. All but its filters is rendered once, and those for each statement's arguments.

A filter has no fixed text: a test of a coded column, for one, becomes a range of the codes that pass it.
"""

from dataclasses import replace
from functools import lru_cache

from rewriter.physical.nodes import BOOLEAN, ClassOf, EngineQuery, Scalar, Stored, parts
from rewriter.physical.parameters import Arguments, Parameter, ValueNeeded, bound, bound_scalars
from store.engine.dialect import conjunction_sql, query_sql

_Relations = tuple[tuple[str, str], ...]


def bound_sql(query: EngineQuery, guard: str | None, relations: _Relations, arguments: Arguments) -> str:
    if (template := _template(query, guard, relations)) is None:
        return query_sql(bound(query, arguments), guard, dict(relations))
    return "".join(x if isinstance(x, str) else conjunction_sql(bound_scalars(x, arguments)) for x in template)


@lru_cache(256)
def _template(query: EngineQuery, guard: str | None, relations: _Relations) -> list[str | tuple[Scalar, ...]] | None:
    """The query's SQL in pieces, with each filter that has parameters between them. None if any are elsewhere."""
    filters: list[tuple[Scalar, ...]] = []

    def with_holes(own: EngineQuery) -> EngineQuery:
        kinds = set(map(type, parts(own.filter)))
        if Parameter in kinds and ClassOf not in kinds:  # A class is a join as well.
            filters.append(own.filter)
            own = replace(own, filter=(Stored(f"\0{len(filters) - 1}\0", BOOLEAN),))  # No SQL has that character.
        return own.with_nested(with_holes)

    try:
        sql = query_sql(with_holes(query), guard, dict(relations))
    except ValueNeeded:
        return None
    pieces = sql.replace('"\0', "\0").replace('\0"', "\0").split("\0")
    return [filters[int(piece)] if at % 2 else piece for at, piece in enumerate(pieces)]
