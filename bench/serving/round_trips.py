"""How many round trips to PostgreSQL a known shape takes, by how much a slow network adds to its time."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from random import Random
from statistics import median
from urllib.parse import urlsplit

from bench.output import report
from bench.output.progress import log
from bench.output.report import Outcome
from bench.peers import is_cached, last_route, timed
from bench.server.testbed import Source, Testbed, set_up

_DELAY_SECONDS = 0.001  # Each way.
_RUNS = 10  # Of each query, with the delay and without.
_GOALS = {"A known shape": 1, "The same after a commit": 2}


class _SlowNetwork:
    """A port on loopback that leads to a server, and holds each read back by `delay` seconds."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.delay = 0.0
        self._server = parts.hostname, parts.port or 5432
        self._listener = socket.create_server(("127.0.0.1", 0))
        login = parts.netloc.rpartition("@")[0]
        self.url = parts._replace(netloc=f"{login}@127.0.0.1:{self._listener.getsockname()[1]}").geturl()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._server)
                for source, sink in (ends, ends[::-1]):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    threading.Thread(target=self._carry, args=(source, sink), daemon=True).start()

    def _carry(self, source: socket.socket, sink: socket.socket) -> None:
        with source, suppress(OSError):
            while data := source.recv(1 << 20):
                time.sleep(self.delay)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def count_round_trips(source: Source, seed: int) -> Outcome:
    """A count is the time that the delay adds to a cached answer, over what it adds to a relayed `SELECT 1`."""
    log("counting round trips")
    with closing(_SlowNetwork(source.url)) as network, set_up(replace(source, url=network.url)) as testbed:
        random = Random(seed)
        texts = [each.draw(random).sql for each in source.workload.templates for _ in range(_RUNS)]
        source.postgres.execute("CREATE TABLE round_trip_commits (n int)")
        try:
            one = median(_added_seconds(testbed, network, ["SELECT 1"] * len(texts), lambda: None))
            before = (lambda: None, lambda: source.postgres.execute("INSERT INTO round_trip_commits VALUES (1)"))
            counts = [median(_added_seconds(testbed, network, texts, each)) / one for each in before]
        finally:
            source.postgres.execute("DROP TABLE round_trip_commits")
        failures = [] if is_cached(route := last_route(testbed.forced)) else [f"the route was {route}"]
    facts = {"One round trip": f"{one * 1000:.1f} ms"}
    for (case, goal), count in zip(_GOALS.items(), counts, strict=True):
        facts[case] = f"{count:.1f} round trips"
        if round(count) > goal:
            failures.append(f"{case} took {count:.1f} round trips, above {goal}")
    method = (
        f"With {_DELAY_SECONDS * 1000:g} ms of delay each way, and new literals; the median over {len(texts)} texts."
    )
    return Outcome("\n\n".join(["## Round trips to PostgreSQL", method, report.notes(facts)]), failures)


def _added_seconds(
    testbed: Testbed, network: _SlowNetwork, texts: list[str], before: Callable[[], object]
) -> Iterator[float]:
    """For each text, its time with the delay less its time without. The delayed run is the text's first."""
    for sql in texts:
        seconds = []
        for delay in (_DELAY_SECONDS, 0):
            network.delay = delay
            before()
            seconds.append(timed(testbed.forced, sql).seconds)
        yield seconds[0] - seconds[1]
