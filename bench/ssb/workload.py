"""The benchmark's data, queries and cache, put together."""

from functools import partial

from bench.ssb.generate import generate
from bench.ssb.queries import TEMPLATES
from bench.ssb.schema import KEYS, TABLES
from bench.workload import Dimension, Goals, Workload, Writes

CLUSTER_BY = "s_region, d_year, c_region, p_brand1"
MIN_SPEEDUP = 40
PUBLISHED_GOALS = Goals(always_cached=True, min_speedup=25)

_AUTO_GOALS = Goals(min_speedup=70, min_duckdb_speedup=15, max_disk_share=1)
_LARGE_AUTO_GOALS = Goals(min_speedup=500, max_seconds=1, max_disk_share=1)
_WRITES = Writes(
    fact="lineorder",
    key=("lo_orderkey", "lo_linenumber"),
    measure="lo_revenue",
    dimensions=(
        Dimension("customer", "c_custkey", "c_city, c_nation, c_region"),
        Dimension("supplier", "s_suppkey", "s_city, s_nation, s_region"),
        Dimension("part", "p_partkey", "p_mfgr, p_category, p_brand1"),
    ),
)


def star_schema(scale: float, cluster_by: str = CLUSTER_BY, min_speedup: float = MIN_SPEEDUP) -> Workload:
    clustering = f"CLUSTER BY ({cluster_by}) " if cluster_by else ""
    return Workload(
        title=f"Star Schema Benchmark, scale {scale:g}",
        tables=TABLES,
        generate=partial(generate, scale=scale),
        keys=KEYS,
        templates=TEMPLATES,
        create_caches=(f"CREATE CACHE lineorder_wide {clustering}FOR TABLE lineorder",),
        goals=Goals(always_cached=True, min_speedup=min_speedup, min_duckdb_speedup=2.5),
        auto_goals=_AUTO_GOALS if scale < 10 else _LARGE_AUTO_GOALS,
        megabytes=650 * scale,
        page_costs=("1.1", "4"),
        warm_up=tuple(template.fixed.sql for template in TEMPLATES),
        writable=_WRITES,
    )
