"""The quirks of the servers that speak Chat Completions, and of the two vendors' own."""

import asyncio
import json

import pytest
from attrs import evolve

from addenda import Agent
from addenda.errors import ConfigError, ModelError
from addenda.events import Place
from addenda.models import Call, Message, Prompt
from tests.models.formats import Chat, Messages, Responses
from tests.models.helpers import PROMPT, SYSTEM, ask, model_at
from tests.models.strict import Say
from tests.servers import END, Response, call_piece, chunk, failure, says

A, B = '{"code": "a = {}"}', '{"code": "b"}'


@pytest.fixture
def chat(closing):
    def make(*extensions):
        server = closing(Chat())
        server.extensions = extensions
        return server

    return make


def piece(arguments=None, name=None, **fields):
    function = {"arguments": arguments, "name": name}
    return chunk(tool_calls=[{"function": function, **fields}])


def after(reply, **options):
    said = Message("assistant", Place(1, 1), reply.text, reply.calls, opaque=reply.opaque)
    results = [Message("tool", Place(1, 1), "ok", call_id=call.id) for call in reply.calls]
    return Prompt(SYSTEM, (*PROMPT.messages, said, *results), cached_messages=1, **options)


def echoed(server, spec, parts):
    """The assistant message that goes back after a reply made of `parts`."""
    reply = ask(server, Response([*parts, chunk("stop"), END]), spec)
    ask(server, says("ok"), spec, after(reply))
    return reply, server.requests[-1].body["messages"][2]


def route_of(server, spec=None, **settings):
    return asyncio.run(model_at(server, spec, **settings).describe())


P = "python"
FRAGMENTED = {
    "by character": [
        made
        for i, text in enumerate((A, B))
        for made in (piece("", P, index=i, id=f"c{i}"), *(piece(c, index=i) for c in text))
    ],
    "interleaved": [
        *(piece(A[:4], P, index=0, id="a"), piece(B[:4], P, index=1, id="b")),
        *(piece(A[4:], index=0), piece(B[4:], index=1)),
    ],
    "interleaved by id alone": [
        *(piece(A[:4], P, id="a"), piece(B[:4], P, id="b")),
        *(piece(A[4:], id="a"), piece(B[4:], id="b")),
    ],
    "both in one chunk": [
        chunk(tool_calls=[{"function": {"name": P, "arguments": text}} for text in (A, B)])
    ],
    "no index": [piece(A[:4], P, id="a"), piece(A[4:]), piece(B, P, id="b")],
    "no id": [piece(A, P, index=0), piece(B[:4], P, index=1), piece(B[4:], index=1)],
    "always index 0": [
        piece(A, P, index=0, id="a"),
        piece("", P, index=0, id="b"),
        piece(B, index=0),
    ],
    "index 0, no id, name first": [
        piece(None, P, index=0),
        piece(A, index=0),
        piece(None, P, index=0),
        piece(B[:4], index=0),
        piece(B[4:], index=0),
    ],
    "from index 1": [piece(A, P, index=1, id="a"), piece(B, P, index=2, id="b")],
    "one id, two indexes": [piece(A, P, index=0, id="a"), piece(B, P, index=1, id="a")],
    "one id, no index": [piece(A, P, id="a"), piece(B, P, id="a")],
    "a new index for each piece": [
        piece(A[:4], P, index=0, id="a"),
        piece(A[4:], index=1),
        piece(B, P, index=2, id="b"),
    ],
    "a new index, the same id": [
        piece(A[:4], P, index=0, id="a"),
        piece(A[4:], index=1, id="a"),
        piece(B, P, index=2, id="b"),
    ],
    "a new id for each piece": [
        piece(A[:4], P, index=0, id="a"),
        piece(A[4:], index=0, id="x"),
        piece(B, P, index=1, id="b"),
    ],
    "name and id repeated": [
        piece(A[:4], P, index=0, id="a"),
        piece(A[4:], P, index=0, id="a"),
        piece("", P, index=0, id="a"),
        piece(B, P, index=1, id="b"),
    ],
    "blank name and id": [
        piece(A[:4], P, index=0, id="a"),
        piece(A[4:], "", index=0, id=""),
        piece(B, P, index=1, id="b"),
    ],
    "name in parts": [
        piece(None, "py", index=0, id="a"),
        piece(A, "thon", index=0),
        piece(B, P, index=1, id="b"),
    ],
    "name and id last": [
        piece(A, index=0),
        piece(None, P, index=0, id="a"),
        piece(B, P, index=1, id="b"),
    ],
    "cumulative": [
        *(piece(A[:n], P, index=0, id="a") for n in range(len(A) + 1)),
        piece(B, P, index=1, id="b"),
    ],
    "restated at the end": [
        piece(A[:4], P, index=0, id="a"),
        piece(A[4:], index=0),
        piece(B, P, index=1, id="b"),
        piece(A, P, index=0, id="a"),
    ],
    "an empty object first": [
        piece("{}", P, index=0, id="a"),
        piece(A[:4], index=0),
        piece(A[4:], index=0),
        piece(B, P, index=1, id="b"),
    ],
    "objects for text": [piece(json.loads(text), P, index=i) for i, text in enumerate((A, B))],
    "no function at first": [
        chunk(tool_calls=[{"index": 0, "id": "a"}]),
        piece(A, P, index=0),
        piece(B, P, index=1, id="b"),
    ],
}


