"""What an open connection costs the proxy in memory, once it has been answered from a cache."""

import resource
from contextlib import ExitStack

from bench.output import report
from bench.output.progress import log
from bench.output.report import Outcome
from bench.peers import connect, integer, is_cached, last_route
from bench.server.testbed import Testbed
from bench.serving.memory import settled_bytes
from proxy.demo.postgres import ServerError

CONNECTIONS = 1_000
SERVER_CONNECTIONS = CONNECTIONS + 50  # The proxy and the testbed have some of their own.

_MAX_BYTES = 100_000
_WARM_UP_RUNS = 100


def allow_open_files() -> None:
    """Call before the proxy starts, which inherits the limit and needs two sockets for each client."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * CONNECTIONS if hard == resource.RLIM_INFINITY else min(4 * CONNECTIONS, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def measure_connections(testbed: Testbed) -> Outcome:
    """The first connections may fill memory that the proxy had freed, so the second half is also judged alone."""
    if integer(testbed.postgres, "SELECT current_setting('max_connections')::int") < SERVER_CONNECTIONS:
        raise ServerError(f"the part connections needs max_connections={SERVER_CONNECTIONS}")
    log(f"opening {CONNECTIONS:,} connections")
    query, half = testbed.workload.queries[0], CONNECTIONS // 2
    expected = testbed.postgres.execute(query.sql).fetchall()
    for _ in range(_WARM_UP_RUNS):
        testbed.forced.execute(query.sql)

    sizes, served = [settled_bytes(testbed.process)], 0
    with ExitStack() as stack:
        for _ in range(2):
            for _ in range(half):
                client = stack.enter_context(connect(testbed.process.url()))
                client.execute("SET pgwide.mode = force")
                rows = client.execute(query.sql).fetchall()
                served += query.same_answer(expected, rows) and is_cached(last_route(client))
            sizes.append(settled_bytes(testbed.process))
    before, halfway, after = sizes
    each, each_later = (after - before) / CONNECTIONS, (after - halfway) / half

    failures = []
    if served < CONNECTIONS:
        failures.append(f"{CONNECTIONS - served} connections did not get PostgreSQL's answer from a cache")
    if (worst := max(each, each_later)) >= _MAX_BYTES:
        failures.append(f"a connection takes {worst / 1000:.1f} kB, not under {_MAX_BYTES // 1000}")
    facts = {
        "The proxy's memory": f"{before / 1e6:.1f} MB before, {after / 1e6:.1f} MB with all of them open",
        "A connection": f"{each / 1000:.1f} kB; of the last {half}, {each_later / 1000:.1f} kB",
    }
    method = f"Each has run {query.name} from the cache, and is idle."
    return Outcome("\n\n".join([f"## {CONNECTIONS:,} open connections", method, report.notes(facts)]), failures)
