"""One proxy for all the clients."""

import pytest

from tests.support.database import Database
from tests.support.sales import create_sales


@pytest.fixture(scope="package")
def db(server, tmp_path_factory):
    """Tests leave `sale`, `city` and the cache as they found them. No client needs an option to be served."""
    with Database(server, tmp_path_factory.mktemp("clients")) as database:
        database.direct.must(f"ALTER DATABASE {database.name} SET pgwide.mode = force")
        yield create_sales(database)
