"""What holds on every wire format."""

import asyncio
import datetime
import itertools
import json
import random

import pytest

from addenda import events, lab
from addenda.errors import ModelError
from tests.models.formats import FORMATS, Chat, Messages, Responses
from tests.models.helpers import ask, misses, model_at, parts_of, stored
from tests.models.strict import OUTPUT_TOKENS, Say, digest, without
from tests.servers import Response, calls, failure

DONE = Say("done", thinking="That is all.")


def work(number):
    """Every mixture of reasoning, narration, parallel calls and failing cells."""
    cells = (f"x{number} = {number}", "1 / (x0 + " + f"{number % 4})", "print('é\u2028')")
    thinking = (f"Thought {number}.", "", None)[number % 3]
    return Say(("", "Next|, this.", "\n")[number % 5 % 3], cells[: 1 + number % 4], thinking)


def assert_grows(requests):
    for earlier, later in itertools.pairwise(without(request.body) for request in requests):
        name = "input" if "input" in later else "messages"
        assert len(later[name]) > len(earlier[name])
        assert json.dumps(later | {name: later[name][: len(earlier[name])]}) == json.dumps(earlier)


@pytest.mark.slow
def test_thirty_steps_in_five_turns(strict, agent_at):
    plan = [DONE if number % 6 == 5 else work(number) for number in range(30)]
    strict.responses = list(plan)
    agent = agent_at(strict, api_key="sk-secret-key")
    turns = [agent.run(f"task {number}") for number in range(5)]
    assert [(turn.answer, turn.steps) for turn in turns] == [("done", 6)] * 5
    assert_grows(strict.requests)
    history = lab.load(agent.session_id)
    steps = [f"t{turn}/i{step}" for turn in range(1, 6) for step in range(1, 7)]
    assert [history.request(step) for step in steps] == [sent.raw for sent in strict.requests]
    assert lab.verify(history) == lab.Verdict(30)
    assert all(say.thinking.encode() in strict.requests[-1].raw for say in plan if say.thinking)
    totals, reads, writes = zip(*strict.counts, strict=True)
    assert reads[1:] == totals[:-1]
    assert misses(agent) == [None] * 30
    usage = agent.usage
    assert (usage.input, usage.cache_read, usage.cache_write, usage.output) == (
        *map(sum, (totals, reads, writes)),
        30 * OUTPUT_TOKENS,
    )
    assert turns[1].usage.input == sum(totals[6:12])
    assert strict.requests[0].headers["authorization"] == "Bearer sk-secret-key"
    assert "sk-secret" not in agent.journal_path.read_text()


def test_a_wide_step_and_a_steering_message_keep_the_cache(strict, agent_at):
    strict.responses = [Say("|".join("abcdefghijklmnopqrstuvwxy"), ("1",) * 25), DONE, DONE]
    agent = agent_at(strict)
    agent.run("go")
    for number in range(25):
        agent.append(f"note {number}")
    agent.run("again")
    assert_grows(strict.requests)
    assert [read for _, read, _ in strict.counts[1:]] == [n for n, _, _ in strict.counts[:-1]]


def test_unusable_replies_run_nothing_and_leave_a_valid_prompt(strict, agent_at):
    cut = Say("So:", ("rows = []",), "Hm.", cut_off=True)
    strict.responses = [cut, Say(thinking="Only thought."), cut, DONE]
    agent = agent_at(strict)
    assert agent.run("go").stop_reason == "bad_replies"
    assert not stored(agent, events.CellStarted)
    assert b"Split the work" in strict.requests[1].raw
    assert agent.run("again").answer == "done"
    assert_grows(strict.requests)


def test_fenced_actions(strict, agent_at):
    strict.responses = [Say("```python\n6 * 7\n```\nIt printed 41.", thinking="Hm."), DONE]
    assert agent_at(strict, actions="fenced").run("go").answer == "done"
    last = strict.requests[-1]
    assert "tools" not in last.body
    assert b"\\n42" in last.raw
    assert b"printed 41" not in last.raw


def test_a_side_call_is_valid_and_writes_no_marker(strict, agent_at):
    strict.responses = [Say("short")]
    assert asyncio.run(agent_at(strict).complete("sum up", system="Be brief.")) == "short"
    assert without(strict.requests[0].body) == strict.requests[0].body


