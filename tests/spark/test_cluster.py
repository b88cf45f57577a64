"""What only a cluster can do wrong: idle workers, jobs that outlive a cancel, and machines that go away."""

from contextlib import chdir

import pytest

from bench.spark.cluster import DRIVER, WORKERS
from proxy.demo.postgres import free_port
from tests.support.command_line import pgwide_json
from tests.support.database import FORCE, Database
from tests.support.http import fetch
from tests.support.sales import TOTALS, create_sales, states
from tests.support.waiting import wait_until
from tests.support.wire import query

PATIENCE = 120
# 60 million joined rows. A task looks whether it was killed only between two batches of its input.
PAIRS = """SELECT count(DISTINCT a.amount + b.amount), max(a.sale_id + b.sale_id)
           FROM sale a JOIN sale b USING (city_id) WHERE b.sale_id <= 6000"""
PAIRS_ANSWER = [("199", "36000")]


@pytest.fixture
def whole(cluster):
    """It is whole again afterwards."""
    yield cluster
    cluster.start(*WORKERS, DRIVER)


def busy_executors(cluster):
    return sum(bool(each["activeTasks"]) for each in cluster.executors())


def is_merged(db):
    lines = dict(db.proxied.must(f"EXPLAIN CACHE {TOTALS}").text)
    return lines["route"] == "cache:c" and "folded in" not in lines


def is_joining(cluster):
    """On both workers. One side of the join is broadcast first."""
    jobs = cluster.status("jobs?status=running")
    return any(job["numActiveTasks"] == 2 and "broadcast" not in str(job["jobTags"]) for job in jobs)


def wait_for_route(db, sql, route):
    wait_until(lambda: db.proxied.must(sql) and db.proxied.route() == route, PATIENCE)


def builds(db):
    return db.log().count("is ready")


def test_both_workers_scan_the_wide_table(shared_sales, cluster):
    def records_read():
        stages = cluster.status("stages?status=complete&details=true")
        summaries = [item for each in stages if each["stageId"] > last for item in each["executorSummary"].items()]
        read = {executor["id"]: 0 for executor in cluster.executors()}
        for executor, summary in summaries:
            read[executor] += summary["inputRecords"]
        return list(read.values())

    last = max(stage["stageId"] for stage in cluster.status("stages"))
    shared_sales.proxied.must(TOTALS)
    assert shared_sales.proxied.route() == "cache:c"
    wait_until(lambda: sum(records_read()) == 30_000)
    assert len(records_read()) == 2
    assert all(records_read())


def test_only_the_steps_that_read_a_large_table_run_on_the_cluster(server, cluster, tmp_path):
    def needs_a_job(write):
        last = cluster.status("jobs")[0]["jobId"]
        db.direct.must(write)
        db.proxied.must("SHOW CACHES")
        return cluster.status("jobs")[0]["jobId"] > last

    with Database(server, tmp_path / "pgwide", "--local-rows", "10000") as db:
        create_sales(db).proxied.must("ALTER CACHE c ADD ROLLUP by_day (day, sum(amount))")
        assert not needs_a_job("INSERT INTO city VALUES (4, 'Goa'); INSERT INTO sale VALUES (0, 4, 7, '2024-01-01')")
        assert is_merged(db)
        assert needs_a_job("UPDATE sale SET amount = 1 WHERE sale_id < 50")
        assert needs_a_job("UPDATE city SET name = 'Bonn' WHERE city_id = 4")
        db.check(TOTALS)
        assert {row[1] for row in db.proxied.must("VERIFY CACHE c").text} == {"same"}


