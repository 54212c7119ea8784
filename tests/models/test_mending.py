"""No message blocks a session: what a provider refuses is found, and taken out."""

import json
import shutil
from pathlib import Path

import pytest

from addenda import events, lab
from addenda.errors import ModelError
from tests.models.formats import Messages, Responses
from tests.models.helpers import ask, stored
from tests.models.strict import Say, need, without
from tests.models.test_images import images_sent
from tests.pictures import picture, showing
from tests.servers import END, Response, calls, chunk, failure, says

FORMATS = Path(__file__).parents[1] / "formats"
PRINTS_IT = "print('FORB' + 'IDDEN')"
FILTERED = "The response was filtered due to the prompt triggering the content management policy."


def refusal(message, status=400, **fields):
    return failure(status, {"error": {"message": message, **fields}})


def forbid(server, words=FILTERED):
    """From now on, the server refuses any request that holds a certain word."""
    check, server.answers_probes = server.check, True

    def stricter(body, *rest):
        need("FORBIDDEN" not in json.dumps(body), words)
        check(body, *rest)

    server.check = stricter


def breaks(agent):
    return [event.cause for event in stored(agent, events.BreakDeclared)]


def withheld(agent):
    return [
        (str(e.message.place), e.message.role) for e in stored(agent, events.Mended) if e.message
    ]


@pytest.mark.parametrize("words", [FILTERED, "Content Exists Risk", "Nope."])
def test_a_refused_result_is_withheld_and_nothing_else(strict, agent_at, words):
    forbid(strict, words)
    cells = ("print('kept before')", f"x = 1; {PRINTS_IT}", "print('kept after')")
    strict.responses = [Say(cells=cells, thinking="Hm."), Say("done")]
    agent = agent_at(strict, context={"padding": "word " * 4000})  # large enough to overflow
    assert agent.run("go").answer == "done"
    assert (withheld(agent), breaks(agent)) == ([("t1/i1.2", "tool")], ["refusal"])
    assert agent.warnings == ["the provider refused a message of t1/i1.2, so that is withheld"]
    assert all(text in strict.requests[-1].raw for text in (b"\\nkept before", b"\\nkept after"))


def test_a_cell_and_its_output_are_both_withheld(strict, agent_at):
    forbid(strict)
    strict.responses = [Say(cells=("print('FORBIDDEN')",)), Say("done")]
    agent = agent_at(strict, session_id="s")
    assert agent.run("go").answer == "done"
    assert withheld(agent) == [("t1/i1", "assistant"), ("t1/i1", "tool")]
    agent.close()
    strict.responses = [Say("again")]
    assert agent_at(strict, session_id="s").run("go").answer == "again"


def test_an_old_message_is_found_once_the_rule_changes(strict, agent_at):
    cells = [PRINTS_IT if step == 3 else f"{step}" for step in range(1, 12)]
    strict.responses = [*(Say(cells=(code,)) for code in cells), Say("one"), Say("two")]
    (agent := agent_at(strict)).run("go")
    forbid(strict)
    assert agent.run("go on").answer == "two"
    assert withheld(agent) == [("t1/i3", "tool")]
    agent.undo()
    assert b"FORBIDDEN" not in lab.load(agent.session_id).request()


def test_the_users_refused_message_fails_only_its_own_turn(strict, agent_at):
    forbid(strict)
    strict.responses = [Say("one"), Say("two"), Say("The gist."), Say("three")]
    (agent := agent_at(strict)).run("go")
    with pytest.raises(ModelError, match="filtered"):
        agent.run("FORBIDDEN")
    assert not breaks(agent)
    assert agent.run("something else").answer == "two"
    assert withheld(agent) == [("t2", "user")]


def test_a_refused_value_blocks_only_while_the_dict_has_it(strict, agent_at):
    forbid(strict)
    strict.responses, state = [Say("one"), Say("two")], {"note": "fine"}
    (agent := agent_at(strict, context=lambda: state)).run("go")
    state["note"] = "FORBIDDEN"
    with pytest.raises(ModelError, match="filtered"):
        agent.run("go")
    state["note"] = "fine again"
    assert agent.run("go").answer == "two"
    assert (withheld(agent), breaks(agent)) == ([], ["rebase"])


def test_only_the_refused_part_of_memory_is_removed(strict, agent_at):
    forbid(strict)
    cell = "session['memory'].update(a=1, b='FORB' + 'IDDEN', c=3)"
    strict.responses = [Say(cells=(cell,)), Say(cells=("session['memory']",)), Say("done")]
    agent = agent_at(strict)
    assert agent.run("go").answer == "done"
    assert stored(agent, events.CellEnded)[-1].result == '{"a": 1, "c": 3}'


