"""Uncorrelated subqueries as constants, so that the engine can filter by them.

Each is replaced by a placeholder, which is a constant like `now()`. The expressions that lowering would want of any
constant are then asked for, all in one question:

    WHERE at > (SELECT max(at) FROM sale) - interval '7 days'    asks for the whole of the right side

Where a placeholder is left in the finish, its subquery takes its place again.
Near miss: `(SELECT at FROM sale ORDER BY amount LIMIT 1)` might break a tie in two ways.
"""

from dataclasses import replace
from typing import NamedTuple

from catalog.types import BUILTIN
from rewriter.ask_first.questions import Answer, Questions, Use, gives_default_collation
from rewriter.logical.nodes import Derived, Expr, Node, Placeholder, Query, Select, Subquery
from rewriter.logical.trees import contains, free_relations, is_constant, rebuild, substitute, walk
from rewriter.lowering.session_inputs import SessionInputs, session_requests


class WithConstants(NamedTuple):
    query: Query  # With the placeholders.
    session_inputs: SessionInputs
    subqueries: dict[Expr, Expr]  # By placeholder, as the finish runs them.
    answer: Answer


def with_constants(query: Query, questions: Questions, session_inputs: SessionInputs) -> WithConstants | None:
    """Ask for the subqueries that the engine could use as constants. None if there are none. Raises Unanswered."""
    kept: set[Subquery] = set()
    while True:
        replaced, subqueries = _replaced(query, kept)
        wanted = _wanted(replaced)
        used = set(walk(*wanted))
        idle = {x for key, x in subqueries.items() if not (key in used and questions.can_ask(x.query, Use.VALUE))}
        if not idle:
            break
        kept |= idle  # There may be others inside them.
    question = substitute(Select(wanted), subqueries)
    if not wanted or not (answer := questions.ask(question)):
        return None
    numbers = {
        expr: number
        for expr, asked, number, oid in zip(wanted, question.outputs, answer.first_row(), answer.types, strict=True)
        if gives_default_collation(asked, session_inputs) or not _may_be_text(oid)
    }
    questions.subqueries.update(subqueries)
    finished = {key: replace(each, query=questions.rewritten(each.query)) for key, each in subqueries.items()}
    constants = replace(session_inputs.traced, numbers={**session_inputs.traced.numbers, **numbers})
    session_inputs = replace(session_inputs, constants=constants)
    return WithConstants(replaced, session_inputs, dict[Expr, Expr](finished), answer)


def _replaced(query: Query, kept: set[Subquery]) -> tuple[Query, dict[Expr, Subquery]]:
    placeholders: dict[Subquery, Expr] = {}

    def edit(node: Node) -> Node | None:
        if isinstance(node, Subquery) and node not in kept and not free_relations(node):
            return placeholders.setdefault(node, Placeholder(f"(subquery {len(placeholders) + 1})"))
        return node if isinstance(node, Derived) and node.sealed else None

    return rebuild(query, edit), {key: subquery for subquery, key in placeholders.items()}


def _wanted(query: Query) -> tuple[Expr, ...]:
    conditions = (each for node in walk(query) if isinstance(node, Select) for each in node.where if is_constant(each))
    constants = dict.fromkeys((*session_requests(query).constants.outputs, *conditions))
    return tuple(each for each in constants if contains(Placeholder, each))


def _may_be_text(type_oid: int) -> bool:
    return type_oid not in BUILTIN or bool(BUILTIN[type_oid].collation)