@pytest.mark.parametrize("shape", FRAGMENTED)
def test_two_calls_however_they_are_streamed(server, shape):
    reply = ask(server, Response([*FRAGMENTED[shape], chunk("stop")]), "chat:m")
    assert [(call.name, call.arguments) for call in reply.calls] == [(P, A), (P, B)]


def test_a_server_that_ignores_the_request_to_stream(server):
    call = {"id": "a", "type": "function", "function": {"name": P, "arguments": A}}
    choice = {"message": {"content": None, "tool_calls": [call]}, "finish_reason": "tool_calls"}
    assert ask(server, failure(200, {"choices": [choice]}), "chat:m").calls == (Call("a", P, A),)


def test_openrouter_joins_reasoning_and_marks_claude(chat):
    server = chat("session_id", "reasoning", "reasoning_details", "cache_control")
    text = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
    sealed = {"type": "reasoning.encrypted", "index": 1, "data": "xyz"}
    details = [text | {"text": "one "}, text | {"text": "two"}, text | {"signature": "sig"}, sealed]
    parts = [chunk(reasoning=d.get("text"), reasoning_details=[d]) for d in details]
    parts += [b": OPENROUTER PROCESSING\n\n", call_piece(A, 0, "a", P)]
    reply, message = echoed(server, "openrouter:anthropic/claude-sonnet-5.5", parts)
    assert reply.reasoning == "one two"
    assert message["reasoning_details"] == [text | {"text": "one two", "signature": "sig"}, sealed]
    first, second = server.requests
    assert first.body["session_id"] == second.body["session_id"]
    assert second.raw.count(b"cache_control") == 4
    ask(server, says("ok"), "openrouter:qwen/qwen3", evolve(PROMPT, effort="low"))
    assert b"cache_control" not in server.requests[-1].raw
    assert server.requests[-1].body["reasoning"] == {"effort": "low"}


def test_deepseek_gets_reasoning_with_every_assistant_message(chat):
    server, call = chat("reasoning_content"), call_piece(A, 0, "a", P)
    assert echoed(server, "deepseek:deepseek-flash", [call])[1]["reasoning_content"] == ""
    reply = ask(server, Say("", ("1",), "Hm."), "deepseek:deepseek-flash")
    ask(server, says("ok"), "deepseek:deepseek-flash", after(reply))
    assert server.requests[-1].body["messages"][2]["reasoning_content"] == "Hm."


@pytest.mark.parametrize("signature", ["sig", None])
def test_gemini_gets_its_signature_or_the_placeholder(chat, signature):
    server = chat("extra_content")
    extra = {"extra_content": {"google": {"thought_signature": signature}}} if signature else {}
    _, message = echoed(server, "gemini:g", [piece(A, P, id="a", **extra), piece(B, P, id="b")])
    sent = {"google": {"thought_signature": signature or "skip_thought_signature_validator"}}
    assert [call.get("extra_content") for call in message["tool_calls"]] == [sent, None]
    assert not {"prompt_cache_key", "user"} & server.requests[0].body.keys()


@pytest.mark.parametrize(
    ("kind", "field"),
    [("vllm", "reasoning"), ("ollama", "reasoning"), ("llamacpp", "reasoning_content")],
)
def test_local_servers_get_reasoning_back_in_its_own_field(server, kind, field):
    reply, message = echoed(server, f"{kind}:m", [chunk(**{field: "Hm."}), piece(A, P, id="a")])
    assert message.keys() == {"role", "content", "tool_calls", field}
    assert message[field] == reply.reasoning == "Hm."


