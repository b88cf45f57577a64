"""Using a client directly and through the proxy, and the statements to use it on."""

import datetime
import os
import subprocess

ROUTE = "SHOW pgwide.last_route"
SINCE = datetime.date(2024, 2, 1)
DAILY = "SELECT day, count(*), sum(amount), avg(amount) FROM sale GROUP BY 1 ORDER BY 1"  # 60 rows.
_PROGRAM_SECONDS = 120


def daily_since(placeholder):
    """From SINCE on, it has 29 rows."""
    return DAILY.replace("GROUP BY", f"WHERE day >= {placeholder} GROUP BY")


def same_answer(db, use, cached=1):
    """Assert that `use(url)` gives the same on both sides, and that the cache answered `cached` of its statements."""
    __tracebackhide__ = True
    want, before = use(db.url), _hits(db)
    got = use(db.proxy.url())
    assert want, "an empty answer proves nothing"
    assert repr(got) == repr(want), f"different answers\n  PostgreSQL: {want!r}\n  proxy:      {got!r}"  # 1.0 == 1.00
    hits = _hits(db) - before
    assert hits == cached, f"the cache answered {hits} statements, not {cached}\nmisses so far:\n{_misses(db)}"
    return got


def output_of(*command, stdin=""):
    """The program must succeed. It sees none of the caller's PG* variables."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    done = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        env=environment,
        timeout=_PROGRAM_SECONDS,
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def _hits(db):
    reply = db.proxied.must("SHOW CACHES")
    (cache,) = reply.text
    return int(cache[[column.name for column in reply.columns].index("hits")])


def _misses(db):
    misses = db.proxied.must("SHOW CACHE MISSES").text
    return "\n".join(f"  {reason}: {sql}" for _, _, reason, sql, *_ in misses if "FROM sale" in sql)
