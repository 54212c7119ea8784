"""Coaching: who gets it, and what it says."""

import json

import pytest

from addenda import lab
from tests.loop.test_seat import SHOP
from tests.servers import calls, says
from tests.support import DONE


def told_by(server, make_agent, prompt, *cells, actions="fenced", **options):
    """The last message of each request to a small model."""
    fence = "```python\n{}\n```".format
    acts = [says(fence(code)) if actions == "fenced" else calls(code) for code in cells]
    server.responses = [*acts, says("done")]
    agent = make_agent("chat:m-3b", base_url=server.url, actions=actions, **options)
    agent.run(prompt)
    assert lab.verify(lab.load(agent.session_id)).problem is None
    return [request.body["messages"][-1]["content"] for request in server.requests]


def suggested(message):
    return message.rpartition("```python\n")[2].removesuffix("\n```")


def test_a_small_model_is_shown_a_cell_that_looks_at_the_named_files(server, make_agent, workspace):
    (workspace / "a.csv").write_text("city,count\nOslo,secret\n")
    (workspace / "b.txt").write_text("line\n" * 1000)
    told, _ = told_by(server, make_agent, "Compare a.csv with b.txt, and missing.txt.", "1")
    assert "secret" not in told
    assert told.endswith('print(read("a.csv")); print(read("b.txt", end_line=5))]')


def test_a_small_model_is_told_of_the_applications_data_and_tools(server, make_agent):
    def stock(sku: str, shop: int = 1, *, exact: bool = False) -> int:
        return 3

    told = told_by(server, make_agent, "How many?", "1 / 0", tools=[stock], context={"cart": [1]})
    assert 'session["cart"]' in told[0]
    assert ["tools.stock(sku=..., shop=1, exact=False)" in each for each in told] == [True, True]


@pytest.mark.parametrize(
    ("request_text", "form"),
    [
        ("How many? Do not answer in words.", "Do not answer in words."),
        (
            "Add 1.5 to it, and answer in euros. Be brief.\n\nThanks",
            "Add 1.5 to it, and answer in euros. Be brief.",
        ),
        ("Count them.\nFormat:\n\n@count[n]", "Format:\n\n@count[n]"),
        ("Count them\nFormat: @count[n]", "Count them\nFormat: @count[n]"),
        ("How many? Do not\nanswer in words.", "Do not\nanswer in words."),
        ("How many? Do not, e.g. answer in words.", "Do not, e.g. answer in words."),
        ("Count. Never:\n1. Guess.\n2. Reply in words", "Never:\n1. Guess.\n2. Reply in words"),
        ("Count. Never:\n\n- Guess\n\n- Reply in words", "Never:\n\n- Guess\n\n- Reply in words"),
        ("Start your reply with ```python. Then answer in French.", "Then answer in French."),
    ],
)
def test_a_small_model_is_reminded_of_the_answers_form_in_whole_sentences(
    server, make_agent, request_text, form
):
    told = told_by(server, make_agent, request_text, "6 * 7")
    assert told[-1].endswith(f"42\n[When you answer, keep to this: {form}]")


def test_a_small_model_that_only_copies_a_function_is_not_told_to_save_it(
    server, make_agent, workspace
):
    (workspace / "shop.py").write_text('def rate():\n    """The rate."""\n    return 1')
    told = told_by(server, make_agent, "Mend it.", "read('shop.py')", "def rate(): return 1")
    assert "the code that the file already has" in told[-1]


def test_a_small_model_is_shown_how_to_save_a_function(server, make_agent, workspace):
    (workspace / "shop.py").write_text(SHOP)
    fix = "def total(prices):\n    return sum(prices)"
    told = told_by(server, make_agent, "Mend it.", "read('shop.py')", fix, "1 / 0", "1 / 0")
    assert suggested(told[2]) == 'save_function("shop.py", total)'
    save = suggested(told[2])
    again = told_by(server, make_agent, "Mend it.", fix, save, fix)
    assert "The file has just that code" in again[-1]
    assert ["same cell failed before" in message for message in told[3:]] == [False, True]


def test_a_small_model_with_native_calls_is_not_told_of_fences(server, make_agent, workspace):
    (workspace / "a.csv").touch()
    told = told_by(server, make_agent, "Read a.csv", "1 / 0", actions="native")
    assert ["call of run_python" in message for message in told] == [True, True]
    assert b"```python cell" not in server.requests[-1].raw


def llama_cpp(parameters):
    return {
        "/props": {"default_generation_settings": {"n_ctx": 16384}},
        "/v1/models": {"data": [{"id": "m", "meta": {"n_params": parameters}}]},
    }


