"""A running proxy goes on serving, and logs no traceback, whatever messages and statements it is sent.

The planner is fuzzed here because its stages ask PostgreSQL in between, and trust it to have accepted the statement.
They log any exception but a Refusal.
"""

import json
import socket
import struct
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from tests.fuzz.exchanges import TOTALS, mutated_exchange
from tests.fuzz.mutations import chunks, mutated_bytes
from tests.fuzz.nestings import DOUBLING, NESTINGS, nested
from tests.fuzz.rounds import fuzz
from tests.fuzz.statements import mutated_case
from tests.shop.loading import load_shop
from tests.support.database import FORCE, TRACEBACK, Database
from tests.support.front_door import GSS_REQUEST, SSL_REQUEST
from tests.support.wire import CANCEL_REQUEST, PROTOCOL_3_0, SYNC, TERMINATE, frame

HANG_SECONDS = 30
MOST_COST = 50_000  # In PostgreSQL's estimate. A mutation can turn a join into a product.
CUBE = """
CREATE CACHE cube AS SELECT action, day, product_name, count(*), sum(quantity), min(amount)
FROM activity_log JOIN product USING (product_id) GROUP BY ROLLUP (action, day, product_name)
"""


@pytest.fixture(scope="module")
def shop(server, tmp_path_factory):
    with Database(server, tmp_path_factory.mktemp("fuzz")) as db:
        load_shop(db, rows=500)
        db.direct.must("CREATE ROLE fuzzer LOGIN; GRANT SELECT ON ALL TABLES IN SCHEMA public TO fuzzer")
        db.direct.must("ALTER ROLE fuzzer SET pgwide.mode = force; ALTER ROLE fuzzer SET jit = off")
        db.proxied.must("CREATE CACHE wide FOR TABLE activity_log")
        db.proxied.must(CUBE)
        yield db


@contextmanager
def unharmed(db):
    start = db.proxy.log_path.stat().st_size
    yield
    db.proxied.must("SELECT")  # By now it has logged what went before.
    with db.proxy.log_path.open(errors="replace") as log:
        log.seek(start)
        assert TRACEBACK not in (logged := log.read()), logged


def startup(db):
    return frame(b"", struct.pack("!i", PROTOCOL_3_0) + f"user\0fuzzer\0database\0{db.name}\0\0".encode())


def send_until_closed(db, parts, hang_up=False):
    address = db.proxy.host, db.proxy.port
    with unharmed(db), socket.create_connection(address, HANG_SECONDS) as peer, suppress(ConnectionError):
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for part in parts:
            peer.sendall(part)
        if hang_up:
            with suppress(OSError):  # The proxy was first.
                peer.shutdown(socket.SHUT_WR)
        while peer.recv(1 << 16):
            pass


def test_garbage(shop):
    """After a false length the other side may rightly wait for more, so the client hangs up."""
    openings = [
        b"",
        b"",
        SSL_REQUEST,
        GSS_REQUEST,
        frame(b"", struct.pack("!3i", CANCEL_REQUEST, 0, 0)),
        b"\x16\3\1\0\4",
    ]

    def generate(random):
        parts = [random.choice(openings), startup(shop), b"".join(mutated_exchange(random))]
        at = random.randrange(len(parts))
        parts[at] = (
            random.randbytes(random.randrange(200)) if random.random() < 0.2 else mutated_bytes(random, parts[at])
        )
        return chunks(random, b"".join(parts))

    fuzz(40, generate, lambda parts: send_until_closed(shop, parts, hang_up=True))
    shop.check(TOTALS)


def test_mutated_messages(shop):
    """The connection closes only once the proxy has worked its way to the Terminate."""

    def generate(random):
        return chunks(random, b"".join([startup(shop), *mutated_exchange(random), SYNC, TERMINATE]))

    fuzz(30, generate, lambda parts: send_until_closed(shop, parts))
    shop.check(TOTALS)


def test_mutated_statements(shop):
    routes = Counter()
    timeout = {"user": "fuzzer", "statement_timeout": f"{HANG_SECONDS}s"}
    with shop.connect(proxied=False, **timeout) as direct, shop.connect(**timeout) as proxied:

        def check(case):
            plan = direct.extended(f"EXPLAIN (FORMAT json) {case.sql}", case.params)
            if plan.error or json.loads(plan.text[0][0])[0]["Plan"]["Total Cost"] > MOST_COST:
                return
            with unharmed(shop):
                assert proxied.extended(case.sql, case.params).sqlstate != "57014", "it hangs"
            routes[proxied.route().partition(":")[0]] += 1

        fuzz(100, mutated_case, check)
    assert routes["cache"] > routes["postgres"], "too few statements get through the planner"


@pytest.mark.parametrize("name", NESTINGS)
def test_deep_nesting_and_long_chains(shop, name):
    """EXPLAIN CACHE does not hand PostgreSQL what the parser refuses, which could keep it busy for ever."""
    with shop.connect(statement_timeout=f"{HANG_SECONDS}s", **FORCE) as client:
        for depth in (8, 1200) if name in DOUBLING else (20, 1200):
            with unharmed(shop):
                assert client.simple(f"EXPLAIN CACHE {nested(name, depth)}").sqlstate != "57014", f"{depth} hangs"
