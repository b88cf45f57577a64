"""Rows that use the freedom their schema leaves, so that assuming too much changes an answer.

Where a key may repeat it usually does, where a column may be NULL it is, and some rows of each parent
have no child. All keys count from 1, so a join on the wrong columns still finds rows.
"""

import itertools

from tests.random_world.schemas import IS_CURRENT

NULL_SHARE = 0.2
ORPHAN_SHARE = 0.15
ATTRIBUTE_VALUES = 1260  # A multiple of every attribute type's number of values.


def fill(dice, schema, flaws):
    keys = {}
    for table in schema.tables:
        if dice.chance(flaws / 8):
            keys[table] = []
        elif table.twin:
            keys[table] = _twin_keys(dice, schema, table, keys[table.twin])
        else:
            keys[table] = _fresh_keys(dice, table)
    for table in schema.tables:
        table.rows = [_row(dice, table, key, current) for key, current in _versions(dice, table, keys[table])]
    for link in schema.links:
        if link.columns != link.child.key:
            _point_at_parent(dice, link, keys[link.parent])
    for table in schema.tables:
        if not table.uniqueness.is_enforced and IS_CURRENT not in table.columns:
            table.rows += dice.some(table.rows, 0, 1)  # A row that nothing tells from another.
        dice.shuffle(table.rows)


def _possible_keys(table):
    """A few more than the table needs. No one column of a composite key is unique."""
    if len(table.key) == 1:
        return [(n,) for n in range(1, table.size + 4)]
    return list(itertools.product(range(1, 4), range(1, table.size // 3 + 3)))


def _fresh_keys(dice, table):
    return dice.sample(_possible_keys(table), table.size)


def _unused_keys(table, keys):
    """Keys the table lacks, never none. Each part of a composite one usually exists in another row."""
    used = set(keys)
    return [key for key in _possible_keys(table) if key not in used] or [(99,) * len(table.key)]


def _twin_keys(dice, schema, table, twins_keys):
    """The twin's keys, less or more a few wherever no truthful link forbids it."""

    def covers(parent, child):
        links = schema.links_from(child)
        return any(link.parent is parent and link.columns == child.key and not link.has_orphans for link in links)

    keys = dice.shuffled(twins_keys)
    if not covers(table, table.twin):
        del keys[: dice.randint(1, 2)]
    if not covers(table.twin, table):
        keys += dice.some(_unused_keys(table.twin, twins_keys), 1, 2)
    return keys


def _versions(dice, table, keys):
    """(key, is current) for each row. Only a row that is not current repeats a key."""
    versions = [(key, True) for key in keys]
    if not table.uniqueness.is_enforced and dice.chance(0.7):
        versions += [(key, False) for key in dice.some(keys, 2, 4)]
    if keys and any(column.nullable for column in table.key):
        # UNIQUE allows any number of these, and they match nothing, not even each other.
        partly_null = tuple(None if column.nullable else n for column, n in zip(table.key, keys[0], strict=True))
        versions += [(partly_null, True)] * 2
    return versions


def _row(dice, table, key, current):
    row = {column: _or_null(dice, column, dice.randrange(ATTRIBUTE_VALUES)) for column in table.columns}
    return row | dict(zip(table.key, key, strict=True)) | {IS_CURRENT: int(current)}


def _point_at_parent(dice, link, parent_keys):
    absent = _unused_keys(link.parent, parent_keys)
    used = parent_keys[dice.randint(1, 2) :] or parent_keys
    for number, row in enumerate(link.child.rows):
        is_orphan = link.has_orphans and (number == 0 or dice.chance(ORPHAN_SHARE))
        key = dice.choice(absent if is_orphan or not used else used)
        for column, n in zip(link.columns, key, strict=True):
            row[column] = _or_null(dice, column, n)


def _or_null(dice, column, n):
    return None if column.nullable and dice.chance(NULL_SHARE) else n
