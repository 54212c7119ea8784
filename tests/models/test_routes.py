"""A route keeps what it has learned, and changes only by a declared break."""

import pytest

from addenda import events, lab
from addenda.errors import ModelError
from tests.models.formats import Messages
from tests.models.helpers import stored
from tests.models.strict import Say
from tests.models.test_conformance import assert_grows
from tests.servers import calls, failure, says

PAGE = "/v1/models/claude-sonnet-5-6"
TOO_LONG = failure(400, {"error": {"code": "context_length_exceeded", "message": "too long"}})


@pytest.mark.parametrize(
    "page",
    [failure(500, {}), failure(404, {}), {"max_input_tokens": 1_000_000, "max_tokens": 9000}],
    ids=["failing", "gone", "changed"],
)
def test_a_resume_sends_the_same_options_whatever_the_models_page_now_says(page, closing, agent_at):
    server = closing(Messages())
    server.responses = [Say("done", thinking="Hm.")] * 2
    with agent_at(server, session_id="s") as first:
        first.run("go")
    server.pages[PAGE] = page
    agent = agent_at(server, session_id="s", max_retries=0)
    if getattr(page, "status", 200) == 500:
        with pytest.raises(ModelError, match="500"):
            agent.run("go on")
        server.pages[PAGE] = closing(Messages()).pages[PAGE]
    agent.run("go on")
    assert_grows(server.requests)
    assert not stored(agent, events.BreakDeclared)


def test_an_option_that_the_user_changes_at_a_resume_is_sent(closing, agent_at):
    server = closing(Messages())
    server.responses = [Say("done")] * 2
    with agent_at(server, session_id="s") as first:
        first.run("go")
    agent = agent_at(server, session_id="s", max_output_tokens=777)
    agent.run("go on")
    assert server.requests[1].body["max_tokens"] == 777
    assert server.requests[1].body["thinking"] == server.requests[0].body["thinking"]


def test_a_window_learned_from_an_overflow_outlasts_an_effort_and_a_resume(server, agent_at):
    server.responses = [*[calls("print('word ' * 1500)")] * 4, TOO_LONG, says("a gist")]
    server.responses += [says("done")] * 3
    with agent_at(server, "chat:m", session_id="s") as agent:
        agent.run("go")
        assert (learned := agent.route.context_limit)
        agent.set_effort("high")
        agent.run("again")
        assert agent.route.context_limit == learned
    resumed = agent_at(server, "chat:m", session_id="s")
    resumed.run("and again")
    assert resumed.route.context_limit == learned


@pytest.mark.damages_journal
def test_a_request_on_a_wire_that_this_release_lacks_is_not_passed_as_checked(server, agent_at):
    server.responses = [says("done")]
    with agent_at(server, "chat:m") as agent:
        agent.run("go")
    path = agent.journal_path
    path.write_text(path.read_text().replace('"chat/1"', '"chat/9"'))
    assert "chat/9" in lab.verify(lab.load(path)).problem
