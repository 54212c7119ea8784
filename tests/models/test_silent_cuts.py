"""A server that cuts a long prompt, and answers what is left."""

import pytest

from addenda import events
from tests.models.helpers import stored
from tests.servers import Server, failure, says

LONG = "word " * 400


class Cutting(Server):
    """Fits a prompt as Ollama 0.24 does: it drops the oldest messages, and then tokens."""

    window = 4096

    def respond(self, request):
        messages = request.body["messages"]
        sizes = [self.size_of(message["content"] or "") for message in messages]
        while sum(sizes) > self.window and len(sizes) > 2:
            del sizes[1]
        is_whole = len(sizes) == len(messages) and sum(sizes) <= self.window
        return self.counting(min(sum(sizes), self.window), "whole" if is_whole else "cut")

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


@pytest.mark.parametrize("stated", [None, 100_000])
@pytest.mark.parametrize("question", [LONG, "word " * 90])
def test_no_answer_comes_from_a_cut_prompt(cutting, agent_at, stated, question):
    agent = agent_at(cutting, "chat:m", actions="fenced", context_limit=stated)
    assert {agent.run(question).answer for _ in range(16)} == {"whole"}
    assert 3500 < agent.session["utilization"]["limit"] <= 4096
    assert len(probes(agent)) == 1
    assert any("silently cuts" in said.text for said in stored(agent, events.Said))


def test_a_first_prompt_that_cannot_fit_is_refused(cutting, agent_at):
    cutting.window = 2048
    turn = agent_at(cutting, "chat:m", actions="fenced").run(LONG)
    assert (turn.stop_reason, turn.answer) == ("context_full", "")


def test_a_window_that_ollama_states_after_its_first_reply_needs_no_probe(cutting, agent_at):
    def load_and_respond(request):
        cutting.pages["/api/ps"] = {"models": [{"name": "m", "context_length": 2048}]}
        return Cutting.respond(cutting, request)

    cutting.window, cutting.respond = 2048, load_and_respond
    cutting.pages = {"/api/show": {"capabilities": []}, "/api/ps": {"models": []}}
    turn = agent_at(cutting, "ollama:m").run(LONG)
    assert (turn.stop_reason, turn.answer, len(cutting.requests)) == ("context_full", "", 1)


@pytest.mark.parametrize(
    ("to_a_probe", "cost", "asked"),
    [("counts it", None, 1), ("refuses it", None, 1), ("counts it", 0.01, 0)],
)
def test_a_server_that_only_counts_less_is_believed(cutting, agent_at, to_a_probe, cost, asked):
    def respond(request):
        filler = request.raw.count(b" a a") * 2
        if filler > 1000 and to_a_probe == "refuses it":
            return failure(400, {"error": {"code": "context_length_exceeded"}})
        return cutting.counting(max(filler, 600), "ok", cost=cost)

    cutting.respond = respond
    agent = agent_at(cutting, "chat:m", actions="fenced")
    assert [agent.run(LONG).answer for _ in range(3)] == ["ok"] * 3
    assert (len(probes(agent)), agent.session["utilization"]["limit"]) == (asked, None)
