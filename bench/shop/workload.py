"""The shop's data and dashboard cases, put together."""

import re
from datetime import date
from functools import partial

from bench.server.loading import psql
from bench.shop import FILES
from bench.shop.cases import read_cases
from bench.shop.shifting import shifted
from bench.workload import Goals, Table, Template, Workload

_FACTS_AT_SCALE_1 = 5_000_000
_FIRST_DAY, _END_DAY = date(2023, 1, 1), date(2026, 1, 1)  # Of the facts that the script makes.
_SCRIPT = FILES / "shop.sql"


def shop(scale: float) -> Workload:
    rows = round(_FACTS_AT_SCALE_1 * scale)
    names = re.findall(r"(?m)^CREATE TABLE (\S+)", _SCRIPT.read_text(encoding="utf-8"))
    return Workload(
        title=f"Shop dashboards, scale {scale:g}",
        tables=tuple(Table(name, columns="") for name in names),
        generate=None,
        run_script=partial(_run_script, rows=rows),
        keys=(),
        templates=tuple(
            Template(case, partial(shifted, case, first=_FIRST_DAY, last=_END_DAY)) for case in read_cases()
        ),
        create_caches=(),
        goals=Goals(),
        auto_goals=Goals(min_speedup=130, max_slowdown=1.25),
        megabytes=700 * scale,
        page_costs=("1.1", "4"),
        warm_up=(),
    )


def _run_script(url: str, rows: int) -> None:
    # The file is UTF-8 whatever the locale.
    psql(url, f"--set=rows={rows}", "--command=SET client_encoding = UTF8", f"--file={_SCRIPT}")
