"""node-postgres. Its pg-cursor reads a portal by Flush, with no Sync and no BEGIN."""

import json
from pathlib import Path

import pytest

from tests.clients.both_ways import DAILY, SINCE, daily_since, output_of, same_answer
from tests.support.sales import TOTALS

RECENT = daily_since("$1"), str(SINCE)

# By name: the arguments of node_client.mjs, and how many statements the cache answers.
CASES = {
    "simple": (("query", TOTALS), 1),
    "parameters": (("query", *RECENT), 1),
    "several statements in one string": (("query", f"SET TimeZone = 'Asia/Tokyo'; {TOTALS}; {DAILY}"), 2),
    "named statement": (("named", *RECENT), 2),
    "transaction": (("transaction", *RECENT), 1),
    "pg-cursor": (("cursor", *RECENT), 1),
    "pg-cursor closed early": (("abandonedCursor", *RECENT), 2),
}


def node(url, *arguments):
    return json.loads(output_of("node", Path(__file__).with_name("node_client.mjs"), url, *arguments))


@pytest.mark.parametrize("name", CASES)
def test_case(db, name):
    arguments, cached = CASES[name]
    same_answer(db, lambda url: node(url, *arguments), cached)


def test_the_route(db):
    assert node(db.proxy.url(), "route", *RECENT) == [{"pgwide.last_route": "cache:c"}]
