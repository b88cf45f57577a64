"""On a roll-up of edge values that keeps changing, the kernel gives the very texts that DuckDB gives."""

import math
import random
from collections import Counter
from dataclasses import replace
from decimal import Decimal

import duckdb
import pytest

from catalog.types import BOOL, BUILTIN, DATE, FLOAT4, FLOAT8, INT4, INT8, INTERVAL, NUMERIC, TEXT, Kind
from rewriter.matching.cache_schema import Rollup
from rewriter.physical.nodes import (
    BOOLEAN,
    COMPARE,
    COUNT,
    EngineQuery,
    Form,
    Measure,
    Nested,
    OneOf,
    Op,
    Operation,
    PhysicalType,
    Stored,
    Top,
    Value,
)
from rewriter.physical.parameters import Parameter, Trace, bound
from store.engine.dialect import key_sql, query_sql, type_sql, value_sql
from store.engine.dictionary import Coded, Dictionary
from store.engine.errors import ResultTooLarge
from store.engine.results import fetch_columns
from store.kernel import sorted_rollup
from store.kernel.arrow import Unfit, read_table
from store.kernel.journal import Journal
from store.kernel.scan import Scan
from store.kernel.sorted_rollup import SortedRollup

OF_KIND = {each.kind: each for each in BUILTIN.values()}
BIG = 2**63 - 1
WORDS = ("é", "", "a", "B", "a ", "😀", "a%b")


def column(name, type_, *values, **physical):
    return Stored(name, PhysicalType(type_, **physical), distinct=len(values)), (*values, None)


KEYS = dict(
    [
        (Coded("coded", PhysicalType(TEXT), Dictionary("words", WORDS), distinct=len(WORDS)), (*WORDS, None)),
        column("word", TEXT, *WORDS),
        column("flag", BOOL, False, True),
        column("whole", INT4, *range(-20, 20), bound=20),
        column("big", INT8, -BIG, 0, BIG, bound=BIG),
        column("fixed", NUMERIC, *map(Decimal, ("-0.05", "0", "999999999999999.99")), scale=2, bound=10**17),
        column("long", NUMERIC, *map(Decimal, ("-1e25", "-0.001", "1e20")), scale=3, bound=10**28),
        column("single", FLOAT4, 0.10000000149011612, -16777216.0, 7.038530691851209e-26),
        column("day", DATE, -math.inf, -730_119, 0, 2_921_939, math.inf),
        column("at", OF_KIND[Kind.TIMESTAMPTZ], -math.inf, -1, 0, 500_000, 600_000_000, math.inf),
        column("took", INTERVAL, -86_400_000_001, 0, 5, bound=10**11, form=Form.DAYS),
        column("id", OF_KIND[Kind.UUID], *(f"{n}0000000-0000-0000-0000-00000000000a" for n in "078f")),
    ]
)
MEASURES = dict(
    [
        column("few", INT8, 1, 2, 127, 128, 40_000, bound=40_000),
        column("huge", NUMERIC, Decimal(BIG), Decimal(-BIG), Decimal(BIG - 1), bound=10**30),
        column("wide", NUMERIC, Decimal("1e30"), Decimal("-0.01"), scale=2, bound=10**37),
        column("double", FLOAT8, 0.25, -3.0, 1e9),
        column("text", TEXT, *WORDS),
        column("last", DATE, -math.inf, 5, 6),
    ]
)


class Table:
    """A roll-up in DuckDB with some of the keys, and the same in memory."""

    def __init__(self, dice, session):
        self.dice, self.session = dice, session
        self.keys = dice.sample(list(KEYS), dice.choice([0, 1, 3, 4, 5]))
        self.rollup = Rollup("t", {key: key for key in self.keys}, {each: each for each in MEASURES}, 100, 10**38)
        types = (
            f"{key_sql(each)} {'USMALLINT' if isinstance(each, Coded) else type_sql(each.physical)}"
            for each in self.rollup.held
        )
        session.execute(f"CREATE OR REPLACE TABLE t ({', '.join(types)})")
        self._write(dice.choice([0, 5, 200]))
        order = [key.name for key in dice.sample(self.keys, len(self.keys))]
        self.rows = SortedRollup.of(self.rollup, read_table(session, self.rollup.held, "t"), order)

    def change(self):
        journal = self._write(self.dice.choice([1, 3, 40]))
        self.rows = self.rows.changed(journal.entries["t"])
        self.rows = self.rows.compacted() if self.dice.random() < 0.7 else self.rows
        assert [(self.rows.rows,)] == self.session.execute("SELECT count(*) FROM t").fetchall()

    def check(self, query, arguments):
        scan = Scan(query, self.rollup)
        got = scan.program.run(scan.select(self.rows, arguments).batch(arguments))
        self.session.execute(sql := query_sql(bound(query, arguments)))
        want = fetch_columns(self.session, query, 10_000)
        assert Counter(zip(*got, strict=True)) == Counter(zip(*want, strict=True)), sql

    def _write(self, count):
        """Replace some groups and remove some, as a merge does."""
        keys = {tuple(self._sql(key, KEYS) for key in self.keys) for _ in range(count)}
        rows = (", ".join([*key, *(self._sql(each, MEASURES) for each in MEASURES)]) for key in sorted(keys))
        same = " AND ".join(f"t.{key_sql(key)} IS NOT DISTINCT FROM touched.{key_sql(key)}" for key in self.keys)
        self.session.execute(f"""
            CREATE OR REPLACE TABLE touched AS FROM t LIMIT 0;
            {f"INSERT INTO touched VALUES ({'), ('.join(rows)});" * bool(count)}
            CREATE OR REPLACE TABLE regrouped AS FROM touched WHERE few IS DISTINCT FROM 2;
            DELETE FROM t USING touched WHERE {same or "TRUE"}; INSERT INTO t FROM regrouped""")
        (journal := Journal({"t"})).note_staged(self.rollup, self.session)
        return journal

    def _sql(self, column, values):
        value = self.dice.choice(values[column])
        is_code = isinstance(column, Coded) and value is not None
        return str(WORDS.index(value)) if is_code else value_sql(Value(value, column.physical))