@pytest.mark.parametrize(
    ("spec", "pages", "coaching", "coached"),
    [
        ("litellm:claude-sonnet-5-6[1m]", {}, "auto", False),
        ("vllm:Qwen3-30B-A3B", {}, "auto", False),
        ("chat:m", {}, "auto", False),
        ("llamacpp:m", llama_cpp(70_000_000_000), "auto", False),
        ("llamacpp:m", llama_cpp(3_075_098_624), "auto", True),
        (
            "ollama:m",
            {"/api/show": {"model_info": {"general.parameter_count": 10**9}}},
            "auto",
            True,
        ),
        ("groq:llama-3.2-3b-preview", {}, "auto", True),
        ("chat:SmolLM2-135M-Instruct", {}, "auto", True),
        ("chat:m", {}, True, True),
        ("chat:m-3b", {}, False, False),
    ],
)
def test_the_models_size_decides_and_not_its_route(
    server, make_agent, spec, pages, coaching, coached
):
    server.pages, server.responses = pages, [says("ok")]
    make_agent(spec, base_url=server.url, actions="fenced", coaching=coaching).run("go")
    system, message = server.requests[0].body["messages"]
    assert ("# coaching" in str(system), "[Reply with" in str(message)) == (coached, coached)


def test_a_model_may_poll(server, make_agent):
    def status() -> str:
        return "running"

    server.responses = [*[says("```python\nprint(status())\n```")] * 9, says("It ended.")]
    turn = make_agent("litellm:m", base_url=server.url, actions="fenced", tools=[status]).run("go")
    assert (turn.stop_reason, turn.answer) == ("answered", "It ended.")
    assert b"same cell" not in server.requests[-1].raw


def test_a_model_that_repeats_a_failure_is_coached_and_then_stopped(server, make_agent):
    server.responses = [*[calls("1 / 0")] * 6, says("It cannot be done.")]
    turn = make_agent("chat:m", base_url=server.url).run("go")
    assert (turn.stop_reason, turn.answer, turn.steps) == ("stalled", "It cannot be done.", 6)
    assert [b"Make a corrected call" in r.raw for r in server.requests] == [False] * 3 + [True] * 4


def test_a_model_that_repeats_itself_until_the_limit_is_coached_from_then_on(server, make_agent):
    server.responses = [*[says("```python\nprint(6 * 7)\n```")] * 5, says(" 42.")]
    turn = make_agent("vllm:m", base_url=server.url, actions="fenced", max_steps=5).run("go")
    assert (turn.stop_reason, turn.answer) == ("max_steps", "The answer is 42.")


def test_a_model_that_copies_sections_is_coached(server, make_agent):
    copy = says("<context i2/>")
    server.responses = [copy, calls("pass"), copy, calls("pass"), says("done")]
    make_agent("chat:m", base_url=server.url).run("go")
    assert [b"To see a result" in request.raw for request in server.requests] == [False] * 4 + [
        True
    ]


def test_a_small_model_is_held_to_a_look_and_then_to_a_plan(server, make_agent, workspace):
    (workspace / "a.csv").write_text('city;price\nOslo;"$1,200"\n' * 500)
    look = '```python\nprint(read("a.csv", end_line=5))\n```'
    server.pages = llama_cpp(10**9)
    server.pages["/props"]["build_info"] = "b1"
    server.responses = [says(look), says("```python\nprint(3)\n```"), says("@n[3]")]
    agent = make_agent("llamacpp:m", base_url=server.url, actions="fenced")
    agent.run("Count the rows of a.csv. Answer in the format @n[count].")
    first, second, third = (request.body for request in server.requests)
    assert first["grammar"] == f"root ::= {json.dumps(look)}"
    assert second["grammar"].startswith('root ::= "I need to" ')
    assert 'pd.read_csv("a.csv", sep=";")' in second["messages"][-1]["content"]
    assert "first convert their column" in second["messages"][-1]["content"]
    assert "grammar" not in third
    assert third["messages"][-1]["content"].endswith("Answer in the format @n[count].]")
    assert lab.load(agent.session_id).request("t1/i2") == server.requests[1].raw


def test_a_long_file_is_searched_for_the_words_of_the_question(server, make_agent, workspace):
    (workspace / "pins.txt").write_text("with==1\n" * 400 + "flask==3.1\n")
    told, _ = told_by(server, make_agent, "Which flask goes with pins.txt?", "1")
    assert told.endswith('print(grep("flask", "pins.txt"))]')


def test_an_answer_about_a_file_that_it_has_not_seen_is_a_guess(scripted, workspace):
    (workspace / "a.csv").write_text("n\n1\n")
    agent, _ = scripted({"text": "@n[41.2]"}, "read('a.csv')", {"text": "@n[1]"}, coaching=True)
    assert agent.run("Sum a.csv.").answer == "@n[1]"


def test_no_answer_is_claimed_where_none_was_printed(scripted):
    agent, model = scripted("1 / 0", DONE, coaching=True, max_steps=1)
    agent.run("go")
    assert model.prompts[-1].constraint.first_words == "I could not finish. So far, I found"


def test_a_small_model_is_shown_the_list_in_the_data_and_then_asked_to_answer(server, make_agent):
    context = {"cart": {"items": [1, 2], "owner": "Ada"}, "shop": {"open": True}}
    cell = "print(sum(session['cart']['items']))"
    asked, shown = told_by(server, make_agent, "The total?", cell, context=context)
    assert 'session["cart"]["items"], session["cart"]["owner"], session["shop"].' in asked
    assert '"I need to"' in asked
    assert shown.endswith("3\n[If that is the answer, give it in one sentence, with no code.]")
