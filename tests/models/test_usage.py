"""Counts, costs, the causes of cache misses, and limits."""

import asyncio
import time

import pytest

from addenda import events
from addenda.errors import ConfigError
from addenda.models import Prices, Usage
from tests.models.formats import Messages, Responses
from tests.models.helpers import ask, counted, misses, stored
from tests.models.strict import Say
from tests.servers import END, Response, calls, chunk, failure, says

COUNTS = {"prompt_tokens": 900, "completion_tokens": 7}
OK = Say("ok")


def usage(prompt, cached=None, **more):
    details = {"prompt_tokens_details": {"cached_tokens": cached}}
    return {
        "choices": [],
        "usage": {"prompt_tokens": prompt, "completion_tokens": 0} | details | more,
    }


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (says("ok"), Usage()),
        (counted(prompt_tokens=0, completion_tokens=0, total_tokens=0), Usage()),
        (counted(prompt_tokens="900", completion_tokens=-1), Usage()),
        (counted(**COUNTS, prompt_tokens_details=None), Usage(900, None, None, 7)),
        (
            Response(
                [chunk(content="ok") | {"usage": COUNTS}, chunk("stop") | {"usage": None}, END]
            ),
            Usage(900, None, None, 7),
        ),
        (Response([chunk("stop", content="ok"), {"usage": COUNTS}]), Usage(900, None, None, 7)),
        (counted(**COUNTS, prompt_cache_hit_tokens=800), Usage(900, 800, None, 7)),
        (
            counted(
                **COUNTS, prompt_cache_hit_tokens=800, prompt_tokens_details={"cached_tokens": 800}
            ),
            Usage(900, 800, None, 7),
        ),
        (says("ok", {"usage": COUNTS, "timings": {"cache_n": 0}}), Usage(900, 0, None, 7)),
        (counted(**COUNTS, total_tokens=1000), Usage(900, None, None, 100)),
        (counted(**COUNTS, cost=0.25), Usage(900, None, None, 7, 0.25)),
        (says("ok", usage(100, 800)), Usage(900, 800, None, 0)),
    ],
)
def test_usage_variants(server, response, expected):
    assert ask(server, response, "chat:m").usage == expected


@pytest.mark.parametrize(
    ("kind", "ttl", "write_rate"),
    [(Messages, None, 1.25), (Messages, "1h", 2), (Responses, None, 1.25), (Responses, "12h", 2.5)],
)
def test_cost_and_savings_follow_the_published_rates(closing, kind, ttl, write_rate):
    server = closing(kind())  # both models cost $2 in and $10 out, and read at a twentieth
    cold, warm = (ask(server, OK, cache_ttl=ttl).usage for _ in range(2))
    plain, output = cold.input * 2e-6, cold.output * 10e-6
    assert (cold.fresh, cold.cache_write, warm.cache_read) == (0, cold.input, cold.input)
    assert (cold.cost, cold.saved) == pytest.approx(
        (plain * write_rate + output, plain * (1 - write_rate))
    )
    assert (warm.cost, warm.saved) == pytest.approx((plain * 0.05 + output, plain * 0.95))


def test_a_long_prompt_is_priced_at_its_tier(server):
    counts = {"input_tokens": 300_000, "output_tokens": 0}
    done = {"type": "response.completed", "response": {"output": [], "usage": counts}}
    assert ask(server, Response([done]), "openai:gpt-6.2-sol").usage.cost == pytest.approx(1.2)


@pytest.mark.parametrize(
    ("spec", "prices", "more", "cost"),
    [
        ("chat:m", Prices(10, 0, 1), {}, 0.0018),
        ("chat:m", Prices(10, 0), {}, 0.009),
        ("deepseek:deepseek-flash", Prices(10, 0, 1), {}, 0.0018),
        ("deepseek:never-heard-of", None, {}, None),
        ("vllm:m", None, {}, 0),
        ("openrouter:anthropic/claude-sonnet-5.5", None, {"cost": 0.5}, 0.5),
    ],
)
def test_where_a_cost_comes_from(server, spec, prices, more, cost):
    reply = ask(server, says("ok", usage(900, 800, **more)), spec, prices=prices)
    assert reply.usage.cost == pytest.approx(cost)


