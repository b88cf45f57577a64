"""EXPLAIN CACHE: the steps by which a cache would answer a select, or the reason why none would."""

import asyncio
from collections.abc import Iterator

from accelerator.accelerator import Accelerator, cache_route
from accelerator.engine_sql import laid_out, with_user_names
from accelerator.execution import Execution
from accelerator.interface import ClientConnection, postgres_route
from pgwire.errors import PgError
from rewriter.logical.open_literals import spliced
from rewriter.physical.nodes import columns_of
from rewriter.physical.parameters import bound
from rewriter.refusal import Reason, Refusal
from rewriter.select_planner import Reduction
from store.overlay.read_view import Fetch

Step = tuple[str, str]  # Its name and its detail.


async def explain(accelerator: Accelerator, client: ClientConnection, sql: bytes) -> list[Step]:
    """Explain a select to a role that may run it. One with limited rights is not shown the engine's half."""
    try:
        execution, reduced = await accelerator.rehearse(client, sql)
    except Refusal as refusal:
        if refusal.reason is Reason.ERROR and isinstance(refusal.__cause__, PgError):
            raise refusal.__cause__ from None
        return explained_refusal(refusal)
    planned, plan = execution.planned, execution.planned.plan
    questions = planned.compiled.questions.values() if planned.compiled else ()
    steps = [("route", cache_route(plan))]
    steps += [("asked first", spliced(each.finish, planned.arguments).decode()) for each in questions]
    for reduction, (fetch, columns) in zip(plan.reductions, reduced, strict=True):
        if not (plan.is_sealed or execution.planned.redaction):
            steps += await asyncio.to_thread(list, _engine_steps(execution, reduction, fetch))
        steps.append(("partial rows", str(len(columns[0]))))
    steps += [("joined back", scan.table.name) for scan in plan.joined_back]
    return [*steps, ("finish", execution.finish_sql(fetch for fetch, _ in reduced).decode())]


def explained_refusal(refusal: Refusal) -> list[Step]:
    hint = [("hint", refusal.hint)] if refusal.hint else []
    return [("route", postgres_route(refusal.reason)), ("reason", refusal.detail), *hint]


def _engine_steps(execution: Execution, reduction: Reduction, fetch: Fetch) -> Iterator[Step]:
    for match in reduction.matches:
        cache = match.cache
        kind = "cache" if cache in execution.planned.plan.caches else "mirror"
        yield kind, f"{cache.name}, on {cache.schema.roles[0].table.name}"
        yield from (("proof", step) for step in match.proof)
        for rollup in (each for each in cache.rollups if each.table in fetch.query.tables):
            columns = ", ".join(column.name for column in columns_of(*rollup.keys))
            yield "roll-up", f"{rollup.name}, " * bool(rollup.name) + (f"by {columns}" if columns else "of all rows")
    if fetch.is_folded:
        yield "folded in", f"commits that are not merged yet, by {'the engine' if fetch.is_lent else 'the kernel'}"
    yield from (("lookup", execution.lookups.sql(each).decode()) for each in reduction.lookups)
    query, nested_names = with_user_names(bound(fetch.query, fetch.arguments), [each.wide for each in fetch.versions])
    sql, dialect, runs_on = execution.store.backend.explain(fetch.versions, query)
    if runs_on := "the kernel, on a copy of the roll-up in memory" if fetch.is_in_memory else runs_on:
        yield "runs on", runs_on
    yield "engine", laid_out(sql, dialect, nested_names)