def test_a_change_of_effort_is_a_declared_break_that_keeps_reasoning(strict, agent_at):
    strict.responses = [Say("", ("'x ' * 900",), "Kept thought."), DONE, DONE, DONE]
    agent = agent_at(strict, effort="low")
    agent.run("go")
    agent.set_effort("high")
    agent.run("again")
    agent.run("and again")
    assert [b'effort": "high"' in sent.raw for sent in strict.requests] == [0, 0, 1, 1]
    assert b"Kept thought." in strict.requests[-1].raw
    assert agent.session["routing"]["effort"] == "high"
    assert [event.cause for event in stored(agent, events.BreakDeclared)] == ["effort"]
    assert misses(agent) == [None, None, "declared break", None]


@pytest.mark.slow
def test_a_session_moves_between_all_wires_and_action_modes(closing, agent_at):
    servers = {kind: closing(kind()) for kind in FORMATS}
    listed = {"id": servers[Chat].spec.partition(":")[2], "max_model_len": 99_000}
    servers[Chat].pages["/v1/models"] = {"data": [listed]}  # or its window would be probed
    plain = servers[None] = closing(Chat())
    plain.pages["/props"] = {
        "default_generation_settings": {"n_ctx": 99_000},
        "chat_template_caps": {"supports_tools": False},
    }
    agent = agent_at(servers[Messages], rebase=False)
    tour = [Messages, Responses, Chat, Messages, Chat, Responses, None, Messages]
    for number, kind in enumerate(tour):
        server, code = servers[kind], f"x{number} = 1"
        step = Say("", (code, "2"), "Hm.") if kind else Say(f"```python\n{code}\n```")
        server.responses = [step, DONE]
        agent.set_model(model_at(server))
        assert agent.run("go").steps == 2
        assert agent.session["routing"]["provider"] == server.spec.partition(":")[0]
        assert all(f"x{n} = 1".encode() in server.requests[-1].raw for n in range(number + 1))
        assert_grows(server.requests[-2:])
    assert [event.cause for event in stored(agent, events.BreakDeclared)] == ["model"] * 7
    history = lab.load(agent.session_id)
    assert history.request("t2/i2") == servers[Responses].requests[1].raw
    assert lab.verify(history).ok


@pytest.mark.parametrize("kind", [Messages, Responses])
def test_another_servers_call_ids_are_made_to_fit(kind, server, closing, agent_at):
    """Some servers give every call the same id, and some use dots and colons."""
    odd = calls("3")
    odd.parts[0]["choices"][0]["delta"]["tool_calls"][0]["id"] = "functions.python:0"
    server.responses = [calls("1"), calls("2"), odd, odd]
    agent = agent_at(server, "chat:m", max_steps=4)
    agent.run("go")
    strict = closing(kind())
    strict.responses = [work(0), DONE]
    agent.set_model(model_at(strict))
    assert agent.run("go on").answer == "done"
    assert_grows(strict.requests)


@pytest.mark.parametrize("kind", [Messages, Responses])
def test_a_second_session_reads_the_shared_anchor(kind, closing, agent_at):
    server = closing(kind())
    server.responses, server.minimum = [DONE, DONE], 0
    agent_at(server).run("go")
    usage = agent_at(server, instructions="Be brief.").run("go").usage
    assert 0 < usage.cache_read < usage.input


def test_midnight_arrives_as_a_delta(closing, agent_at, monkeypatch):
    server = closing(Messages())
    server.responses = [DONE, DONE]
    agent = agent_at(server)
    for moment in ("2031-03-04 23:59:50", "2031-03-05 00:00:10"):
        now = datetime.datetime.fromisoformat(moment).timestamp()
        monkeypatch.setattr("time.time", lambda now=now: now)
        agent.run("go")
    assert_grows(server.requests)
    assert "2031-03-04" in str(server.requests[1].body["system"])
    assert "2031-03-05" in str(server.requests[1].body["messages"][-1])


