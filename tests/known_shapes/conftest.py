"""A cached database behind a wiretap, and a reader of it."""

import pytest

from tests.known_shapes.readers import SCHEMA, Pair
from tests.support.database import Database
from tests.support.processes import Server
from tests.support.wiretap import Wiretap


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
