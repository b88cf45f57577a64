"""One seed's schema, data, caches and queries."""

from dataclasses import dataclass

from tests.random_world.caches import Cache, random_cache
from tests.random_world.dice import Dice
from tests.random_world.model import Schema
from tests.random_world.queries import Query, random_query
from tests.random_world.rows import fill
from tests.random_world.schemas import random_schema

FLAW_CHANCES = {0: 2, 0.1: 4, 0.25: 3, 0.5: 1}


@dataclass
class World:
    name: str  # Of its PostgreSQL schema.
    schema: Schema
    setup: list[str]  # Statements that create the schema, put it on the search path and fill it.
    caches: list[Cache]
    queries: list[Query]

    def script(self):
        """What to give psql, connected through the proxy, to stand in this world."""
        statements = [*self.setup, *(cache.sql for cache in self.caches), "SET pgwide.mode = force"]
        return "".join(f"{statement};\n" for statement in statements)


def random_world(seed, queries):
    dice = Dice(seed)
    name = f"world_{seed}"
    flaws = dice.weighted(FLAW_CHANCES)
    schema = random_schema(dice, flaws)
    fill(dice, schema, flaws)
    setup = [f"CREATE SCHEMA {name}", f"SET search_path = {name}", *schema.statements()]
    if dice.chance(0.5):
        setup.append(f"ANALYZE {', '.join(table.name for table in schema.tables)}")
    caches = [random_cache(dice, schema, f"{name}_{letter}") for letter in dice.weighted({"a": 3, "ab": 1})]
    return World(name, schema, setup, caches, [random_query(dice, schema, dice.choice(caches)) for _ in range(queries)])
