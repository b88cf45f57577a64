"""The rewriter's stages in order. They do no I/O, so the caller asks PostgreSQL what is needed in between.

    parse     text -> Statement     Then look up its names, as `Names`.
    analyze   -> Analysis           Then run its checks and requests in the client's session, for `SessionInputs`.
    plan      -> Plan               Then run its engine queries, and have PostgreSQL run its finish over their rows.

Any stage may raise a `Refusal`, which sends the statement to PostgreSQL.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from rewriter import planner
from rewriter.binder.context import Bound, Names
from rewriter.binder.opening import Literals, opened
from rewriter.binder.parse import Statement
from rewriter.binder.select import bind
from rewriter.logical.nodes import Select
from rewriter.lowering.session_inputs import (
    SessionInputs,
    SessionRequests,
    TraitWanted,
    ZoneWanted,
    privilege_checks,
    session_requests,
)
from rewriter.matching.cache_schema import WideTable
from rewriter.normalize.rules import normalize
from rewriter.physical.nodes import Capabilities


class Analysis(NamedTuple):
    bound: Bound  # Normalised.
    checks: tuple[Select, ...]  # They raise unless the session may read all that the statement names.
    requests: SessionRequests


def analyze(
    statement: Statement, names: Names, literals: Literals | None = None, skip: Collection[object] = ()
) -> Analysis:
    """Bind a statement, normalise it by all rules but those in `skip`, and list what to ask its session.

    Given its `literals`, it opens those that other statements may have otherwise.
    """
    bound = bind(statement, names, literals.slots if literals else {})
    checks = tuple(privilege_checks(bound.query))  # First, as a column that is pruned still needs its privilege.
    query = normalize(opened(bound.query, literals) if literals else bound.query, bound.effects.user_routines, skip)
    return Analysis(replace(bound, query=query), checks, session_requests(query))


def plan(
    bound: Bound,
    caches: Sequence[WideTable],
    inputs: SessionInputs,
    engine: Capabilities,
    progress: planner.Progress | None = None,
) -> planner.Plan | planner.AnswerWanted | TraitWanted | ZoneWanted:
    """Match each select to the caches, push down what the engine computes exactly, and deparse the rest.

    If that takes a zone, a trait or an answer that `inputs` lacks, returns which. The caller adds it and plans again,
    with the same `progress`, so that planning goes on from where it stopped.
    """
    try:
        return planner.plan(bound, caches, inputs, engine, progress or planner.Progress())
    except (TraitWanted, ZoneWanted) as wanted:
        return replace(wanted)  # It may be kept, and so must hold no traceback.
