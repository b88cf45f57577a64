"""What clients send, message by message, and mutations of it. It suits the shop's tables."""

from tests.fuzz.mutations import mutated_bytes, mutated_list
from tests.support.wire import FLUSH, SYNC, bind, close, describe, execute, frame, parse, query

TOTALS = "SELECT action, count(*) FROM activity_log GROUP BY 1 ORDER BY 1"
_ABOVE = "SELECT count(*) FROM activity_log WHERE quantity > $1"
_RUN = [bind(), describe("P"), execute()]

_EXCHANGES = [
    [query(TOTALS), query("SHOW pgwide.last_route")],
    [query(f"BEGIN; SET TimeZone = 'Asia/Tokyo'; {TOTALS}; SELECT 1 / 0"), query(TOTALS), query("ROLLBACK")],
    [parse(_ABOVE, "s", [23]), describe("S", "s"), FLUSH, bind([b"\0\0\0\5"], "s", binary=True), execute(), SYNC],
    [parse("BEGIN"), *_RUN, parse(TOTALS), *_RUN, parse(_ABOVE), bind(["3"]), execute(), SYNC, query("COMMIT")],
    [query("BEGIN"), parse(TOTALS), bind(portal="p"), execute("p", 1), SYNC, execute("p", 2), close("P", "p"), SYNC],
    [parse(TOTALS, "s"), bind(statement="s", portal="p"), describe("P", "p"), FLUSH, execute("p", 2), close("S", "s")],
    [query(f"BEGIN; DECLARE p CURSOR WITH HOLD FOR {TOTALS}; FETCH 2 IN p"), query("COMMIT"), execute("p"), SYNC],
    [query(f"COPY ({TOTALS}) TO STDOUT"), parse(f"COPY ({TOTALS}) TO STDOUT (FORMAT binary)"), *_RUN, SYNC],
    [query("CREATE TEMP TABLE t (n int); COPY t FROM STDIN"), frame(b"d", b"1\n"), frame(b"c"), query(TOTALS)],
    [query("CREATE TEMP TABLE t (n int)"), parse("COPY t FROM STDIN"), *_RUN, SYNC, frame(b"f", b"no\0"), SYNC],
    [parse("SHOW pgwide.last_route", "s"), bind(statement="s", binary=True), describe("P"), execute(max_rows=1), SYNC],
    [query("SHOW CACHES"), parse(f"EXPLAIN CACHE {TOTALS}"), *_RUN, SYNC, query("SHOW pgwide.mode")],
    [query("BEGIN ISOLATION LEVEL REPEATABLE READ"), query(TOTALS), query("SAVEPOINT a"), parse(TOTALS), *_RUN],
    [query("SET client_encoding = LATIN1"), query(TOTALS.encode() + b" -- \xe9"), query("")],
    [frame(b"F", b"\0\0\0\x59\0\0\0\0\0\0"), query(TOTALS)],  # A FunctionCall of version().
]
MESSAGES = [message for exchange in _EXCHANGES for message in exchange]


def mutated_exchange(random):
    """Every message has its true length, so a server can read them all."""
    messages = random.choice(_EXCHANGES) + random.choice(([], *_EXCHANGES))
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(messages))
        tag, body = messages[at][:1], messages[at][5:]
        match random.randrange(8):
            case 0:
                messages[at] = frame(random.choice([*(each[:1] for each in MESSAGES), random.randbytes(1)]), body)
            case 1 | 2 | 3:
                messages[at] = frame(tag, mutated_bytes(random, body))
            case _:
                messages = mutated_list(random, messages, MESSAGES) or [SYNC]
    return messages
