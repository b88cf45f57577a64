"""Asking PostgreSQL about each value of a lookup's subject, and putting its answers in the engine's query."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from catalog.types import INT4, Kind
from rewriter.render import render
from rewriter.scalars import ClassOf, EngineQuery, Lookup, OneOf, Scalar
from rewriter.tree import Partial, Ref, Select, WindowCall, builtin


@lru_cache(512)
def lookup_sql(lookup: Lookup, parameters: int) -> str:
    """It takes an array of positions and one of values. It returns the positions that pass, or each with its class."""
    position = Ref(0, "c1")
    if lookup.form.kind is Kind.BOOLEAN:
        select = Select((position,), Partial(0), (lookup.expr,))
    else:
        first_alike = WindowCall(builtin("min", position), False, None, (lookup.expr,), (), "", ())
        select = Select((position, first_alike), Partial(0))
    return render(select, {0: [INT4, lookup.subject.form.type]}, parameters)


def answer(lookup: Lookup, values: Sequence[str | None], rows: Sequence[Sequence[int]]) -> Scalar:
    texts = tuple(values[row[0]] for row in rows)
    if lookup.form.kind is Kind.BOOLEAN:
        return OneOf(lookup.subject, texts)
    classes = tuple(number for _, number in rows)
    return lookup.subject if len(set(classes)) == len(classes) else ClassOf(lookup.subject, texts, classes)


def answered(query: EngineQuery, answers: Mapping[Scalar, Scalar]) -> EngineQuery:
    terms, split_by = (tuple(answers.get(each, each) for each in scalars) for scalars in (query.filter, query.split_by))
    return replace(query, filter=terms, split_by=split_by).with_nested(lambda nested: answered(nested, answers))
