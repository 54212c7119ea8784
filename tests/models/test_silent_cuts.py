"""A server that cuts a long prompt, and answers what is left."""

import pytest

from addenda import events
from addenda.errors import ModelError
from addenda.models import Prices
from tests.models.helpers import stored
from tests.servers import Server, failure, says

LONG = "word " * 400
HISTORY = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Yes."}]


class Cutting(Server):
    """Fits a prompt as Ollama 0.24 does: it drops the oldest messages, and then tokens."""

    window = 4096
    share_kept = 1  # of the window, when it cuts tokens; later versions keep half

    def respond(self, request):
        messages = request.body["messages"]
        sizes = [self.size_of(message["content"] or "") for message in messages]
        while sum(sizes) > self.window and len(sizes) > 2:
            del sizes[1]
        is_whole = len(sizes) == len(messages) and sum(sizes) <= self.window
        read = sum(sizes) if sum(sizes) <= self.window else int(self.window * self.share_kept)
        return self.counting(read, "whole" if is_whole else "cut")

    def size_of(self, text):
        return max(len(text) * 2 // 7, len(text.split())) + 4

    def counting(self, tokens, text, **more):
        usage = {"prompt_tokens": tokens, "completion_tokens": 1, **more}
        return says(text, {"choices": [], "usage": usage})


@pytest.fixture
def cutting():
    with Cutting() as server:
        yield server


def probes(agent):
    return [sent for sent in stored(agent, events.SideRequestSent) if sent.purpose == "probe"]


@pytest.mark.parametrize(
    ("question", "share_kept", "options"),
    [
        (LONG, 1, {}),
        ("word " * 90, 1, {"context_limit": 100_000}),
        (LONG, 0.5, {"prices": Prices(1, 1)}),
    ],
    ids=["long steps", "short steps and a wrong limit", "half kept, with prices"],
)
def test_no_answer_comes_from_a_cut_prompt(cutting, agent_at, question, share_kept, options):
    cutting.share_kept = share_kept
    agent = agent_at(cutting, "chat:m", actions="fenced", **options)
    assert {agent.run(question).answer for _ in range(16)} == {"whole"}
    assert 3500 < agent.session["utilization"]["limit"] <= 4096
    assert len(probes(agent)) == 4
    assert any("silently cuts" in said.text for said in stored(agent, events.Said))


def test_a_first_prompt_that_cannot_fit_is_refused(cutting, agent_at):
    cutting.window = 2048
    turn = agent_at(cutting, "chat:m", actions="fenced").run(LONG)
    assert (turn.stop_reason, turn.answer) == ("context_full", "")


@pytest.mark.parametrize(
    ("words", "history", "answer"), [(1300, [], "whole"), (1300, HISTORY, "whole"), (2000, [], "")]
)
def test_a_window_that_ollama_states_after_a_reply(cutting, agent_at, words, history, answer):
    def load_and_respond(request):
        cutting.pages["/api/ps"] = {"models": [{"name": "m", "context_length": 4096}]}
        return Cutting.respond(cutting, request)

    cutting.respond = load_and_respond
    cutting.pages = {"/api/show": {"capabilities": []}, "/api/ps": {"models": []}}
    turn = agent_at(cutting, "ollama:m", history=history).run("word " * words)
    assert (turn.answer, len(cutting.requests)) == (answer, 1)
    assert not answer or turn.usage.input > 0.9 * 4096


@pytest.mark.parametrize(
    ("count", "asked"),
    [
        (lambda filler: max(filler, 1030), 1),
        (lambda filler: filler // 2 if filler else 1030, 2),
        (lambda filler: 1100, 3),
        (lambda filler: None if filler else 1030, 1),
    ],
    ids=["not what is cached", "by characters", "always the same", "and refuses the probe"],
)
def test_a_server_that_only_counts_less_is_believed(cutting, agent_at, count, asked):
    def respond(request):
        if (tokens := count(request.raw.count(b" a a") * 2)) is None:
            return failure(400, {"error": {"code": "context_length_exceeded"}})
        return cutting.counting(tokens, "ok")

    cutting.respond = respond
    agent = agent_at(cutting, "chat:m", actions="fenced")
    assert [agent.run(LONG).answer for _ in range(3)] == ["ok"] * 3
    assert (len(probes(agent)), agent.session["utilization"]["limit"]) == (asked, None)


def test_a_long_paid_prompt_is_checked_too(cutting, agent_at):
    agent = agent_at(cutting, "chat:m", actions="fenced", prices=Prices(1, 1))
    turn = agent.run(LONG * 30)
    assert (turn.stop_reason, turn.answer) == ("context_full", "")


@pytest.mark.parametrize("status", [400, 503])
def test_a_reply_that_cannot_be_checked_is_dropped(cutting, agent_at, status):
    def respond(request):
        is_probe = request.body.get("max_tokens") == 16
        return failure(status, {}) if is_probe else Cutting.respond(cutting, request)

    cutting.window, cutting.respond = 2048, respond
    agent = agent_at(cutting, "chat:m", actions="fenced", max_retries=0)
    with pytest.raises(ModelError, match="suggests that it cut the prompt"):
        agent.run(LONG)
    assert (stored(agent, events.ReplyReceived), agent.usage.input) == ([], 2048)
    del cutting.respond
    assert agent.run("again").stop_reason == "context_full"


def test_a_new_model_is_checked_anew(cutting, agent_at):
    cutting.respond = lambda request: cutting.counting(1100, "ok")
    agent = agent_at(cutting, "chat:m", actions="fenced")
    assert (agent.run(LONG).answer, len(probes(agent))) == ("ok", 3)
    del cutting.respond
    cutting.window = 2048
    agent.set_model("chat:other")
    assert agent.run("go on").stop_reason == "context_full"


@pytest.mark.parametrize(("limit", "asked"), [(8000, 0), (9000, 3)])
def test_a_limit_within_the_stated_window_raises_no_doubt(cutting, agent_at, limit, asked):
    cutting.pages = {"/v1/models": {"data": [{"id": "m", "max_model_len": 8192}]}}
    cutting.respond = lambda request: cutting.counting(1100, "ok")
    agent = agent_at(cutting, "chat:m", actions="fenced", context_limit=limit)
    assert (agent.run(LONG).answer, len(probes(agent))) == ("ok", asked)


@pytest.mark.parametrize(
    ("options", "asked"),
    [({}, 0), ({"history": HISTORY}, 1), ({"history": HISTORY, "prices": Prices(1, 1)}, 0)],
)
def test_a_free_first_prompt_is_checked_if_it_can_lose_messages(cutting, agent_at, options, asked):
    cutting.window = 100_000
    agent = agent_at(cutting, "chat:m", actions="fenced", **options)
    assert [agent.run(LONG).answer for _ in range(3)] == ["whole"] * 3
    assert len(probes(agent)) == asked


def test_a_rate_limit_that_only_the_probe_meets_blocks_nothing(cutting, agent_at):
    def respond(request):
        return failure(429, {}) if b" a a a" in request.raw else cutting.counting(1030, "ok")

    cutting.respond = respond
    agent = agent_at(cutting, "chat:m", actions="fenced", max_retries=0)
    assert ([agent.run(LONG).answer for _ in range(2)], len(probes(agent))) == (["ok"] * 2, 2)


@pytest.mark.parametrize(("cost", "asked"), [(0.01, 3), (0, 6)])
def test_a_resumed_session_pays_for_no_probe_twice(cutting, agent_at, cost, asked):
    cutting.respond = lambda _: cutting.counting(1100, "ok", cost=cost)
    for _ in range(2):
        with agent_at(cutting, "chat:m", actions="fenced", session_id="s") as agent:
            assert agent.run(LONG).answer == "ok"
    assert len(cutting.requests) == 2 + asked
