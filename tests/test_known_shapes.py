"""A known shape takes its compiled plan and one round trip, and any change still applies to the very next statement."""

import itertools
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from accelerator.plan_cache.guessing import guessed
from pgwire.frontend import Bind
from rewriter.logical.nodes import Parameter
from rewriter.lowering.session_inputs import Constant
from tests.support.database import FORCE, Database
from tests.support.oracle import assert_same
from tests.support.processes import Server
from tests.support.sales import wait_for_lock_wait
from tests.support.waiting import wait_until
from tests.support.wire import SYNC, bind, describe, execute, parse, query
from tests.support.wiretap import Wiretap

SCHEMA = """
CREATE ROLE staff; CREATE ROLE reader LOGIN IN ROLE staff; CREATE ROLE outsider; CREATE ROLE owner;
CREATE SCHEMA mine;
CREATE TYPE size AS ENUM ('small', 'large');
CREATE TABLE city (city_id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE sale (
    sale_id int PRIMARY KEY, city_id int NOT NULL REFERENCES city, amount int, price numeric(8, 2), weight float8,
    day date, at timestamptz, code char(3), size size, buyer uuid, note text, doc jsonb);
CREATE TABLE target (city_id int PRIMARY KEY, goal int);
CREATE TABLE elsewhere (n int);
INSERT INTO city VALUES (1, 'Oslo'), (2, 'Lima'), (3, 'Évry');
INSERT INTO target VALUES (1, 10), (2, 20), (3, 30);
INSERT INTO sale SELECT i, 1 + i % 3, i % 100, i % 700 / 7.0, i % 13 / 4.0, DATE '2024-01-01' + i % 90,
    TIMESTAMPTZ '2024-01-01 00:00Z' + i * interval '17 min', chr(97 + i % 5),
    (ARRAY['small', 'large'])[1 + i % 2]::size, md5((i % 4)::text)::uuid, 'note ' || i,
    jsonb_build_object('k', 'v' || i) FROM generate_series(1, 8000) i;
CREATE VIEW big AS SELECT * FROM sale WHERE amount > 50;
ALTER VIEW big OWNER TO owner;
CREATE FUNCTION net(int) RETURNS int STABLE RETURN $1 - 1;
CREATE FUNCTION label(text) RETURNS text STABLE LANGUAGE plpgsql AS 'DECLARE BEGIN RETURN $1; END';
REVOKE ALL ON FUNCTION net, label FROM PUBLIC;
GRANT EXECUTE ON FUNCTION net, label TO staff;
GRANT SELECT ON ALL TABLES IN SCHEMA public TO staff;
GRANT SELECT ON sale TO owner;
GRANT USAGE ON SCHEMA mine TO PUBLIC;
ANALYZE;
"""
TOTALS = "SELECT upper(name), sum(amount) FROM sale JOIN city USING (city_id) WHERE amount > {} GROUP BY 1 ORDER BY 1"
OF_VIEW = "SELECT count(*) FROM big WHERE amount > {}"
OF_FUNCTION = "SELECT sum(net(amount)) FROM sale WHERE amount > {}"
LABELLED = "SELECT label(name), count(*) FROM sale JOIN city USING (city_id) WHERE amount > {} GROUP BY name"
JOINED_BACK = "SELECT goal, count(*) FROM sale JOIN target USING (city_id) WHERE amount > {} GROUP BY 1"

_amounts = itertools.cycle(range(11, 90))


class Pair:
    """A session through the proxy, and one like it that goes straight to PostgreSQL."""

    def __init__(self, db, user):
        self.db, self.proxied, self.direct = db, db.connect(user=user, **FORCE), db.connect(proxied=False, user=user)

    def both(self, sql):
        for client in (self.direct, self.proxied):
            client.must(sql)

    def ask(self, sql, params=None):
        """Assert PostgreSQL's own reply, and return what passed between the proxy and the server for it."""
        traffic = self.db.tap.listen_to(self.proxied)
        want, self.reply = (
            x.simple(sql) if params is None else x.extended(sql, params) for x in (self.direct, self.proxied)
        )
        self.db.tap.listen_to(self.proxied)
        assert_same(want, self.reply)
        self.route = self.proxied.route() if self.reply.status != "E" else "postgres:error"
        return traffic

    def assert_known(self, sql, params=None, batches=1):
        """It needs no probe, and so no planning. On a busy machine, the guard may go ahead for a while."""
        traffic = self.ask(sql, params)
        assert (is_probed(traffic), self.route) == (False, "cache:c"), (sql, params)
        wait_until(lambda: traffic.batches <= batches or self.ask(sql, params).batches <= batches)

    def learn(self, template):
        """Ask a shape until it is known."""
        wait_until(lambda: self.ask(template.format(next(_amounts))).batches == 1 and self.route == "cache:c")


