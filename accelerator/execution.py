"""Carrying out a plan: lookups in PostgreSQL, reductions in the engine, the finish in PostgreSQL."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from accelerator.interface import Cursor, Request
from accelerator.plan_cache.analysis import Planned
from accelerator.plan_cache.speculation import Speculation
from accelerator.routing import RouteTimes, too_many_rows
from accelerator.session.facts import whole_numbers
from accelerator.session.finish import Finish, queue_finish, queue_late_trial, without_nested_loops
from accelerator.session.injected import InjectedSession
from accelerator.session.probe import Probe
from pgwire.batch import CLOSE_STATEMENT, OURS
from pgwire.frontend import BINARY, PORTAL, TEXT, Bind, Parse, close, each_format
from pgwire.values import array_literal
from rewriter.ask_first.questions import CHANGED
from rewriter.lowering.aggregates import ROW_COUNT
from rewriter.lowering.lookup_sql import LookupResult, answered, lookup_arrays, lookup_sql
from rewriter.lowering.session_inputs import Records
from rewriter.physical.nodes import EngineQuery
from rewriter.refusal import Reason, Refusal
from rewriter.select_planner import Reduction
from store.caches.freshness import ReadViews
from store.caches.registry import Store
from store.engine.database import Columns, EngineBusy, EngineError, EngineUnreachable, ResultTooLarge
from store.overlay.read_view import Fetch, fetch
from store.postgres.snapshot import Snapshot
from store.schema.redaction import Widened

_SURELY_TOO_MANY = 4  # Times the limit. A filter would have to leave out most rows.
_CELLS_ON_THE_LOOP = 10_000  # Encoding more than this would hold up other clients.
_MOST_ANSWER_BYTES = 1 << 20

Reduced = list[tuple[Fetch, Columns]]  # One for each of the plan's reductions.


class Outliers(Exception):
    """A view's rows have values outside the nominal physical types that it was planned on. Wider ones may do."""

    def __init__(self, columns: Widened) -> None:
        self.columns = columns


