"""Running the finishing query in the form that the client asked for: a portal, a cursor or a COPY.

It goes into the client's own portal, where a further Execute or FETCH will find it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from accelerator.interface import CopyOut, Cursor, Request
from accelerator.session.wrappers import parameters_replaced
from pgwire.batch import CLOSE_PORTAL, CLOSE_STATEMENT, OURS, Batch, Reply
from pgwire.frontend import NO_VALUES, PORTAL, STATEMENT, Bind, Execute, Parse, describe
from store.postgres.snapshot import SNAPSHOT_SQL

MAX_RESULT_ROWS = 1_000_000  # The finish's result is held until it is known to be good.

# COPY takes no parameters. Settings that last for the statement keep the partial rows out of its text.
_SETTING = b"'pgwide.partial_rows_%d'"


class Finish(NamedTuple):
    """PostgreSQL's replies to the finishing query, filled in once the batch has been sent."""

    description: Reply  # Of the finishing query.
    result: Reply  # For the client.
    trial: Reply | None  # All its rows, unless the client set a limit.
    later: Reply | None  # A snapshot no earlier than the one that it reads under.


def queue_finish(
    batch: Batch, request: Request, sql: bytes, types: tuple[int, ...], values: Bind, *, reads_postgres: bool
) -> Finish:
    """Queue the messages that run the finish. `sql` must already be parsed as our statement."""
    portal, wrapping = request.bind.portal, request.wrapping

    def snapshot() -> Reply | None:
        return batch.run(f"SELECT {SNAPSHOT_SQL}".encode()) if reads_postgres else None

    def bind(name: bytes, given: Bind = values, formats: tuple[int, ...] = ()) -> None:
        batch.add(Bind(name, OURS, given.formats, given.values, formats).encode())

    def run_utility(text: bytes, parameter_types: tuple[int, ...], given: Bind) -> Reply:
        batch.add(Parse(OURS, text, parameter_types).encode())
        bind(portal, given)
        batch.add(CLOSE_STATEMENT)
        return batch.add(Execute(portal).encode())

    if wrapping is None:
        trial = _queue_trial(batch, values) if request.max_rows is None else None
        bind(portal, formats=request.bind.result_formats)
        batch.add(CLOSE_STATEMENT)  # A portal outlives its statement.
        description, later = batch.add(describe(PORTAL, portal)), snapshot()  # The portal took its own at Bind.
        if request.max_rows is None:
            return Finish(description, Reply(), trial, later)
        client_limits = 0 < request.max_rows <= MAX_RESULT_ROWS
        rows = batch.add(Execute(portal, request.max_rows if client_limits else MAX_RESULT_ROWS).encode())
        return Finish(description, rows, None if client_limits else rows, later)

    description = batch.add(describe(STATEMENT, OURS))
    trial = _queue_trial(batch, values) if isinstance(wrapping, Cursor) else None
    batch.add(CLOSE_STATEMENT)
    if isinstance(wrapping, CopyOut):
        count = len(values.values)
        batch.run(_set_sql(count), bind=values)
        select = parameters_replaced(sql, b"pg_catalog.current_setting(%s)" % _SETTING)
        result = run_utility(b"COPY (%s)%s" % (select, wrapping.after), (), NO_VALUES)
        batch.run(_set_sql(count), bind=Bind(values=(b"",) * count))
    else:
        result = run_utility(wrapping.before + sql, types, values)
    return Finish(description, result, trial, snapshot())


def queue_late_trial(batch: Batch, sql: bytes, types: tuple[int, ...], values: Bind) -> Reply:
    """Queue a trial run for a portal that turned out to have more rows than the client asked for."""
    batch.add(Parse(OURS, sql, types).encode())
    rows = _queue_trial(batch, values)
    batch.add(CLOSE_STATEMENT)
    return rows


@contextmanager
def with_settings(batch: Batch, changes: Mapping[str, str], own: Mapping[str, str]) -> Iterator[None]:
    """Have what is queued inside run with these changes to the session's `own` settings."""

    def queue(values: Mapping[str, str]) -> None:
        if changes:
            calls = (f"pg_catalog.set_config('{name}', ${n}, true)" for n, name in enumerate(changes, 1))
            given = Bind(values=tuple(values[name].encode() for name in changes))
            batch.run(f"SELECT {', '.join(calls)}".encode(), bind=given)

    queue(changes)
    yield
    queue(own)


def _queue_trial(batch: Batch, values: Bind) -> Reply:
    """Queue a full run of the finish, as its error cannot be taken back once the client reads rows by itself."""
    batch.add(Bind(OURS, OURS, values.formats, values.values).encode())
    rows = batch.add(Execute(OURS, MAX_RESULT_ROWS).encode(), drops_rows=True)
    batch.add(CLOSE_PORTAL)
    return rows


def _set_sql(count: int) -> bytes:
    calls = (b"pg_catalog.set_config(%s, $%d, true) IS NULL" % (_SETTING % n, n) for n in range(1, count + 1))
    return b"SELECT " + b", ".join(calls)
