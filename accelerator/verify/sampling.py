"""--verify-sample: trying a share of statements on both a cache and PostgreSQL, before they are answered.

The trial runs on the client's own connection, which alone has its role, its settings and its `now()`. It is then
undone, and the statement is answered as any other: by PostgreSQL, if the trial has withdrawn the cache.

The original is bound just before the probe and executed last. A portal keeps the snapshot of its Bind, which thus
lies between one that is read just before, and the cache's. If nothing relevant committed between those, all agree.
The sampler's counts belong to the event loop. Only the comparison runs on a thread.
"""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from enum import StrEnum, auto

from accelerator.execution import Attempted, Execution
from accelerator.interface import ClientConnection, Request
from accelerator.session.finish import Finish
from accelerator.session.injected import InjectedSession, deadline
from accelerator.verify.result_equivalence import equivalence
from pgwire.batch import CLOSE_STATEMENT, OURS, Batch, Reply
from pgwire.errors import PgError, SqlState
from pgwire.frontend import PORTAL, SYNC, Bind, Execute, Parse, close
from rewriter.refusal import Reason, Refusal
from store.caches.registry import Store
from store.postgres.snapshot import SNAPSHOT_SQL, Snapshot

log = logging.getLogger(__name__)

Attempt = Callable[[InjectedSession, Request], Awaitable[Attempted]]  # Undoes its statements if it fails.

_ORIGINAL, _OWN_ANSWER = OURS + b"_original", OURS + b"_answer"  # Portals.
_MOST_AT_ONCE = 2
_MOST_SECONDS = 10
_TIMER_SECONDS = 0.01
_MOST_BYTES = 4 << 20
_BEFORE = f"SELECT {SNAPSHOT_SQL}, pg_catalog.current_setting('transaction_timeout', true)".encode()
_SET_TIMEOUT = b"SELECT pg_catalog.set_config('statement_timeout', $1, true)"


class Verdict(StrEnum):
    SAME = auto()
    DIFFERENT = auto()
    NOT_CACHED = auto()
    LEFT_TO_THE_PLAN = auto()
    OTHER_SNAPSHOT = auto()
    TOO_COSTLY = auto()
    FAILED_IN_POSTGRES = auto()


class Sampler:
    def __init__(self, store: Store, share: float) -> None:
        self.verdicts = Counter[Verdict]()
        self._store, self._share = store, share
        self._under_way = 0

    def draws(self) -> bool:
        return self._share > 0 and self._under_way < _MOST_AT_ONCE and random.random() < self._share

    async def check(self, client: ClientConnection, request: Request, shape: str, attempt: Attempt) -> None:
        """Run one trial. It raises only what the statement would have met anyway, such as a cancel or a timeout."""
        values = Bind(_OWN_ANSWER, formats=request.bind.formats, values=request.bind.values)
        outer = InjectedSession(_Muted(client))
        self._under_way += 1
        try:
            verdict = await self._try(outer, Request(request.sql, values, request.types, is_trial=True), shape, attempt)
            self.verdicts[verdict] += 1
            log.debug("sample: %s: %s", verdict, shape)
        except (PgError, ConnectionError):
            raise
        except Exception:
            log.exception("could not check a sample")
        finally:
            self._under_way -= 1
        for portal in (_ORIGINAL, _OWN_ANSWER):
            outer.next_batch.add(close(PORTAL, portal))
        await outer.abandon()
        if client.in_transaction:  # After a failure, the last status that the server reported is that of an abort.
            (batch := Batch()).add(SYNC)
            await client.exchange(batch)

    async def _try(self, outer: InjectedSession, request: Request, shape: str, attempt: Attempt) -> Verdict:
        try:
            await outer.send()
            inner = InjectedSession(outer.client)
            before = _bind_original(inner.next_batch, request)
            execution, finish, _ = await attempt(inner, request)
        except Refusal as refusal:
            return Verdict.LEFT_TO_THE_PLAN if refusal.reason is Reason.UNSAFE_FUNCTION else Verdict.NOT_CACHED
        snapshot, transaction_timeout = before.rows[0]
        planned = execution.planned
        types = [field.type_oid for field in execution.probe.fields]
        if not _is_of(Snapshot((snapshot or b"").decode(), execution.views.snapshot.epoch), execution, finish):
            return Verdict.OTHER_SNAPSHOT
        if finish.result.size > _MOST_BYTES or transaction_timeout not in (None, b"0"):  # That one ends the session.
            return Verdict.TOO_COSTLY
        user_routines = planned.analysed.bound.effects.user_routines
        if not (allowed := await asyncio.to_thread(lambda: equivalence(planned.query, types, user_routines))):
            return Verdict.LEFT_TO_THE_PLAN
        if isinstance(expected := await _run_original(outer, execution.probe.settings["statement_timeout"]), Verdict):
            return expected
        if not (difference := await asyncio.to_thread(lambda: allowed.difference(expected.rows, finish.result.rows))):
            return Verdict.SAME
        for wide in execution.planned.plan.caches:
            if (
                (cache := self._store.caches.get(wide.name))
                and cache.version
                and cache.version.layout.table == wide.table
            ):
                cache.withdraw(f"A sampled answer had {difference}. The statement was: {shape}")
        return Verdict.DIFFERENT


