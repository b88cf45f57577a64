"""One workload from start to finish: load, tune, build the cache, measure, report."""

import platform
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import duckdb
import psycopg

from bench import loading, machine, report, tuning
from bench.measure import Measurement, measure
from bench.peers import Postgres, configure, connect, scalar
from bench.progress import log
from bench.workload import Workload
from proxy.demo.process import ProxyProcess


def compare(workload: Workload, url: str, runs: int, overrides: Mapping[str, str]) -> list[Measurement]:
    """Measure the workload against the PostgreSQL at `url`, and print the report."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pgwide-")))
        postgres = stack.enter_context(connect(url))
        is_loaded = loading.is_loaded(workload, postgres)
        log(f"generating: {workload.title}")
        duck = stack.enter_context(loading.generate(workload, directory))
        if not is_loaded:
            log("loading PostgreSQL")
            loading.load(workload, duck, postgres)
        settings = _tune(postgres, workload, overrides)

        process = stack.enter_context(ProxyProcess(url, directory / "pgwide"))
        proxy = stack.enter_context(connect(process.url()))
        configure(proxy, settings)
        build_seconds = _build_cache(proxy, workload)

        measurements = measure(
            workload.queries,
            postgres,
            duck,
            proxy,
            runs,
            on_run=lambda run: log(f"run {run} of {runs}" if run else "first run"),
        )
        shown_settings = {"shared_buffers": scalar(postgres, "SHOW shared_buffers"), **settings}
        facts = {
            "Rows": ", ".join(
                f"{table.name} {scalar(duck, f'SELECT count(*) FROM {table.name}'):,}" for table in workload.tables
            ),
            "Cache": f"`{workload.create_cache}`, built in {build_seconds:.1f} s",
            "PostgreSQL": ", ".join(f"`{name}={value}`" for name, value in shown_settings.items()),
            "DuckDB": "over the source tables, in the client's process",
            "Versions": f"PostgreSQL {scalar(postgres, 'SHOW server_version')}, DuckDB {duckdb.__version__}, "
            f"Python {platform.python_version()}, psycopg {psycopg.__version__} (simple protocol)",
            "Machine": machine.describe(),
        }
    print(report.markdown(workload.title, measurements, facts), flush=True)
    return measurements


def _tune(postgres: Postgres, workload: Workload, overrides: Mapping[str, str]) -> dict[str, str]:
    settings = tuning.session_settings()
    if not overrides:
        log("finding PostgreSQL's fastest settings")
        configure(postgres, settings)
        settings |= tuning.fastest_settings(postgres, workload.queries)
    settings |= overrides
    configure(postgres, settings)
    return settings


def _build_cache(proxy: Postgres, workload: Workload) -> float:
    log(workload.create_cache)
    proxy.add_notice_handler(lambda notice: log(f"  {notice.message_primary}"))
    started = time.perf_counter()
    proxy.execute(workload.create_cache)
    return time.perf_counter() - started
