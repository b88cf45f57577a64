"""The benchmark's tables and keys. Money is in whole cents, and a date key reads YYYYMMDD."""

from bench.workload import Table

TABLES = (
    Table.without_nulls(
        "date",
        """d_datekey int, d_date varchar(18), d_dayofweek varchar(9), d_month varchar(9), d_year int,
        d_yearmonthnum int, d_yearmonth varchar(7), d_daynuminweek int, d_daynuminmonth int,
        d_daynuminyear int, d_monthnuminyear int, d_weeknuminyear int, d_sellingseason varchar(12),
        d_lastdayinweekfl boolean, d_lastdayinmonthfl boolean, d_holidayfl boolean, d_weekdayfl boolean""",
    ),
    Table.without_nulls(
        "customer",
        """c_custkey int, c_name varchar(25), c_address varchar(25), c_city varchar(10),
        c_nation varchar(15), c_region varchar(12), c_phone varchar(15), c_mktsegment varchar(10)""",
    ),
    Table.without_nulls(
        "supplier",
        """s_suppkey int, s_name varchar(25), s_address varchar(25), s_city varchar(10),
        s_nation varchar(15), s_region varchar(12), s_phone varchar(15)""",
    ),
    Table.without_nulls(
        "part",
        """p_partkey int, p_name varchar(22), p_mfgr varchar(6), p_category varchar(7), p_brand1 varchar(9),
        p_color varchar(11), p_type varchar(25), p_size int, p_container varchar(10)""",
    ),
    Table.without_nulls(
        "lineorder",
        """lo_orderkey int, lo_linenumber int, lo_custkey int, lo_partkey int, lo_suppkey int,
        lo_orderdate int, lo_orderpriority varchar(15), lo_shippriority varchar(1), lo_quantity int,
        lo_extendedprice int, lo_ordtotalprice int, lo_discount int, lo_revenue int, lo_supplycost int,
        lo_tax int, lo_commitdate int, lo_shipmode varchar(10)""",
    ),
)

_PRIMARY_KEYS = {
    "date": "d_datekey",
    "customer": "c_custkey",
    "supplier": "s_suppkey",
    "part": "p_partkey",
    "lineorder": "lo_orderkey, lo_linenumber",
}

# The specification also points lo_commitdate at `date`. No query joins on it, so it is left undeclared.
_FOREIGN_KEYS = {
    "lo_orderdate": "date",
    "lo_custkey": "customer",
    "lo_suppkey": "supplier",
    "lo_partkey": "part",
}

KEYS = (
    *(f"ALTER TABLE {table} ADD PRIMARY KEY ({key})" for table, key in _PRIMARY_KEYS.items()),
    *(f"ALTER TABLE lineorder ADD FOREIGN KEY ({key}) REFERENCES {to}" for key, to in _FOREIGN_KEYS.items()),
    *(f"CREATE INDEX ON lineorder ({key})" for key in _FOREIGN_KEYS),
)