def _bind_original(batch: Batch, request: Request) -> Reply:
    before = batch.run(_BEFORE)
    batch.add(Parse(OURS, request.sql, request.types).encode())
    batch.add(Bind(_ORIGINAL, OURS, request.bind.formats, request.bind.values).encode())
    batch.add(CLOSE_STATEMENT)
    return before


def _is_of(earliest: Snapshot, execution: Execution, finish: Finish) -> bool:
    """Whether the cache's answer is the one for every snapshot from `earliest` to its own."""
    views, used = execution.views, execution.planned.plan.caches
    if any(views.by_table[wide].snapshot != views.snapshot for wide in used):
        return False
    if finish.later:  # It read PostgreSQL's tables too.
        return finish.later.rows[0][0] == earliest.text.encode() and earliest == views.snapshot
    maintainers = [views.maintainers.get(wide) for wide in used]
    return earliest == views.snapshot or all(
        each and not each.is_lost and each.is_unchanged(earliest, views.snapshot) for each in maintainers
    )


async def _run_original(injected: InjectedSession, statement_timeout: str) -> Reply | Verdict:
    """Run the original under a timeout of its own, which leaves the statement most of the client's."""
    seconds = min((deadline(0, statement_timeout) or 2 * _MOST_SECONDS) / 2, _MOST_SECONDS)
    batch = injected.next_batch
    batch.run(_SET_TIMEOUT, bind=Bind(values=(b"%d" % max(seconds * 1000, 1),)))
    rows = batch.add(Execute(_ORIGINAL).encode())
    batch.run(_SET_TIMEOUT, bind=Bind(values=(statement_timeout.encode(),)))
    started = time.monotonic()
    try:
        await injected.send()
    except (Refusal, PgError) as error:
        injected.client.raise_if_cancelled()
        if not (isinstance(error, PgError) and error.sqlstate == SqlState.QUERY_CANCELED):
            return Verdict.FAILED_IN_POSTGRES
        if time.monotonic() - started < seconds - _TIMER_SECONDS:  # Not the timeout, so pg_cancel_backend.
            raise
        return Verdict.TOO_COSTLY
    return Verdict.TOO_COSTLY if rows.overflowed else rows


class _Muted:
    """A connection that sends no notices. The client gets them when its statement is really answered."""

    def __init__(self, client: ClientConnection) -> None:
        self._client = client

    @property
    def in_transaction(self) -> bool:
        return self._client.in_transaction

    async def exchange(self, batch: Batch) -> None:
        await self._client.exchange(batch)

    def tell(self, notice: PgError) -> None:
        pass

    def raise_if_cancelled(self) -> None:
        self._client.raise_if_cancelled()

    def cancellable(self) -> AbstractAsyncContextManager[None]:
        return self._client.cancellable()