def is_probed(traffic):
    return any(b"set_config('join_collapse_limit'" in body for _, body in traffic.sent)


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with (
        Server({"wal_level": "logical"}) as server,
        Wiretap(server) as tap,
        Database(server, tmp_path_factory.mktemp("known"), by_way_of=tap) as database,
    ):
        database.tap = tap
        database.direct.must(SCHEMA)
        database.proxied.must("CREATE CACHE c FOR TABLE sale")
        database.proxied.must("ALTER CACHE c ADD ROLLUP hourly (date_trunc('hour', at), sale.city_id, sum(amount))")
        yield database


@pytest.fixture
def reader(db):
    pair = Pair(db, "reader")
    with pair.proxied, pair.direct:
        yield pair


@contextmanager
def changed(db, change, undoing):
    db.direct.must(change)
    try:
        yield
    finally:
        db.direct.must(undoing)


def total(condition):
    return f"SELECT count(*), sum(amount) FROM sale JOIN city USING (city_id) WHERE {condition}"


BUYERS = (
    "cfcd2084-95d5-65ef-66e7-dff9f98764da",
    "c4ca4238a0b923820dcc509a6f75849b",
    "c81e728d9d4c2f636f067f89cc14862c",
)
DAYS = ("2024-01-10", "2024-02-29", "2023-12-01")
TIMES = ("2024-01-10 08:15:00", "2024-03-31T01:30:00Z", "2024-02-02 02:02:02.5+05:30")
VARIED = [
    (total("amount BETWEEN {} AND 95 OR amount = 7"), (10, 94, 1000)),
    (total("name = '{}'"), ("Oslo", "Évry", "it''s")),
    (total("name IN ('Lima', '{}') AND code <> 'a'"), ("Oslo", "Lima", "")),
    (total("name BETWEEN 'Évry' AND '{}'"), ("Oslo", "Lima", "Évry")),
    (total("name > '{}'"), ("Lima", "Oslo", "Évry")),
    (total("code = '{}'"), ("a", "b  ", "long one")),
    (total("size = '{}'"), ("small", "large")),
    (total("buyer = '{}'"), BUYERS),
    (total("price >= {}"), ("10.25", "99.99", "0.01")),
    (total("weight < {}"), ("1.25", "0.1", "2.75")),
    (total("note LIKE '{}%'"), ("note 1", "note 77", "x")),
    (total("day >= '{}'"), DAYS),
    (total("date_trunc('month', day) > DATE '{}'"), DAYS),
    (total("at < '{}'"), TIMES),
    (total("at > TIMESTAMPTZ '2024-04-02 12:00' - interval '{}'"), ("1 day", "90 hours", "1 week")),
    (total("at::date >= '{}'"), DAYS),
    (total("at >= to_timestamp({})"), (1704500000, 1706000001, 1709999999)),
    ("SELECT city_id, sum(amount) FROM sale WHERE at >= '{}' GROUP BY 1", ("2024-02-01 10:00Z", "2024-03-01 23:00Z")),
    ("SELECT count(*) FILTER (WHERE day > '{}'), count(*) FROM sale", DAYS),
    ("SELECT note, sum(amount) FROM sale GROUP BY 1 HAVING sum(amount) > {}", (98, 97, 99)),
    ("SELECT city_id, count(*) FROM sale GROUP BY 1 ORDER BY 1 LIMIT {}", (2, 3, 0)),
    ("SELECT sale_id FROM sale ORDER BY sale_id DESC LIMIT 10 OFFSET {}", (70, 80, 110)),
    ("SELECT max(day) - DATE '{}' FROM sale", DAYS),
    ("SELECT '{}' AS series, count(*) FROM sale", ("a", "b")),
    ("WITH since AS (SELECT DATE '{}' AS day) SELECT count(*) FROM sale, since WHERE sale.day >= since.day", DAYS),
]


