"""Random changes to a world's rows. Some break a constraint and fail; others break it and are let through."""

from tests.random_world.rows import ATTRIBUTE_VALUES

LYING_SHARE = 0.1
_KEYS = 14  # A little over the size of most tables, so that a random key is usually taken.


def identities(dice, schema):
    """Statements that give every table a replica identity, of each kind that its key allows."""
    for table in schema.tables:
        has_key = table.uniqueness.is_enforced and not any(column.nullable for column in table.key)
        if not has_key or dice.chance(0.15):
            yield f"ALTER TABLE {table.name} REPLICA IDENTITY FULL"
        elif table.uniqueness.name == "UNIQUE":
            index = f"{table.name}_identity"
            yield f"CREATE UNIQUE INDEX {index} ON {table.name} ({', '.join(column.name for column in table.key)})"
            yield f"ALTER TABLE {table.name} REPLICA IDENTITY USING INDEX {index}"


def random_transaction(dice, schema):
    statements = [_statement(dice, schema) for _ in range(dice.weighted({1: 4, 2: 2, 4: 1}))]
    lie = ["SET LOCAL session_replication_role = replica"] * dice.chance(LYING_SHARE)
    return "; ".join([*lie, *statements])


def _statement(dice, schema):
    table = schema.tables[0] if dice.chance(0.4) else dice.choice(schema.tables)
    keys = {*table.key, *(column for link in schema.links_from(table) for column in link.columns)}

    def value(column):
        if column.nullable and dice.chance(0.15):
            return "NULL"
        n = dice.randint(1, _KEYS) if column in keys else dice.randrange(ATTRIBUTE_VALUES)
        is_held = column in keys and column not in table.key and dice.chance(0.8)
        return column.type.literal(table.sample(dice, column) if is_held else column.type.spell(n))

    key = dice.choice(table.key)
    where = f"WHERE {key.name} = {key.type.literal(table.sample(dice, key))}"
    match dice.weighted({"insert": 5, "update": 8, "delete": 3, "truncate": 0.1}):
        case "insert":
            return f"INSERT INTO {table.name} VALUES ({', '.join(map(value, table.columns))})"
        case "update":
            changes = (f"{column.name} = {value(column)}" for column in dice.some(table.columns, 1, 2))
            return f"UPDATE {table.name} SET {', '.join(changes)} {where}"
        case "delete":
            return f"DELETE FROM {table.name} {where}"
    return f"TRUNCATE {table.name} CASCADE"
