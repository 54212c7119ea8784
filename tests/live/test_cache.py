"""A real server's prompt cache keeps working while the state changes."""

from itertools import count, pairwise
from statistics import mean

import pytest

from addenda import Agent
from addenda.events import ReplyReceived, RequestSent
from tests.live.checks import events, verified
from tests.live.provision import SMALL

MODEL = SMALL
pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

REQUESTS = 21  # the first has none before it


def test_each_request_finds_the_one_before_it_in_the_cache(base_url, sent):
    ticks = count()

    def shop():
        tick = next(ticks)
        state = {"stock": {"pens": 500 - tick, "ink": 40}, "queue": list(range(tick, tick + 8))}
        return state | ({"alert": "low on ink"} if tick % 3 == 0 else {})

    with Agent(
        f"chat:{MODEL}",
        base_url=base_url,
        session_id="live",
        workspace=None,
        context=shop,
        max_output_tokens=48,
        max_steps=2,
    ) as agent:
        while len(sent) < REQUESTS:
            agent.set_note("till", f"{len(sent)} sales today")
            agent.run("Say hello in a few words.")
    history = verified(agent, sent)

    states = [history.state(str(event.place)) for event in events(history, RequestSent)]
    assert all(before["stock"] != after["stock"] for before, after in pairwise(states))
    usages = [event.reply.usage for event in events(history, ReplyReceived)]
    assert usages[0].cache_read == 0
    assert all(before.input < after.input for before, after in pairwise(usages))
    # Capped, because the server also keeps its own reply.
    coverage = [min(after.cache_read / before.input, 1) for before, after in pairwise(usages)]
    print(f"{len(usages)} requests of {usages[0].input} to {usages[-1].input} tokens")
    print(f"cache coverage: minimum {min(coverage):.2%}, mean {mean(coverage):.2%}")
    assert min(coverage) >= 0.98