@pytest.mark.parametrize(("template", "values"), VARIED)
def test_other_literals_take_one_round_trip(reader, template, values):
    reader.both("SET TimeZone = 'Europe/Oslo'")
    first, *others = (template.format(each) for each in values)
    wait_until(lambda: reader.ask(first).batches == 1)
    for sql in others:
        reader.assert_known(sql)


@pytest.mark.parametrize(
    ("aggregate", "values", "unlike"),
    [
        ("sum(CASE WHEN name = '{}' THEN price ELSE 0 END) / sum(price)", ("Oslo", "Lima", "Évry", "it''s"), ()),
        ("sum(CASE WHEN price < {} THEN price ELSE 0 END)", ("1.25", "9.75", "0.00", "99.99"), ("1.255", 7)),
        ("count(*) FILTER (WHERE size = '{0}'), avg(amount) FILTER (WHERE size <> '{0}')", ("small", "large"), ("x",)),
        ("count(DISTINCT buyer) FILTER (WHERE amount IN (1, {}))", (2, 3, 4, 1), (5000000000, "2.5")),
        ("max(CASE WHEN note LIKE '{}' THEN amount END)", ("note 1%", "note 22%", "x%"), ("note _", "%\\")),
        ("sum(CASE WHEN amount > {} THEN 100 / amount END)", (1, 2, 0, 50), ("-1",)),
        ("sum(CASE WHEN upper(code) = '{}' THEN 1 ELSE 0 END)", ("A", "B", "C", "z"), ()),
    ],
)
def test_a_literal_within_an_aggregate_becomes_a_parameter_once_it_has_varied(reader, aggregate, values, unlike):
    template = f"SELECT city_id, {aggregate} FROM sale JOIN city USING (city_id) GROUP BY 1 ORDER BY 1"
    for value in values[:2]:
        wait_until(lambda value=value: reader.ask(template.format(value)).batches == 1)
    for value in values[2:]:
        reader.assert_known(template.format(value))
    for value in unlike:
        reader.ask(template.format(value))


@pytest.mark.parametrize(
    ("condition", "values"),
    [
        ("amount > $1", ("5", "-3", struct.pack("!i", 70))),
        ("name = $1", ("Oslo", "Évry")),
        ("name < $1", ("Oslo", "Évry", "Lima")),
        ("at >= $1", TIMES),
        ("day = ANY($1)", ("{2024-01-02,2024-01-09}", '{"2024-02-02","2024-03-01"}')),
        ("price < $1::numeric", ("12.50", "80.01")),
        ("$1::int IS NULL OR city_id = $1", ("1", "2")),
        ("day > current_date - 3000 AND amount <> $1", ("1", "2")),
    ],
)
def test_other_parameters_take_one_round_trip(reader, condition, values):
    wait_until(lambda: reader.ask(total(condition), values[:1]).batches == 1)
    for value in values[1:]:
        reader.assert_known(total(condition), [value])


@pytest.mark.parametrize(
    ("template", "values"),
    [
        (total("price > {}"), ("1.25", "1.255", "123456789.5", "1.25")),
        (total("amount < {}"), (5, 5000000000, "5.5", 7)),
        (total("day < '{}'"), ("2024-02-01", "infinity", "02/03/2024", "2024-02-30", "today", "2024-01-05")),
        (total("note LIKE '{}'"), ("note 1%", "note _", "%\\", "%7")),
        (total("size = '{}'"), ("small", "huge")),
        (total("doc -> 'k' = '{}'"), ('"v1"', '"v2"', "NaN", r'"\u0000"', r'"\ud800"', "v3", '"v4"')),
        (
            "SELECT day - DATE '{}', count(*) FROM sale GROUP BY ROLLUP (day - DATE '2024-01-10', day)",
            ("2024-02-01", "2024-01-10"),
        ),
        ("SELECT city_id, sum(amount) FROM sale WHERE at >= '{}' GROUP BY 1", ("2024-02-01 10:00Z", TIMES[0])),
        ("SELECT day - DATE '{}', count(*) FROM sale GROUP BY day - DATE '2024-01-10'", DAYS),
        ("SELECT sum(day - DATE '{}') FROM sale", DAYS),
        ("SELECT amount > {0}, count(*) FROM sale GROUP BY amount > 5", (5, 6, 5)),
        ("SELECT amount::numeric({}, 1), count(*) FROM sale WHERE amount < 3 GROUP BY 1 ORDER BY 2, 1", (4, 5, 0)),
        ("SELECT count(*) FROM sale WHERE amount > 3 ORDER BY {}", (1, 2)),
        ("SELECT count(*) FROM (SELECT amount, '{}'::jsonb AS unused FROM sale) s", ("1", "{")),
    ],
)
def test_values_that_a_plan_was_not_made_for_get_postgres_own_reply(reader, template, values):
    wait_until(lambda: reader.ask(template.format(values[0])).batches == 1)
    for value in values[1:]:
        reader.ask(template.format(value))
        assert reader.route == ("postgres:error" if reader.reply.error else "cache:c"), value


