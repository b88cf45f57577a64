"""Whole statements: a block of joins near a cache's, with its filters and outputs, sometimes wrapped."""

from dataclasses import dataclass, replace

from tests.random_world.caches import RESTRICTIONS
from tests.random_world.expressions import Expressions, Field
from tests.random_world.from_clause import write_from
from tests.random_world.query_joins import random_roles
from tests.random_world.roles import Join
from tests.random_world.types import LOOSELY_EQUAL


@dataclass(frozen=True)
class Query:
    sql: str
    params: tuple[str, ...]
    ordered: bool  # Its ORDER BY leaves no ties, except between identical rows.


def random_query(dice, schema, cache):
    params = [] if dice.chance(0.15) else None
    block = _Block(dice, schema, cache, params)
    sql, ordered = dice.weighted(FORMS)(dice, block)
    return Query(sql, tuple(params or ()), ordered)


@dataclass
class _Select:
    outputs: list[str]
    identifying: int  # Rows that tie on this many leading outputs are identical.
    distinct: bool = False
    grouping: str = ""


class _Block:
    """One FROM clause, and the SELECTs that can be written over it."""

    def __init__(self, dice, schema, cache, params):
        self.dice, self.schema, self.cache, self.params = dice, schema, cache, params
        self.roles = random_roles(dice, schema, cache)
        self.keeps_to_cached_columns = dice.chance(0.9)
        for role in self.roles[1:]:
            if dice.chance(0.08):
                ends = dice.choice(([role], [role], [role.above], [role, role.above]))
                role.also_on = Expressions(dice, self._fields(ends), params).condition()
        self.source = write_from(dice, self.roles, reorder=dice.chance(0.5))
        fields = self._fields(self.roles)
        if dice.chance(0.3):
            fields = [self._unqualified(field) for field in fields]
        self.expressions = Expressions(dice, fields, params)

    def _fields(self, roles):
        everything = [(role, column) for role in roles for column in role.table.columns]
        cached = [
            (role, column)
            for role, column in everything
            if not role.original or column in self.cache.columns[role.original]
        ]
        chosen = cached if cached and self.keeps_to_cached_columns else everything
        return [Field(role.sql(column), role.table, column) for role, column in chosen]

    def _unqualified(self, field):
        # A FULL join's merged column takes its value from either side, so it may hold both 1 and 1.00.
        mixes = field.family in LOOSELY_EQUAL and any(role.join is Join.FULL for role in self.roles)
        if mixes or self.source.names.count(field.column.name) != 1:
            return field
        return replace(field, sql=field.column.name)

    def random_select(self):
        return self._aggregation() if self.dice.chance(0.75) else self._detail()

    def _keys(self, at_least, at_most):
        keys = [self.expressions.key() for _ in range(self.dice.randint(at_least, at_most))]
        return list(dict.fromkeys(keys))

    def _detail(self):
        outputs = self._keys(1, 5)
        return _Select(outputs, len(outputs), distinct=self.dice.chance(0.3))

    def _aggregation(self):
        dice = self.dice
        keys = self._keys(1, 3) if dice.chance(0.75) else []
        listed = ", ".join(keys)
        if not keys:
            grouping = ""
        elif dice.chance(0.15):
            grouping = f" GROUP BY {dice.choice(('ROLLUP', 'ROLLUP', 'CUBE'))} ({listed})"
            keys.append(f"grouping({listed})")  # Tells a subtotal from a group whose key is NULL.
        elif dice.chance(0.5):
            grouping = f" GROUP BY {_positions(range(len(keys)))}"
        else:
            grouping = f" GROUP BY {listed}"
        if dice.chance(0.15):
            measure = "count(*)" if dice.chance(0.6) else f"sum({self.expressions.number()})"
            grouping += f" HAVING {measure} {dice.choice(('> 1', '> 1', '<= 4'))}"

        measures = [self.expressions.measure() for _ in range(dice.randint(1, 3))]
        if dice.chance(0.5):
            measures.append("count(*)")  # The surest witness of a lost or a repeated row.
        return _Select(keys + measures, len(keys), grouping=grouping)

    def _filters(self):
        filters = [self.expressions.condition() for _ in range(self.dice.weighted({0: 9, 1: 9, 2: 2}))]
        return self.dice.shuffled(self.source.conditions + filters + self._echo_of_restriction())

    def _echo_of_restriction(self):
        """The cache's own filter, or one like it that may be stronger, weaker or neither."""
        dice, restriction = self.dice, self.cache.restriction
        roles = [role for role in self.roles if restriction and role.table is restriction.role.table]
        if not roles or dice.chance(0.1):
            return []
        copies = [role for role in roles if role.original is restriction.role]
        role = dice.choice(copies if copies and dice.chance(0.85) else roles)
        if dice.chance(0.25):
            restriction = replace(restriction, template=dice.choice(RESTRICTIONS))
        if dice.chance(0.25):
            restriction = replace(restriction, value=role.table.sample(dice, restriction.column))
        return [restriction.sql(role)]

    def write(self, select, also_where=(), aliased=True):
        """The SELECT under fresh filters. With `aliased`, its outputs are c1, c2 and so on."""
        outputs = [f"{sql} AS c{n}" if aliased else sql for n, sql in enumerate(select.outputs, 1)]
        sql = f"SELECT {'DISTINCT ' if select.distinct else ''}{', '.join(outputs)} FROM {self.source.sql}"
        if conditions := [*self._filters(), *also_where]:
            sql += f" WHERE {' AND '.join(conditions)}"
        return sql + select.grouping

    def total_order(self, select):
        """ORDER BY, perhaps a measure and then all that identifies a row, perhaps with a LIMIT."""
        dice = self.dice
        positions = dice.shuffled(range(select.identifying))
        if select.identifying < len(select.outputs) and (not positions or dice.chance(0.5)):
            positions.insert(0, dice.randrange(select.identifying, len(select.outputs)))
        directions = {"": 6, " DESC": 3, " NULLS FIRST": 1, " DESC NULLS LAST": 1}
        sql = " ORDER BY " + ", ".join(f"{position + 1}{dice.weighted(directions)}" for position in positions)
        if dice.chance(0.6):
            limit = str(dice.randint(1, 8))
            sql += f" LIMIT {self.expressions.parameter(limit) or limit}"
            if select.identifying and dice.chance(0.2):
                sql += f" OFFSET {dice.randint(1, 2)}"
        return sql

    def other_table(self, alias):
        """A table from outside the block, a column of it, and a field of the block to compare it with."""
        field = self.expressions.field()
        table, column = self.dice.choice(
            [(t, c) for t in self.schema.tables for c in t.columns if c.type.family is field.family]
        )
        return f"{table.name} {alias}", f"{alias}.{column.name}", field