def test_a_free_server_costs_nothing_even_without_counts(server):
    assert ask(server, says("ok"), "vllm:m").usage == Usage(cost=0)


@pytest.mark.parametrize("text", ["", "1", "1,x", "1,-2", "1,nan", "1,2,3,4,5"])
def test_bad_prices(text):
    with pytest.raises(ConfigError, match="INPUT,OUTPUT"):
        Prices.parse(text)


@pytest.fixture
def clocked(closing, monkeypatch):
    """A server whose `now` is the host's clock too."""
    server, start = closing(Messages()), time.time()
    monkeypatch.setattr("time.time", lambda: start + server.now)
    return server


@pytest.mark.parametrize(
    ("seconds", "ttl", "cause"), [(299, None, None), (301, None, "expired"), (301, "1h", None)]
)
def test_a_long_tool_call_and_the_caches_lifetime(clocked, agent_at, seconds, ttl, cause):
    def slow() -> None:
        """Takes a while."""
        clocked.now += seconds

    clocked.responses = [Say(cells=("slow()",)), OK]
    agent = agent_at(clocked, tools=[slow], cache_ttl=ttl)
    agent.run("go")
    assert misses(agent) == [None, cause]


def test_a_miss_is_not_blamed_on_time_spent_before_the_entry_was_written(clocked, agent_at):
    def slow_failure():
        clocked.now += 400
        yield b"{}"

    clocked.responses = [Response(slow_failure(), 500), OK, OK]
    agent = agent_at(clocked)
    agent.run("go")
    clocked._cache.clear()
    agent.run("again")
    lost = stored(agent, events.ReplyReceived)[1].miss
    assert lost == events.Miss("unexplained", clocked.counts[0][0])


def test_a_prompt_below_the_models_minimum(clocked, agent_at):
    clocked.responses, clocked.minimum = [OK, OK], 4096
    agent = agent_at(clocked, "anthropic:claude-haiku-4-5", builtins=False)
    agent.run("go")
    agent.run("again")
    assert misses(agent) == [None, "too short to cache"]


def test_max_cost_stops_between_steps_and_each_run_has_its_own(server, agent_at):
    server.responses = [calls("1", usage(n, cost=0.4)) for n in (2000, 2100, 2200)] + [says("ok")]
    agent = agent_at(server, "chat:m", max_cost=1)
    turn = agent.run("go")
    assert (turn.stop_reason, turn.steps, turn.usage.cost) == ("max_cost", 3, pytest.approx(1.2))
    assert agent.run("go on").answer == "ok"


def test_max_cost_cannot_be_kept_without_prices(server, agent_at):
    server.responses = [calls("1", usage(2000))]
    turn = agent_at(server, "chat:m", max_cost=1).run("go")
    assert (turn.stop_reason, turn.steps) == ("max_cost", 1)
    assert "--prices" in turn.error


@pytest.mark.parametrize(
    ("slow", "begins_with"),
    [
        (Say(cells=("while True: pass", "2")), events.CellStarted),
        (Response([30]), events.RequestSent),
        (failure(429, {}, retry_after="100"), events.RequestRetried),
    ],
    ids=["cell", "stream", "wait"],
)
def test_max_time_stops_whatever_is_under_way(closing, agent_at, clock, slow, begins_with):
    server, seen = closing(Messages()), set()
    server.responses = [slow]
    agent = agent_at(server, max_time=25)

    async def run_out_of_time():
        turn = asyncio.create_task(agent.arun("go", on_event=lambda event: seen.add(type(event))))
        while begins_with not in seen or not server.requests:
            await asyncio.sleep(0.01)
        clock.advance(25)
        return await turn

    assert asyncio.run(run_out_of_time()).stop_reason == "max_time"
    server.responses = [OK]
    assert agent.run("go on").answer == "ok"
