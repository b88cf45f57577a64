"""Rewrites of an engine query that rest on how one cache version is stored. They are made just before it runs.

Plans know nothing of them. They give the same rows, as long as the query reads the version's own tables.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from catalog.types import Kind
from rewriter.logical.nodes import Ref
from rewriter.lowering.relation import nest
from rewriter.matching.cache_schema import Rollup
from rewriter.physical.clustering import shares_of
from rewriter.physical.nodes import (
    BOOLEAN,
    COMPARE,
    EngineQuery,
    Joined,
    Joining,
    Measure,
    Op,
    Operation,
    Output,
    Scalar,
    Stored,
    Value,
    columns_of,
    core,
    may_raise,
    parts,
    replaced,
    summary_of,
    terms_of,
)
from rewriter.physical.operations import TEXTUAL
from store.engine.dialect import type_sql
from store.engine.sharing import COSTLY
from store.schema.layout import Layout

_LEAST_REPEATS = 4  # Rows of the wide table that would be tested, for each of the dimension's.
_STRICT = {*COMPARE, Op.NOT, Op.LIKE, Op.CAST, *(op for op in TEXTUAL if op.value.is_strict)}
_OF_ONE_ROW = (Op.SUM, Op.TOTAL, Op.MIN, Op.MAX)  # Aggregates that return a single row's value.


class _Dimension(NamedTuple):
    mirror: str
    rows: int
    key: Stored  # In the mirror.
    reference: Stored  # In the wide table.
    texts: dict[str, Stored]  # The mirror's columns that the wide table holds as plain text, by their names there.


@lru_cache(1024)
def shortened(query: EngineQuery, layout: Layout, *, feeds_costly: bool = False) -> EngineQuery:
    """`feeds_costly` keeps a grouping, which fills its vectors: a costly output is slow even on one of few rows."""
    if query.nested or query.appended:
        is_costly = any(not summary_of(each).operations.isdisjoint(COSTLY) for each in query.outputs)
        query = query.with_nested(lambda each: shortened(each, layout, feeds_costly=is_costly))
    if query.table == layout.table:
        return _testing_dimensions(query, layout)
    rollup = next((each for each in layout.wide.rollups if each.table == query.table), None)
    return _without_regrouping(query, rollup) if rollup and not feeds_costly else query


def _testing_dimensions(query: EngineQuery, layout: Layout) -> EngineQuery:
    """Test a dimension's text once for each of its rows, and not once for each fact that repeats it.

    Condition: the test is not true for NULLs, as an unmatched fact has, and no key of the dimension repeats.
    Example: `part.name LIKE '%red%'` becomes `part_id IN (SELECT id FROM part WHERE name LIKE '%red%')`.
    Near miss: `part.name IS NULL`; and any filter with a term that may raise, as the test could be its guard.
    """
    for number, dimension in enumerate(_dimensions(layout)):
        terms = list(terms_of(query.filter))
        own = [term for term in terms if _reads_only(term, dimension) and _is_null_for_nulls(term)]
        if not own or may_raise(*terms, *(term for join in query.joins for term in join.on)):
            continue
        rest = tuple(term for term in terms if term not in own)
        if layout.rows * math.prod(shares_of(rest).values()) >= _LEAST_REPEATS * dimension.rows:
            query = replace(query, filter=rest, joins=(*query.joins, _passing(dimension, own, f"passing{number}")))
    return query


def _passing(dimension: _Dimension, terms: list[Scalar], alias: str) -> Joined:
    tests = replaced(tuple(terms), lambda part: dimension.texts[part.name] if isinstance(part, Stored) else None)
    nested, (key,) = nest(alias, EngineQuery(dimension.mirror, (), tests, grouped=False), [dimension.key])
    return Joined(Joining.SEMI, nested, (Operation(Op.EQUAL, (dimension.reference, key), BOOLEAN),))


def _reads_only(term: Scalar, dimension: _Dimension) -> bool:
    is_own = all(column.name in dimension.texts for column in columns_of(term))
    return is_own and all(isinstance(part, Operation | Stored | Value) for part in parts([term]))


def _is_null_for_nulls(scalar: Scalar) -> bool:
    """Whether a scalar is NULL where all its columns are."""
    match scalar:
        case Operation(Op.AND | Op.OR, args):
            return all(map(_is_null_for_nulls, args))
        case Operation(Op.IN, (subject, *_)):
            return _is_null_for_nulls(subject)
        case Operation(op, args):
            return op in _STRICT and any(map(_is_null_for_nulls, args))
    return isinstance(scalar, Stored)


@lru_cache(64)
def _dimensions(layout: Layout) -> list[_Dimension]:
    """The roles that have plain texts, and that are joined on one integer or UUID which does not repeat."""
    found, stored = [], layout.wide.stored

    def is_plain_text(column: Ref) -> bool:
        return column not in layout.dictionaries and type_sql(stored[column].physical) == "VARCHAR"

    for number, role in enumerate(layout.schema.roles):
        if len(role.link) != 1 or layout.join_stats[number].repeated:
            continue
        ((source, own),), mirror = role.link, layout.mirror(number)
        key, reference = layout.source(own), stored.get(source)
        texts = {stored[x].name: layout.source(x) for x in stored if x.relation == number and is_plain_text(x)}
        if texts and reference and {key.physical.kind, reference.physical.kind} in ({Kind.INTEGER}, {Kind.UUID}):
            found.append(_Dimension(mirror.name, mirror.distinct[own.name], key, reference, texts))
    return found


def _without_regrouping(query: EngineQuery, rollup: Rollup) -> EngineQuery:
    """Read a roll-up's rows as they are.

    Condition: the query groups by each of the roll-up's keys that its filter does not fix.
    Example: `SELECT day, sum(s) WHERE kind = 1 GROUP BY day`, on a roll-up by `(day, kind)`.
    Near miss: `WHERE kind IN (1, 2)`; and a query with no keys, which gives a row even where there is none.
    """
    if not (query.grouped and query.keys) or query.joins:
        return query
    settled = set(map(core, query.keys))
    for term in terms_of(query.filter):
        match term:
            case Operation(Op.EQUAL, (Stored() as column, Value())):
                settled.add(column)
    names = {each.name for each in settled if isinstance(each, Stored)}
    if not all(key.name in names for key in rollup.keys.values()):
        return query
    outputs = tuple(filter(None, (_of_one_row(output, rollup) for output in query.outputs)))
    return replace(query, outputs=outputs, grouped=False, split_by=()) if len(outputs) == len(query.outputs) else query


def _of_one_row(output: Output, rollup: Rollup) -> Scalar | None:
    match output:
        case Measure(op, (Stored() as column,), None, physical) if op in _OF_ONE_ROW:
            is_alike = column in rollup.measures.values() and type_sql(column.physical) == type_sql(physical)
            return Stored(column.name, physical) if is_alike else None
    return None if isinstance(output, Measure) else output