def _positions(indexes):
    return ", ".join(str(index + 1) for index in indexes)


def _unordered(dice, block):
    return block.write(block.random_select(), aliased=dice.chance(0.5)), False


def _ordered(dice, block):
    select = block.random_select()
    return block.write(select, aliased=dice.chance(0.5)) + block.total_order(select), True


def _wrapped(dice, block):
    """In a subselect or a CTE. A filter or an aggregate outside must not slip below a LIMIT inside."""
    select = block.random_select()
    inner = block.write(select) + (block.total_order(select) if dice.chance(0.3) else "")
    column = f"c{dice.randint(1, len(select.outputs))}"
    outer = dice.choice(
        (
            "SELECT * FROM {}",
            f"SELECT * FROM {{}} WHERE {column} IS NOT NULL",
            f"SELECT count(*), count({column}) FROM {{}}",
            f"SELECT {column} IS NULL, count(*) FROM {{}} GROUP BY 1",
        )
    )
    if dice.chance(0.5):
        return outer.format(f"({inner}) s"), False
    # A CTE hides a table of its name from the outer query, though not from itself.
    name = dice.choice(("s", block.roles[0].table.name))
    return f"WITH {name} AS ({inner}) {outer.format(name)}", False


def _union_all(dice, block):
    select = block.random_select()
    return f"{block.write(select)} UNION ALL {block.write(select)}", False


def _as_subquery_filter(dice, block):
    """The block decides which rows of another table are counted."""
    table, column, field = block.other_table("z")
    select = _Select([field.sql], 1)
    negation = dice.choice(("", "", "NOT "))
    if dice.chance(0.5):
        test = f"{column} {negation}IN ({block.write(select)})"
    else:
        test = f"{negation}EXISTS ({block.write(select, [f'{field} = {column}'])})"
    return f"SELECT count(*), count({column}) FROM {table} WHERE {test}", False


def _with_subquery_filter(dice, block):
    """Another table decides which rows of the block are kept, and must not repeat any."""
    table, column, field = block.other_table("z")
    negation = dice.choice(("", "", "NOT "))
    if dice.chance(0.5):
        test = f"{field} {negation}IN (SELECT {column} FROM {table})"
    else:
        test = f"{negation}EXISTS (SELECT 1 FROM {table} WHERE {column} = {field})"
    return block.write(block.random_select(), [test]), False


FORMS = {
    _unordered: 55,
    _ordered: 28,
    _wrapped: 8,
    _union_all: 3,
    _as_subquery_filter: 3,
    _with_subquery_filter: 3,
}
