"""The work of planning, counted in function calls: it grows with a statement's text, and no round repeats another's."""

import cProfile
from contextlib import suppress
from dataclasses import replace

import pytest

from rewriter.binder.parse import parse
from rewriter.pipeline import analyze, plan
from rewriter.planner import AnswerWanted, Progress
from rewriter.refusal import Refusal
from store.engine.dialect import CAPABILITIES, query_sql
from tests.golden.database import build_cache, evaluate
from tests.golden.test_golden import NAMES

CACHES = [build_cache("TABLE sale", NAMES)]
FEW_GROUPS = "SELECT kind k, sum(amount) v FROM sale GROUP BY 1"
MANY_GROUPS = "SELECT customer_id k, sum(amount) v FROM sale GROUP BY 1"
ROWS = "SELECT sale_id k, amount v FROM sale"
SELF_JOIN = "SELECT k, a.v + b.v v FROM @ a JOIN @ b USING (k)"
STEPS = [
    SELF_JOIN,
    "SELECT k, v FROM @ UNION ALL SELECT k, v FROM @",
    "SELECT k, abs((SELECT max(v) FROM @)) + v v FROM @",
    "SELECT k, v FROM @ a WHERE EXISTS (SELECT FROM @ b WHERE b.k = a.k AND b.v > a.v)",
    "SELECT k, (SELECT max(v) FROM @ b WHERE b.k = a.k AND b.v > a.v) v FROM @ a",
    "SELECT k, cbrt(v) + cbrt(v + 1) v FROM @ ORDER BY k LIMIT 100000",
]


def chain(first, step, length):
    links = "".join(f", c{n + 1} AS ({step.replace('@', f'c{n}')})" for n in range(length))
    return f"WITH c0 AS ({first}){links} SELECT k, max(v) FROM c{length} GROUP BY 1"


def counted(work):
    with cProfile.Profile() as profile:
        result = work()
    return sum(each.callcount for each in profile.getstats()), result


def planned(query):
    analysis = analyze(parse(query), NAMES)
    made = plan(analysis.bound, CACHES, evaluate(analysis.requests), CAPABILITIES)
    for each in made.reductions:
        each.cause()
    return made, len(made.finish) + sum(len(query_sql(each.query)) for each in made.reductions)


@pytest.mark.parametrize(
    ("first", "step"), [*((MANY_GROUPS, each) for each in STEPS), (FEW_GROUPS, SELF_JOIN), (ROWS, SELF_JOIN)]
)
def test_twice_as_many_ctes_are_about_twice_the_work(first, step):
    (short, (_, short_sql)), (long, (_, long_sql)) = (
        counted(lambda n=n: planned(chain(first, step, n))) for n in (8, 16)
    )
    assert long < 3 * short
    assert long_sql < 3 * short_sql


def test_a_cte_with_several_readers_is_reduced_once():
    made, _ = planned(chain(FEW_GROUPS, SELF_JOIN, 11))
    assert len(made.reductions) == 1
    assert made.finish.count("AS MATERIALIZED") == 11


@pytest.mark.parametrize(
    "step",
    [
        "round(@ / 3, 2)",
        "nullif(greatest(@, 1), 2)",
        "(@ BETWEEN 0 AND 1)::int",
        "(SELECT @ GROUP BY 1)",
        "length(to_char(to_timestamp(@), 'HH24:MI'))",
    ],
)
def test_an_operand_that_is_repeated_does_not_double_the_work_at_each_level(step):
    def work(depth):
        value = "amount"
        for _ in range(depth):
            value = step.replace("@", value)
        with suppress(Refusal):
            planned(f"SELECT customer_id, max({value}) FROM sale GROUP BY 1")

    assert counted(lambda: work(12))[0] < 8 * counted(lambda: work(6))[0]


def test_planning_goes_on_from_where_a_question_stopped_it():
    report = "SELECT n, count(DISTINCT customer_id) FROM generate_series(1, {}) n JOIN sale ON amount > n GROUP BY 1"
    analysis = analyze(parse(" UNION ALL ".join(report.format(n) for n in range(2, 8))), NAMES)

    def rounds(progress):
        inputs = replace(evaluate(analysis.requests), can_ask=True)
        while isinstance(made := plan(analysis.bound, CACHES, inputs, CAPABILITIES, progress), AnswerWanted):
            inputs = replace(inputs, answers={**inputs.answers, made.question: None})
        return inputs.answers

    (afresh, asked), (resumed, asked_too) = counted(lambda: rounds(None)), counted(lambda: rounds(Progress()))
    assert asked == asked_too
    assert len(asked) >= 6
    assert resumed < afresh / 3
