"""The SQL by which PostgreSQL evaluates a lookup, and the engine query with its results put in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count, cycle, islice

from catalog.types import INT4, TEXT, Kind
from rewriter.logical.deparse import render
from rewriter.logical.nodes import (
    Collate,
    Construct,
    Expr,
    Number,
    Operator,
    Partial,
    Ref,
    Select,
    SortKey,
    Syntax,
    Tail,
    WindowCall,
)
from rewriter.logical.trees import builtin, builtin_operator
from rewriter.physical.nodes import (
    BOOLEAN,
    ClassOf,
    EngineQuery,
    Lookup,
    LookupQuery,
    OneOf,
    Op,
    Operation,
    PhysicalType,
    Scalar,
)
from rewriter.physical.parameters import Arguments, Parameter, Trace
from rewriter.refusal import unsupported

Texts = Sequence[Sequence[str | None]]  # For each column of a lookup's domain.

_MOST_LISTED = 32


@dataclass(frozen=True, slots=True)
class LookupResult:
    texts: Texts
    rows: Sequence[Sequence[int]]  # What `lookup_sql` returned for them.


@lru_cache(512)
def lookup_sql(lookup_query: LookupQuery, parameters: int) -> str:
    """A select of the positions that pass, or of each with the first of its class: -1 if the two print apart."""
    position = Ref(0, "c1")

    def in_class(name: str, value: Expr) -> Expr:
        return WindowCall(builtin(name, value), False, None, (lookup_query.expr,), (), "", ())

    if lookup_query.is_test:
        select = Select((position,), Partial(0), (lookup_query.expr,))
    else:
        shown = Collate(builtin("concat", lookup_query.expr), 'pg_catalog."C"')
        is_alike = builtin_operator("=", shown, in_class("first_value", shown))
        first = Construct(Syntax.CASE, (is_alike, in_class("min", position), Number("-1")))
        select = Select((position, first), Partial(0))
    return render(select, {0: [INT4, *(operand.physical.type for operand in lookup_query.operands)]}, parameters)


def lookup_arrays(lookup_query: LookupQuery, texts: Texts) -> Texts:
    """The parameters of `lookup_sql`."""
    return [list(map(str, range(len(texts[0])))), *texts[: len(lookup_query.operands)]]


def as_range(lookup_query: LookupQuery) -> tuple[str, Expr] | None:
    """The operator and the other operand, if a lookup tests whether a text that has no ties is before or after that."""
    match lookup_query.expr, lookup_query.domain.outputs:
        case Operator("<" | "<=" | ">" | ">=" as name, (Ref(), bound)), (text,) if lookup_query.is_test:
            collation = text.physical.type.collation
            return (name, bound) if text.physical.kind is Kind.TEXT and collation and collation.deterministic else None
    return None


def order_sql(lookup_query: LookupQuery, parameters: int) -> str:
    """A select of the positions of a lookup's values but NULL, in the order of those. It takes the same arrays."""
    value = Ref(0, "c2")
    present, order = Construct(Syntax.IS_NOT_NULL, (value,)), Tail((SortKey(value, ""),))
    select = Select((Ref(0, "c1"),), Partial(0), (present,), tail=order)
    return render(select, {0: [INT4, lookup_query.operands[0].physical.type]}, parameters)


def answered(
    query: EngineQuery, results: Mapping[LookupQuery, LookupResult], arguments: Arguments
) -> tuple[EngineQuery, Arguments]:
    """The query with its lookups' results in it, and its arguments.

    Where those only leave a few texts of some columns, the texts are further arguments, so the query is a known one.
    """
    passing: dict[Scalar, set[str | None]] = {}
    for test in _text_filters(query):
        result, (subject,) = results[test.lookup_query], test.subjects
        texts = result.texts[test.lookup_query.domain.outputs.index(subject)]
        own = {texts[at] for (at,) in result.rows}
        passing[subject] = passing.get(subject, own) & own
    if not passing or not all(0 < len(each) <= _MOST_LISTED and None not in each for each in passing.values()):
        return _with_results(query, results), arguments
    lengths = tuple((subject, 1 << (len(texts) - 1).bit_length()) for subject, texts in passing.items())
    listed = (text for subject, length in lengths for text in islice(cycle(sorted(passing[subject], key=str)), length))
    return _with_lists(query, lengths, len(arguments)), [*arguments, *listed]


@lru_cache(512)
def _text_filters(query: EngineQuery) -> list[Lookup]:
    """A query's lookups, if each is a term of its own filter, and tests one text."""
    terms = [each for each in query.filter if isinstance(each, Lookup) and len(each.subjects) == 1]
    in_all = sum(isinstance(part, Lookup) for each in query.queries() for part in each.scalars())
    return terms if len(terms) == in_all and all(x.subjects[0].physical.kind is Kind.TEXT for x in terms) else []


@lru_cache(512)
def _with_lists(query: EngineQuery, lengths: tuple[tuple[Scalar, int], ...], first: int) -> EngineQuery:
    (trace := Trace()).close(())
    numbers, terms = count(first), [each for each in query.filter if not isinstance(each, Lookup)]
    for subject, length in lengths:
        items = (Parameter(next(numbers), PhysicalType(TEXT), trace) for _ in range(length))
        terms.append(Operation(Op.IN, (subject, *items), BOOLEAN))
    return replace(query, filter=tuple(terms))


def _with_results(query: EngineQuery, results: Mapping[LookupQuery, LookupResult]) -> EngineQuery:
    done: dict[Lookup, Scalar] = {}

    def edit(scalar: Scalar) -> Scalar | None:
        if isinstance(scalar, Lookup) and scalar not in done:
            done[scalar] = _value(scalar, results[scalar.lookup_query])
        return done[scalar] if isinstance(scalar, Lookup) else None

    return query.with_scalars(edit).with_nested(lambda nested: _with_results(nested, results))


def _value(lookup: Lookup, result: LookupResult) -> Scalar:
    lookup_query, subjects = lookup.lookup_query, lookup.subjects
    texts = tuple(tuple(result.texts[lookup_query.domain.outputs.index(subject)]) for subject in subjects)
    if lookup_query.is_test:
        passing = sorted(at for (at,) in result.rows)
        if len(subjects) == 1:
            return OneOf(subjects[0], tuple(texts[0][at] for at in passing))
        numbers = [1] * len(texts[0])
        for at in passing:
            numbers[at] = 2
        return ClassOf(subjects, texts, tuple(numbers), ("f", "t"), lookup.physical)
    firsts = [first for _, first in sorted(result.rows, key=lambda row: row[0])]
    if -1 in firsts:
        raise unsupported("Grouping by an expression whose equal values print apart")
    classes = {first: number for number, first in enumerate(dict.fromkeys(firsts), 1)}
    numbered = ClassOf(subjects, texts, tuple(map(classes.__getitem__, firsts)))
    if lookup.operand is None:
        return numbered
    if len(classes) == len(firsts):
        operand = lookup_query.operands[lookup.operand]  # The cast keeps it from being held as a code.
        return Operation(Op.CAST, (operand,), lookup.physical)
    return replace(numbered, labels=tuple(result.texts[lookup.operand][at] for at in classes), physical=lookup.physical)