@pytest.mark.parametrize("how", ["cancel", "timeout", "vanish"])
def test_the_job_ends_with_its_statement(shared_sales, cluster, how):
    client = shared_sales.connect(statement_timeout="1500" if how == "timeout" else "0", **FORCE)
    client.send(query(PAIRS))
    wait_until(lambda: how == "timeout" or is_joining(cluster))
    if how == "vanish":
        client.close()
    else:
        if how == "cancel":
            client.cancel()
        assert client.reply().sqlstate == "57014"
    wait_until(lambda: not cluster.status("jobs?status=running") and not busy_executors(cluster), PATIENCE)
    assert how == "timeout" or cluster.status("jobs")[0]["status"] == "FAILED"  # It may not have begun.
    shared_sales.check(TOTALS)


def test_a_worker_is_killed_in_mid_query(shared_sales, whole):
    shared_sales.proxied.send(query(PAIRS))
    wait_until(lambda: is_joining(whole))
    whole.kill(WORKERS[0])
    assert list(map(tuple, shared_sales.proxied.reply().text)) == PAIRS_ANSWER
    assert shared_sales.proxied.route() == "cache:c"
    assert whole.status("jobs")[0]["numFailedTasks"], "the worker had no task of it"


@pytest.mark.parametrize("lost", [WORKERS, (DRIVER,)], ids=["workers", "server"])
def test_a_lost_cluster_means_postgres_and_then_recovery_without_a_rebuild(sales, whole, lost):
    by_day = "SELECT day, sum(amount) FROM sale GROUP BY 1"
    sales.proxied.must("ALTER CACHE c ADD ROLLUP by_day (day, sum(amount))")
    whole.kill(*lost)
    sales.check(TOTALS, "postgres:engine_unreachable")
    sales.check(by_day, "cache:c")
    assert "only its small roll-ups can serve" in sales.proxied.must("SHOW CACHES").text[0][-1]
    refused = sales.proxied.simple("CREATE CACHE d FOR TABLE city").error
    assert (refused["C"], whole.url in refused["D"]) == ("08006", True)

    sales.direct.must("UPDATE sale SET amount = 0 WHERE sale_id % 3 = 0")  # Too much to fold in.
    sales.user = sales.connect()
    assert sales.user.must(by_day + " ORDER BY 1").text == sales.direct.must(by_day + " ORDER BY 1").text
    assert sales.user.route().startswith("postgres:")

    whole.start(*lost)
    wait_for_route(sales, TOTALS, "cache:c")
    sales.check(TOTALS)
    sales.check(by_day)
    assert (builds(sales), states(sales.proxied)) == (1, {"c": "ready"})


def test_monitoring_shows_a_server_that_is_not_there(server, tmp_path):
    absent = ("--engine", f"sc://127.0.0.1:{free_port()}", "--http", "127.0.0.1:0")
    with Database(server, tmp_path / "pgwide", *absent) as db:
        wait_until(lambda: "\npgwide_engine_up 0" in fetch(db.proxy.status_url + "metrics").text)
        assert "cannot reach Spark" in fetch(db.proxy.status_url).text


def test_doctor_tries_the_cluster_and_the_location(server, tmp_path):
    def findings(*options):
        status, report = pgwide_json("doctor", "--upstream", server.url(), "--cache-location", *options)
        found = [each["finding"] for each in report["findings"] if each["check"] == "Spark"]
        assert status == 3 * len(found)
        return "".join(found)

    assert findings(tmp_path) == ""
    assert findings(tmp_path, "--engine", f"sc://127.0.0.1:{free_port()}").startswith("Cannot reach Spark at sc://")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    assert findings(tmp_path / "file").startswith("Cannot use the cache location")
    with chdir(tmp_path):  # For each process, this path leads to its own working directory.
        assert findings("/proc/self/cwd").startswith("Spark and pgwide do not see the same files")


def test_a_failed_query_logs_none_of_its_values(shared_sales):
    sql = "SELECT max(7654321::float8 / (sale_id - 50)) FROM sale"
    assert shared_sales.proxied.simple(sql).sqlstate == "22012"
    assert shared_sales.proxied.route() == "postgres:engine_error"
    assert "7654321" not in shared_sales.log()
