"""Each turn, and each call between turns, keeps to its own limits and to its parent's."""

import asyncio

import pytest

from addenda.errors import ModelError
from addenda.loop._limits import Budget, Limits
from addenda.models import Call, Reply, Usage
from tests.servers import Response

PAID = Reply("done", usage=Usage(cost=2))


def test_a_child_spends_its_parents_budget_and_ends_with_it():
    parent = Budget(Limits(cost=1, steps=3, seconds=50))
    first, second = (Budget(Limits(cost=5, seconds=900), parent) for _ in range(2))
    first.charge(Usage(cost=0.6))
    assert second.reached is None
    assert 0 < second.seconds_left <= 50
    second.charge(Usage(cost=0.6))
    assert (first.cost, parent.cost) == (0.6, 1.2)
    assert first.reached.limit == "max_cost"


def test_a_childs_steps_count_for_its_parent():
    child = Budget(Limits(), parent := Budget(Limits(steps=1)))
    child.count_step()
    assert child.reached == parent.reached
    assert parent.reached.limit == "max_steps"


def test_turns_that_advice_adds_share_the_cost_limit_of_the_call(scripted):
    async def twice(proceed, text):
        await proceed(text)
        return await proceed("once more")

    agent, model = scripted(PAID, PAID, max_cost=1)
    agent.advise("loop", "twice", twice)
    assert agent.run("go").stop_reason == "max_cost"
    assert len(model.prompts) == 1


def test_a_goals_budget_is_kept_when_advice_answers_in_the_models_place(scripted):
    answered = []

    async def cache(proceed, prompt):
        answered.append(number := len(answered))
        return Reply("", (Call(f"c{number}", "python", f'{{"code": "{number}"}}'),))

    agent, model = scripted()
    agent.advise("call_model", "cache", cache)
    agent.set_goal("win", budget=3)
    assert agent.run("go").stop_reason == "out_of_budget"
    assert len(answered) == 3 + 1  # with the last request
    assert not model.prompts


def test_a_call_between_turns_has_a_budget_of_its_own(scripted):
    agent, _ = scripted(PAID, {"text": "aside"}, max_cost=1)
    assert agent.run("go").usage.cost == 2
    assert asyncio.run(agent.complete("a question")) == "aside"


def test_a_call_before_any_turn_keeps_the_time_limit(server, make_agent):
    server.responses = [Response([30])]
    agent = make_agent("chat:m", base_url=server.url, max_time=0.2)
    with pytest.raises(ModelError, match="the time limit passed"):
        asyncio.run(agent.complete("a question"))
