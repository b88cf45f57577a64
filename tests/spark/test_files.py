"""The files in the cache location: written once, compacted, collected, and never trusted when they are not whole."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.spark.test_cluster import PATIENCE, builds, is_merged, wait_for_route
from tests.support.command_line import pgwide
from tests.support.database import Database
from tests.support.sales import TOTALS, create_sales
from tests.support.waiting import wait_until
from tests.support.wire import query

TABLES = 3  # Two mirrors and the wide table.
MORE_SALES = "INSERT INTO sale SELECT {}00000 + i, 1, 1 FROM generate_series(1, 9000) i"  # Too many to fold in.
RETRY = "and will try again"


@pytest.fixture
def local_rows():
    return "0"


@pytest.fixture
def db(server, tmp_path, local_rows):
    with Database(server, tmp_path / "pgwide", "--slot", "persistent", "--local-rows", local_rows) as database:
        yield database
        database.proxy.stop()
        assert pgwide("cleanup", "--upstream", database.url, "--data-dir", database.data_dir).exit_code == 0
        assert not Path(database.root).exists()


@pytest.fixture
def sales(db, location):
    create_sales(db).root = location / f"pgwide_{(db.data_dir / 'instance').read_text().strip()}"
    return db


def directories(db):
    return set(db.root.iterdir())


def files(db):
    return {path: path.stat().st_mtime_ns for path in db.root.glob("*/*.parquet")}


def wide_files(db):
    return [path for path in sorted(files(db)) if "sale_amount" in pyarrow.parquet.read_schema(path).names]


def merge(db, write):
    db.direct.must(write)
    wait_until(lambda: db.proxied.must("SHOW CACHES") and is_merged(db), PATIENCE)


def test_a_table_is_exported_in_parts_and_its_wide_table_split_by_its_clustering(sales):
    assert len(list(sales.root.glob("*/part-??????????.parquet"))) >= 3
    sales.proxied.must("DROP CACHE c; CREATE CACHE c CLUSTER BY (day) FOR TABLE sale")
    wait_until(lambda: len(directories(sales)) == TABLES, PATIENCE)
    parts = [pyarrow.parquet.read_table(path)["sale_day"].to_pylist() for path in wide_files(sales)]
    days = [day for part in parts for day in part]
    assert (len(parts), len(days), days == sorted(days)) == (2, 30_000, True)
    sales.check(TOTALS)


def test_changes_are_new_files_until_they_are_compacted(sales):
    base = files(sales)
    for number in range(10):
        merge(sales, f"UPDATE sale SET amount = amount + 1 WHERE sale_id % 100 <= {number} AND sale_id < 1000")
        if number == 0:
            assert files(sales).items() > base.items()
        assert sales.proxied.must(TOTALS).text == sales.direct.must(TOTALS).text
        assert sales.proxied.route() == "cache:c"
    wait_until(lambda: sum(path.exists() for path in base) == 1, PATIENCE)  # That of `city`.
    sales.check(TOTALS)
    assert {row[1] for row in sales.proxied.must("VERIFY CACHE c").text} == {"same"}


def test_the_deltas_of_a_large_table_are_compacted_without_it(sales):
    merge(sales, "INSERT INTO sale SELECT i, 1, 1 FROM generate_series(30001, 140000) i")
    wait_until(lambda: len(directories(sales)) == TABLES, PATIENCE)
    base = files(sales)
    for number in range(9):
        merge(sales, f"DELETE FROM sale WHERE sale_id = {number}; UPDATE sale SET amount = {number} WHERE sale_id < 20")
    wait_until(lambda: len(directories(sales)) <= TABLES + 8, PATIENCE)
    assert files(sales).items() > base.items()
    sales.check("SELECT sale_id, amount FROM sale WHERE sale_id < 30")


def test_a_crash_in_mid_write_leaves_the_previous_manifest_and_no_stray_file(sales):
    before = directories(sales)
    sales.proxied.send(query("REFRESH CACHE c"))
    wait_until(lambda: len(directories(sales)) > len(before) + 1)
    sales.restart_proxy(kill=True)
    wait_for_route(sales, TOTALS, "cache:c")
    wait_until(lambda: directories(sales) == before, PATIENCE)

    sales.direct.must("UPDATE sale SET amount = amount + 1 WHERE sale_id % 3 = 0")
    wait_until(lambda: len(directories(sales)) > len(before) + 1, PATIENCE)  # The merge has begun.
    sales.restart_proxy(kill=True)
    wait_for_route(sales, TOTALS, "cache:c")
    sales.check(TOTALS)
    assert builds(sales) == 1


@pytest.mark.parametrize("harm", ["delete", "overwrite", "empty the location"])
def test_a_file_that_is_not_whole_gives_no_answer_and_is_built_again(sales, harm):
    sales.check(TOTALS)
    victim = wide_files(sales)[0]
    if harm == "delete":
        victim.unlink()
    elif harm == "overwrite":
        data = victim.read_bytes()
        victim.write_bytes(data[:100] + bytes(len(data) // 2) + data[100 + len(data) // 2 :])
    else:
        shutil.rmtree(sales.root)
    everything = "SELECT name, day, sum(amount), sum(sale_id) FROM sale JOIN city USING (city_id) GROUP BY 1, 2"
    sales.check(everything, None)
    wait_until(lambda: builds(sales) == 2, PATIENCE)
    sales.check(everything)
    assert "a file of it is missing or damaged" in sales.log()


@pytest.mark.parametrize("local_rows", ["1000000"])
def test_a_merge_in_the_proxy_finds_a_lost_mirror_at_once(sales):
    min((path for path in files(sales) if path.name == "part-0000000000.parquet"), key=os.path.getsize).unlink()
    sales.direct.must(MORE_SALES.format(1))
    wait_until(lambda: builds(sales) == 2, PATIENCE)
    sales.check(TOTALS)
    assert ("a file of it is missing or damaged" in sales.log(), RETRY in sales.log()) == (True, False)


@pytest.mark.parametrize("local_rows", ["1000000"])
def test_a_failed_merge_is_tried_ten_more_times_before_a_rebuild(sales, tmp_path):
    @contextmanager
    def unwritable():
        sales.root.rename(tmp_path / "away")
        sales.root.touch()
        yield
        sales.root.unlink()
        (tmp_path / "away").rename(sales.root)

    with unwritable():
        sales.direct.must(MORE_SALES.format(1))
        wait_until(lambda: RETRY in sales.log())
    wait_for_route(sales, TOTALS, "cache:c")
    sales.check(TOTALS)
    assert builds(sales) == 1

    earlier = sales.log().count(RETRY)
    with unwritable():
        sales.direct.must(MORE_SALES.format(2))
        wait_until(lambda: "must be built again: upkeep failed" in sales.log(), PATIENCE)
    assert sales.log().count(RETRY) == earlier + 10
    wait_for_route(sales, TOTALS, "cache:c")
    sales.check(TOTALS)


def test_cleanup_points_out_files_that_are_not_where_it_was_told(sales, tmp_path):
    sales.proxy.stop()
    typo = tmp_path / "typo"
    said = pgwide("cleanup", "--upstream", sales.url, "--data-dir", sales.data_dir, "--cache-location", typo).stdout
    assert f'kept the cached rows in "file:{sales.root}"' in said
    assert (typo.exists(), "typo" in said, bool(files(sales))) == (False, False, True)


def test_changing_the_engine_builds_the_caches_again(sales, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("PGWIDE_ENGINE")
        patch.delenv("PGWIDE_CACHE_LOCATION")
        sales.restart_proxy()
        wait_for_route(sales, TOTALS, "cache:c")
    sales.direct.must("DELETE FROM sale WHERE sale_id < 100")
    sales.restart_proxy()
    wait_for_route(sales, TOTALS, "cache:c")
    sales.check(TOTALS)
    assert builds(sales) == 3
    wait_until(lambda: len(directories(sales)) == TABLES, PATIENCE)
