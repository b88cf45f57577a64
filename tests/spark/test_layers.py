"""Merges, compactions, readers and the collector, taking turns in the orders that could lose a row or a file."""

from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from random import Random

import duckdb
import pyarrow.parquet
import pytest

from store.backends.spark.cluster import Cluster, SparkCall
from store.backends.spark.collector import Collector
from store.backends.spark.compaction import compact_one
from store.backends.spark.lake import Lake
from store.backends.spark.layers import create_manifest, next_number
from store.backends.spark.location import Damaged, Location
from store.engine.errors import EngineError

TABLE = "mirror_0123456789ab"
EVERYTHING = 1 << 40


class Table:
    """One table of keys and values, and what it should hold."""

    def __init__(self, stack, url, folder):
        self.location = Location(str(folder), "test")
        self.location.prepare()
        self.collector, self._cluster = Collector(self.location), Cluster(url, self.location)
        stack.callback(self._cluster.close)
        self.database, self.expected = stack.enter_context(duckdb.connect()), {}
        create_manifest(self.database)

    def job(self, stack, local_rows=EVERYTHING):
        pin, session = stack.enter_context(self.collector.pins()), stack.enter_context(self.database.cursor())
        return Lake(session, SparkCall(self._cluster, is_patient=True), self.location, pin, local_rows)

    def run(self, work, local_rows=EVERYTHING):
        with ExitStack() as stack:
            return work(self.job(stack, local_rows))

    def replace(self, rows):
        self.expected = dict.fromkeys(range(rows), 0)
        self.run(lambda lake: lake.create(TABLE, f"SELECT id AS k, 0L AS v FROM range({rows})"))

    def change(self, gone, new):
        def merge(lake):
            number = next_number(lake.session)
            keys = f"SELECT unnest({[*gone, *new]}) AS k"
            rows = f"SELECT unnest({list(new)}) AS k, {number} AS v"
            deletes = lake.write_delta(TABLE, keys, number, ["k"], lake.local)
            lake.add_delta(TABLE, number, lake.write_delta(TABLE, rows, number, site=lake.local), deletes)
            return number

        number = self.run(merge)
        self.expected = {k: v for k, v in self.expected.items() if k not in gone} | dict.fromkeys(new, number)

    def collect(self):
        for _ in range(2):
            self.collector.collect(self.database)


def read(lake):
    with lake.opened(TABLE, ()) as relation:
        return sorted(lake.session.execute(f"FROM {relation}").fetchall())


@pytest.fixture
def table(cluster, tmp_path):
    with ExitStack() as stack:
        yield Table(stack, cluster.url, tmp_path)


@pytest.mark.parametrize("rows", [20, 100_001], ids=["whole", "deltas alone"])
def test_either_engine_compacts_what_the_other_has(table, rows):
    random = Random(rows)
    table.replace(rows)
    for local_rows in (EVERYTHING, 0, EVERYTHING):
        for _ in range(9):
            keys = random.sample(range(-10, 10), 8)
            table.change(keys[: random.randrange(4)], keys[4 : random.randint(4, 8)] or [10])
        assert table.run(compact_one, local_rows)
        table.collect()
        layers = table.run(lambda lake: lake.layers(TABLE))
        assert (len(layers), table.run(read)) == (1 if rows == 20 else 2, sorted(table.expected.items()))
        assert (layers[-1].rows.names == ("part.parquet",)) == bool(local_rows), "the other one wrote it"


def test_either_engine_keeps_odd_values_and_deletes_by_them(table):
    values = """SELECT id AS k, (id * 1.25)::DECIMAL(38, 2) AS wide, if(id = 1, NULL, id)::SMALLINT AS gappy,
        timestamp_micros(if(id = 2, 9223372036854775807, id - 62135596800000000)) AS moment, unhex('ff00') AS digest,
        date_from_unix_date(if(id = 3, -2147483647, -719162)) AS day, double('NaN') AS odd, 'é ' AS name
        FROM range(12)"""

    def rewrite(lake, site):
        number, same = next_number(lake.session), f"SELECT * FROM {TABLE} WHERE k < 4"
        deletes = lake.write_delta(TABLE, same, number, lake.layers(TABLE)[0].rows.schema.names, site(lake))
        lake.add_delta(TABLE, number, lake.write_delta(TABLE, same, number, site=site(lake)), deletes)

    def printed(lake, relation):
        with relation as rows:
            return lake.session.execute(f"SELECT COLUMNS(*)::VARCHAR FROM {rows} ORDER BY ALL").fetchall()

    table.run(lambda lake: lake.create(TABLE, values))
    original = table.run(lambda lake: printed(lake, lake.opened(TABLE, ())))
    for site in ("local", "remote", "local"):
        table.run(partial(rewrite, site=attrgetter(site)))
    assert table.run(lambda lake: printed(lake, lake.opened(TABLE, ()))) == original
    assert table.run(lambda lake: printed(lake, lake.collected(f"SELECT * FROM {TABLE}", 99))) == original


@pytest.mark.parametrize("rows", [20, 100_001], ids=["whole", "deltas alone"])
@pytest.mark.parametrize("then", ["nothing", "a change"])
@pytest.mark.parametrize("before", ["layers", "write"])
def test_a_compaction_loses_nothing_to_a_table_that_is_replaced_meanwhile(table, rows, then, before):
    def overtaken(*arguments, **options):
        delattr(lake, before)
        table.replace(5)
        if then == "a change":
            table.change([1], [2, 7])
        table.collect()
        return getattr(lake, before)(*arguments, **options)

    table.replace(rows)
    for key in range(9):
        table.change([key], [-key])
    with ExitStack() as stack:
        setattr(lake := table.job(stack), before, overtaken)
        compact_one(lake)
    table.collect()
    assert table.run(read) == sorted(table.expected.items())
    assert len(table.expected) == 5


def test_a_transaction_keeps_the_files_of_its_manifest_until_it_ends(table):
    table.replace(20)
    for key in range(9):
        table.change([key], [-key])
    with ExitStack() as stack:
        (reader := table.job(stack)).begin()
        seen = sorted(table.expected.items())
        table.change([15], [16])
        assert table.run(compact_one)
        table.collect()
        assert read(reader) == seen
    table.collect()
    assert len(table.location.directories()) == 1


@pytest.mark.parametrize("harm", ["delete", "overwrite", "cut short"])
def test_the_proxy_tells_a_damaged_file_from_a_failed_query(table, tmp_path, harm):
    table.replace(20_000)
    victim = min(tmp_path.glob("*/*/*.parquet"))
    data = victim.read_bytes()
    if harm == "delete":
        victim.unlink()
    else:
        victim.write_bytes(data[:100] + (bytes(1000) + data[1100:] if harm == "overwrite" else b""))
    with pytest.raises(Damaged) as raised:
        table.run(read)
    assert raised.value.directories == {victim.parent.name}


def test_an_error_in_mid_stream_quotes_no_value(table):
    table.replace(600_000)
    with pytest.raises(EngineError, match=r"^Conversion Error$"):
        table.run(lambda lake: lake.write(f"SELECT if(k = 590000, 'secret', '1')::INTEGER FROM {TABLE}"))


def test_wide_rows_are_written_a_row_group_at_a_time(table, tmp_path):
    table.replace(30_000)
    files = table.run(lambda lake: lake.write(f"SELECT repeat('x', 4000) AS text FROM {TABLE} WHERE k >= 0"))
    (path,) = tmp_path.glob(f"*/{files.directory}/*.parquet")
    assert pyarrow.parquet.read_metadata(path).num_row_groups >= 3
