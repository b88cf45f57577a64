"""Each condition of each proof, with the accepted rewrite next to the refusal that is one change away.

A case in `laws/*.txt` has `given:` statements to run on `laws/schema.sql`, a `cache:` (a select, or
TABLE and a fact) and a `query:`. It `refuses:` with a reason, or else is answered from the cache, with
a `proof:` step if one is named, reading only the tables that it `joins back:`, from PostgreSQL or from mirrors.
"""

import itertools
import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.database import Database

LAWS = Path(__file__).parent / "laws"

_schemas = (f"case_{number}" for number in itertools.count(1))


def read_cases():
    for path in sorted(LAWS.glob("*.txt")):
        for block in path.read_text(encoding="utf-8").strip().split("\n\n"):
            case = defaultdict(list)
            for line in re.split(r"\n(?! )", block):
                key, value = line.split(": ", 1)
                case[key].append(value)
            assert case.keys() <= {"case", "given", "cache", "query", "refuses", "proof", "joins back"}
            yield pytest.param(case, id=f"{path.stem}: {case['case'][0]}")


@pytest.fixture(scope="module")
def db(server, tmp_path_factory):
    with Database(server, tmp_path_factory.mktemp("laws")) as database:
        yield database


@pytest.mark.parametrize("case", list(read_cases()))
def test_case(db, case):
    schema, (cache,), (query,) = next(_schemas), case["cache"], case["query"]
    db.direct.must(f"CREATE SCHEMA {schema}; SET search_path = {schema}")
    for sql in ((LAWS / "schema.sql").read_text(encoding="utf-8"), *case["given"]):
        db.direct.must(sql)
    db.proxied.must(f"SET search_path = {schema}")
    db.proxied.must(f"DROP CACHE IF EXISTS c; CREATE CACHE c {'FOR' if cache.startswith('TABLE') else 'AS'} {cache}")

    reply = db.check(query, f"postgres:{case['refuses'][0]}" if case["refuses"] else "cache:c")

    assert reply.error is None
    steps = defaultdict(list)
    for step, detail in db.proxied.must(f"EXPLAIN CACHE {query}").text:
        steps[step].append(detail)
    from_mirrors = [detail.rpartition(" ")[2] for detail in steps["mirror"]]
    assert ", ".join(steps["joined back"] + from_mirrors) == "".join(case["joins back"])
    assert all(wanted in "\n".join(steps["proof"]) for wanted in case["proof"])
    assert bool(steps["reason"]) == bool(steps["hint"]) == bool(case["refuses"])
