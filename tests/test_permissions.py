"""A cache opens no door, and a name means what it means to the client's session."""

from proxy.demo.postgres import ThrowawayServer
from proxy.demo.process import ProxyProcess
from tests.support.comparison import check
from tests.support.database import FORCE
from tests.support.sales import SCHEMA, TOTALS, wait_for_lock_wait
from tests.support.wire import Client, query


def test_table_and_column_privileges_apply_from_the_next_statement(sales, guest):
    assert guest(TOTALS, "postgres:error").sqlstate == "42501"
    assert sales.guest.simple(f"EXPLAIN CACHE {TOTALS}").sqlstate == "42501"
    sales.direct.must("GRANT SELECT ON city TO PUBLIC; GRANT SELECT (city_id, amount) ON sale TO PUBLIC")
    guest(TOTALS, "cache")
    assert sales.guest.must(f"EXPLAIN CACHE {TOTALS}").text[0] == ("route", "cache:c")
    assert guest("SELECT max(day) FROM sale", "postgres:error").sqlstate == "42501"
    sales.direct.must("REVOKE SELECT ON city FROM PUBLIC")
    assert guest(TOTALS, "postgres:error").sqlstate == "42501"
    guest("SELECT sum(amount) FROM sale", "cache")


def test_a_subquery_that_postgres_optimises_away_is_not_run_unchecked(sales, guest):
    sql = "SELECT 1 FROM (SELECT (SELECT count(DISTINCT amount) FROM sale)) AS unused"
    guest(sql, "postgres:error")
    assert sales.guest.simple(f"EXPLAIN CACHE {sql}").sqlstate == "42501"


def test_a_revoke_applies_to_a_statement_that_is_waiting_for_its_cache(sales, guest):
    sales.direct.must("GRANT SELECT ON sale TO PUBLIC")
    holder = sales.connect(proxied=False)
    holder.must("BEGIN; LOCK city")
    sales.guest.send(query("SELECT sum(amount) FROM sale"))
    wait_for_lock_wait(sales)
    holder.must("REVOKE SELECT ON sale FROM PUBLIC; COMMIT")
    assert (sales.guest.reply().sqlstate, sales.guest.route()) == ("42501", "postgres:error")


def test_row_security(sales, guest):
    sales.direct.must("""
        GRANT SELECT ON sale, city TO PUBLIC;
        ALTER TABLE city ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON city USING (city_id = 1)""")
    assert len(guest(TOTALS, "postgres:row_security").rows) == 1
    guest("SELECT sum(amount) FROM sale", "cache")
    assert len(sales.check(TOTALS).rows) == 3


def test_only_members_of_the_service_role_manage_caches(sales, guest):
    for sql in ("SHOW CACHES", "DROP CACHE c", "CREATE CACHE d FOR TABLE sale", "REFRESH CACHE c"):
        assert sales.guest.simple(sql).sqlstate == "42501"
    sales.proxied.must(f"SET ROLE guest_of_{sales.name}")
    assert sales.proxied.simple("ALTER CACHE c DISABLE REWRITE").sqlstate == "42501"
    assert sales.proxied.simple(TOTALS).sqlstate == "42501"


def test_shadowed_names(sales):
    def shadow(ddl, sql, route):
        sales.direct.must(f"DROP SCHEMA IF EXISTS mine CASCADE; CREATE SCHEMA mine; {ddl}")
        sales.check(sql, route)

    for client in (sales.direct, sales.proxied):
        client.must("SET search_path = mine, pg_catalog, public")
    shadow("CREATE TABLE sale AS SELECT 1 AS amount", "SELECT sum(amount) FROM sale", "postgres:fact_missing")
    shadow("CREATE AGGREGATE sum(int) (sfunc = int4larger, stype = int)", TOTALS, "postgres:shadowed_name")
    shadow("CREATE OPERATOR = (function = int4ne, leftarg = int, rightarg = int)", TOTALS, "postgres:shadowed_name")
    shadow("CREATE FUNCTION abs(int) RETURNS int STABLE RETURN 2", "SELECT sum(abs(amount)) FROM sale", "cache")
    shadow(
        "CREATE FUNCTION date_trunc(text, date) RETURNS date STABLE RETURN $2 + 1",
        "SELECT date_trunc('month', day), count(*) FROM sale GROUP BY 1",
        "cache",
    )
    shadow("CREATE DOMAIN int8 AS text", "SELECT max(amount::int8) FROM sale WHERE amount < 20", "cache")
    shadow(
        "CREATE FUNCTION f(int) RETURNS int VOLATILE RETURN 1",
        "SELECT sum(f(amount)) FROM sale",
        "postgres:unsafe_function",
    )
    shadow(
        "CREATE TYPE w AS (n int); CREATE FUNCTION f(int) RETURNS w VOLATILE RETURN ROW(1)::w;"
        "CREATE CAST (int AS w) WITH FUNCTION f",
        "SELECT count(DISTINCT amount::w) FROM sale",
        "postgres:unsafe_function",
    )
    for client in (sales.direct, sales.proxied):
        client.must("CREATE TEMP TABLE sale AS SELECT 5 AS amount")
    assert sales.proxied.value("SELECT sum(amount) FROM sale") == "5"


def test_a_service_role_that_can_only_select(tmp_path):
    with ThrowawayServer() as server, Client(server.url()) as admin:
        admin.must(f"{SCHEMA}; CREATE ROLE service LOGIN")
        with ProxyProcess(server.url(user="service"), tmp_path) as proxy, Client(proxy.url(), **FORCE) as client:
            assert client.simple("CREATE CACHE c FOR TABLE sale").sqlstate == "42501"
            admin.must("GRANT SELECT ON sale TO service")
            notices = client.must("CREATE CACHE c FOR TABLE sale").notices
            assert any("is not followed" in notice.get("D", "") for notice in notices)
            check(admin, client, "SELECT sum(amount) FROM sale")
            admin.must("ALTER TABLE sale ENABLE ROW LEVEL SECURITY")
            assert "BYPASSRLS" in client.simple("REFRESH CACHE c").error["H"]
