"""One seed's schema, data, caches and queries."""

from dataclasses import dataclass
from itertools import count, islice, tee

from tests.random_world.caches import Cache, random_cache
from tests.random_world.comparisons import random_comparison
from tests.random_world.constructs import random_construct
from tests.random_world.dice import Dice
from tests.random_world.expressions import ZONES
from tests.random_world.functions import through_functions
from tests.random_world.model import Schema
from tests.random_world.queries import Query, random_query
from tests.random_world.rows import fill
from tests.random_world.schemas import random_schema
from tests.random_world.types import ATTRIBUTES, MEASURED_ATTRIBUTES, TEXTUAL_ATTRIBUTES, VARIED_ATTRIBUTES

CONSTRUCTS_PER_WORLD = 3
FLAW_CHANCES = {0: 2, 0.1: 4, 0.25: 3, 0.5: 1}
LARGE_EVERY = 10
FIRST_MEASURED = 50  # From this seed on, tables draw on `MEASURED_ATTRIBUTES` and `TEXTUAL_ATTRIBUTES` too.
REPEAT_CHANCE = 0.4
_COMPARISONS = {True: 12, False: 2}  # In a large world, and in a small one, where PostgreSQL is seldom asked first.
_FIRST_COMPARISON = 10_000  # Past the numbers in the other queries' names.


@dataclass
class World:
    name: str  # Of its PostgreSQL schema.
    schema: Schema
    is_large: bool
    time_zone: str  # Of the session that creates the caches, and of most that ask.
    setup: list[str]  # Statements that create the schema, put it on the search path and fill it.
    caches: list[Cache]
    queries: list[Query]
    calling: list[Query]  # Some of those again, respelled to call functions.
    comparing: list[Query]
    revised: dict[Query, Query]  # For some of all those, the same with other constants.

    def constructs(self, many=CONSTRUCTS_PER_WORLD):
        """Further queries, each with a part that stays in the finish."""
        dice = Dice(f"constructs {self.name}")
        return [random_construct(dice, self.schema, dice.choice(self.caches), self.time_zone) for _ in range(many)]

    def script(self):
        """What to give psql, connected through the proxy, to stand in this world."""
        statements = [*self.setup, f"SET TimeZone = '{self.time_zone}'", *(cache.sql for cache in self.caches)]
        statements.append("SET pgwide.mode = force")
        return "".join(f"{statement};\n" for statement in statements)


def random_world(seed, queries):
    dice = Dice(seed)
    name = f"world_{seed}"
    is_large, time_zone = seed % LARGE_EVERY == LARGE_EVERY - 1, dice.choice(ZONES)
    flaws = dice.weighted(FLAW_CHANCES) / (4 if is_large else 1)  # A large world is too dear to spend on refusals.
    attributes, varied = ATTRIBUTES, VARIED_ATTRIBUTES
    if seed >= FIRST_MEASURED:
        attributes, varied = attributes | MEASURED_ATTRIBUTES, varied | TEXTUAL_ATTRIBUTES
    schema = random_schema(dice, flaws, attributes, varied if is_large else {})
    fill(dice, schema, flaws)
    setup = [f"CREATE SCHEMA {name}", f"SET search_path = {name}", *schema.statements()]
    if is_large or dice.chance(0.5):
        setup.append(f"ANALYZE {', '.join(table.name for table in schema.tables)}")
    caches = [random_cache(dice, schema, f"{name}_{letter}") for letter in dice.weighted({"a": 3, "ab": 1})]
    revised = {}
    asked = list(islice(_queries(dice, schema, caches, time_zone, revised), queries))
    setup += [view for query in asked for view in query.views]
    functions, calling = through_functions(Dice(f"functions {seed}"), asked)
    others = Dice(f"comparisons {seed}")
    numbers, many = count(_FIRST_COMPARISON), _COMPARISONS[is_large]
    comparing = []
    for _ in range(many):
        cache, twin = others.choice(caches), others.twin(len(comparing))
        numbers, own_numbers = tee(numbers)
        comparing.append(random_comparison(others, schema, cache, time_zone, numbers))
        revised[comparing[-1]] = random_comparison(twin, schema, cache, time_zone, own_numbers)
    revised = {query: other for query, other in revised.items() if other != query and not other.views}
    setup += functions + [view for query in comparing for view in query.views]
    return World(name, schema, is_large, time_zone, setup, caches, asked, calling, comparing, revised)


def _queries(dice, schema, caches, time_zone, revised):
    """Some come again with other constants, as a dashboard's do, and may then take over the first one's plan."""
    for first_number in count(100, 100):
        cache, twin = dice.choice(caches), dice.twin(first_number)
        query = random_query(dice, schema, cache, time_zone, count(first_number))
        revised[query] = again = random_query(twin, schema, cache, time_zone, count(first_number))
        yield query
        if not query.views and dice.chance(REPEAT_CHANCE) and again != query and not again.views:
            revised[again] = query
            yield again
