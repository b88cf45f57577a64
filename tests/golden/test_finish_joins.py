"""When a finish is planned without nested loops."""

from dataclasses import replace

import pytest

from rewriter.binder.parse import parse
from rewriter.pipeline import analyze, plan
from store.engine.dialect import CAPABILITIES
from tests.golden.database import build_cache, evaluate
from tests.golden.test_golden import NAMES

CUSTOMER = NAMES.tables['"customer"']
KEY = tuple(replace(each, is_indexed=each.name == "customer_id") for each in CUSTOMER.columns)
LARGE = replace(NAMES, tables={**NAMES.tables, '"customer"': replace(CUSTOMER, columns=KEY, rows=50_000_000)})
TOTALS = "(SELECT day, max(amount) n FROM sale GROUP BY 1)"
BY_KEY = f"SELECT 1 FROM {TOTALS} a JOIN customer c ON c.customer_id = a.n"
BY_OTHER = f"SELECT 1 FROM {TOTALS} a JOIN customer c ON c.city_id = a.n"
PAIRED = f"WITH t AS {TOTALS} SELECT 1 FROM t a JOIN t b ON b.n = a.n + 1 JOIN customer c ON c.customer_id = a.n"
CORRELATED = (
    f"SELECT (SELECT max(city_id) FROM customer JOIN city USING (city_id) WHERE customer_id = n) FROM {TOTALS} a"
)


@pytest.mark.parametrize(
    ("query", "rows", "is_hashed"),
    [
        (BY_KEY, 10_000, False),
        (BY_KEY, 100_000, True),
        (BY_OTHER, 1, False),
        (BY_OTHER, 10, True),
        (PAIRED, 1_000, False),
        (PAIRED, 10_000, True),
        (CORRELATED, 100_000, False),
    ],
)
def test_loops_stay_only_where_they_cannot_cost_more_than_hashing(query, rows, is_hashed):
    analysis = analyze(parse(query), LARGE)
    made = plan(analysis.bound, [build_cache("SELECT * FROM sale", NAMES)], evaluate(analysis.requests), CAPABILITIES)
    assert made.joins.are_hashed(rows) == is_hashed