def test_roles_take_turns_for_chat_templates(server):
    ask(server, says("ok"), "llamacpp:m", evolve(PROMPT, messages=PROMPT.messages * 2))
    roles = [message["role"] for message in server.requests[0].body["messages"]]
    assert roles == ["system", "user", "assistant", "user"]


@pytest.mark.parametrize(
    ("kind", "pages", "actions"),
    [
        (
            "vllm",
            {"/v1/models": {"data": [{"id": "x"}, {"id": "m", "max_model_len": 4321}]}},
            "native",
        ),
        ("deepseek", {"/v1/models": {"data": [{"id": "m", "context_window": 4321}]}}, "native"),
        ("llamacpp", {"/props": {"default_generation_settings": {"n_ctx": 4321}}}, "native"),
        ("anthropic", {"/v1/models/m": {"max_input_tokens": 4321}}, "native"),
        (
            "openrouter",
            {
                "/v1/models": {
                    "data": [{"id": "m", "context_length": 4321, "supported_parameters": []}]
                }
            },
            "fenced",
        ),
        (
            "ollama",
            {
                "/api/show": {"capabilities": ["completion"]},
                "/api/ps": {"models": [{"name": "m:latest", "context_length": 4321}]},
            },
            "fenced",
        ),
    ],
)
def test_the_window_and_the_action_mode_come_from_the_server(server, kind, pages, actions):
    server.pages = pages
    route = route_of(server, f"{kind}:m")
    assert (route.context_limit, route.actions) == (4321, actions)


@pytest.mark.parametrize(
    ("parameters", "sent"),
    [
        ('stop      "temperature 2"\ntemperature                    0\nnum_thread  2', (0, 0.9)),
        ("top_p                          0.95\ntemperature                    0.6", (0.6, 0.95)),
        (None, (0.8, 0.9)),
    ],
)
def test_ollama_is_sent_the_sampling_that_the_models_file_states(server, parameters, sent):
    server.pages = {"/api/show": {"parameters": parameters}}
    server.responses = [says("ok")]
    with Agent("ollama:m", base_url=server.url, workspace=None) as agent:
        agent.run("hello")
    body = server.requests[0].body
    assert (body["temperature"], body["top_p"]) == sent


@pytest.mark.parametrize("status", [429, 529])
def test_a_busy_server_is_not_taken_for_one_without_thinking(server, status):
    server.pages["/v1/models/m"] = failure(status, {"error": {"type": "overloaded_error"}})
    with pytest.raises(ModelError) as caught:
        route_of(server, "anthropic:m")
    assert caught.value.fault == "transient"


def test_anthropic_asks_for_visible_thinking_and_the_longer_lifetime(closing):
    server = closing(Messages())
    ask(server, Say("ok"), cache_ttl="1h")
    assert server.requests[0].body["thinking"] == {"type": "adaptive", "display": "summarized"}
    assert server.requests[0].raw.count(b'"ttl": "1h"') == 3
    with pytest.raises(ConfigError, match="5m or 1h"):
        model_at(server, cache_ttl="12h")


def test_openai_models_before_markers_get_a_stable_key(closing):
    server = closing(Responses())
    reply = ask(server, Say("", ("1",), "Hm."), "openai:gpt-5.5", cache_ttl="12h")
    ask(server, Say("ok"), "openai:gpt-5.5", after(reply), cache_ttl="12h")
    ask(server, Say("ok"), cache_ttl="12h")
    first, second, newer = (request.body for request in server.requests)
    assert first["prompt_cache_key"] == second["prompt_cache_key"]
    assert first["prompt_cache_retention"] == "24h"
    assert newer["prompt_cache_options"] == {"ttl": "12h"}


def test_an_o_series_model_is_not_sent_the_deprecated_cap(chat):
    ask(server := chat(), says("ok"), "chat:o3", max_output_tokens=9)
    assert server.requests[0].body["max_completion_tokens"] == 9
    assert "max_tokens" not in server.requests[0].body


@pytest.mark.parametrize(
    ("reason", "stop"), [("refusal", "refusal"), ("schema_enforcement_failed", "invalid")]
)
def test_messages_stop_reasons(server, reason, stop):
    parts = [{"type": "message_delta", "delta": {"stop_reason": reason}}, {"type": "message_stop"}]
    assert ask(server, Response(parts), "anthropic:m").stop == stop