@pytest.mark.parametrize(
    ("template", "values"),
    [
        (total("name <= '{}'"), ("Lima", "lima", "Osl", "")),
        (total("name ILIKE '{}%'"), ("l", "é", "_")),
        (total("note IN ('" + "long" * 1100 + "', '{}')"), ("note 1", "note 2")),
        (total("at > now() - interval '{} days'"), (9000, 1100, 9001)),
        (total("at > TIMESTAMPTZ '2024-04-01' - interval '{} months'"), (1, 2, 3)),
        ("SELECT note FROM sale WHERE amount > (SELECT max(goal) + 68 FROM target WHERE goal <= {})", (30, 20, 35)),
        (
            "SELECT d, count(DISTINCT note) FROM generate_series('2024-{0}-01'::timestamptz, '2024-{0}-20', '1 day') d"
            " LEFT JOIN sale ON at >= d AND at < d + interval '1 day' GROUP BY 1",
            ("01", "02", "03"),
        ),
        (
            "SELECT d, sum(amount) FROM generate_series('2024-{0}-01'::timestamptz, '2024-{0}-20', '1 day') d"
            " LEFT JOIN sale ON at >= d AND at < d + interval '1 day' GROUP BY 1",
            ("01", "02", "03"),
        ),
    ],
)
def test_what_postgres_must_compute_first_costs_a_round_trip_but_no_planning(reader, template, values):
    wait_until(lambda: not is_probed(reader.ask(template.format(values[0]))))
    for value in values[1:]:
        reader.assert_known(template.format(value), batches=2)


@pytest.mark.parametrize(
    ("type_name", "texts"),
    [
        ("int2", ("7", "-32768")),
        ("int8", ("5000000000",)),
        ("numeric", ("0", "0.00", "-12.50", "10000", "0.00001", "123456789.000120")),
        ("float4", ("0.1",)),
        ("float8", ("1e-7",)),
        ("bool", ("true", "f")),
        ("uuid", BUYERS),
        ("varchar", ("Évry",)),
        ("date", (*DAYS, *TIMES)),
        ("timestamp", (*DAYS, *TIMES)),
        ("timestamptz", (*DAYS, *TIMES, "2024-07-01 12:00")),
        ("_text", ('{a,"b, \\"c\\""}',)),
        ("_int4", ("{1,2}",)),
    ],
)
def test_common_spellings_are_guessed_right(reader, type_name, texts):
    reader.both("SET TimeZone = 'Europe/Oslo'")
    for text in texts:
        reply = reader.direct.extended(f"SELECT $1::{type_name}", [text], binary=True)
        oid, ((data,),) = reply.columns[0].type_oid, reply.rows
        probe = SimpleNamespace(settings={"TimeZone": "Europe/Oslo"}, parameter_types=(oid,))
        assert guessed(Parameter(1), oid, (), Bind(values=(text.encode(),)), probe) == Constant(oid, data), text


def test_a_commit_is_seen_at_once_and_costs_at_most_one_more_round_trip(db, reader):
    for write, most in (
        ("INSERT INTO elsewhere VALUES (1)", 1),
        ("UPDATE sale SET amount = amount + 1 WHERE sale_id = 198", 2),
        ("UPDATE sale SET amount = amount - 1 WHERE sale_id = 198", 2),
    ):
        reader.learn(TOTALS)
        db.direct.must(write)
        traffic = reader.ask(TOTALS.format(10))
        assert (reader.route, traffic.errors) == ("cache:c", [])
        assert traffic.batches <= most or is_probed(traffic), "only a merge may send it the long way"


