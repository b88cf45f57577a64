"""In random schemas, with random caches, random queries get PostgreSQL's own answer.

A world is a function of its seed. PGWIDE_TEST_SEED is the first seed, and PGWIDE_TEST_WORLDS how many to try.
"""

import os
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.random_world.world import random_world
from tests.support.comparison import compare, ways_to_ask
from tests.support.database import FORCE, Database

FIRST_SEED = int(os.environ.get("PGWIDE_TEST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("PGWIDE_TEST_WORLDS", "60")))
QUERIES_PER_WORLD = 50

# A proxy that relayed everything would pass every comparison. Many queries are near misses by design,
# so the share cannot approach 1, and it varies too much between worlds to be judged on a few.
MIN_CACHED_SHARE = 0.55
MIN_WORLDS_FOR_SHARE = 20


@pytest.fixture(scope="module")
def db(server, tmp_path_factory):
    with Database(server, tmp_path_factory.mktemp("worlds")) as database:
        yield database


@pytest.fixture(scope="module")
def routes():
    """By seed, how many of the world's queries took each route."""
    return {}


@pytest.mark.parametrize("seed", SEEDS)
def test_answers_are_the_same(db, routes, seed):
    explore(db, seed, routes)


@pytest.mark.skipif(len(SEEDS) < MIN_WORLDS_FOR_SHARE, reason="too few worlds to judge a share")
def test_a_good_share_comes_from_a_cache(db, routes):
    for seed in SEEDS:
        if seed not in routes:  # This test was selected without the others.
            explore(db, seed, routes)
    total = sum(routes.values(), Counter())
    share = total["cache"] / max(total.total(), 1)
    report = "\n".join(f"{count:7} {route}" for route, count in total.most_common())
    print(f"{share:.1%} from a cache\n{report}")
    assert share >= MIN_CACHED_SHARE


def explore(db, seed, routes):
    world = random_world(seed, QUERIES_PER_WORLD)
    taken = routes[seed] = Counter()
    try:
        with ExitStack() as cleanup:
            direct, proxied = enter(db, world, cleanup)
            for number, query in enumerate(world.queries):
                ways = ways_to_ask(query.params)
                way = ways[number % len(ways)]  # One way each: the time is better spent on more queries.
                reply, route = compare(direct, proxied, way, query.sql, query.params, query.ordered)
                assert reply.error is None, f"the generator wrote a bad query: {query}\n{reply.error}"
                taken["cache" if route.startswith("cache:") else route] += 1
    except (AssertionError, OSError) as failure:
        failure.add_note(f"\nto repeat: PGWIDE_TEST_SEED={seed} PGWIDE_TEST_WORLDS=1\n\n{world.script()}")
        raise


def enter(db, world, cleanup):
    """Build the world, and return a direct and a proxied session in it. One world's failure ends there."""
    direct = cleanup.enter_context(db.connect(proxied=False))
    cleanup.callback(db.direct.must, f"DROP SCHEMA IF EXISTS {world.name} CASCADE")
    direct.must(";\n".join(world.setup))
    proxied = cleanup.enter_context(db.connect(**FORCE))
    proxied.must(f"SET search_path = {world.name}")
    for cache in world.caches:
        cleanup.callback(db.proxied.must, f"DROP CACHE IF EXISTS {cache.name}")
        proxied.must(cache.sql)
    return direct, proxied
