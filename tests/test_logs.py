"""Cached reads can be logged for audit, and the log holds no user's values unless the operator asks."""

import json
from contextlib import closing

import pytest

from store.engine.database import Engine
from store.engine.errors import EngineError
from tests.support.database import FORCE, Database
from tests.support.sales import create_sales

READ = "SELECT count(*) FROM sale JOIN city USING (city_id) WHERE name <> 'secret' AND amount < $1"


@pytest.mark.parametrize("literals", [False, True])
def test_the_audit_log(server, tmp_path, literals):
    with Database(server, tmp_path, "--audit-log", *["--log-literals"] * literals) as db:
        create_sales(db).direct.must(f"CREATE ROLE auditee_of_{db.name}; GRANT SELECT ON sale, city TO PUBLIC")
        client = db.connect(application_name="report", **FORCE)
        client.must(f"SET ROLE auditee_of_{db.name}")
        assert client.extended(READ, ["31337"]).error is None
        client.must("SELECT 1")
        log = db.log()
    (line,) = (line for line in log.splitlines() if "cached read" in line)
    assert json.JSONDecoder().raw_decode(line.partition("cached read ")[2])[0] == {
        "route": "cache:c",
        "user": "postgres",
        "role": f"auditee_of_{db.name}",
        "client": "127.0.0.1",
        "backend_pid": client.pid,
        "application": "report",
        "statement": READ.replace("'secret'", "?"),
    }
    assert [value in log for value in ("secret", '"31337"')] == [literals] * 2


def test_cached_reads_are_not_logged_by_default(shared_sales):
    shared_sales.check(READ, params=["5"])
    assert "cached read" not in shared_sales.log()


@pytest.mark.parametrize("sql", ["SELECT 'secret'::int", "SELECT 'secret' 'secret' FROM", "SELECT secret"])
async def test_the_engines_errors_quote_no_values(tmp_path, sql):
    with closing(Engine(tmp_path, 1 << 28)) as engine, pytest.raises(EngineError) as raised:
        await engine.execute(sql)
    assert "secret" not in str(raised.value)
    assert "secret" in str(raised.value.__cause__)


def test_the_log_as_json(server, tmp_path):
    with Database(server, tmp_path, "--audit-log", "--log-format", "json") as db:
        assert create_sales(db).proxied.extended(READ, ["31337"]).error is None
    entries = list(map(json.loads, db.log().splitlines()))
    assert any(entry["message"].startswith("listening on 127.0.0.1:") for entry in entries)
    (read,) = (entry for entry in entries if entry["logger"] == "pgwide.audit")
    assert (read["level"], read["route"], read["user"]) == ("info", "cache:c", "postgres")
    assert "secret" not in db.log()
