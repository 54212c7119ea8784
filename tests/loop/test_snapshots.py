import itertools

import pytest
from syrupy.filters import props

from addenda.models import Reply


def stock(sku: str) -> dict:
    """How many of an article are in stock."""
    return {"sku": sku, "count": 3}


@pytest.mark.parametrize("actions", ["native", "fenced"])
def test_a_whole_prompt(scripted_agent, prompt_snapshot, actions):
    cart = {"items": ["pen"], "total": 2.5}
    agent = scripted_agent(
        'level = stock("pen")\nsession["memory"]["pens"] = level["count"]\nlevel',
        {"text": "There are 3."},
        Reply("rows = [", stop="length"),
        {"code": ["print(session['cart']['total'])\nraise ValueError('no ink')", "print(2)"]},
        {"text": "It is 9.0."},
        tools=[stock],
        context={"cart": cart},
        actions=actions,
        context_limit=200_000,
    )
    agent.set_note("shop", "the user is on the checkout page")
    agent.run("How many pens are left?")
    cart.update(items=["pen", "ink"], total=9.0)
    agent.set_note("shop", "")
    agent.run("And my total?")

    assert agent.model.prompts[-1] == prompt_snapshot


def test_an_excluded_key_is_left_out_of_the_block_and_the_deltas(scripted_agent, prompt_snapshot):
    ticks = itertools.count(7001)
    agent = scripted_agent("1", {"text": "ok"}, context=lambda: {"clock": next(ticks), "kept": 1})
    agent.run("go")
    prompt, extension = agent.model.prompts[-1], prompt_snapshot.extension
    assert 'session["clock"] = 700' in extension.serialize(prompt)
    text = extension.serialize(prompt, exclude=props("clock"))
    assert ('"clock"' in text, '"kept"' in text) == (False, True)
