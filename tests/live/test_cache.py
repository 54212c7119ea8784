"""A real server's prompt cache keeps working while the state changes."""

import os
import subprocess
import sys
from itertools import count, pairwise
from statistics import mean

import pytest

from addenda import Agent, open_store
from addenda.events import ReplyReceived, RequestSent
from addenda.models import Reply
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


def test_a_session_that_has_moved_computes_only_its_new_tokens(base_url, postgres, tmp_path):
    run = ["run", "Say hello.", "--model", f"chat:{MODEL}", "--base-url", base_url, "--quiet"]
    run += ["--max-output-tokens", "8", "--max-steps", "1", "--store", postgres.new_database()]
    (workspace := tmp_path / "shared").mkdir()
    for host, session in (("a", "--session-id"), ("b", "--resume")):
        environment = os.environ | {"ADDENDA_HOME": str(tmp_path / host)}
        command = [sys.executable, "-m", "addenda", *run, session, "moved"]
        subprocess.run(command, env=environment, cwd=workspace, stdin=subprocess.DEVNULL)
    replies = events(open_store(run[-1]).load("moved"), ReplyReceived)
    before = [each.reply.usage for each in replies if each.place.turn == 1][-1]
    after = next(each.reply.usage for each in replies if each.place.turn == 2)
    print(f"{before.input} tokens before; then {after.input}, with {after.cache_read} cached")
    assert after.cache_read >= 0.99 * before.input


def test_forked_children_find_their_parents_prompt_in_the_cache(base_url):
    """The real model answers each request, for its counts. The parent's cells are scripted."""
    four = "[spawn(f'Say the number {n}.', fork=True) for n in range(4)]"
    cells, usages = [four], []

    async def scripted(proceed, prompt):
        reply = await proceed(prompt)
        usages.append(reply.usage)
        return Reply(f"```python\n{cells.pop()}\n```" if cells else "Done.", usage=reply.usage)

    stock = {f"article {n}": 7 * n for n in range(250)}
    options = {"workspace": None, "actions": "fenced", "max_output_tokens": 4}
    with Agent(
        f"chat:{MODEL}", base_url=base_url, context={"stock": stock}, context_tokens=9000, **options
    ) as agent:
        agent.advise("call_model", "scripted", scripted)
        agent.run("Count the stock.")
    parent, *children, _ = usages
    print(f"the parent: {parent.input} tokens; each child, computed of all:")
    print([(child.input - child.cache_read, child.input) for child in children])
    assert parent.input >= 4000
    assert [child.cache_read > 0.9 * child.input for child in children] == [True] * 4
