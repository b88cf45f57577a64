"""Build the Star Schema Benchmark's wide table on Spark and run its queries; then add roll-ups, and run them again.

Exits with 1 on a wrong answer, or if the proxy's memory reaches 1 GB.
"""

import argparse
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import psycopg

from bench import disk
from bench.comparison import judge
from bench.literals import Draws
from bench.measure import measure
from bench.options import at_least
from bench.output import report
from bench.output.progress import log
from bench.output.report import Outcome
from bench.server import tuning
from bench.server.loading import ForeignDataError
from bench.server.testbed import Testbed, prepare, set_up
from bench.serving.memory import peak_resident_bytes
from bench.spark.cluster import ThrowawayCluster
from bench.ssb.workload import star_schema
from bench.workload import Goals
from proxy.demo.postgres import ServerError, ThrowawayServer

_MAX_MEMORY = 10**9
_SETTINGS = {"jit": "on", "random_page_cost": "1.1"}
_ROLLUPS = {  # One for each of three flights. The fourth's would be nearly as large as the facts.
    "discounts": "d_year, d_yearmonthnum, d_weeknuminyear, lo_discount, lo_quantity, "
    "sum(lo_extendedprice * lo_discount)",
    "brands": "s_region, p_category, p_brand1, d_year, sum(lo_revenue)",
    "cities": "c_region, s_region, c_nation, s_nation, c_city, s_city, d_year, sum(lo_revenue)",
}


def main() -> int:
    options = _parser().parse_args()
    workload = star_schema(options.scale)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ExitStack() as stack:
            url = options.postgres or stack.enter_context(ThrowawayServer(tuning.server_settings([workload]))).url()
            source = stack.enter_context(prepare(workload, url, _SETTINGS, options.data))
            cluster = stack.enter_context(ThrowawayCluster(is_tuned=True))
            location = cluster.directory / "location"
            os.environ |= {"PGWIDE_ENGINE": cluster.url, "PGWIDE_CACHE_LOCATION": str(location)}
            failures = _run(stack.enter_context(set_up(source)), location, options.runs, options.seed)
    except (ServerError, ForeignDataError, psycopg.Error) as error:
        failures = [str(error)]
    except KeyboardInterrupt:
        return 130
    for failure in failures:
        log(f"FAILED: {failure}")
    return 1 if failures else 0


def _run(testbed: Testbed, location: Path, runs: int, seed: int) -> list[str]:
    """In the default mode, which on one machine leaves several queries to PostgreSQL."""
    memory = peak_resident_bytes(testbed.process)
    facts = {
        "Built in": f"{sum(testbed.build_seconds.values()):.0f} s",
        "The proxy's peak memory": f"{memory / 1e6:,.0f} MB",
        "Parquet files": f"{disk.DirectoryWatch(location).size() / 1e6:,.0f} MB",
    }
    print(report.notes(facts), end="\n\n", flush=True)
    draws = [Draws.of(template, seed, rounds=0, runs=runs + 1) for template in testbed.workload.templates]

    def compare(setup: str) -> Outcome:
        facts = {"The proxy's peak memory so far": f"{peak_resident_bytes(testbed.process) / 1e6:,.0f} MB"}
        outcome = judge(testbed, setup, measure(testbed, draws), Goals(), facts)
        print(outcome.markdown, end="\n\n", flush=True)
        return outcome

    failures = [*compare("on Spark").failures]
    for name, listed in _ROLLUPS.items():
        log(statement := f"ALTER CACHE lineorder_wide ADD ROLLUP {name} ({listed})")
        testbed.proxy.execute(statement)
    failures += compare("on Spark, with roll-ups").failures
    return failures + [f"the proxy's memory reached {memory / 1e6:,.0f} MB"] * (memory >= _MAX_MEMORY)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.spark", description=__doc__)
    add = parser.add_argument
    add("--scale", type=at_least(0.001, float), default=1, help="1, the default, has six million facts")
    add("--runs", type=at_least(1, int), default=3, help="timed runs of each query (default: %(default)s)")
    add("--seed", type=int, default=1, help="of the queries' literals (default: %(default)s)")
    add("--data", metavar="DIR", type=Path, help="keep the generated DuckDB files here, and reuse them")
    add("--postgres", metavar="URL", help="use this database, and load it if it is empty")
    return parser


if __name__ == "__main__":
    sys.exit(main())
