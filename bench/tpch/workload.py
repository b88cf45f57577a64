"""The benchmark's data, queries and caches, put together."""

from functools import partial

from bench.tpch.generate import generate
from bench.tpch.queries import templates
from bench.tpch.schema import KEYS, TABLES
from bench.workload import Goals, Workload

# Each holds long text only if a query reads it together with the fact.
_CACHES = (
    # The other dates of a line and of its order lie within months of l_shipdate, so it clusters them too.
    """
    CREATE CACHE lineitem_wide CLUSTER BY (l_shipdate) AS
    SELECT l_orderkey, l_partkey, l_suppkey, l_linenumber, l_quantity, l_extendedprice, l_discount, l_tax,
        l_returnflag, l_linestatus, l_shipdate, l_commitdate, l_receiptdate, l_shipinstruct, l_shipmode,
        o_orderkey, o_custkey, o_orderstatus, o_totalprice, o_orderdate, o_orderpriority, o_shippriority,
        c_custkey, c_name, c_address, c_nationkey, c_phone, c_acctbal, c_mktsegment, c_comment,
        c_nation.n_name AS c_nation, c_nation.n_regionkey AS c_regionkey, c_region.r_name AS c_region,
        p_partkey, p_name, p_mfgr, p_brand, p_type, p_size, p_container, p_retailprice,
        s_suppkey, s_name, s_nationkey, s_acctbal,
        s_nation.n_name AS s_nation, s_nation.n_regionkey AS s_regionkey, s_region.r_name AS s_region,
        ps_availqty, ps_supplycost
    FROM lineitem
    JOIN orders ON l_orderkey = o_orderkey
    JOIN customer ON o_custkey = c_custkey
    JOIN nation AS c_nation ON c_nationkey = c_nation.n_nationkey
    JOIN region AS c_region ON c_nation.n_regionkey = c_region.r_regionkey
    JOIN part ON l_partkey = p_partkey
    JOIN supplier ON l_suppkey = s_suppkey
    JOIN nation AS s_nation ON s_nationkey = s_nation.n_nationkey
    JOIN region AS s_region ON s_nation.n_regionkey = s_region.r_regionkey
    JOIN partsupp ON l_partkey = ps_partkey AND l_suppkey = ps_suppkey
    """,
    """
    CREATE CACHE orders_wide CLUSTER BY (o_orderdate) AS
    SELECT o_orderkey, o_custkey, o_orderstatus, o_totalprice, o_orderdate, o_orderpriority, o_shippriority,
        o_comment, c_custkey, c_name, c_nationkey, c_phone, c_acctbal, c_mktsegment
    FROM orders
    JOIN customer ON o_custkey = c_custkey
    """,
    """
    CREATE CACHE partsupp_wide CLUSTER BY (r_name, n_name, p_size) AS
    SELECT ps_partkey, ps_suppkey, ps_availqty, ps_supplycost,
        p_partkey, p_name, p_mfgr, p_brand, p_type, p_size, p_container, p_retailprice,
        s_suppkey, s_name, s_address, s_nationkey, s_phone, s_acctbal, s_comment, n_name, n_regionkey, r_name
    FROM partsupp
    JOIN part ON ps_partkey = p_partkey
    JOIN supplier ON ps_suppkey = s_suppkey
    JOIN nation ON s_nationkey = n_nationkey
    JOIN region ON n_regionkey = r_regionkey
    """,
)


def tpch(scale: float) -> Workload:
    return Workload(
        title=f"TPC-H, scale {scale:g}",
        tables=TABLES,
        generate=partial(generate, scale=scale),
        keys=KEYS,
        templates=templates(scale),
        create_caches=tuple(" ".join(statement.split()) for statement in _CACHES),
        goals=Goals(min_cached=16, max_slowdown=1.25),
        auto_goals=Goals(min_speedup=8, min_duckdb_speedup=1.5, max_slowdown=1),
        megabytes=900 * scale,
        # A pass over the queries is long, so only JIT is tried both ways, after one scan of each table.
        page_costs=("1.1",),
        warm_up=tuple(f"SELECT max(ctid) FROM {table.name}" for table in TABLES),
    )
