"""Scripted exchanges give the same messages through the proxy as directly."""

import pytest

from pgwire.framing import MAX_WHOLE, ProtocolError, Splitter
from tests.support.database import FORCE
from tests.support.sales import TOTALS, wait_for_lock_wait
from tests.support.waiting import wait_until
from tests.support.wire import FLUSH, SYNC, bind, close, describe, execute, frame, parse, query

ABOVE = "SELECT count(*) FROM sale WHERE amount > $1"
SINCE = "SELECT count(*) FROM sale WHERE day > '01/02/2024'"
BEGIN = [parse("BEGIN"), bind(), execute()]
RUN = [bind(), execute(), SYNC]
STATE = query("SELECT name, setting FROM pg_settings UNION SELECT name, '' FROM pg_prepared_statements ORDER BY 1")

# By name: the messages, and the route of the last statement among them.
SCRIPTS = {
    "named statement, twice": (
        [parse(ABOVE, "s"), describe(b"S", "s"), FLUSH, *[bind(["5"], "s", binary=True), execute(), SYNC] * 2],
        "cache:c",
    ),
    "binary parameter": ([parse(ABOVE, types=[21]), bind([b"\0\7"]), execute(), SYNC], "cache:c"),
    "unnamed statement survives": ([parse(TOTALS), *RUN, *RUN], "cache:c"),
    "a query destroys it": ([parse(TOTALS), SYNC, query(TOTALS), *RUN], None),
    "BEGIN in the same Sync": ([*BEGIN, parse(TOTALS), *RUN], "cache:c"),
    "portal read in parts": (
        [
            *(query("BEGIN"), parse(TOTALS), bind(portal="p"), execute("p", 2), SYNC),
            *(describe(b"P", "p"), execute("p", 2), execute("p"), close(b"P", "p"), SYNC),
        ],
        "cache:c",
    ),
    "portal's name reused by a cursor": (
        [
            *(parse(TOTALS), bind(portal="p"), execute("p"), SYNC, query("BEGIN; DECLARE p CURSOR FOR SELECT 1")),
            *(describe(b"P", "p"), SYNC),
        ],
        None,
    ),
    "portal's name taken": (
        [query("BEGIN; DECLARE p CURSOR FOR SELECT 1"), parse(TOTALS), bind(portal="p"), execute("p"), SYNC],
        "postgres:error",
    ),
    "a pipeline is not committed early": (
        [
            *(parse("INSERT INTO other VALUES (1)"), bind(), execute(), parse(ABOVE), bind(["x"]), execute(), SYNC),
            query("TABLE other"),
        ],
        None,
    ),
    "an error skips to the Sync": ([parse("nonsense"), parse(TOTALS), *RUN], "postgres:error"),
    "bad parameter": ([query("BEGIN"), parse(ABOVE), bind(["x"]), execute(), SYNC], "postgres:error"),
    "error in the finish": ([query("BEGIN"), query("SELECT 1 / (count(*) - 30000) FROM sale")], "postgres:error"),
    "failed transaction": ([query("BEGIN; SELECT 1 / 0"), query(TOTALS)], "postgres:error"),
    "a refusal keeps the transaction": (
        [query("BEGIN; SAVEPOINT a"), query("SELECT * FROM sale LIMIT 1"), query("RELEASE a"), STATE],
        None,
    ),
    "settings and statements are left as they were": ([query("BEGIN"), query(TOTALS), STATE], None),
    "a second Parse of a name fails": (
        [parse("SELECT 1", "s"), SYNC, parse(TOTALS, "s"), SYNC, bind(statement="s"), execute(), SYNC],
        "postgres:prepared_statement",
    ),
    "statement replaced by SQL": (
        [
            *(parse("SELECT count(*) FROM sale", "s"), SYNC),
            *(query("DEALLOCATE s; PREPARE s AS SELECT count(*) FROM city"), bind(statement="s"), execute(), SYNC),
        ],
        "postgres:prepared_statement",
    ),
    "literal read under earlier settings": (
        [parse(SINCE, "s"), SYNC, query("SET DateStyle = DMY"), bind(statement="s"), execute(), SYNC],
        "postgres:prepared_statement",
    ),
    "literal that names a moment": (
        [parse("SELECT count(*) FROM sale WHERE day < $$today$$"), *RUN],
        "postgres:prepared_statement",
    ),
    "another encoding": ([query("SET client_encoding = LATIN1"), query(TOTALS)], "postgres:session_setting"),
    "a notice from the parser": ([query(f"SELECT count(*) AS {'a' * 70} FROM sale")], "postgres:session_setting"),
    "long messages": (
        [query(f"SELECT repeat('x', {3 * MAX_WHOLE}) /* {'y' * 2 * MAX_WHOLE} */"), query(TOTALS)],
        "cache:c",
    ),
    "COPY both ways": (
        [
            *(query("BEGIN; CREATE TEMP TABLE t (n int); COPY t FROM STDIN"), frame(b"d", b"1\n"), frame(b"c")),
            *(query("COPY t TO STDOUT; ROLLBACK"), query(TOTALS)),
        ],
        "cache:c",
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_script(shared_sales, name):
    messages, route = SCRIPTS[name]
    replies = []
    with shared_sales.connect(proxied=False) as direct, shared_sales.connect(**FORCE) as proxied:
        for client in (direct, proxied):
            client.send(*messages)
            replies.append([client.read_until() for message in messages if message[:1] in b"QS"])
        assert replies[1] == replies[0]
        assert route in (None, proxied.route())


def test_copy_over_the_extended_protocol_ignores_its_first_sync(sales):
    sales.proxied.send(parse("COPY other FROM STDIN"), *RUN)
    sales.proxied.read_until(b"G")
    sales.proxied.send(frame(b"d", b"1\n"), frame(b"c"), SYNC)
    assert sales.proxied.reply().tag == "COPY 1"
    sales.check(TOTALS)


@pytest.mark.parametrize(
    ("setting", "sqlstate"), [("lock_timeout", "55P03"), ("statement_timeout", "57014"), (None, "57014")]
)
def test_an_interrupted_probe_is_not_retried_and_spoils_nothing(sales, setting, sqlstate):
    sales.direct.must("CREATE TABLE t (n int) PARTITION BY LIST (n); CREATE TABLE t1 PARTITION OF t DEFAULT")
    client, holder = sales.proxied, sales.connect(proxied=False)
    client.must("CREATE CACHE t FOR TABLE t")
    holder.must("BEGIN; LOCK t1")
    if setting:
        client.must(f"SET {setting} = 100")
    client.send(query("SELECT count(*) FROM t"))
    if not setting:
        wait_for_lock_wait(sales)
        client.cancel()
    assert client.reply().sqlstate == sqlstate
    holder.must("COMMIT")
    client.must("RESET ALL; BEGIN")
    assert (client.must(TOTALS).status, client.route()) == ("T", "cache:c")


def test_a_cancel_stops_a_wait_for_validation(sales):
    holder = sales.connect(proxied=False)
    sales.direct.must("INSERT INTO other VALUES (1)")
    holder.must("BEGIN; LOCK city")
    sales.proxied.send(query("BEGIN"), query("SELECT count(*) FROM sale"))
    sales.proxied.reply()
    wait_for_lock_wait(sales)
    sales.proxied.cancel()
    reply = sales.proxied.reply()
    assert (reply.sqlstate, reply.status) == ("57014", "E")


def test_one_cancel_stops_one_statement(shared_sales):
    client = shared_sales.connect(**FORCE)
    client.send(query("SELECT pg_sleep(60)"), query(TOTALS))
    sleeping = f"SELECT wait_event FROM pg_stat_activity WHERE pid = {client.pid}"
    wait_until(lambda: shared_sales.direct.value(sleeping) == "PgSleep")
    client.cancel()
    assert [client.reply().sqlstate for _ in range(2)] == ["57014", None]


def test_a_client_that_does_not_read_holds_back_the_server(shared_sales):
    with shared_sales.connect() as client:
        client.send(query("SELECT repeat('x', 1000), generate_series(1, 100000000)"))
        state = f"SELECT wait_event FROM pg_stat_activity WHERE pid = {client.pid}"
        # A proxy that buffered would let the server run on, and it would not be seen blocked so often in a row.
        wait_until(lambda: all(shared_sales.direct.value(state) == "ClientWrite" for _ in range(500)))
    wait_until(lambda: not shared_sales.direct.must(state).rows)


@pytest.mark.parametrize("step", [1, 7, 1 << 16])
def test_the_splitter_loses_nothing_however_the_bytes_arrive(step):
    stream = (
        frame(b"T", b"abc")
        + frame(b"D", b"row") * 3
        + frame(b"D", bytes(MAX_WHOLE * 2 * (step > 7)))
        + frame(b"Z", b"I")
    )
    splitter = Splitter(bulk=b"D")
    pieces = [piece for at in range(0, len(stream), step) for piece in splitter.feed(stream[at : at + step])]
    assert b"".join(piece.data for piece in pieces) == stream
    assert (pieces[0].tag, pieces[-1].tag) == (b"T", b"Z")
    assert max(len(piece.data) for piece in pieces) <= MAX_WHOLE + step
    with pytest.raises(ProtocolError):
        splitter.feed(b"D\0\0\0\3")
