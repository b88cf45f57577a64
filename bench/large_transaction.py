"""The proxy's peak memory while it follows one transaction of millions of rows, at two sizes. Linux only.

Fails on a wrong answer, or if the cache had to be loaded again.
"""

import tempfile
import time

from bench.output.progress import log
from bench.peers import connect, is_cached, last_route
from bench.serving.memory import peak_resident_bytes
from proxy.demo.postgres import ThrowawayServer
from proxy.demo.process import ProxyProcess

_SIZES = (1_000_000, 4_000_000)
_ENGINE_MEMORY = "256MB"
_MAX_SECONDS = 600
_SCHEMA = """
CREATE TABLE shop (shop_id int PRIMARY KEY, name text);
CREATE TABLE sale (sale_id bigint PRIMARY KEY, shop_id int REFERENCES shop, amount numeric(9, 2), note text);
INSERT INTO shop SELECT n, 'shop ' || n FROM generate_series(0, 99) AS n
"""
_WRITE = """
SET session_replication_role = replica;
INSERT INTO sale SELECT n, n % 100, n % 997, md5(n::text) FROM generate_series(1, {rows} * 4 / 5) AS n;
UPDATE sale SET amount = amount + 1 WHERE sale_id % 8 = 0;
DELETE FROM sale WHERE sale_id % 8 = 1
"""
_READ = "SELECT name, count(*), sum(amount) FROM sale JOIN shop USING (shop_id) GROUP BY 1 ORDER BY 1"


def main() -> None:
    small, large = map(_peak_megabytes, _SIZES)
    print(f"{_SIZES[1] // _SIZES[0]} times the rows took {large / small:.2f} times the memory")


def _peak_megabytes(rows: int) -> int:
    log(f"one transaction of {rows:,} changes")
    with (
        tempfile.TemporaryDirectory(prefix="pgwide-") as directory,
        ThrowawayServer({"wal_level": "logical", "max_wal_size": "8GB"}) as server,
        ProxyProcess(server.url(), directory, "--engine-memory", _ENGINE_MEMORY) as process,
        connect(server.url()) as postgres,
        connect(process.url()) as proxy,
    ):
        postgres.execute(_SCHEMA)
        proxy.execute("CREATE CACHE sales REFRESH ON COMMIT FOR TABLE sale")
        proxy.execute("SET pgwide.mode = force")
        postgres.execute(_WRITE.format(rows=rows))
        committed, expected = time.monotonic(), postgres.execute(_READ).fetchall()
        while (answer := proxy.execute(_READ).fetchall()) == expected and not is_cached(last_route(proxy)):
            if time.monotonic() - committed > _MAX_SECONDS:
                raise process.failure("the cache did not catch up")
        if answer != expected or "must be built again" in process.log_path.read_text():
            raise process.failure("the cache did not follow the transaction")
        megabytes = peak_resident_bytes(process) >> 20
        seconds = time.monotonic() - committed
    print(f"{rows:,} changes: peak {megabytes} MB, served {seconds:.0f} s after the commit", flush=True)
    return megabytes


if __name__ == "__main__":
    main()
