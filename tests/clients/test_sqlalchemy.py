"""SQLAlchemy reflects the tables and writes the SQL itself."""

import pytest
from sqlalchemy import MetaData, NullPool, create_engine, func, make_url, select

from tests.clients.both_ways import SINCE, same_answer


@pytest.mark.parametrize("streamed", [False, True], ids=["buffered", "streamed"])
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_report_on_reflected_tables(db, driver, streamed):
    def use(url):
        engine = create_engine(make_url(url).set(drivername=f"postgresql+{driver}"), poolclass=NullPool)
        with engine.connect() as connection:
            (schema := MetaData()).reflect(connection, only=["sale", "city"])
            sale, city = schema.tables["sale"], schema.tables["city"]
            week = func.date_trunc("week", sale.c.day).label("week")
            report = (
                select(city.c.name, week, func.sum(sale.c.amount) / func.count())
                .join_from(sale, city)
                .where(sale.c.day >= SINCE, city.c.name.in_(["Oslo", "Évry"]))
                .group_by(city.c.name, week)
                .order_by(city.c.name, week)
                .limit(8)
            )
            result = connection.execute(report, execution_options={"yield_per": 3} if streamed else {})
            return list(result.keys()), result.all()

    same_answer(db, use)
