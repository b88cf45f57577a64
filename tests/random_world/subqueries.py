"""IN, EXISTS and scalar subqueries of a block, correlated or not."""

from tests.random_world.blocks import Block, Select
from tests.random_world.expressions import Field
from tests.random_world.nesting import partner, random_block

MAX_PAIRS = 200_000  # PostgreSQL may run a correlated subquery once for each row outside.


def any_table(statement):
    """A block of one table, cached or not."""
    table, alias = statement.dice.choice(statement.schema.tables), f"z{next(statement.numbers)}"
    fields = [Field(f"{alias}.{column.name}", table, column) for column in table.columns]
    return Block(statement, f"{table.name} {alias}", fields, len(table.rows))


def subquery_test(outer):
    """A condition on the block's rows, which must not repeat any."""
    dice, inner = outer.dice, _inner(outer)
    negation = dice.choice(("", "NOT "))
    own, other = _pair(outer, inner)
    match dice.weighted({"in": 4, "exists": 3, "extreme": 2, "count": 1}) if own else "count":
        case "in":
            grouping = f" GROUP BY 1{inner.having()}" if dice.chance(0.2) else ""
            select = Select([other.sql], 1, grouping=grouping)
            where = _correlation(outer, inner) if dice.chance(0.15) else []
            return f"{own} {negation}IN ({inner.write(select, where)})"
        case "exists":
            return f"{negation}EXISTS ({inner.write(Select(['1'], 1), [f'{other} = {own}'])})"
        case "extreme":
            return f"{own} {dice.choice(('=', '<', '>='))} {_scalar(outer, inner, inner.expressions.extreme(other))}"
        case "count":
            return f"{_scalar(outer, inner, 'count(*)')} {dice.choice(('= 0', '> 1', '<= 2'))}"


def scalar_subquery(outer):
    inner = _inner(outer)
    return _scalar(outer, inner, inner.expressions.measure())


def _inner(outer):
    dice, statement = outer.dice, outer.statement
    return any_table(statement) if dice.chance(0.25) else random_block(statement, dice.weighted({0: 4, 1: 1}))


def _scalar(outer, inner, measure):
    where = _correlation(outer, inner) if outer.dice.chance(0.7) else []
    return f"({inner.write(Select([measure], 0), where)})"


def _correlation(outer, inner):
    if outer.rows * inner.rows > MAX_PAIRS:
        return []
    pairs = [_pair(outer, inner) for _ in range(outer.dice.weighted({1: 4, 2: 1}))]
    return [f"{other} {outer.dice.weighted({'=': 8, '<': 1})} {own}" for own, other in pairs if own]


def _pair(outer, inner):
    for own in outer.dice.shuffled(outer.fields):
        if other := partner(inner, own):
            return own, other
    return None, None
