import itertools
import socket

import pytest

from addenda import events, lab
from addenda.errors import ModelError
from addenda.models import Usage
from tests.servers import END, Response, calls, chunk, failure, says

USAGE = {
    "choices": [],
    "usage": {
        "prompt_tokens": 900,
        "completion_tokens": 7,
        "prompt_tokens_details": {"cached_tokens": 800},
    },
}


def test_a_session_over_the_wire(server, make_agent):
    server.responses = [calls("print('a\u2028b \\udc80')", USAGE), says("ok\u2028", USAGE)]
    agent = make_agent("chat:m", base_url=server.url, api_key="sk-secret-key")
    turn = agent.run("go \udc80")
    first, second = server.requests
    assert (turn.answer, turn.usage) == ("ok\u2028", Usage(1800, 1600, None, 14))
    assert second.raw.startswith(first.raw.removesuffix(b"]}"))
    assert [m["role"] for m in second.body["messages"]] == ["system", "user", "assistant", "tool"]
    assert first.headers["authorization"] == "Bearer sk-secret-key"
    history = lab.load(agent.session_id)
    assert [history.request(step) for step in ("t1/i1", "t1/i2")] == [first.raw, second.raw]
    assert 900 < agent.tokens < 950


def test_a_server_without_tools_gets_fenced_actions(server, make_agent):
    server.pages["/props"] = {
        "default_generation_settings": {"n_ctx": 8192},
        "chat_template_caps": {"supports_tools": False},
    }
    server.responses = [says("```python\n6 * 7\n```"), says("42")]
    agent = make_agent("chat:m", base_url=server.url)
    agent.run("go")
    assert "tools" not in server.requests[1].body
    assert server.requests[1].body["messages"][-1]["content"].endswith("\n42")
    assert agent.session["utilization"]["limit"] == 8192


def test_a_failed_request_is_sent_again_unchanged_and_journaled(server, make_agent):
    broken = Response([chunk(content="half of an ans")])
    server.responses = [failure(429, {}, retry_after="0"), broken, says("whole")]
    agent = make_agent("chat:m", base_url=server.url)
    assert agent.run("go").answer == "whole"
    assert all(a.raw == b.raw for a, b in itertools.pairwise(server.requests))
    stored = lab.load(agent.session_id).events
    assert [e.attempt for e in stored if isinstance(e, events.RequestRetried)] == [1, 2]


def test_null_content_is_an_empty_reply(server, make_agent):
    server.responses = [Response([chunk("stop", content=None), END]), says("ok")]
    assert make_agent("chat:m", base_url=server.url).run("go").steps == 2


def test_a_key_that_the_server_echoes_is_not_stored(server, make_agent):
    server.responses = [failure(401, {"error": {"message": "bad key\nsk-secret-key"}})]
    agent = make_agent("chat:m", base_url=server.url, api_key="sk-secret-key")
    with pytest.raises(ModelError, match=r"answered 401: bad key \[redacted\]"):
        agent.run("go")
    assert "sk-secret" not in agent.journal_path.read_text()


def test_an_unreachable_server_is_named(make_agent):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}/v1"
        agent = make_agent("chat:m", base_url=f"http://me:password@{address}", max_retries=0)
        with pytest.raises(ModelError, match=f"^http://{address} cannot be reached"):
            agent.run("go")


def test_a_reply_that_the_server_gave_up_on_is_no_answer(server, make_agent):
    server.responses = [Response([chunk("abort", content="It is 12"), END]), says("It is 1234")]
    assert make_agent("chat:m", base_url=server.url).run("go").answer == "It is 1234"


def test_a_server_that_is_still_loading_is_waited_for(server, make_agent):
    server.pages["/props"] = failure(503, {"error": {"message": "Loading model"}})
    server.responses = [says("ok")]
    agent = make_agent("chat:m", base_url=server.url)
    ready = {"default_generation_settings": {"n_ctx": 4096}, "chat_template_caps": None}
    agent.run("go", on_event=lambda _: server.pages.update({"/props": ready}))
    assert agent.session["utilization"]["limit"] == 4096


def test_a_connection_closed_before_any_answer_is_opened_again_at_once(server, make_agent):
    def hang_up_once(request):
        server.respond = lambda _: says("ok")
        raise ConnectionResetError

    server.respond, server.handle_error = hang_up_once, lambda *_: None
    assert make_agent("chat:m", base_url=server.url, max_retries=0).run("go").answer == "ok"
    assert len(server.requests) == 2
