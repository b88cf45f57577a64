"""PostgreSQL's own programs: psql, pg_dump and pgbench."""

import re

import pytest

from tests.clients.both_ways import DAILY, ROUTE, output_of, same_answer
from tests.support.sales import TOTALS

# By name: the commands, and how many statements among them the cache answers.
PSQL = {
    "select": ([TOTALS], 1),
    "describe": ([r"\d sale", r"\d+ city", r"\dt", TOTALS], 1),
    "describe a result": ([rf"{DAILY} \gdesc", DAILY], 1),
    "copy a select": ([rf"\copy ({TOTALS}) TO pstdout (FORMAT csv, HEADER)"], 1),
    "copy a table": ([r"\copy city TO pstdout"], 0),
    "FETCH_COUNT": ([r"\set FETCH_COUNT 7", DAILY], 1),
    "several statements in one string": ([rf"SET DateStyle = German \; {DAILY}"], 1),
    "ON_ERROR_ROLLBACK": ([r"\set ON_ERROR_ROLLBACK on", "BEGIN", TOTALS, "COMMIT"], 1),
    "LATIN1": ([r"\encoding LATIN1", TOTALS], 0),
}


def psql(db, url, commands):
    script = "".join(f"{command}\n" if re.search(r"\\[a-z]", command) else f"{command};\n" for command in commands)
    return output_of(db.server.bin_dir / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", url, stdin=script)


@pytest.mark.parametrize("name", PSQL)
def test_psql(db, name):
    commands, cached = PSQL[name]
    same_answer(db, lambda url: psql(db, url, commands), cached)


def test_psql_shows_the_route(db):
    assert psql(db, db.proxy.url(), [TOTALS, r"\a\t", ROUTE]).endswith("\ncache:c\n")


def test_pg_dump(db):
    def dump(url):
        script = output_of(db.server.bin_dir / "pg_dump", url)
        return re.sub(r"(?m)^\\(un)?restrict .*", "", script)  # Its key is random.

    assert "\n30000\t1\t0\t2024-01-01\n" in same_answer(db, dump, cached=0)


@pytest.mark.parametrize("protocol", ["simple", "extended", "prepared"])
def test_pgbench_reads_from_the_cache(db, protocol):
    """The script divides by zero on a wrong answer, which fails pgbench."""
    script = r"""
        \set least random(0, 99)
        SELECT count(*) AS sales FROM sale WHERE amount >= :least \gset
        \set right 1 / CASE WHEN :sales = 300 * (100 - :least) THEN 1 ELSE 0 END
    """

    def processed(url):
        options = ["--no-vacuum", "--file=-", "--client=2", "--transactions=3", f"--protocol={protocol}"]
        return re.findall(r"processed: (\S+)", output_of(db.server.bin_dir / "pgbench", *options, url, stdin=script))

    assert same_answer(db, processed, cached=6) == ["6/6"]


def test_pgbench_loads_and_writes(db):
    pgbench, url = db.server.bin_dir / "pgbench", db.proxy.url()
    output_of(pgbench, "--initialize", "--init-steps=tgp", "--unlogged-tables", url)
    assert "processed: 20/20" in output_of(pgbench, "--no-vacuum", "--client=2", "--transactions=10", url)
    books = """SELECT count(*), sum(abalance) = (SELECT sum(delta) FROM pgbench_history) FROM pgbench_accounts"""
    assert db.direct.must(books).text == [("100000", "t")]
    output_of(pgbench, "--initialize", "--init-steps=d", url)
