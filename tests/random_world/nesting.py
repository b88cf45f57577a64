"""Blocks that read subselects, CTEs and views, alone or on either side of a join."""

from dataclasses import dataclass, replace

from tests.random_world.blocks import Block, JoinedTables, Select, positions
from tests.random_world.expressions import Field
from tests.random_world.model import Column, Table, Uniqueness
from tests.random_world.query_joins import OTHER_JOINS
from tests.random_world.roles import MAX_JOINED_ROWS
from tests.random_world.types import INTEGER, Family

SET_OPERATIONS = {"UNION ALL": 5, "UNION": 1, "INTERSECT": 1, "INTERSECT ALL": 0.5, "EXCEPT": 1, "EXCEPT ALL": 0.5}

# The source of constants to compare a count or a sum with.
_TALLY = Column("tally", INTEGER)
_TALLIES = Table("", 4, [], [], Uniqueness.UNDECLARED, [_TALLY], rows=[{_TALLY: n} for n in range(4)])


@dataclass
class _Derived:
    """Any number of blocks can read it, each under an alias of its own."""

    sql: str
    columns: list[Field]
    rows: float
    is_unique: bool  # On its first column.
    has_key: bool = True  # Else it is one row of totals.

    def block(self, statement):
        alias = f"s{next(statement.numbers)}"
        fields = [replace(column, sql=f"{alias}.c{n}") for n, column in enumerate(self.columns, 1)]
        return Block(statement, f"{self.sql} {alias}", fields, self.rows)


def random_block(statement, depth):
    """With up to this many selects below it."""
    dice = statement.dice
    match dice.weighted({"tables": 1, "derived": 3 * depth, "joined": 5 * depth, "twice": depth}):
        case "tables":
            return JoinedTables(statement, is_alone=False)
        case "derived":
            return _derived(statement, depth).block(statement)
        case "joined":
            is_bare = dice.chance(0.5)
            left = JoinedTables(statement, is_alone=False) if is_bare else _derived(statement, depth).block(statement)
            if is_bare and left.from_clause.conditions:  # An ON cannot see across a comma.
                left = _select_over(left).block(statement)
            key = dice.choice(left.fields)
            return _join(left, _derived(statement, depth, key, left.rows), key)
        case "twice":
            derived = _derived(statement, depth)
            left = derived.block(statement)
            is_small = derived.is_unique or _joined_rows(left.rows, left.rows, left.fields[0]) <= MAX_JOINED_ROWS
            return _join(left, derived, left.fields[0]) if is_small else left


def partner(block, field):
    """A field of the block to compare with this one, mostly of the same column. None if there is none."""
    alike = [other for other in block.fields if other.family is field.family]
    same = [other for other in alike if other.column == field.column]
    return block.dice.choice(same if same and block.dice.chance(0.8) else alike or [None])


def _join(left, derived, key):
    statement, dice = left.statement, left.dice
    right = derived.block(statement)
    rows = left.rows if derived.is_unique else _joined_rows(left.rows, right.rows, right.fields[0])
    join, on = dice.weighted(OTHER_JOINS), [f"{key} = {right.fields[0]}" if derived.has_key else "true"]
    if derived.has_key and dice.chance(0.2):
        on.append(dice.choice((left, right)).expressions.condition())
    first, second = left.source, right.source
    if dice.chance(0.3):
        first, second = second, f"({first})" if " JOIN " in first and isinstance(left, JoinedTables) else first
    source = f"{first} {join.value} {second} ON {' AND '.join(on)}"
    return Block(statement, source, left.fields + right.fields, max(rows, right.rows), left.own_conditions())


def _joined_rows(rows, other_rows, key):
    return rows * max(other_rows / key.table.distinct([key.column]), 1)


def _derived(statement, depth, key=None, rows_joined=0):
    """A subselect, a CTE or a view. With `key`, its first column can be joined to that, in so many rows."""
    dice = statement.dice
    kind, name = dice.weighted({"subselect": 3, "cte": 2, "view": 1}), f"v{next(statement.numbers)}"
    scope = replace(statement, params=None, ctes=[]) if kind == "view" else statement
    derived = _select_over(random_block(scope, depth - 1), key, rows_joined)
    match kind:
        case "subselect":
            return derived
        case "cte":
            statement.ctes.append(f"{name} AS {dice.choice(('', '', 'MATERIALIZED '))}{derived.sql}")
        case "view":
            statement.views.append(f"CREATE VIEW {name} AS {scope.with_ctes(derived.sql[1:-1])}")
    return replace(derived, sql=name)


def _select_over(block, key=None, rows_joined=0):
    dice = block.dice
    first = partner(block, key) if key else block.expressions.field()
    if first is None:
        columns = _measures(block)
        return _Derived(f"({block.write(Select([each.sql for each in columns], 0))})", columns, 1, True, has_key=False)

    is_unique = dice.chance(0.2) or _joined_rows(rows_joined, block.rows, first) > MAX_JOINED_ROWS
    columns = [first, *([] if is_unique else dice.some(block.fields, 1, 3))]
    if is_unique or dice.chance(0.25):
        keys = positions(len(columns))
        columns += _measures(block)
        grouping = f"ROLLUP ({keys})" if dice.chance(0.1) else keys
        grouping = f" GROUP BY {grouping}{block.having() if dice.chance(0.2) else ''}"
        select = Select([each.sql for each in columns], len(columns), grouping=grouping)
    else:
        columns += [_computed(block) for _ in range(dice.randint(0, 2))]
        select = Select([each.sql for each in columns], len(columns), distinct=dice.chance(0.15))
    sql = block.write(select)
    if dice.chance(0.15):
        sql += block.total_order(select)
    elif dice.chance(0.15) and not is_unique:
        sql += f" {dice.weighted(SET_OPERATIONS)} {block.write(select)}"
    return _Derived(f"({sql})", columns, block.rows, is_unique)


def _computed(block):
    """Most are not NULL where their operands are, so an outer join must pad them after they are computed."""
    dice, field = block.dice, block.expressions.field()
    type_ = field.column.type
    constant = f"({type_.literal(field.table.sample(dice, field.column))})::{type_.sql}"
    match dice.choice(("one", "constant", "default", "choice")):
        case "one":
            return Field("1", _TALLIES, _TALLY)
        case "constant":
            return replace(field, sql=constant)
        case "default":
            return replace(field, sql=f"coalesce({field}, {constant})")
        case "choice":
            return replace(field, sql=f"CASE WHEN {block.expressions.condition()} THEN {field} END")


def _measures(block):
    """Aggregates whose equal values are identical, so that the next select can group by them."""
    expressions = block.expressions
    field, whole = expressions.field(), expressions.field(Family.INTEGER)
    tallies = ["count(*)", f"count({field})", f"count(DISTINCT {field})"]
    if whole and whole.column.name != "bytes":
        tallies += [f"sum({whole})"]
    measures = [Field(sql, _TALLIES, _TALLY) for sql in tallies]
    return block.dice.some([*measures, replace(field, sql=expressions.extreme(field))], 1, 3)