def test_a_stream_cut_anywhere_is_a_transient_fault(strict):
    say, model = Say("Text.", ("1",), "Hm."), model_at(strict)
    whole = []
    strict.responses = [lambda parts: whole.extend(parts) or parts, say]
    parts_of(model)
    end = len(whole) - (2 if isinstance(strict, Chat) else 0)  # its finish reason is enough
    for length in range(end):
        strict.responses = [Response([*whole[:length], b'data: {"ty'])]
        with pytest.raises(ModelError) as caught:
            parts_of(model)
        assert caught.value.fault == "transient"


PINGS = {
    Messages: [{"type": "ping"}],
    Responses: [b": keep-alive\n\n", {"type": "keepalive", "sequence_number": 9}],
    Chat: [b": PROCESSING\n\n", {"choices": [{"delta": {"role": "assistant", "content": ""}}]}],
}


def stalling(server):
    """Its first text, then pings for five seconds, then the rest."""
    return lambda parts: [*parts[:5], *[*PINGS[type(server)], 0.01] * 500, *parts[5:]]


def test_pings_do_not_keep_a_silent_stream_alive(strict):
    strict.responses = [stalling(strict), Say("a long answer " * 5)]
    with pytest.raises(ModelError, match=r"sent nothing for 0\.15 s") as caught:
        parts_of(model_at(strict, idle_timeout=0.15))
    assert caught.value.fault == "transient"


def test_cancelling_in_mid_stream_hangs_up_and_keeps_nothing(strict, agent_at):
    strict.responses = [stalling(strict), Say("unfinished " * 9)]
    agent = agent_at(strict)

    async def interrupt():
        def cancel(event):
            return isinstance(event, events.TextStreamed) and task.cancel()

        task = asyncio.create_task(agent.arun("go", on_event=cancel))
        await asyncio.wait([task])
        assert await asyncio.to_thread(strict.hung_up.wait, 4)

    asyncio.run(interrupt())
    strict.responses, strict.answers_probes = [DONE], True
    assert agent.run("again").answer == "done"
    assert stored(agent, events.TurnEnded)[0].stop_reason == "cancelled"
    assert "unfinish" not in agent.journal_path.read_text()
    assert_grows(strict.requests[:2])


def test_unknown_events_are_skipped(strict):
    strict.responses = [lambda parts: [parts[0], {"type": "novelty"}, *parts[1:]], DONE]
    assert parts_of(model_at(strict))[-1].text == "done"


def test_the_output_cap_is_sent(strict):
    ask(strict, DONE, max_output_tokens=777)
    name = "max_output_tokens" if isinstance(strict, Responses) else "max_tokens"
    assert strict.requests[0].body[name] == 777


class Unchecked(Messages):
    """Checking every message of 500 long requests would take most of this folder's time."""

    def respond(self, request):
        counts = len(request.raw) // 4, 0, 0
        return self.reply({"model": "m"}, digest(request.raw.decode()), counts)


@pytest.mark.slow
def test_two_hundred_steps_with_a_third_of_requests_failing(closing, agent_at, tmp_path):
    plan = [Say("", (f"x = {n}; x",), None if n % 10 else "Hm.") for n in range(199)] + [DONE]
    faults = itertools.cycle(
        [
            failure(429, {"error": {"type": "rate_limit_error"}}, retry_after="0"),
            failure(500, {"error": {"type": "api_error"}}),
            lambda parts: parts[: chance.randrange(len(parts))],
        ]
    )
    chance, flaky = random.Random(1), [[say] for say in plan]
    for attempts in chance.choices(flaky, k=100):
        attempts.insert(0, next(faults))

    def run(name, responses):
        server = closing(Unchecked())
        server.responses = responses
        options = {"session_id": "same", "home": tmp_path / name, "workspace": None}
        options |= {"builtins": False, "checkpoint": False, "max_steps": 200, "max_retries": 9}
        agent = agent_at(server, **options)
        assert agent.run("go").answer == "done"
        return lab.load(agent.journal_path), [sent.raw for sent in server.requests]

    clean, clean_bodies = run("clean", plan)
    retried, bodies = run("flaky", list(itertools.chain(*flaky)))
    assert retried.prompt() == clean.prompt()
    assert lab.verify(retried).ok
    assert len(bodies) == 300
    assert list(dict.fromkeys(bodies)) == clean_bodies
