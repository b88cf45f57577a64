"""ADBC, which describes a select and then reads it by binary COPY."""

import pytest
from adbc_driver_postgresql import dbapi

from tests.clients.both_ways import DAILY, SINCE, daily_since, same_answer


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize(("sql", "values"), [(DAILY, None), (daily_since("$1"), [SINCE])], ids=["copy", "parameters"])
def test_arrow_table(db, sql, values, autocommit):
    def use(url):
        with dbapi.connect(url, autocommit=autocommit) as connection, connection.cursor() as cursor:
            cursor.execute(sql, values)
            table = cursor.fetch_arrow_table()
        return table.schema, table.to_pylist()

    same_answer(db, use)
