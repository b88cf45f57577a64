"""The expression that takes the place of a call of a function that returns one value."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rewriter.binder.inlining.coercion import as_result
from rewriter.binder.inlining.expansion import Argument, Expansion, null_tests
from rewriter.binder.routines.inference import DEFAULT_COLLATION
from rewriter.logical.nodes import (
    NULL,
    Construct,
    Expr,
    Node,
    Parameter,
    Quantified,
    Query,
    Ref,
    Select,
    Subquery,
    Syntax,
)
from rewriter.logical.nullability import nullifying
from rewriter.logical.trees import children, contains, is_constant, is_row_local, size_of, substitute, uncast, walk

_MOST_NODES = 600  # Functions that call one another and repeat their arguments grow exponentially.
_CHOICES = (Syntax.CASE, Syntax.CASE_OF, Syntax.COALESCE, Syntax.AND, Syntax.OR, Syntax.IN, Syntax.NOT_IN)


def inlined_value(
    expansion: Expansion, arguments: Sequence[Argument], *, may_query: bool, is_eager: bool
) -> Expr | None:
    """The body as an expression of the arguments. None, or a Refusal, if the call must stay one.

    Condition: the body is one expression or, if it `may_query`, one aggregate. It has the default collation, and
    keeps each argument that reads a column or calls a function. If `is_eager`, it evaluates each that might raise.
    Example: for a STRICT `f(x numeric)` that is `coalesce(x, 0)`, `f(n)` becomes
    `CASE WHEN n::numeric IS NOT NULL THEN coalesce(n::numeric, 0) END`.
    Near miss: if f ignores its argument, `f(count(*))` stays, or its select would no longer aggregate.
    """
    query, body, fields = expansion.query, expansion.parsed.body, expansion.parsed.fields or ()
    if body.returns_set or body.returns_row or len(fields) != 1 or not expansion.has_one_row:
        return None
    assert isinstance(query, Select)
    (output,), (declared,), inference = query.outputs, body.outputs, expansion.inference(query)
    routines = expansion.overloads.routines
    is_expression = not query.source and is_row_local(output)
    if not (is_expression or (may_query and all(_is_atom(each.written) for each in arguments))):
        return None
    if body.name in expansion.effects.user_routines or not routines.is_plain(declared.type):
        return None
    collation = routines.types[declared.type].collation
    if collation and not (collation == DEFAULT_COLLATION and inference.has_default_collation(output)):
        return None
    result = as_result(output, fields[0], declared, expansion.overloads, inference, exactly=False)
    if not is_expression and (query.source or not isinstance(output, Subquery)):
        result = Subquery("", replace(query, outputs=(result,)))

    value = expansion.filled(result, arguments)
    if expansion.function.is_strict:
        if contains(Quantified, output):
            return None  # PostgreSQL's own inlining drops the test for NULL here, though NULL = ANY('{}') is false.
        tests = null_tests(_unless_strict_in(output, expansion, arguments))
        test = Construct(Syntax.AND, tests) if len(tests) > 1 else next(iter(tests), None)
        value = Construct(Syntax.CASE, (test, value, NULL)) if test else value
    if size_of(value) > _MOST_NODES:
        return None
    kept, evaluated = set(walk(value)), set(_always_evaluated(value))
    for each in arguments:
        if each.written not in kept and (each.may_raise or not is_constant(each.written)):
            return None
        if is_eager and each.may_raise and each.written not in evaluated:
            return None
    return value


def _unless_strict_in(output: Expr, expansion: Expansion, arguments: Sequence[Argument]) -> list[Argument]:
    """The arguments of which it is not certain that a NULL makes the body NULL anyway."""
    if expansion.effects.user_routines or not all(each.is_strict for each in expansion.overloads.routines.casts):
        return list(arguments)
    columns = {Parameter(number): Ref(0, str(number)) for number in range(1, len(arguments) + 1)}
    strict = nullifying(substitute(output, columns))
    return [each for each, column in zip(arguments, columns.values(), strict=True) if column not in strict]


def _is_atom(expr: Expr) -> bool:
    return is_constant(expr) or isinstance(uncast(expr), Ref)


def _always_evaluated(node: Node) -> Iterator[Node]:
    yield node
    is_choice = isinstance(node, Construct) and node.syntax in _CHOICES
    for child in () if isinstance(node, Query) else children(node)[: 1 if is_choice else None]:
        yield from _always_evaluated(child)
