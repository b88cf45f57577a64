"""Times each query on PostgreSQL, on DuckDB and through the proxy, and checks every answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from duckdb import DuckDBPyConnection

from bench.peers import Postgres, is_cached, last_route, timed
from bench.workload import Query


@dataclass
class Measurement:
    """One query's times in seconds, a run each, and whatever went wrong in any of them."""

    query: Query
    rows: int = 0
    first_proxy: float = 0.0  # The first time the proxy ever saw the query; in no median.
    postgres: list[float] = field(default_factory=list)
    duckdb: list[float] = field(default_factory=list)
    proxy: list[float] = field(default_factory=list)
    faults: set[str] = field(default_factory=set)


def measure(
    queries: Sequence[Query],
    postgres: Postgres,
    duck: DuckDBPyConnection,
    proxy: Postgres,
    runs: int,
    on_run: Callable[[int], None],
) -> list[Measurement]:
    """Peers take turns on each query, so that drift in the machine's speed reaches all of them alike.

    Run 0 warms every peer, and yields only the proxy's first-ever times.
    """
    measurements = [Measurement(query) for query in queries]
    for run in range(runs + 1):
        on_run(run)
        for measurement in measurements:
            query = measurement.query
            reference, embedded, proxied = (timed(peer, query.sql) for peer in (postgres, duck, proxy))

            route = last_route(proxy)
            if not is_cached(route):
                measurement.faults.add(f"was not answered from a cache ({route})")
            for name, result in (("DuckDB", embedded), ("pgwide", proxied)):
                if not query.same_answer(reference.rows, result.rows):
                    measurement.faults.add(f"got a different answer from {name} than from PostgreSQL")

            if run == 0:
                measurement.rows = len(reference.rows)
                measurement.first_proxy = proxied.seconds
            else:
                measurement.postgres.append(reference.seconds)
                measurement.duckdb.append(embedded.seconds)
                measurement.proxy.append(proxied.seconds)
    return measurements