def test_no_answer_is_stale_while_another_session_writes(db, reader):
    template, committed = "SELECT count(*) FROM sale WHERE amount < {} AND sale_id < 0", [0]

    def write():
        with db.connect(proxied=False) as writer:
            for number in range(1, 100):
                writer.must(f"INSERT INTO sale VALUES (-{number}, 1, 0)")
                committed.append(number)
                writer.must(f"SELECT pg_sleep({number % 4 * 0.005}); INSERT INTO elsewhere VALUES (1)")

    reader.learn(template)
    with changed(db, "SELECT", "DELETE FROM sale WHERE sale_id < 0"), ThreadPoolExecutor() as pool:
        writing, routes = pool.submit(write), set()
        while not writing.done():
            least = committed[-1]
            assert least <= int(reader.proxied.value(template.format(next(_amounts)))) <= committed[-1] + 1
            routes.add(reader.proxied.route())
        writing.result()
    assert routes == {"cache:c"}


CHANGES = [
    (TOTALS, "REVOKE SELECT ON city FROM staff", "GRANT SELECT ON city TO staff", "postgres:error"),
    (
        TOTALS,
        "REVOKE SELECT ON sale FROM staff; GRANT SELECT (city_id, day) ON sale TO staff",
        "REVOKE SELECT ON sale FROM staff; GRANT SELECT ON sale TO staff",
        "postgres:error",
    ),
    (TOTALS, "REVOKE staff FROM reader", "GRANT staff TO reader", "postgres:error"),
    (
        TOTALS.replace("sale JOIN city", "public.sale JOIN public.city"),
        "REVOKE USAGE ON SCHEMA public FROM PUBLIC",
        "GRANT USAGE ON SCHEMA public TO PUBLIC",
        "postgres:error",
    ),
    (
        TOTALS,
        "ALTER TABLE city ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON city USING (city_id = 1)",
        "ALTER TABLE city DISABLE ROW LEVEL SECURITY; DROP POLICY p ON city",
        "postgres:row_security",
    ),
    (
        TOTALS,
        "INSERT INTO pg_seclabel VALUES ('city'::regclass, 'pg_class'::regclass, 0, 'anon', 'MASKED')",
        "DELETE FROM pg_seclabel",
        "postgres:security_label",
    ),
    (OF_VIEW, "REVOKE SELECT ON big FROM staff", "GRANT SELECT ON big TO staff", "postgres:error"),
    (
        OF_VIEW,
        "CREATE OR REPLACE VIEW big AS SELECT * FROM sale WHERE amount > 95",
        "CREATE OR REPLACE VIEW big AS SELECT * FROM sale WHERE amount > 50",
        "cache:c",
    ),
    (OF_FUNCTION, "REVOKE ALL ON FUNCTION net FROM staff", "GRANT ALL ON FUNCTION net TO staff", "postgres:error"),
    (
        OF_FUNCTION,
        "CREATE OR REPLACE FUNCTION net(int) RETURNS int STABLE RETURN $1 - 2",
        "CREATE OR REPLACE FUNCTION net(int) RETURNS int STABLE RETURN $1 - 1",
        "cache:c",
    ),
    (LABELLED, "ALTER FUNCTION label VOLATILE", "ALTER FUNCTION label STABLE", "postgres:unsafe_function"),
    (JOINED_BACK, "REVOKE SELECT ON target FROM staff", "GRANT SELECT ON target TO staff", "postgres:error"),
    (JOINED_BACK, "ALTER TABLE target ALTER goal TYPE bigint", "ALTER TABLE target ALTER goal TYPE int", "cache:c"),
]


@pytest.mark.parametrize(("template", "change", "undoing", "route"), CHANGES)
def test_the_guard_raises_before_any_partial_row_is_read(db, reader, template, change, undoing, route):
    reader.learn(template)
    with changed(db, change, undoing):
        traffic = reader.ask(template.format(10))
        assert reader.route == route
    was_guarded = any(b"WITH locked" in body for _, body in traffic.sent)  # Unless the proxy had heard of the change.
    assert not was_guarded or next(tag for tag, _ in traffic.received if tag in b"DE") == b"E"


