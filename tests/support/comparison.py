"""Asking PostgreSQL and the proxy the same question, in each of the ways a client can ask."""

from contextlib import contextmanager
from enum import Enum

from tests.support.oracle import assert_same


class Way(Enum):
    SIMPLE = "the simple protocol"
    EXTENDED = "the extended protocol"
    BINARY = "binary results, inside BEGIN READ ONLY"


def ways_to_ask(params):
    return [way for way in Way if way is not Way.SIMPLE or not params]


def compare(direct, proxied, way, sql, params=(), ordered=False):
    """Assert that both clients get the same reply. Returns the proxy's, and the route it took."""
    __tracebackhide__ = True
    route = "unknown"
    try:
        with _asking(direct, way, sql, params) as want, _asking(proxied, way, sql, params) as got:
            route = proxied.route()
        assert_same(want, got, ordered)
    except (AssertionError, OSError) as failure:
        failure.add_note(f"statement: {sql}\nparameters: {list(params)}\nover: {way.value}\nroute: {route}")
        raise
    return got, route


def check(direct, proxied, sql, route="cache", params=(), ordered=False):
    """Compare in every way. The route must be `route` or start with it and a colon; None allows any.

    Returns the first reply, which is in text format.
    """
    __tracebackhide__ = True
    replies = []
    for way in ways_to_ask(params):
        reply, taken = compare(direct, proxied, way, sql, params, ordered)
        assert route is None or f"{taken}:".startswith(f"{route}:"), (
            f"the route is {taken}, not {route}\nstatement: {sql}\nover: {way.value}\nerror: {reply.error}"
        )
        replies.append(reply)
    return replies[0]


@contextmanager
def read_only_transaction(client):
    client.must("BEGIN READ ONLY")
    try:
        yield
    finally:
        client.must("ROLLBACK")


@contextmanager
def _asking(client, way, sql, params):
    """The reply, while the statement is still the session's latest."""
    if way is Way.BINARY:
        with read_only_transaction(client):
            yield client.extended(sql, params, binary=True)
    else:
        yield client.simple(sql) if way is Way.SIMPLE else client.extended(sql, params)
