"""The joins of a query: some of a cache's, often with one change that a proof has to notice."""

from dataclasses import replace

from tests.random_world.roles import (
    MAX_JOINED_ROWS,
    Join,
    Role,
    fan_outs,
    joined_rows,
    name_roles,
    parents,
    towards_parent,
)

OTHER_JOINS = {Join.INNER: 6, Join.LEFT: 6, Join.RIGHT: 1, Join.FULL: 2}


def random_roles(dice, schema, cache, change_chance):
    roles = _part_of(dice, cache)
    for _ in range(dice.weighted({0: 5, 1: 4, 2: 1}) if dice.chance(change_chance) else 0):
        dice.weighted(CHANGES)(dice, schema, roles)
    while joined_rows(roles) > MAX_JOINED_ROWS:
        roles.pop()
    name_roles(dice, roles)
    return roles


def _part_of(dice, cache):
    """Copies of some connected roles. Without the root they are seldom preserved, which is the test."""
    top = cache.roles[0] if dice.chance(0.93) else dice.choice(cache.roles)
    copies = {top: Role(top.table, original=top)}
    kept_share = dice.choice((0.3, 0.7, 1))
    changed_share = dice.choice((0, 0.3, 1))
    needed = _path_to(cache.restriction.role) if cache.restriction and dice.chance(0.8) else []
    for role in cache.roles:
        if role.above in copies and (role in needed or dice.chance(kept_share)):
            join = dice.weighted(OTHER_JOINS) if dice.chance(changed_share) else role.join
            copies[role] = replace(role, above=copies[role.above], join=join, original=role)
    return list(copies.values())


def _path_to(role):
    return [*_path_to(role.above), role] if role else []


def _attach(dice, roles, candidates):
    for role in dice.some(candidates, 1, 1):
        role.join = dice.weighted(OTHER_JOINS)
        roles.append(role)


def add_parent(dice, schema, roles):
    _attach(dice, roles, parents(schema, roles))


def add_fan_out(dice, schema, roles):
    _attach(dice, roles, fan_outs(schema, roles))


def add_self_join(dice, schema, roles):
    role = dice.choice(roles)
    columns = role.table.key if dice.chance(0.7) else [dice.choice(role.table.columns)]
    _attach(dice, roles, [Role(role.table, role, [(column, column) for column in columns])])


def repeat_a_join(dice, schema, roles):
    """Two roles of the query that both correspond to one role of the cache."""
    _attach(dice, roles, [replace(role) for role in roles[1:]])


def skip_middle_table(dice, schema, roles):
    """For A -> B -> C on B's key, join A to C and leave B out."""
    shortcuts = [
        (middle, towards_parent(middle, link))
        for middle in roles[1:]
        for link in schema.links_from(middle.table)
        if link.columns == [own for _, own in middle.on]
    ]
    for middle, far in dice.some(shortcuts, 1, 1):
        on = [(above, own) for (above, _), (_, own) in zip(middle.on, far.on, strict=True)]
        roles[:] = [role for role in roles if middle not in _path_to(role)]
        _attach(dice, roles, [Role(far.table, middle.above, on)])


def use_wrong_column(dice, schema, roles):
    """On either side, another column of the same family; in a composite key that may cross the two."""
    for role in dice.some(roles[1:], 1, 1):
        pairs = [
            (above, own)
            for above in role.above.table.columns
            for own in role.table.columns
            if above.type.family is own.type.family
            and (above == role.on[0][0]) != (own == role.on[0][1])
            and (above, own) not in role.on
        ]
        role.on = dice.some(pairs, 1, 1) + role.on[1:] if pairs else role.on


def use_part_of_key(dice, schema, roles):
    for role in dice.some([role for role in roles if len(role.on) > 1], 1, 1):
        role.on = [dice.choice(role.on)]


def hang_from_other_role(dice, schema, roles):
    """The right table by the wrong path: the city of the shop, where the cache has the customer's."""
    others = [
        (role, other)
        for role in roles[1:]
        for other in parents(schema, roles[: roles.index(role)])
        if other.table is role.table
    ]
    for role, other in dice.some(others, 1, 1):
        role.above, role.on = other.above, other.on


# A change that finds nothing to apply to does nothing, so those for rare shapes weigh more.
CHANGES = {
    add_parent: 6,
    add_fan_out: 2,
    add_self_join: 1,
    repeat_a_join: 1,
    skip_middle_table: 6,
    use_wrong_column: 2,
    use_part_of_key: 3,
    hang_from_other_role: 6,
}