@dataclass(frozen=True, slots=True)
class Execution:
    store: Store
    injected: InjectedSession
    request: Request
    probe: Probe
    planned: Planned
    views: ReadViews
    record: RouteTimes
    max_rows: int
    patience: float
    started: float = field(default_factory=time.monotonic)

    async def reduce(self, speculation: Speculation) -> Reduced:
        """Run the plan's engine queries.

        Raises Unmerged or Overtaken if they may succeed on a later read view, and Outliers if with another plan.
        """
        self._check_one_snapshot()
        self._check_cursor()
        if not self.planned.plan.reductions:
            return []
        reduction = max(
            self.planned.plan.reductions, key=lambda each: each.rows_out / min(each.max_rows, self.max_rows)
        )
        if self.planned.exceeds_rows >= self.max_rows:
            raise too_many_rows(reduction, self.max_rows)
        fetches, results, allowance = [], [], self.max_rows
        redaction = self.planned.redaction
        try:
            await self._check_for_outliers()
            for reduction in self.planned.plan.reductions:
                query = await self._narrowed(reduction)
                if redaction:
                    await self._check_for_overflow(redaction.overflow_checks(query))
                    query = redaction.conformed(query)
                async with self.injected.interruptible():
                    limit = int(min(allowance, reduction.max_rows))
                    if reduction.rows_out > _SURELY_TOO_MANY * limit:
                        await self._count_first(query, limit)
                    fetching = await speculation.fetch(self.views.by_table.values(), query, limit)
                fetches.append(fetching)
                if reduction is self.planned.plan.reductions[-1] and self._parses_early:
                    finish = Parse(OURS, self.finish_sql(fetches).encode(), self.probe.parameter_types)
                    self.injected.next_batch.add(finish.encode())
                    await self.injected.send()
                async with self.injected.interruptible():
                    columns = await self._in_order(await fetching.result())
                allowance -= len(columns[0])
                results.append((fetching, columns))
        except ResultTooLarge as error:
            if not any(each.lookups for each in self.planned.plan.reductions):
                self.planned.exceeds_rows = self.max_rows
            raise too_many_rows(reduction, self.max_rows) from error
        except EngineBusy as error:
            raise Refusal(Reason.ENGINE_BUSY, "Too many statements are waiting for the engine.") from error
        except EngineUnreachable as error:
            raise Refusal(
                Reason.ENGINE_UNREACHABLE, "The cluster is not answering.", "SHOW CACHES says why."
            ) from error
        except EngineError as error:  # Its text could quote a value that the client may not read.
            raise Refusal(Reason.ENGINE_ERROR, "The engine failed.", "The proxy's log says why.") from error
        return results

    async def records(self, speculation: Speculation) -> Records | None:
        """Carry out the plan of a question. None if its answer is too large, or would need a guard in a cursor.

        There the guard runs at the first fetch, when a sample or a setting may differ, and its error cannot be hidden.
        """
        if self.planned.plan.joined_back and not self.request.runs_at_once:
            return None
        reduced = await self.reduce(speculation)
        batch, sql = self.injected.next_batch, self.finish_sql(fetching for fetching, _ in reduced).encode()
        values = self._with_arrays(column for _, each in reduced for column in each)
        batch.add(CLOSE_STATEMENT)  # It may have been parsed early.
        with self._joining_safely(reduced):
            reply = batch.run(sql, self.probe.parameter_types, replace(values, result_formats=(BINARY,)))
        await self.injected.send()
        return Records.of(record or b"" for (record,) in reply.rows) if reply.size <= _MOST_ANSWER_BYTES else None

    def finish_sql(self, fetches: Iterable[Fetch]) -> str:
        plan = self.planned.plan
        return plan.finish if any(each.extra for each in fetches) else plan.ungrouped_finish or plan.finish

    async def finish(self, reduced: Reduced) -> Finish:
        columns = [column for _, each in reduced for column in each]
        sql = self.finish_sql(fetching for fetching, _ in reduced).encode()
        small = sum(map(len, columns)) <= _CELLS_ON_THE_LOOP
        values = self._with_arrays(columns) if small else await asyncio.to_thread(self._with_arrays, columns)
        request, types = self.request, self.probe.parameter_types
        with self._joining_safely(reduced):
            if not self._parses_early:
                self.injected.next_batch.add(Parse(OURS, sql, types).encode())
            finish = queue_finish(
                self.injected.next_batch, request, sql, types, values, reads_postgres=self.planned.reads_postgres
            )
        try:
            trial = finish.trial
            await self.injected.send(last=bool(trial or request.wrapping))
            if trial is None and finish.result.suspended:
                with self._joining_safely(reduced):
                    trial = queue_late_trial(self.injected.next_batch, sql, types, values)
            await self.injected.conclude()
            if finish.later and not await self._is_current_at((finish.later.rows[0][0] or b"").decode()):
                raise _overtaken_by_a_commit()
            for own, original in zip(finish.description.fields, self.probe.fields, strict=True):
                if own.type_oid != original.type_oid or (request.wrapping and own.name != original.name):
                    raise Refusal(Reason.UNSUPPORTED_SQL, "The finishing query's columns are not the original's.")
            if finish.result.overflowed or (trial and (trial.overflowed or trial.suspended)):
                raise Refusal(Reason.TOO_MANY_ROWS, "The result is too large to hold.")
        except Refusal as refusal:
            self.injected.next_batch.add(close(PORTAL, request.bind.portal))
            if isinstance(request.wrapping, Cursor):
                self.injected.next_batch.add(close(PORTAL, request.wrapping.name))
            if self.planned.plan.is_guarded and CHANGED in refusal.detail:
                raise _overtaken_by_a_commit() from None
            raise
        return finish

    @property
    def _parses_early(self) -> bool:
        """Whether PostgreSQL parses the finish while the engine works. A finish with joins may need settings first."""
        return bool(self.planned.plan.reductions) and not self.planned.plan.joins

    def _joining_safely(self, reduced: Reduced) -> AbstractContextManager[None]:
        """Keep nested loops out of a finish in which they could take quadratic time.

        The settings must not reach a function that could keep or show them.
        """
        plan, rows = self.planned.plan, sum(len(columns[0]) for _, columns in reduced)
        would_show = self.planned.calls_readers or "current_setting" in plan.finish
        if would_show or not (plan.joins and plan.joins.are_hashed(rows)):
            return nullcontext()
        return without_nested_loops(self.injected.next_batch, self.probe.settings)

    async def _check_for_outliers(self) -> None:
        if not (redaction := self.planned.redaction):
            return
        found: Widened = ()
        for reduction in self.planned.plan.reductions:
            for check in redaction.outlier_checks(reduction.query):
                async with self.injected.interruptible():
                    counts = await (await fetch(self.views.by_table.values(), check.query, 1)).result()
                found += check.to_widen(sum(int(cell or 0) for cell in column) for column in counts)
        if found:
            raise Outliers(tuple(dict.fromkeys(found)))

    async def _check_for_overflow(self, checks: Iterable[EngineQuery]) -> None:
        for check in checks:
            async with self.injected.interruptible():
                (counts,) = await (await fetch(self.views.by_table.values(), check, 1)).result()
            if counts:
                raise Refusal(Reason.UNSUPPORTED_SQL, "A result may not fit its type, and PostgreSQL would raise that.")

    async def _in_order(self, columns: Columns) -> Columns:
        """Sort the rows for a role with limited rights, as the engine's order follows how hidden rows are stored."""
        if not self.planned.redaction:
            return columns
        is_small = sum(map(len, columns)) <= _CELLS_ON_THE_LOOP
        return _sorted(columns) if is_small else await asyncio.to_thread(_sorted, columns)

    async def _count_first(self, query: EngineQuery, limit: int) -> None:
        """Count a plain scan's rows before fetching them, as fetching too many takes far longer."""
        if not (query.grouped or query.top or query.nested):
            counting = replace(query, outputs=(ROW_COUNT,), grouped=True)
            (counts,) = await (await fetch(self.views.by_table.values(), counting, 1)).result()
            if sum(int(each or 0) for each in counts) > limit:
                raise ResultTooLarge

    def _check_cursor(self) -> None:
        """Refuse a cursor that UPDATE ... WHERE CURRENT OF could name, which must really scan its table."""
        if isinstance(self.request.wrapping, Cursor) and self.planned.may_be_updatable:
            raise Refusal(Reason.UNSUPPORTED_SQL, "A cursor that could be updated is not supported.", "Add ORDER BY.")

    def _check_one_snapshot(self) -> None:
        """Refuse to mix two snapshots: a stale cache may show an earlier state, but only one."""
        snapshots = {self.views.by_table[wide].snapshot for wide in self.planned.plan.caches}
        if len(snapshots | {self.views.snapshot} if self.planned.reads_postgres else snapshots) > 1:
            raise Refusal(Reason.STALE, "A stale cache cannot be combined with rows of another age.", "REFRESH CACHE.")

    async def _is_current_at(self, text: str) -> bool:
        """Whether the caches hold at the finish's snapshot.

        Nothing may commit if a function may read tables.
        """
        later = Snapshot(text, self.store.upstream.epoch)
        if self.planned.calls_readers:
            return later == self.views.snapshot
        return await self.store.freshness.still_current(self.views, self.planned.plan.caches, later, self.patience)

    async def _narrowed(self, reduction: Reduction) -> EngineQuery:
        if not reduction.lookups:
            return reduction.query
        domains = []
        async with self.injected.interruptible():
            for lookup in reduction.lookups:
                view = next(view for view in self.views.by_table.values() if view.is_read_by(lookup.domain))
                domains.append(await self._in_order(await view.distinct_values(lookup.domain)))
        types = self.probe.parameter_types
        replies = [
            self.injected.next_batch.run(
                lookup_sql(lookup, len(types)).encode(),
                types,
                self._with_arrays(lookup_arrays(lookup, values)),
            )
            for lookup, values in zip(reduction.lookups, domains, strict=True)
        ]
        await self.injected.send()
        answers = {
            lookup: LookupResult(values, whole_numbers(reply))
            for lookup, values, reply in zip(reduction.lookups, domains, replies, strict=True)
        }
        return answered(reduction.query, answers)

    def _with_arrays(self, columns: Iterable[Sequence[str | None]]) -> Bind:
        own, arrays = self.request.bind, tuple(map(array_literal, columns))
        formats = each_format(own.formats, len(own.values)) + (TEXT,) * len(arrays)
        return Bind(formats=formats, values=own.values + arrays)


def _overtaken_by_a_commit() -> Refusal:
    return Refusal(Reason.VALIDATING, "Something committed while the statement was being answered.")


def _sorted(columns: Columns) -> Columns:
    rows = sorted(zip(*columns, strict=True), key=lambda row: ["" if cell is None else f"={cell}" for cell in row])
    return list(zip(*rows, strict=True)) or columns
