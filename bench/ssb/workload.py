"""The benchmark's data, queries and cache, put together."""

from functools import partial

from bench.ssb.generate import generate
from bench.ssb.queries import QUERIES
from bench.ssb.schema import KEYS, TABLES
from bench.workload import Workload

CLUSTER_BY = "s_region, d_year, c_region, p_mfgr"


def star_schema(scale: float, cluster_by: str = CLUSTER_BY) -> Workload:
    clustering = f"CLUSTER BY ({cluster_by}) " if cluster_by else ""
    return Workload(
        title=f"Star Schema Benchmark, scale {scale:g}",
        tables=TABLES,
        generate=partial(generate, scale=scale),
        keys=KEYS,
        queries=QUERIES,
        create_cache=f"CREATE CACHE lineorder_wide {clustering}FOR TABLE lineorder",
        megabytes=650 * scale,
    )
