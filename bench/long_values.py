"""The proxy's memory while it builds, follows and verifies caches of tables with long values. Linux only.

Name some of the shapes to run only those. Fails on a wrong answer.
"""

import sys
import tempfile
import time

from bench.peers import connect, is_cached, last_route
from bench.serving.memory import peak_resident_bytes, settled_bytes
from proxy.demo.postgres import ThrowawayServer
from proxy.demo.process import ProxyProcess

_ENGINE_MEMORY = "256MB"
_MAX_SECONDS = 120
_SHAPES = {  # The number of rows, and the length of the nth one's value.
    "huge": (900, "1048576"),
    "middling": (45_000, "7000"),
    "uneven": (200_000, "CASE WHEN n % 70000 = 0 THEN 4000000 WHEN n / 1000 = 100 THEN 2000 ELSE 40 END"),
}
_FILL = """
CREATE TABLE doc (id int PRIMARY KEY, kind int, body text COMPRESSION lz4);
INSERT INTO doc SELECT n, n % 10, repeat(md5(n::text), ({length}) / 32) FROM generate_series(1, {rows}) AS n; ANALYZE
"""
_WRITE = "UPDATE doc SET kind = kind + 1; UPDATE doc SET body = body || '.' WHERE id % 4 = 0"
_READ = "SELECT kind, count(*) FROM doc GROUP BY 1 ORDER BY 1"


def main() -> None:
    for shape in sys.argv[1:] or _SHAPES:
        with (
            tempfile.TemporaryDirectory(prefix="pgwide-") as directory,
            ThrowawayServer({"wal_level": "logical"}) as server,
            ProxyProcess(server.url(), directory, "--engine-memory", _ENGINE_MEMORY) as process,
        ):
            _measure(shape, server, process)


def _measure(shape: str, server: ThrowawayServer, process: ProxyProcess) -> None:
    def report(step: str) -> None:
        print(f"{shape}, {step}: peak so far {peak_resident_bytes(process) >> 20} MB", flush=True)

    rows, length = _SHAPES[shape]
    with connect(server.url()) as postgres, connect(process.url()) as proxy:
        proxy.add_notice_handler(lambda notice: print(f"  {notice.message_primary}", flush=True))
        postgres.execute(_FILL.format(rows=rows, length=length))
        proxy.execute("SET pgwide.mode = force")
        proxy.execute("CREATE CACHE docs REFRESH ON COMMIT CLUSTER BY (kind) FOR TABLE doc")
        report("built")
        postgres.execute(_WRITE)
        deadline, expected = time.monotonic() + _MAX_SECONDS, postgres.execute(_READ).fetchall()
        while (answer := proxy.execute(_READ).fetchall()) == expected and not is_cached(last_route(proxy)):
            if time.monotonic() > deadline:
                raise process.failure("the cache did not catch up")
            time.sleep(0.5)
        if answer != expected or "must be built again" in process.log_path.read_text():
            raise process.failure("the cache did not follow the writes")
        report("every row updated")
        if any("different" in row for row in proxy.execute("VERIFY CACHE docs")):
            raise process.failure("the cache differs from its table")
        report("verified")
        proxy.execute("DROP CACHE docs")
        print(f"{shape}, dropped: {settled_bytes(process) >> 20} MB", flush=True)


if __name__ == "__main__":
    main()
