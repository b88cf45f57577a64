"""Here `db` and `sales` are on a server with logical replication, behind one proxy that all the tests share."""

import pytest

from proxy.demo.postgres import ThrowawayServer
from tests.replication.rig import LOGICAL, Rig, cache_sales, server_setting


@pytest.fixture(scope="session")
def logical_server():
    with ThrowawayServer(settings=LOGICAL) as server:
        yield server


@pytest.fixture(scope="package")
def shared_rig(logical_server, tmp_path_factory):
    with Rig(logical_server, tmp_path_factory.mktemp("replication")) as rig:
        yield rig


@pytest.fixture
def db(shared_rig):
    with shared_rig.turn():
        yield shared_rig


@pytest.fixture
def sales(db):
    """Its slot is temporary."""
    return cache_sales(db)


@pytest.fixture
def durable_sales(db):
    """Its slot is persistent, as the server bounds the WAL that one retains."""
    with server_setting(db.server, "max_slot_wal_keep_size", "1GB"):
        yield cache_sales(db)
