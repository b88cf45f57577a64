"""Long values under the least engine memory, where any 2,048 rows of a cache may take 8 MB."""

from contextlib import closing

import pytest

from catalog.introspect import read_tables
from store.postgres import scanner
from store.postgres.connections import Upstream
from tests.support.database import Database
from tests.support.waiting import wait_until

BY_KIND = "SELECT kind, count(*) FROM doc GROUP BY 1"
BY_BODY = "SELECT count(*) FROM doc WHERE body LIKE '1%'"
MISSING = "postgres:column_missing"


@pytest.fixture(scope="module")
def small(server, tmp_path_factory):
    options = "--engine-memory", "128MB", "--slot", "persistent"
    with Database(server, tmp_path_factory.mktemp("long"), *options) as database:
        yield database
        database.proxy.stop()
        slots = "FROM pg_replication_slots WHERE database = current_database()"
        wait_until(lambda: database.direct.value(f"SELECT count(*) {slots} AND active") == "0")
        database.direct.must(f"SELECT pg_drop_replication_slot(slot_name) {slots}")


@pytest.fixture
def db(small):
    small.direct.must("""
        CREATE TABLE author (id int PRIMARY KEY, name text, bio text);
        CREATE TABLE doc (id int PRIMARY KEY, kind int, author_id int REFERENCES author, title text, body text);
        INSERT INTO author SELECT n, 'author ' || n, 'short' FROM generate_series(0, 2) n""")
    yield small
    small.proxied.must("DROP CACHE IF EXISTS c")
    small.direct.must("DROP TABLE doc, author")


def add(db, first, last, length):
    db.direct.must(f"""INSERT INTO doc SELECT n, n % 3, n % 3, repeat('t', 200), n || repeat('x', {length})
                       FROM generate_series({first}, {last}) n""")


def details(db):
    return str(db.proxied.must("SHOW CACHES").rows)


def wait_for_rebuild(db, column):
    db.proxied.simple("VERIFY CACHE c")  # It merges at once.
    wait_until(lambda: f"Column {column} is left out" in details(db))


@pytest.mark.parametrize(("rows", "length"), [(1, 9_000_000), (12, 1_000_000), (3_000, 5_000)])
def test_a_column_that_is_too_long_is_left_to_postgres(db, rows, length):
    add(db, 1, rows, length)
    db.proxied.must("CREATE CACHE c FOR TABLE doc")
    assert "Column doc.body is left out" in details(db)
    db.direct.must("UPDATE doc SET kind = 7, body = body || '.' WHERE id = 1")
    db.check(BY_KIND)
    db.check("SELECT title, count(*) FROM doc GROUP BY 1")
    db.check(BY_BODY, MISSING)
    assert "different" not in str(db.proxied.must("VERIFY CACHE c").rows)


def test_a_few_long_values_among_short_ones_are_kept_however_often_they_change(db):
    add(db, 1, 3, 1_000_000)
    add(db, 4, 5_000, 10)
    db.proxied.must("CREATE CACHE c FOR TABLE doc")
    start = len(db.log())
    for _ in range(3):
        db.direct.must("UPDATE doc SET body = body || '.' WHERE id <= 3; UPDATE doc SET kind = kind + 1")
        db.proxied.must("VERIFY CACHE c")
    db.check(BY_BODY)
    assert "must be built again" not in db.log()[start:]


def test_a_column_that_grows_too_long_goes_and_comes_back_by_a_refresh(db):
    add(db, 1, 10, 10)
    db.proxied.must("CREATE CACHE c FOR TABLE doc")
    add(db, 11, 22, 1_000_000)
    wait_for_rebuild(db, "doc.body")
    db.check(BY_KIND)
    db.direct.must("DELETE FROM doc WHERE id > 10")
    db.proxied.must("REFRESH CACHE c")
    db.check(BY_BODY)


def test_a_dimensions_value_counts_as_often_as_a_join_could_repeat_it(db):
    add(db, 1, 10, 10)
    db.proxied.must("CREATE CACHE c FOR TABLE doc")
    db.direct.must("UPDATE author SET bio = repeat('x', 6000) WHERE id = 1")
    wait_for_rebuild(db, "author.bio")
    select = "SELECT {}, count(*) FROM doc JOIN author ON author.id = author_id GROUP BY 1"
    db.check(select.format("name"))
    db.check(select.format("bio"), None)


def test_a_restart_takes_up_a_cache_that_lacks_a_column(db):
    add(db, 1, 10, 1_000_000)
    db.proxied.must("CREATE CACHE c FOR TABLE doc")
    db.restart_proxy()
    wait_until(lambda: 'cache "c" goes on from disk' in db.log())
    add(db, 11, 12, 10)
    db.check(BY_KIND)
    assert "Column doc.body is left out" in details(db)


@pytest.mark.parametrize(
    "select",
    [
        "SELECT kind, body, count(*), max(length(body)) FROM doc GROUP BY 1, 2",
        "SELECT kind, md5(body) FROM doc",
        "SELECT kind, repeat(title, 5000) FROM doc",
    ],
)
def test_a_definition_may_read_what_is_left_out(db, select):
    add(db, 1, 10, 1_000_000)
    db.proxied.must(f"CREATE CACHE c AS {select}")
    assert "is left out: its values are too long" in details(db)
    add(db, 11, 12, 10)
    db.check(BY_KIND)
    db.check(select, None)


def test_a_filter_on_what_is_left_out_still_holds(db):
    add(db, 1, 10, 1_000_000)
    db.proxied.must("CREATE CACHE c AS SELECT kind FROM doc WHERE body LIKE '1%'")
    db.check("SELECT kind, count(*) FROM doc WHERE body LIKE '1%' GROUP BY 1", None)
    db.check(BY_KIND, None)


def test_a_file_is_not_written_without_a_column(db):
    add(db, 1, 10, 1_000_000)
    error = db.proxied.simple("CREATE CACHE c USING parquet FOR TABLE doc").error
    assert "doc.body are too long" in str(error)


async def test_slices_are_bounded_by_bytes_unless_they_have_one_row(db, monkeypatch):
    monkeypatch.setattr(scanner, "_MOST_SLICE_BYTES", 100_000)
    add(db, 1, 300, 10)
    add(db, 301, 310, 30_000)
    add(db, 311, 311, 300_000)
    add(db, 312, 600, 10)
    oid = int(db.direct.value("SELECT 'doc'::regclass::oid"))
    with closing(Upstream(db.url)) as upstream:
        async with scanner.scanning(upstream) as reader:
            table = (await reader.run(lambda connection: read_tables(connection, [oid], follow_keys=False)))[oid]
            slices = [each async for each in reader.copies(table, "id, body")]
    assert all(len(each) <= 100_000 or each.count(b"\n") == 1 for each in slices)
    assert sorted(int(line.partition(b",")[0]) for line in b"".join(slices).splitlines()) == list(range(1, 601))
