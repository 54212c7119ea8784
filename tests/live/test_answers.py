"""A real model acts through cells, and reads deltas."""

import pytest

from addenda import Agent
from addenda.events import CellEnded, CellStarted
from tests.live.checks import events, verified
from tests.live.provision import LARGE

MODEL = LARGE
pytestmark = [pytest.mark.live, pytest.mark.timeout(1800)]


def open_agent(base_url: str, **options) -> Agent:
    # A random id or a temporary path in the block would change the replies from run to run.
    # The date and the Python version still can.
    return Agent(
        f"chat:{MODEL}",
        base_url=base_url,
        session_id="live",
        workspace=None,
        max_output_tokens=256,
        max_steps=4,
        **options,
    )


def test_it_answers_a_computing_task_through_a_cell(base_url, sent):
    expected = str(sum(n**3 for n in range(17, 232)))
    with open_agent(base_url) as agent:
        # Asked for code at once, a model this small copies the message's <context> section.
        agent.run("Which Python version is this? Answer in one sentence.")
        turn = agent.run(
            "Write a Python one-liner that prints the sum of the cubes of the integers from 17 to "
            "231 inclusive. Start your reply with ```python. Once it has run, give the answer in "
            "one sentence."
        )
    history = verified(agent, sent)

    route = history.route()
    assert (route.actions, route.context_limit) == ("fenced", 12288)
    assert turn.stop_reason == "answered"
    assert expected in turn.answer.replace(",", "")
    assert any(c.status == "ok" and expected in c.result for c in events(history, CellEnded))
    assert expected not in events(history, CellStarted)[0].code


def test_it_answers_from_a_delta(base_url, sent):
    state = {"order": {"number": 4417, "city": "Lisbon"}}
    question = "Which city is the order in now? Answer in one sentence."
    # Coaching would tell it to write a cell.
    with open_agent(base_url, context=lambda: state, coaching=False) as agent:
        agent.run(question)
        state["order"]["city"] = "Tromso"
        turn = agent.run(question)
    history = verified(agent, sent)

    prompt = history.prompt("t2/i1")
    assert "Lisbon" in prompt.system.block
    assert "Tromso" not in history.prompt().system.text
    lines = [line for message in prompt.messages for line in message.text.splitlines()]
    assert [line for line in lines if "Tromso" in line] == ['session["order"]["city"] = "Tromso"']
    # With no cell, the model cannot have read the live dict instead.
    assert (turn.stop_reason, turn.steps) == ("answered", 1)
    assert "Tromso" in turn.answer
    assert "Lisbon" not in turn.answer
