"""What each provider's errors mean, and where keys may go."""

import asyncio
import contextlib
import email.utils
import gc
import random
import time

import pytest

from addenda import events
from addenda.errors import ConfigError, ModelError
from addenda.models import create_model
from addenda.models._wires._http import Endpoint
from tests.models.formats import Chat, Messages, Responses
from tests.models.helpers import ask, parts_of, stored
from tests.models.strict import Say
from tests.servers import Response, chunk, failure, says


def error(message="no", **fields):
    return {"error": {"message": message, **fields}}


def failed(code, message="no"):
    return Response([{"type": "response.failed", "response": error(message, code=code)}])


FULL = {"type": "message_delta", "delta": {"stop_reason": "model_context_window_exceeded"}}
FAULTS = {
    "overflow": [
        ("anthropic", failure(400, error("prompt is too long: 9 tokens > 8 maximum"))),
        ("anthropic", failure(413, error(type="request_too_large"))),
        ("anthropic", Response([FULL, {"type": "message_stop"}])),
        ("openai", failure(400, error(code="context_length_exceeded"))),
        ("openai", failed("x", "Your input exceeds the context window of this model.")),
        ("openrouter", failure(200, error("maximum context length is 8 tokens", code=400))),
        ("gemini", failure(400, [error("The input token count (9) exceeds the maximum (8).")])),
        ("llamacpp", failure(400, error(type="exceed_context_size_error"))),
        ("vllm", failure(400, {"message": "This model's Maximum context length is 8 tokens"})),
        ("ollama", failure(500, {"error": "prompt too long; exceeded max context length"})),
    ],
    "quota": [
        ("anthropic", failure(429, error(details={"error_code": "enforced_spend_limit_reached"}))),
        ("anthropic", Response([{"type": "error"} | error(type="billing_error")])),
        ("openai", failure(429, error(type="insufficient_quota"), retry_after="1")),
        ("openai", failure(429, error(code="project_spend_limit_exceeded"))),
        ("deepseek", failure(402, error())),
    ],
    "auth": [
        ("anthropic", failure(401, error())),
        ("openai", failure(403, error())),
        ("openrouter", Response([error(code=401)])),
        ("gemini", failure(400, [error("API key not valid. Please pass a valid API key.")])),
    ],
    "transient": [
        ("anthropic", failure(529, error(type="overloaded_error"))),
        ("anthropic", Response([{"type": "error"} | error(type="overloaded_error")])),
        ("anthropic", failure(400, error(), x_should_retry="true")),
        ("anthropic", Response([{"type": "content_block_delta", "index": 3, "delta": 1}])),
        ("openai", Response([{"type": "error", "code": "server_error", "message": "no"}])),
        ("openai", failed("rate_limit_exceeded")),
        ("openrouter", failure(402, error(), retry_after="1")),
        ("openrouter", Response([chunk(content="half"), chunk("error") | error(code=502)])),
        ("deepseek", Response([chunk("insufficient_system_resource", content="half")])),
        ("chat", failure(408, {})),
        ("chat", Response([b"<html>Bad gateway</html>"], 502)),
        ("chat", Response([chunk(content=5)])),
    ],
    "refused": [
        ("anthropic", failure(500, error(), x_should_retry="false")),
        ("openai", failed("misalignment_policy_violation")),
        ("deepseek", failure(422, error())),
    ],
}


@pytest.mark.parametrize(
    ("fault", "kind", "response"), [(f, *case) for f, cases in FAULTS.items() for case in cases]
)
def test_what_an_error_means(server, fault, kind, response):
    with pytest.raises(ModelError) as caught:
        ask(server, response, f"{kind}:m")
    assert caught.value.fault == fault


def test_the_forms_of_retry_after(server):
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    for headers, wait in [
        ({"retry_after": "2"}, 2),
        ({"retry_after": "2", "retry_after_ms": "1500"}, 1.5),
        ({"retry_after": date}, pytest.approx(1000, abs=100)),
        ({"retry_after": "soon"}, None),
    ]:
        with pytest.raises(ModelError) as caught:
            ask(server, failure(429, {}, **headers), "chat:m")
        assert caught.value.retry_after == wait