@pytest.mark.parametrize(
    ("template", "change", "undoing", "route"),
    [
        (
            "SELECT sum(amount) FROM sale WHERE amount > {}",
            "REVOKE ALL ON FUNCTION sum(int) FROM PUBLIC",
            "GRANT ALL ON FUNCTION sum(int) TO PUBLIC",
            "postgres:error",
        ),
        (
            "SELECT count(*) FROM sale WHERE amount >= {}",
            "REVOKE ALL ON FUNCTION int4ge FROM PUBLIC",
            "GRANT ALL ON FUNCTION int4ge TO PUBLIC",
            "postgres:error",
        ),
        (
            "SELECT sum(abs(amount)) FROM sale WHERE amount > {}",
            "CREATE FUNCTION mine.abs(int) RETURNS int STABLE RETURN 2",
            "DROP FUNCTION mine.abs",
            "cache:c",
        ),
        (
            "SELECT max(amount::int8) FROM sale WHERE amount < {}",
            "CREATE DOMAIN mine.int8 AS text",
            "DROP DOMAIN mine.int8",
            "cache:c",
        ),
        (
            TOTALS,
            "CREATE TABLE mine.city AS SELECT 1 AS city_id, 'x' AS name",
            "DROP TABLE mine.city",
            "postgres:error",
        ),
        (OF_VIEW, "REVOKE SELECT ON sale FROM owner", "GRANT SELECT ON sale TO owner", "postgres:error"),
    ],
)
def test_any_other_change_to_the_catalog_applies_to_the_next_statement(db, reader, template, change, undoing, route):
    reader.both("SET search_path = mine, pg_catalog, public")
    reader.learn(template)
    with changed(db, change, undoing):
        reader.ask(template.format(10))
        assert reader.route == route


@pytest.mark.parametrize(
    ("change", "route"),
    [
        ("SET ROLE outsider", "postgres:error"),
        ("SET ROLE reader", "cache:c"),
        ("CREATE TEMP TABLE sale AS SELECT 1 AS city_id, 99 AS amount, now() AS at", "postgres:fact_missing"),
        ("SET search_path = mine", "postgres:error"),
        ("SET TimeZone = 'Asia/Kolkata'", "cache:c"),
        ("SET array_nulls = off", "postgres:session_setting"),
        ("SELECT set_config('pgwide.mode', 'off', false)", "postgres:mode_off"),
        ("BEGIN; INSERT INTO sale VALUES (0, 1, 99)", "postgres:transaction_wrote"),
        ("BEGIN ISOLATION LEVEL SERIALIZABLE", "postgres:isolation_level"),
    ],
)
def test_a_change_to_the_session_applies_to_the_next_statement(db, change, route):
    template = "SELECT at::date, count(*) FROM sale WHERE amount > {} GROUP BY 1"
    pair = Pair(db, "postgres")
    with pair.proxied, pair.direct:
        pair.learn(template)
        pair.proxied.must(change)
        got, taken = pair.proxied.simple(template.format(10)), pair.proxied.route()
        pair.proxied.must("ROLLBACK")
        pair.direct.must(change)
        assert_same(pair.direct.simple(template.format(10)), got)
        assert taken == route


def test_a_session_that_keeps_changing_leaves_few_errors_in_the_log(db):
    pair, errors = Pair(db, "postgres"), 0
    for role in ("reader", "staff") * 10:
        pair.both(f"SET ROLE {role}")
        for _ in range(3):
            errors += len(pair.ask(TOTALS.format(next(_amounts))).errors)
            assert pair.route == "cache:c"
    assert errors <= 2


def test_within_a_transaction_a_guard_that_raises_harms_nothing_and_its_locks_are_kept(db, reader):
    reader.learn(TOTALS)
    reader.both("BEGIN")
    assert reader.ask(TOTALS.format(20)).batches == 1
    locks = f"SELECT count(*) FROM pg_locks WHERE pid = {reader.proxied.pid} AND relation::regclass IN ('sale', 'city')"
    assert db.direct.value(locks) == "2"
    reader.both("SET LOCAL TimeZone = 'America/Lima'")
    assert len(reader.ask(TOTALS.format(21)).errors) == 1
    assert (reader.route, reader.proxied.value("SHOW TimeZone")) == ("cache:c", "America/Lima")
    assert reader.proxied.must("COMMIT").tag == "COMMIT"