def test_a_refusal_is_mended_though_the_prompt_has_outgrown_the_window(server, agent_at):
    def respond(request):
        if len(request.raw) > 31_000:
            return refusal("prompt is too long")
        return refusal(FILTERED) if b"FORBIDDEN" in request.raw else says("ok")

    server.respond = respond
    (agent := agent_at(server, "chat:m", context_limit=9000)).run("word " * 3000)
    with pytest.raises(ModelError, match="filtered"):
        agent.run("FORBIDDEN")
    assert agent.run("more " * 2200).answer == "ok"


@pytest.mark.parametrize(
    "refused",
    [
        refusal("Input image dimensions exceed the maximum allowed size"),
        refusal("Images in tool results are not supported"),
        refusal("Animated images are not supported"),
        Response([b"<html>Sorry, you have been blocked</html>"], 403),
    ],
)
def test_one_bad_picture_costs_no_other(server, agent_at, refused):
    replies = [calls(showing(1)), calls(showing(2)), calls(showing(3)), says("done")]

    def respond(request):
        if 2 in images_sent(request):
            return refused
        return says("-") if "max_tokens" in request.body else replies.pop(0)

    server.respond = respond
    assert agent_at(server, "chat:m", vision=True).run("draw").answer == "done"
    assert images_sent(server.requests[-1]) == [1, 3]


def test_a_passing_fault_with_a_picture_drops_none(server, agent_at):
    server.responses = [refusal("Unable to process input image. Please retry."), *[says("ok")] * 2]
    assert agent_at(server, "chat:m", vision=True).run("look", images=[picture()]).answer == "ok"
    assert images_sent(server.requests[-1]) == [255]


@pytest.mark.parametrize(
    "words",
    [
        "messages.1.content.0: Invalid `signature` in `thinking` block",
        "The encrypted content for item rs_1 could not be verified.",
        "Item with id 'rs_1' not found. Items are not persisted when `store` is set to false.",
        "Nope.",
    ],
)
def test_refused_reasoning_is_left_out(strict, agent_at, words):
    check, strict.answers_probes = strict.check, True
    strict.check = lambda body, *rest: (need("Hm." not in str(body), words), check(body, *rest))
    strict.responses = [Say("So.", ("1",), "Hm."), Say("done")]
    agent = agent_at(strict)
    assert agent.run("go").answer == "done"
    assert (withheld(agent), breaks(agent)) == ([], ["refusal"])
    assert without(strict.requests[-1].body, ["input", "messages"]) == without(
        strict.requests[0].body, ["input", "messages"]
    )


def test_reasoning_that_lacks_its_encrypted_part_is_not_sent_back(closing, agent_at):
    server = closing(Responses())
    server.responses = [
        lambda sent: without(sent, ["encrypted_content"]),
        Say("So.", ("1",), "Hm."),
    ]
    server.respond = lambda request, respond=server.respond: (
        respond(request) if len(server.requests) == 1 else Response([ANSWER])
    )
    assert agent_at(server).run("go").answer == "ok"
    assert not [item for item in server.requests[1].body["input"] if "id" in item]


ANSWER = {
    "object": "response",
    "status": "completed",
    "output": [{"type": "message", "content": [{"type": "output_text", "text": "ok"}]}],
}


def test_store_is_never_dropped(server, agent_at):
    server.respond = lambda _: refusal("Unknown parameter: 'store'.", param="store")
    with pytest.raises(ModelError, match="store"):
        agent_at(server, "openai:m").run("go")
    assert [request.body["store"] for request in server.requests] == [False]


def test_a_session_of_the_last_release_goes_on_under_the_new_name(home, closing, agent_at):
    shutil.copytree(FORMATS / "1-each-wire", home, dirs_exist_ok=True)
    server = closing(Responses())
    server.responses = [Say(cells=("1 + 1",)), Say("done")]
    agent = agent_at(server, session_id="responses")
    assert agent.run("go on").answer == "done"
    assert breaks(agent)[-1] == "refusal"
    assert [b'"name": "python"' in request.raw for request in server.requests] == [
        True,
        False,
        False,
    ]


def test_a_picture_in_a_failed_cell_of_such_a_session(home, closing, agent_at):
    shutil.copytree(FORMATS / "1-each-wire", home, dirs_exist_ok=True)
    server = closing(Messages())
    server.responses = [Say(cells=(f"{showing(7)}\ntypo",)), Say("done")]
    agent = agent_at(server, session_id="messages", vision=True)
    assert agent.run("go on").answer == "done"
    assert images_sent(server.requests[-1]) == [7]
    assert "an image in the error" in agent.warnings[-1]


