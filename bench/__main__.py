"""Run the Star Schema Benchmark on PostgreSQL, on DuckDB and through pgwide.

Exits with 1 on a wrong answer, a query that missed the cache, or too small a speed-up.
"""

import argparse
import signal
import sys
from contextlib import ExitStack, suppress

import psycopg

from bench import report, tuning
from bench.comparison import compare
from bench.loading import ForeignDataError
from bench.options import at_least, setting
from bench.progress import log
from bench.ssb.workload import CLUSTER_BY, star_schema
from proxy.demo.postgres import ServerError, ThrowawayServer


def main() -> int:
    options = _parser().parse_args()
    workload = star_schema(options.scale, options.cluster_by)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with ExitStack() as stack:
        try:
            url = options.postgres
            if url is None:
                url = stack.enter_context(ThrowawayServer(tuning.server_settings(workload))).url()
            measurements = compare(workload, url, options.runs, dict(options.set))
            failures = report.failures(measurements, options.min_speedup)
        except (ServerError, ForeignDataError, psycopg.Error) as error:
            failures = [str(error)]
        except KeyboardInterrupt:
            return 130
        for failure in failures:
            log(f"FAILED: {failure}")

        if options.keep and url:
            log(f"keeping the server until Ctrl-C; reuse it with --scale {options.scale:g} --postgres {url}")
            with suppress(KeyboardInterrupt):
                signal.pause()
    return 1 if failures else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--scale", type=at_least(0.001, float), default=1, help="1, the default, has six million facts")
    add("--runs", type=at_least(1, int), default=5, help="timed runs of each query (default: %(default)s)")
    add("--min-speedup", type=float, default=25, help="to reach over PostgreSQL (default: %(default)s)")
    add("--cluster-by", metavar="COLUMNS", default=CLUSTER_BY, help="of the cache (default: %(default)s)")
    add(
        "--set",
        metavar="NAME=VALUE",
        type=setting,
        action="append",
        default=[],
        help="a session setting; giving any skips the search for PostgreSQL's fastest",
    )
    server = parser.add_mutually_exclusive_group()
    server.add_argument("--keep", action="store_true", help="keep the loaded server running until Ctrl-C")
    server.add_argument("--postgres", metavar="URL", help="use this database, and load it if it is empty")
    return parser


if __name__ == "__main__":
    sys.exit(main())