def test_a_role_that_takes_the_name_of_another_gets_none_of_its_privileges(db):
    db.direct.must("CREATE ROLE one LOGIN; CREATE ROLE two LOGIN; GRANT SELECT ON sale, city TO one, two")
    db.direct.must("GRANT SELECT ON big TO one")
    first = Pair(db, "one")
    with first.proxied, first.direct:
        first.learn(OF_VIEW)
    db.direct.must("ALTER ROLE one RENAME TO former; ALTER ROLE two RENAME TO one")
    second = Pair(db, "one")
    with second.proxied, second.direct:
        second.learn(TOTALS)
        second.ask(OF_VIEW.format(10))
        assert second.route == "postgres:error"


def test_it_waits_for_a_lock_as_the_original_would(db, reader):
    reader.learn(TOTALS)
    with db.connect(proxied=False) as holder:
        holder.must("BEGIN; LOCK city")
        reader.proxied.send(query(TOTALS.format(10)))
        wait_for_lock_wait(db)
        holder.must("UPDATE sale SET amount = 99 - amount WHERE sale_id = 5; COMMIT")
    assert_same(reader.direct.simple(TOTALS.format(10)), reader.proxied.reply())


def test_a_named_statement_that_is_replaced_by_sql_is_not_answered_by_its_old_text(db, reader):
    def run(client, portal=""):
        client.send(bind(["7"], "s", portal), describe("P", portal), execute(portal), SYNC)
        return client.reply()

    def batches():
        traffic = db.tap.listen_to(reader.proxied)
        assert_same(run(reader.direct, "p"), run(reader.proxied, "p"))
        return traffic.batches

    for client in (reader.direct, reader.proxied):
        client.send(parse("SELECT count(*) FROM sale WHERE amount > $1", "s"), SYNC)
        client.reply()
    wait_until(lambda: batches() == 1)
    for amount in (1, -1):  # Its portal is made again.
        db.direct.must(f"UPDATE sale SET amount = amount + {amount} WHERE sale_id = 7")
        batches()
    reader.both(
        "DO 'BEGIN EXECUTE ''DEALL'' || ''OCATE s''; EXECUTE ''PREPARE s(int) AS SELECT 5::int8 AS count''; END'"
    )
    assert run(reader.proxied).text == [("5",)]


@pytest.mark.parametrize("params", [None, ["20"]])
def test_neither_a_parse_nor_a_sync_costs_a_round_trip(reader, params):
    sql, client = TOTALS.format("$1" if params else 20), reader.proxied

    def flushes():
        traffic = reader.db.tap.listen_to(client)
        with traffic.gate:
            reply = client.extended(sql, params) if params else client.simple(sql)
        assert (reply.error, reply.status, client.route()) == (None, "I", "cache:c")
        return [tag for tag, _ in traffic.sent].count(b"H")

    reader.ask(sql, params)
    wait_until(lambda: flushes() == 1)


@pytest.mark.parametrize("before", [[], [query("BEGIN")]])
def test_a_parse_that_fails_ahead_of_a_known_shape_is_its_only_reply(reader, before):
    sql = TOTALS.format("$1")
    wait_until(lambda: reader.ask(sql, ["20"]).batches == 1)
    replies = []
    for client in (reader.direct, reader.proxied):
        client.send(parse("SELECT 1", "taken"), SYNC, *before)
        [client.read_until() for _ in range(1 + len(before))]
        client.send(parse(sql, "taken"), bind(["20"], "taken"), execute(), SYNC)
        client.send(query("ROLLBACK"), parse("SELEC"), parse(sql, "taken"), SYNC, bind([], "taken"), execute(), SYNC)
        client.send(parse("SELEC", "bad"), parse(sql), bind(["20"]), execute(), SYNC)
        replies.append([client.read_until() for _ in range(5)])
    assert replies[0] == replies[1]
    reader.ask(sql, ["21"])
    assert reader.route == "cache:c"
