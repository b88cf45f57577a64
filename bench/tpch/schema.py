"""The specification's tables, with every key that it allows."""

from bench.workload import Table

TABLES = (
    Table.without_nulls("region", "r_regionkey int, r_name char(25), r_comment varchar(152)"),
    Table.without_nulls("nation", "n_nationkey int, n_name char(25), n_regionkey int, n_comment varchar(152)"),
    Table.without_nulls(
        "supplier",
        """s_suppkey int, s_name char(25), s_address varchar(40), s_nationkey int, s_phone char(15),
        s_acctbal decimal(15,2), s_comment varchar(101)""",
    ),
    Table.without_nulls(
        "customer",
        """c_custkey int, c_name varchar(25), c_address varchar(40), c_nationkey int, c_phone char(15),
        c_acctbal decimal(15,2), c_mktsegment char(10), c_comment varchar(117)""",
    ),
    Table.without_nulls(
        "part",
        """p_partkey int, p_name varchar(55), p_mfgr char(25), p_brand char(10), p_type varchar(25), p_size int,
        p_container char(10), p_retailprice decimal(15,2), p_comment varchar(23)""",
    ),
    Table.without_nulls(
        "partsupp",
        "ps_partkey int, ps_suppkey int, ps_availqty int, ps_supplycost decimal(15,2), ps_comment varchar(199)",
    ),
    Table.without_nulls(
        "orders",
        """o_orderkey int, o_custkey int, o_orderstatus char(1), o_totalprice decimal(15,2), o_orderdate date,
        o_orderpriority char(15), o_clerk char(15), o_shippriority int, o_comment varchar(79)""",
    ),
    Table.without_nulls(
        "lineitem",
        """l_orderkey int, l_partkey int, l_suppkey int, l_linenumber int, l_quantity decimal(15,2),
        l_extendedprice decimal(15,2), l_discount decimal(15,2), l_tax decimal(15,2), l_returnflag char(1),
        l_linestatus char(1), l_shipdate date, l_commitdate date, l_receiptdate date, l_shipinstruct char(25),
        l_shipmode char(10), l_comment varchar(44)""",
    ),
)

_PRIMARY_KEYS = {
    "region": "r_regionkey",
    "nation": "n_nationkey",
    "supplier": "s_suppkey",
    "customer": "c_custkey",
    "part": "p_partkey",
    "partsupp": "ps_partkey, ps_suppkey",
    "orders": "o_orderkey",
    "lineitem": "l_orderkey, l_linenumber",
}

_FOREIGN_KEYS = (
    ("nation", "n_regionkey", "region"),
    ("supplier", "s_nationkey", "nation"),
    ("customer", "c_nationkey", "nation"),
    ("partsupp", "ps_partkey", "part"),
    ("partsupp", "ps_suppkey", "supplier"),
    ("orders", "o_custkey", "customer"),
    ("lineitem", "l_orderkey", "orders"),
    ("lineitem", "l_partkey", "part"),
    ("lineitem", "l_suppkey", "supplier"),
    ("lineitem", "l_partkey, l_suppkey", "partsupp"),
)

KEYS = (
    *(f"ALTER TABLE {table} ADD PRIMARY KEY ({key})" for table, key in _PRIMARY_KEYS.items()),
    *(f"ALTER TABLE {table} ADD FOREIGN KEY ({key}) REFERENCES {to}" for table, key, to in _FOREIGN_KEYS),
    *(f"CREATE INDEX ON {table} ({key})" for table, key, _ in _FOREIGN_KEYS),
)
