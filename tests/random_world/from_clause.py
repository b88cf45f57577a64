"""Writing a tree of roles as FROM: with commas, ON or USING, in any order and nesting.

Each role starts as an item of its own and each edge of the tree merges two items. Reordering outer
joins changes their meaning, which is welcome: PostgreSQL says what the new meaning is.
"""

from dataclasses import dataclass

from tests.random_world.roles import Join, Role


@dataclass
class FromClause:
    sql: str
    conditions: list[str]  # Those of comma joins, for WHERE.
    names: list[str]  # The columns of `*`. A name that is here once needs no qualifier.


@dataclass(eq=False)
class _Item:
    sql: str
    roles: list[Role]
    names: list[str]

    @classmethod
    def of(cls, role):
        sql = role.table.name if role.alias == role.table.name else f"{role.table.name} {role.alias}"
        return cls(sql, [role], [column.name for column in role.table.columns])


def write_from(dice, roles, reorder):
    """Without `reorder`, joins come in the tree's order and keep their meaning."""
    all_inner = all(role.join is Join.INNER for role in roles)
    comma_share = dice.weighted({0: 6, 0.5: 1, 1: 2}) if reorder or all_inner else 0
    using_share = dice.choice((0, 0.5, 1))
    items = [_Item.of(role) for role in roles]
    conditions = []
    for role in dice.shuffled(roles[1:]) if reorder else roles[1:]:
        if role.join is Join.INNER and dice.chance(comma_share):
            conditions += _conditions(dice, role)
            continue
        left, right = (next(item for item in items if end in item.roles) for end in (role.above, role))
        items.remove(right)
        position, join = items.index(left), role.join
        if reorder and dice.chance(0.35):
            left, right, join = right, left, join.mirror
        items[position] = _merge(dice, left, join, right, role, dice.chance(using_share))
    if reorder:
        dice.shuffle(items)
    names = [name for item in items for name in item.names]
    return FromClause(", ".join(item.sql for item in items), conditions, names)


def _merge(dice, left, join, right, role, prefer_using):
    names = left.names + right.names
    if prefer_using and _allows_using(left, right, role):
        shared = dice.shuffled([column.name for _, column in role.on])
        condition = f"USING ({', '.join(shared)})"
        names = shared + [name for name in names if name not in shared]
    else:
        condition = "ON " + " AND ".join(_conditions(dice, role))
    nested = right.sql if len(right.roles) == 1 else f"({right.sql})"
    return _Item(f"{left.sql} {join.value} {nested} {condition}", left.roles + right.roles, names)


def _allows_using(left, right, role):
    return not role.also_on and all(
        above.name == own.name and left.names.count(own.name) == right.names.count(own.name) == 1
        for above, own in role.on
    )


def _conditions(dice, role):
    equalities = [" = ".join(dice.shuffled([role.above.sql(above), role.sql(own)])) for above, own in role.on]
    return dice.shuffled(equalities + ([role.also_on] if role.also_on else []))
