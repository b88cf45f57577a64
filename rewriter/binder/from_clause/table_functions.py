"""Binding a user's function in FROM as the subselect that is its body."""

from dataclasses import replace

from postgast import pg_query_pb2 as pg

from catalog.bodies import Form
from rewriter.binder.context import Bound, Context
from rewriter.binder.from_clause.source import Source, aliased, as_scalar, derived, with_row
from rewriter.binder.inlining.coercion import as_result, with_collation
from rewriter.binder.inlining.expansion import Expansion, null_tests
from rewriter.binder.inlining.inliner import Inliner
from rewriter.binder.parse import strings
from rewriter.binder.routines.inference import Inference
from rewriter.binder.scope import RangeEntry, Scope
from rewriter.logical.nodes import Call, Expr, Query, Select, SetCall
from rewriter.logical.trees import walk
from rewriter.refusal import unsupported


def bind_table_function(context: Context, node: pg.RangeFunction, scope: Scope) -> Source | None:
    """Inline a function in FROM, or raise a Refusal. None if it is not sure to be a user's function.

    Condition: the body is pure, and returns a set or always one row.
    Example: `FROM levels('2026-01-02')` becomes `FROM (SELECT ... WHERE at >= '2026-01-02'::timestamp) AS levels`.
    Near miss: a function that returns no set has one row of NULLs where its `SELECT ... WHERE id = $1` has none.
    """
    written = node.functions[0].list.items[0]
    if not (context.names.checks_calls and (overloads := context.overloads) and written.HasField("func_call")):
        return None
    if not any(each.user_defined for each in overloads.anywhere(strings(written.func_call.funcname)[-1])):
        return None
    call = context.expressions(scope).bind(written)
    call = call.call if isinstance(call, SetCall) else call
    caller = Inference(overloads, call, overloads.parameter_types)
    candidates = caller.functions(call) if isinstance(call, Call) else []
    if not isinstance(call, Call) or len(candidates) != 1 or not candidates[0].overload.user_defined:
        return None
    if node.ordinality or node.coldeflist or node.is_rowsfrom:
        raise unsupported("A user's function with ORDINALITY, a list of columns or ROWS FROM")
    inliner = Inliner(context)
    expansion = inliner.expansion(candidates[0].overload)
    arguments, body = inliner.arguments(expansion, call, candidates[0], caller), expansion.parsed.body
    tests = null_tests(arguments) if expansion.function.is_strict else ()
    if not body.returns_set and (tests or not expansion.has_one_row):
        raise unsupported("A function in FROM that returns no set, and may find no row or several,")
    query = expansion.filled(_as_declared(context, expansion), arguments)
    if not {each.written for each in arguments if each.may_raise} <= set(walk(query, *tests)):
        raise unsupported("Inlining a call that would drop an argument which may raise an error")
    names = tuple(each.name or node.alias.aliasname or body.name for each in body.outputs)
    rows = derived(context, Bound(query, names))
    if tests:
        rows = derived(context, Bound(Select(_values(rows), rows.relation, tests), names))
    context.inlined.append(expansion.parsed)
    rows = replace(rows, entries=[RangeEntry(body.name, None, rows.columns)])
    if not expansion.function.returns_composite:
        rows = with_row(rows) if body.returns_row else as_scalar(rows)
    return aliased(rows, node.alias)


def _as_declared(context: Context, expansion: Expansion) -> Query:
    """The body with the types and collations that the function declares. They apply after it has sorted and grouped."""
    body, fields, overloads = expansion.parsed.body, expansion.parsed.fields or (), expansion.overloads
    if len(fields) != len(body.outputs):
        raise unsupported("A function whose body selects a whole row")
    rows = derived(context, Bound(expansion.query, ("",) * len(fields)))
    inference, exactly = expansion.inference(rows.relation), body.form is Form.PLPGSQL and body.returns_set
    outputs = []
    for column, field, declared in zip(_values(rows), fields, body.outputs, strict=True):
        value = as_result(column, field, declared, overloads, inference, exactly=exactly)
        outputs.append(with_collation(value, column, declared, overloads.routines, inference))
    return expansion.query if tuple(outputs) == _values(rows) else Select(tuple(outputs), rows.relation)


def _values(rows: Source) -> tuple[Expr, ...]:
    return tuple(value for _, value in rows.columns)
