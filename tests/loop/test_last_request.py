"""A turn that stalls or runs out of steps asks once more, with cells ruled out."""

import time

import pytest

from addenda import events, lab
from addenda.models import Reply, Usage
from tests.models.helpers import stored
from tests.models.strict import Say, without
from tests.servers import END, Response, calls, chunk, failure, says
from tests.support import DONE

CELL = says("```python\nprint(6 * 7)\n```")
LLAMA_CPP = {"/props": {"default_generation_settings": {"n_ctx": 16384}, "build_info": "b1"}}


def test_native_calls_are_ruled_out_and_the_prompt_only_grows(strict, make_agent):
    strict.responses = [Say(cells=("6 * 7",), thinking="Hm."), Say("It is 42."), Say("More.")]
    agent = make_agent(strict.spec, base_url=strict.url, max_steps=1)
    turn = agent.run("go")
    assert (turn.stop_reason, turn.answer, turn.steps) == ("max_steps", "It is 42.", 1)
    assert "limit of steps" in turn.error
    agent.run("go on")
    bodies = [without(request.body) for request in strict.requests]
    assert ["none" in str(body.get("tool_choice")) for body in bodies] == [False, True, False]
    first, last, later = (body.get("input") or body["messages"] for body in bodies)
    assert (last[: len(first)], later[: len(last)]) == (first, last)
    assert lab.load(agent.session_id).request("t1/i2") == strict.requests[1].raw


def test_llama_cpp_is_held_by_a_grammar(server, make_agent):
    server.pages, server.responses = LLAMA_CPP, [*[CELL] * 3, says("The answer is 42.")]
    turn = make_agent("llamacpp:m-3b", base_url=server.url, actions="fenced").run("go")
    assert (turn.stop_reason, turn.answer) == ("stalled", "The answer is 42.")
    assert server.requests[-1].body["grammar"].startswith('root ::= "The answer is" ')


@pytest.mark.parametrize("kind", ["ollama", "vllm"])
def test_others_go_on_from_the_first_words(server, make_agent, kind):
    server.responses = [*[CELL] * 3, says(" 42."), says("ok")]
    agent = make_agent(f"{kind}:m-3b", base_url=server.url, actions="fenced")
    assert agent.run("go").answer == "The answer is 42."
    agent.run("go on")
    last, later = (request.body for request in server.requests[-2:])
    assert last["messages"][-1] == {"role": "assistant", "content": "The answer is"}
    assert last.get("continue_final_message", False) is (kind == "vllm")
    assert later["messages"][-2]["content"] == "The answer is 42."


@pytest.mark.parametrize(
    "last",
    [
        failure(400, {"error": {"message": "No."}}),
        calls("open('made', 'w')"),
        says("<context i3/>"),
        Response([chunk("length", content="It is"), END]),
    ],
)
def test_if_it_fails_the_turn_ends_without_an_answer(server, make_agent, workspace, last):
    server.responses = [calls("1"), last, says("ok")]
    agent = make_agent("chat:m", base_url=server.url, max_steps=1)
    turn = agent.run("go")
    assert (turn.stop_reason, turn.answer, turn.steps) == ("max_steps", "", 1)
    assert not (workspace / "made").exists()
    assert agent.run("go on").answer == "ok"


@pytest.mark.parametrize(("limit", "answer"), [(5, "done"), (1.9, "")])
def test_it_is_not_made_if_it_would_pass_the_limit_on_cost(scripted, limit, answer):
    cell = Reply("```python\n1\n```", usage=Usage(1000, 900, 0, 10, cost=0.5, saved=1.0))
    agent, _ = scripted(cell, DONE, max_steps=1, max_cost=limit, actions="fenced")
    turn = agent.run("go")
    assert (turn.stop_reason, turn.answer) == ("max_steps", answer)


@pytest.mark.slow
def test_it_is_cut_off_by_the_limit_on_time(server, make_agent):
    server.responses = [calls("1"), Response([60.0])]
    agent, began = make_agent("chat:m", base_url=server.url, max_steps=1, max_time=3), time.time()
    turn = agent.run("go")
    assert (turn.stop_reason, turn.answer, time.time() - began < 30) == ("max_steps", "", True)


def test_a_script_keeps_its_next_cell(scripted):
    agent, _ = scripted("1", "finish(2)", max_steps=1)
    assert [agent.run("go").answer for _ in range(2)] == ["", "2"]


def test_a_goal_that_runs_out_says_what_is_left(scripted):
    agent, _ = scripted("1", {"text": "Half is done."})
    agent.set_goal("all of it", budget=1)
    turn = agent.run("go")
    assert (turn.stop_reason, turn.answer) == ("out_of_budget", "Half is done.")
    assert stored(agent, events.RequestSent)[-1].constraint.cells == "ruled out"


def test_a_large_result_counts_toward_the_cost_of_asking(scripted):
    cell = Reply("```python\nprint('x ' * 5000)\n```", usage=Usage(1000, 0, 0, 10, cost=1.0))
    agent, _ = scripted(cell, DONE, max_steps=1, max_cost=2.5, actions="fenced")
    assert agent.run("go").answer == ""


def test_the_words_before_a_cell_are_kept_and_nothing_runs(server, make_agent, workspace):
    server.responses = [CELL, says("It is 42. This is left:\n```python\nopen('made', 'w')\n```")]
    agent = make_agent("chat:m", base_url=server.url, max_steps=1, actions="fenced")
    assert agent.run("go").answer == "It is 42. This is left:"
    assert not (workspace / "made").exists()


def test_room_is_made_if_the_last_result_has_filled_the_window(scripted):
    replies = ["print('x ' * 9000)", {"text": "The gist."}, DONE]
    agent, _ = scripted(*replies, max_steps=1, context_limit=6000, result_chars=15_000)
    assert agent.run("go").answer == "done"


def test_a_last_reply_that_loops_gives_its_whole_paragraphs_once(scripted):
    looped = Reply("It is 42.\n\nI checked.\n\nI checked.\n\nI che", stop="length")
    agent, _ = scripted("6 * 7", looped, max_steps=1)
    assert agent.run("go").answer == "It is 42.\n\nI checked."