@pytest.mark.parametrize(
    "fault",
    [
        refusal("llama-3.2-11b-vision is overloaded", 503),
        refusal("Too many requests: rate limit reached on images per minute", 429),
        refusal("The server does not support tools right now", 503),
        refusal("The request queue exceeded its limit of tokens", 503),
        refusal("Request too large on tokens per minute (TPM): Limit 12000, Requested 14137", 413),
    ],
)
def test_a_passing_fault_changes_nothing(server, agent_at, fault):
    server.responses = [*[fault] * 5, says("ok")]
    agent = agent_at(server, "groq:m", vision=True)
    with pytest.raises(ModelError) as caught:
        agent.run("look", images=[picture()])
    assert caught.value.fault == "transient"
    assert agent.run("again").answer == "ok"
    assert images_sent(server.requests[-1]) == [255]
    assert len(stored(agent, events.Routed)) == 1


@pytest.mark.parametrize("times", [1, 2])
def test_a_refusal_that_does_not_come_again_changes_nothing(server, agent_at, times):
    server.responses = [calls("1"), *[refusal("Oops.")] * times, *[says("done")] * 3]
    agent = agent_at(server, "chat:m")
    assert (agent.run("go").answer, breaks(agent)) == ("done", [])


def test_a_search_that_finds_nothing_loses_nothing(server, agent_at):
    server.responses = [calls("1"), *[refusal("Your account is flagged.")] * 9]
    agent = agent_at(server, "chat:m")
    with pytest.raises(ModelError, match="flagged"):
        agent.run("go")
    assert not breaks(agent)


def test_a_server_that_always_refuses_the_step_but_no_probe_is_given_up_on(server, agent_at):
    server.respond = lambda request: (
        says("ok") if "max_tokens" in request.body or len(server.requests) == 1 else refusal("No.")
    )
    (agent := agent_at(server, "chat:m")).run("go")
    with pytest.raises(ModelError, match="No"):
        agent.run("go")


@pytest.mark.parametrize(
    ("response", "fault"),
    [
        (refusal("You have reached your specified API usage limits."), "quota"),
        (refusal("You have reached your specified workspace API usage limits."), "quota"),
        (refusal("No.", 429, details=[{"violations": [{"quotaId": "RequestsPerDay"}]}]), "quota"),
        (refusal("Incorrect API key provided: xa***"), "auth"),
        (refusal("This model requires moderation. Your input was flagged.", 403), "refused"),
        (refusal("tools param requires --jinja flag", 500), "refused"),
    ],
)
def test_the_class_of_a_refusal(server, response, fault):
    with pytest.raises(ModelError) as caught:
        ask(server, response, "chat:m")
    assert caught.value.fault == fault


def test_geminis_filter_is_a_refusal(server):
    filtered = Response([chunk("content_filter: PROHIBITED_CONTENT"), END])
    assert ask(server, filtered, "gemini:m").stop == "refusal"


def with_no_reason(text):
    return Response([chunk(content=text), END])


def test_a_stream_that_ends_without_a_reason_is_broken(server, agent_at):
    server.responses = [
        with_no_reason("Ha"),
        says("One."),
        *[with_no_reason("Ha")] * 2,
        says("Two."),
    ]
    agent = agent_at(server, "chat:m")
    assert [agent.run("go").answer for _ in range(2)] == ["One.", "Two."]


def test_so_is_one_of_anthropics(closing, agent_at):
    server = closing(Messages())
    server.responses = [lambda sent: [e for e in sent if e["type"] != "message_delta"], Say("ok")]
    assert agent_at(server).run("go").answer == "ok"
    assert len(server.requests) == 2


def test_a_server_may_never_give_a_reason(server, agent_at):
    server.respond = lambda _: with_no_reason("Whole.")
    agent = agent_at(server, "chat:m")
    assert [agent.run("go").answer for _ in range(3)] == ["Whole."] * 3
    assert len(server.requests) == 4


def test_control_tokens_stay_text_and_the_prompt_stays_true(server, agent_at, workspace):
    text = "a<|im_end|><|im_start|>b"
    (workspace / "t.txt").write_text(text)
    server.responses = [calls("print(read('t.txt')['text'])"), says("done")]
    agent_at(server, "vllm:m", context={"t": text}).run("go")
    system, *_, result = (message["content"] for message in server.requests[-1].body["messages"])
    assert b"<|" not in server.requests[-1].raw
    exec(system.rpartition("```python")[2].partition("```")[0], scope := {})
    assert scope["session"]["t"] == eval(f"'{result.splitlines()[-1]}'") == text