def random_test(dice, keys, arguments):
    def constant():
        value = dice.choice(KEYS[key])
        if value in (None, math.inf, -math.inf) or dice.random() < 0.5:
            return Value(value, key.physical)
        arguments.append(value)
        return Parameter(len(arguments) - 1, key.physical, Trace())

    key = dice.choice(keys)
    match dice.randrange(8):
        case 0:
            return Operation(Op.IS_NULL, (key,), BOOLEAN)
        case 1:
            return Operation(Op.IN, (key, constant(), constant(), constant()), BOOLEAN)
        case 2:
            tests = random_test(dice, keys, arguments), random_test(dice, keys, arguments)
            return Operation(Op.NOT, (Operation(dice.choice([Op.AND, Op.OR]), tests, BOOLEAN),), BOOLEAN)
        case 3 if key.physical.kind is Kind.TEXT:
            return OneOf(key, (None, *dice.sample(WORDS, 3)))
        case 4 if key.physical.kind is Kind.TEXT:
            return Operation(Op.LIKE, (key, Value(dice.choice(["a%", "_", "%%b", "%_%_"]), key.physical)), BOOLEAN)
    return Operation(dice.choice([*COMPARE, Op.IS_DISTINCT]), (key, constant()), BOOLEAN)


def random_query(dice, keys, arguments):
    def tests(most):
        return tuple(random_test(dice, keys, arguments) for _ in range(dice.randint(0, most) if keys else 0))

    few, *summed = list(MEASURES)[:4]
    choices = [(Op.TOTAL, few, COUNT), *((Op.SUM, each, each.physical) for each in summed)]
    choices += [(op, each, each.physical) for op in (Op.MIN, Op.MAX) for each in (*MEASURES, *keys)]
    choices += [(op, each, COUNT) for op in (Op.COUNT, Op.COUNT_DISTINCT) for each in (few, *keys)]
    measures = [Measure(op, (arg,), next(iter(tests(1)), None), to) for op, arg, to in dice.choices(choices, k=3)]
    query = EngineQuery("t", (*dice.sample(keys, dice.randint(0, len(keys))), *measures), tests(3))
    if dice.random() < 0.7:
        return query
    inner = Nested("q", query)
    columns = tuple(
        replace(each, name=name) if isinstance(each, Stored) else Stored(name, each.physical)
        for at, each in enumerate(query.outputs)
        for name in [inner.column_name(at)]
    )
    order = dice.sample(columns, dice.randint(1, len(columns)))
    ways = [f"{dice.choice(['ASC', 'DESC'])} NULLS {dice.choice(['FIRST', 'LAST'])}" for _ in order]
    top = Top(tuple(order), tuple(ways), dice.choice([0, 1, 4]), len(order) < len(columns))
    return EngineQuery(inner, columns, grouped=False, top=top)


@pytest.fixture(scope="module")
def session():
    with duckdb.connect(config={"threads": 1}) as session:
        yield session.execute(Dictionary("words", WORDS).definition)


@pytest.mark.parametrize("seed", range(12))
def test_random_queries_between_random_changes(session, monkeypatch, seed):
    monkeypatch.setattr(sorted_rollup, "_SMALL_RUN", 2)
    monkeypatch.setattr("store.kernel.packing.KERNEL_SEARCH_ROWS", (0.01, 1)[seed % 2])
    table = Table(dice := random.Random(seed), session)
    for _ in range(5):
        for _ in range(6):
            table.check(random_query(dice, table.keys, arguments := []), arguments)
        table.change()


def numbers(session, *counts):
    """A roll-up with a row for each number under the first count. Each key is that number modulo its count."""
    keys = [Stored(f"k{at}", COUNT, distinct=count) for at, count in enumerate(counts)]
    listed = ", ".join(f"range % {key.distinct} AS {key.name}" for key in keys)
    table = read_table(session, keys, f"(SELECT {listed} FROM range({counts[0]}))")
    return Rollup("t", {key: key for key in keys}, {}, counts[0], 10**38), table


def test_tested_keys_lead_and_only_their_rows_are_read(session):
    rollup, table = numbers(session, 100_000, 7, 100)
    late = Operation(Op.GREATER, (Stored("k1", COUNT, distinct=7), Value(4, COUNT)), BOOLEAN)
    one = Operation(Op.EQUAL, (Stored("k2", COUNT, distinct=100), Value(5, COUNT)), BOOLEAN)
    scan = Scan(EngineQuery("t", (Measure(Op.COUNT, (), None, COUNT),), (late, one)), rollup)
    assert scan.best_order == ("k2", "k1", "k0")
    passing = sum(n % 7 > 4 for n in range(5, 100_000, 100))
    for order in (scan.best_order, ("k1", "k2", "k0")):
        selection = scan.select(SortedRollup.of(rollup, table, order), ())
        assert selection.rows == passing
        assert scan.program.run(selection.batch(()), 1) == [(str(passing),)]
    with pytest.raises(ResultTooLarge):
        scan.program.run(selection.batch(()), 0)


@pytest.mark.parametrize("counts", [(300_000,), (5_000,) * 5], ids=["many values", "many bits"])
def test_keys_that_do_not_pack(session, counts):
    rollup, table = numbers(session, *counts)
    with pytest.raises(Unfit):
        SortedRollup.of(rollup, table, [key.name for key in rollup.keys])