def test_retry_after_is_waited_out_and_the_body_is_the_same(strict, agent_at):
    strict.responses = [failure(429, error(), retry_after="0.1"), Say("ok")]
    agent = agent_at(strict)
    assert agent.run("go").answer == "ok"
    first, second = strict.requests
    assert first.raw == second.raw
    assert second.time - first.time >= 0.1
    assert [retry.wait for retry in stored(agent, events.RequestRetried)] == [0.1]


def test_only_transient_faults_are_retried_and_not_for_ever(server, agent_at):
    agent = agent_at(server, "chat:m", max_retries=2)
    for response, tries in [
        (failure(429, error(type="insufficient_quota")), 1),
        (failure(429, error(), retry_after="3600"), 1),
        (failure(401, error()), 1),
        (failure(500, error()), 3),
    ]:
        server.requests, server.responses = [], [response] * 5
        with pytest.raises(ModelError):
            agent.run("go")
        assert len(server.requests) == tries


def test_a_key_stays_with_its_own_kind(closing, agent_at, monkeypatch):
    first, second = closing(Messages()), closing(Responses())
    first.responses, second.responses = [Say("ok"), Say("ok")], [Say("ok")]
    monkeypatch.setenv("OPENAI_BASE_URL", second.url)
    monkeypatch.setenv("OPENAI_API_KEY", "secret-of-openai")
    agent = agent_at(first, api_key="secret-given", headers={"X-Team": "secret-header"})
    for spec in (first.spec, second.spec, first.spec):
        agent.set_model(spec)
        agent.run("go")
    sent = second.requests[0].headers
    assert [value for value in sent.values() if "secret" in value] == ["Bearer secret-of-openai"]
    assert first.requests[1].headers["x-api-key"] == "secret-given"
    assert first.requests[1].headers["x-team"] == "secret-header"
    assert "secret-" not in agent.journal_path.read_text()


@pytest.mark.parametrize("kind", ["openrouter", "deepseek", "gemini", "ollama", "vllm", "llamacpp"])
def test_a_preset_reads_no_other_presets_key(server, monkeypatch, kind):
    for owner in ("anthropic", "openai", "openrouter", "deepseek", "gemini"):
        monkeypatch.setenv(f"{owner.upper()}_API_KEY", owner)
    ask(server, says("ok"), f"{kind}:m")
    hosted = kind in ("openrouter", "deepseek", "gemini")
    assert server.requests[0].headers.get("authorization") == (f"Bearer {kind}" if hosted else None)


def test_a_redirect_does_not_carry_the_key_away(server, closing):
    other = closing(Chat())
    with pytest.raises(ModelError, match="307"):
        ask(server, failure(307, {}, location=other.url), "chat:m", api_key="secret-key")
    assert not other.requests


def test_a_services_own_address_needs_its_key_and_gets_the_new_version(
    closing, rehome, monkeypatch
):
    server = closing(Messages())
    server.responses = [Say("ok")]
    rehome("anthropic", server.url)
    with pytest.raises(ConfigError, match="set ANTHROPIC_API_KEY"):
        create_model("anthropic")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret-key\n")
    parts_of(create_model("anthropic"))
    sent = server.requests[0].headers
    assert (sent["anthropic-version"], sent["authorization"]) == ("2026-10-21", "Bearer secret-key")


@pytest.mark.slow
def test_requests_that_are_cancelled_at_any_moment_leave_no_connection_open(server):
    server.respond = lambda request: says("x")
    server.socket.listen(256)
    server.handle_error = lambda *_: None
    endpoint = Endpoint(server.url, {}, (), 5)

    async def ask_impatiently(chance):
        for _ in range(60):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(chance.uniform(0, 0.03)):
                    async for _ in endpoint.post("chat", b"{}"):
                        pass

    async def still_busy():
        await asyncio.gather(*(ask_impatiently(random.Random(seed)) for seed in range(8)))
        gc.collect()
        return [o for o in gc.get_objects() if type(o).__name__ == "AsyncPoolRequest"]

    assert asyncio.run(still_busy()) == []
