"""llama-server's other two endpoints, and `local:`."""

import os
from itertools import pairwise

import pytest

from addenda import Agent
from addenda.events import ReplyReceived, Said
from tests.live.checks import events, verified
from tests.live.provision import SMALL, find_model, find_server

MODEL = SMALL
pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]
LEAN = {"workspace": None, "builtins": False, "max_output_tokens": 16, "max_steps": 1}


@pytest.mark.parametrize("kind", ["llamacpp", "anthropic", "openai"])
def test_each_wire_is_understood_and_cached(base_url, sent, kind):
    with Agent(f"{kind}:{MODEL}", base_url=base_url, **LEAN) as agent:
        for number in range(3):
            agent.set_note("till", f"{number} sales")
            agent.run("Say hello.")
    replies = [event.reply for event in events(verified(agent, sent), ReplyReceived)]
    assert all(reply.text and reply.usage.output for reply in replies)
    assert agent.session["utilization"]["limit"] == 12288
    for before, after in pairwise(reply.usage for reply in replies):
        assert after.cache_read >= 0.98 * before.input


def test_local_starts_a_server_and_stops_it(monkeypatch):
    monkeypatch.setenv("LLAMA_SERVER", str(find_server()))
    seen = []
    with Agent(f"local:{find_model(MODEL)}", **LEAN) as agent:
        turn = agent.run("Say hello.", on_event=seen.append)
        server = agent.model._served[0].pid
    assert (turn.usage.output > 0, turn.usage.cost) == (True, 0)
    assert any(isinstance(event, Said) for event in seen)
    with pytest.raises(ProcessLookupError):
        os.kill(server, 0)
