"""In random schemas, with random caches, random queries get PostgreSQL's own answer.

A world is a function of its seed. PGWIDE_TEST_SEED is the first seed, and PGWIDE_TEST_WORLDS how many to try.
"""

import os
import re
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.random_world.world import random_world
from tests.support.comparison import compare, ways_to_ask
from tests.support.database import FORCE, Database
from tests.support.explained import unwrapped

FIRST_SEED = int(os.environ.get("PGWIDE_TEST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("PGWIDE_TEST_WORLDS", "50")))
MEASURED_SEEDS = [seed for seed in (1000, 1001, 1002, 1009) if seed not in SEEDS]
QUERIES_PER_WORLD = 50

# A proxy that relayed everything would pass every comparison. Many queries are near misses by design,
# so the share cannot approach 1, and it varies too much between worlds to be judged on a few.
MIN_CACHED_SHARE = 0.55
MIN_WORLDS_FOR_SHARE = 40
# How many queries of the default worlds take each route. The worlds draw what their server has, so this is by version.
DEFAULT_ROUTES = {
    15: {
        "cache": 1760,
        "postgres:no_unique_key": 333,
        "postgres:no_cache": 100,
        "postgres:unsupported_sql": 48,
        "postgres:column_missing": 84,
        "postgres:no_foreign_key": 57,
        "postgres:filter_not_implied": 56,
        "postgres:nullable_foreign_key": 43,
        "postgres:orphan_rows": 12,
        "postgres:prepared_statement": 7,
    }
}

ASKED_FIRST = "asked first"
# Plans that some queries must reach, by what they leave in EXPLAIN CACHE.
PLANS = {
    "roll-up": r"^roll-up ",
    "whole groups": r"^engine .*(count\(DISTINCT |list_sort\(|quantile_disc\(|bitstring_agg\()",
    "first rows": r"^engine .* (LIMIT|QUALIFY) ",
    "join in the engine": r"^engine .* (INNER|LEFT|SEMI|ANTI) JOIN ",
    ASKED_FIRST: r"^asked first ",
}
MIN_QUERIES_PER_PLAN = 3
THROUGH_FUNCTIONS = "through functions"
CONSTRUCTS = "constructs that stay in the finish"
FAILURES = ("postgres:engine_error", "postgres:error")  # They cost only speed, and so show in no answer.


@pytest.fixture(scope="module")
def db(server, tmp_path_factory):
    with Database(server, tmp_path_factory.mktemp("worlds")) as database:
        yield database


@pytest.fixture(scope="module")
def routes():
    """By seed, how many of the world's queries took each route."""
    return {}


@pytest.fixture(scope="module")
def plans():
    return Counter()


@pytest.mark.parametrize("seed", SEEDS)
def test_answers_are_the_same(db, routes, plans, seed):
    explore(db, seed, routes, plans)


@pytest.mark.parametrize("seed", MEASURED_SEEDS)
def test_with_quantities_quotients_and_texts(db, seed):
    explore(db, seed, {}, Counter())


@pytest.mark.skipif(len(SEEDS) < MIN_WORLDS_FOR_SHARE, reason="too few worlds to judge a share")
def test_a_good_share_comes_from_a_cache(db, routes, plans):
    for seed in SEEDS:
        if seed not in routes:  # This test was selected without the others.
            explore(db, seed, routes, plans)
    total = sum(routes.values(), Counter())
    share = total["cache"] / max(total.total(), 1)
    report = "\n".join(f"{count:7} {route}" for route, count in total.most_common())
    print(f"{share:.1%} from a cache\n{report}\n{plans}")
    assert share >= MIN_CACHED_SHARE
    major = int(db.direct.value("SHOW server_version_num")) // 10_000
    if range(50) == SEEDS and major in DEFAULT_ROUTES:
        assert total == DEFAULT_ROUTES[major]
    assert all(plans[name] >= MIN_QUERIES_PER_PLAN for name in PLANS), plans
    assert plans[THROUGH_FUNCTIONS] >= len(SEEDS), plans
    assert plans[CONSTRUCTS] >= len(SEEDS), plans


def explore(db, seed, routes, plans):
    world = random_world(seed, QUERIES_PER_WORLD)
    taken = routes[seed] = Counter()
    try:
        with ExitStack() as cleanup:
            direct, proxied = enter(db, world, cleanup)
            for number, query in enumerate(world.queries):
                ways = ways_to_ask(query.params)
                way = ways[number % len(ways)]  # One way each: the time is better spent on more queries.
                taken[route := ask_twice(direct, proxied, way, query, world)] += 1
                if route == "cache" and any(plans[name] < MIN_QUERIES_PER_PLAN for name in world_plans(world)):
                    plans.update(plans_of(proxied, query))
            for number, query in enumerate(world.constructs()):
                ways = ways_to_ask(query.params)
                plans[CONSTRUCTS] += ask(direct, proxied, ways[number % len(ways)], query) == "cache"
            for number, query in enumerate(world.calling):
                ways = ways_to_ask(query.params)
                plans[THROUGH_FUNCTIONS] += ask(direct, proxied, ways[number % len(ways)], query) == "cache"
            for number, query in enumerate(world.comparing):
                ways = ways_to_ask(query.params)
                is_cached = ask_twice(direct, proxied, ways[number % len(ways)], query, world) == "cache"
                if is_cached and world.is_large and plans[ASKED_FIRST] < MIN_QUERIES_PER_PLAN:
                    plans.update(plans_of(proxied, query))
    except (AssertionError, OSError) as failure:
        failure.add_note(f"\nto repeat: PGWIDE_TEST_SEED={seed} PGWIDE_TEST_WORLDS=1\n\n{world.script()}")
        raise


def ask_twice(direct, proxied, way, query, world):
    """Ask a cached query again at once with other constants, which takes its compiled plan and the guard."""
    if (route := ask(direct, proxied, way, query)) == "cache" and query in world.revised:
        ask(direct, proxied, way, world.revised[query])
    return route


def ask(direct, proxied, way, query):
    """Assert that the answers are the same. Returns the route, without the names of caches."""
    for client in (direct, proxied):
        client.must(f"SET TimeZone = '{query.time_zone}'")
    try:
        reply, route = compare(direct, proxied, way, query.sql, query.params, query.ordered)
    except AssertionError as failure:
        failure.add_note(f"time zone: {query.time_zone}")
        raise
    assert reply.error is None, f"the generator wrote a bad query: {query}\n{reply.error}"
    assert route not in FAILURES, f"the route is {route}\nof: {query}"
    return "cache" if route.startswith("cache:") else route


def world_plans(world):
    """Those worth looking for in it. Explaining a query costs as much as running it."""
    if world.is_large:
        return PLANS.keys() - {ASKED_FIRST}
    return ["roll-up"] * any(cache.grouping for cache in world.caches)


def plans_of(proxied, query):
    lines = [] if query.params else proxied.must(f"EXPLAIN CACHE {query.sql}").text
    return [name for name, trace in PLANS.items() if any(re.search(trace, unwrapped(" ".join(line))) for line in lines)]


def enter(db, world, cleanup):
    """Build the world, and return a direct and a proxied session in it. One world's failure ends there."""
    direct = cleanup.enter_context(db.connect(proxied=False))
    cleanup.callback(db.direct.must, f"DROP SCHEMA IF EXISTS {world.name} CASCADE")
    direct.must(";\n".join(world.setup))
    proxied = cleanup.enter_context(db.connect(**FORCE))
    proxied.must(f"SET search_path = {world.name}")
    proxied.must(f"SET TimeZone = '{world.time_zone}'")
    for cache in world.caches:
        cleanup.callback(db.proxied.must, f"DROP CACHE IF EXISTS {cache.name}")
        proxied.must(cache.sql)
    return direct, proxied
