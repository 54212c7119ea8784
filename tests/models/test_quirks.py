"""Servers that refuse a field, end a reply oddly, or word an overflow their own way."""

import json

import pytest

from addenda import events, lab
from addenda.errors import ModelError
from tests.models.helpers import ask, stored
from tests.servers import END, Response, calls, chunk, failure, says
from tests.support import asks_for_gist


def refusal(message, status=400, **fields):
    return failure(status, {"error": {"message": message, **fields}})


def fault_of(server, response, spec="chat:m"):
    with pytest.raises(ModelError) as caught:
        ask(server, response, spec)
    return caught.value


# As pi's and LiteLLM's sources, and users' reports, quote them.
OVERFLOWS = {
    "Anthropic": "prompt is too long: 213462 tokens > 200000 maximum",
    "Anthropic, with the reply": "input length and `max_tokens` exceed context limit: 9 + 8 > 16",
    "Bedrock": "Input is too long for requested model.",
    "Cerebras": "Current length is 9000 while limit is 8192",
    "Copilot": "prompt token count of 140000 exceeds the limit of 128000",
    "DashScope": "Range of input length should be [1, 30720]",
    "Gemini": "The input token count (1196265) exceeds the maximum number of tokens allowed (9)",
    "Groq": "Please reduce the length of the messages or completion.",
    "Kimi": "Your request exceeded model token limit: 262144 (requested: 291351)",
    "llama.cpp": "the request exceeds the available context size, try increasing it",
    "LM Studio": "tokens to keep from the initial prompt is greater than the context length",
    "MiniMax": "invalid params, context window exceeds limit",
    "Mistral": "Prompt contains 9000 tokens, too large for model with 8192 maximum context length",
    "Ollama": "the input length exceeds the context length",
    "OpenAI": "Your input exceeds the context window of this model",
    "OpenAI's input limit": "Input tokens exceed the configured limit of 272000 tokens.",
    "OpenRouter": "This endpoint's maximum context length is 8192 tokens. You requested 9000",
    "SGLang": "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
    "TGI": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
    "xAI": "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
}
LOOK_ALIKES = [
    (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 31538."),
    (400, "ThrottlingException: Too many tokens, please wait before trying again."),
    (400, "max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens"),
    (400, "max_tokens is too large: 9000. This model supports at most 4096 completion tokens"),
    (400, "Invalid 'user': string too long. Expected a string with maximum length 64"),
    (400, "image exceeds 5 MB maximum: 7340032 bytes > 5242880 bytes"),
    (400, "Budget has been exceeded! Current cost: 11, Max budget: 10 for this model"),
    (500, "context deadline exceeded"),
    (500, "context canceled"),
    (402, "This request requires more credits, or fewer max_tokens."),
]


@pytest.mark.parametrize("whose", OVERFLOWS)
def test_an_overflow_is_known_by_its_meaning(server, whose):
    assert fault_of(server, refusal(OVERFLOWS[whose])).fault == "overflow"


@pytest.mark.parametrize(("status", "words"), LOOK_ALIKES)
def test_a_look_alike_is_no_overflow(server, status, words):
    assert fault_of(server, refusal(words, status)).fault != "overflow"


ENDINGS = {
    "done": ["stop", "eos", "eos_token", "end_turn", "STOP", "COMPLETE"],
    "length": ["length", "model_length", "MAX_TOKENS"],
    "refusal": ["content_filter", "sensitive", "guardrail_intervened", "RECITATION"],
    "invalid": ["function_call_filter: MALFORMED_FUNCTION_CALL"],
    "transient": ["network_error", "error", "abort", "insufficient_system_resource", "new word"],
    "overflow": ["model_context_window_exceeded"],
}


@pytest.mark.parametrize(("meant", "word"), [(m, w) for m, ws in ENDINGS.items() for w in ws])
def test_only_a_good_ending_makes_an_answer(server, meant, word):
    response = Response([chunk(content="half"), chunk(word), END])
    is_fault = meant in ("transient", "overflow")
    found = fault_of(server, response).fault if is_fault else ask(server, response, "chat:m").stop
    assert found == meant


@pytest.mark.parametrize(
    "last",
    [
        {"error_type": "server_error", "error_message": "the worker died"},
        {"choices": [{"delta": {}, "error": {"message": "the worker died"}}]},
        chunk("stop") | {"x_groq": {"error": "the worker died"}},
    ],
)
def test_an_error_after_half_a_reply(server, last):
    error = fault_of(server, Response([chunk(content="half"), last, END]))
    assert (error.fault, "the worker died" in str(error)) == ("transient", True)


def test_the_other_wires_take_no_unknown_ending(server):
    whole = {"type": "message", "content": [], "stop_reason": "network_error"}
    assert fault_of(server, Response([whole]), "anthropic:m").fault == "transient"
    cancelled = {"object": "response", "status": "cancelled", "output": []}
    assert fault_of(server, Response([cancelled]), "openai:m").fault == "transient"
    failed = {"type": "response.failed", "response": {"error": {"code": "bio_policy"}}}
    assert fault_of(server, Response([failed]), "openai:m").fault == "refused"


def test_what_a_body_adds_to_its_status(server):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37.5s"}]
    assert fault_of(server, refusal("slow down", 429, details=details)).retry_after == 37.5
    raw = json.dumps({"error": {"message": "prompt is too long: 9 > 8"}})
    error = fault_of(server, refusal("Provider returned error", metadata={"raw": raw}))
    assert (error.fault, str(error).endswith("too long: 9 > 8")) == ("overflow", True)


def test_a_call_that_the_server_could_not_read_is_a_rejected_reply(server, agent_at):
    server.responses = [refusal("Failed to call a function.", code="tool_use_failed"), says("ok")]
    agent = agent_at(server, "groq:m")
    assert agent.run("go").answer == "ok"
    assert len(stored(agent, events.ReplyRejected)) == 1


RESPONSE = Response(
    [
        {
            "object": "response",
            "status": "completed",
            "output": [{"type": "message", "content": [{"type": "output_text", "text": "ok"}]}],
        }
    ]
)
MESSAGE = Response(
    [{"type": "message", "content": [{"type": "text", "text": "ok"}], "stop_reason": "end_turn"}]
)
EXTRA = {"detail": [{"loc": ["body", "stream_options"], "msg": "Extra inputs are not permitted"}]}


@pytest.mark.parametrize(
    ("spec", "field", "refused", "accepted"),
    [
        ("chat:m", "stream_options", failure(422, EXTRA), says("ok")),
        ("chat:m", '"max_tokens"', refusal("Use 'max_completion_tokens' instead."), says("ok")),
        ("openai:gpt-5", '"summary"', refusal("Verify.", param="reasoning.summary"), RESPONSE),
        ("anthropic:m", "eager_input", refusal("tools.0.eager_input_streaming: no"), MESSAGE),
        ("litellm:claude", "cache_control", refusal("cache_control is unknown"), says("ok")),
    ],
)
def test_a_refused_field_is_left_out_for_good(server, agent_at, spec, field, refused, accepted):
    server.respond = lambda request: refused if field.encode() in request.raw else accepted
    options = {"session_id": "s", "max_steps": 1, "max_output_tokens": 50}
    with agent_at(server, spec, **options) as agent:
        assert [agent.run("go").answer for _ in range(2)] == ["ok", "ok"]
    with agent_at(server, spec, **options) as agent:
        assert agent.run("go").answer == "ok"
    assert [field.encode() in request.raw for request in server.requests] == [True] + [False] * 3
    assert lab.load("s").request("t1/i1") == server.requests[1].raw
    assert lab.verify(lab.load("s")).ok


def test_a_field_is_kept_if_leaving_it_out_did_not_help(server, agent_at):
    server.responses = [refusal("stream_options, or whatever")] * 2 + [says("ok")]
    agent = agent_at(server, "chat:m")
    with pytest.raises(ModelError, match="whatever"):
        agent.run("go")
    agent.run("go")
    assert ["stream_options" in r.body for r in server.requests] == [True, False, True]


@pytest.mark.parametrize("spec", ["mistral:m", "vllm:m", "openrouter:m"])
def test_a_template_that_wants_a_reply_after_a_result(server, agent_at, spec):
    replies = [calls("finish('one')"), says("two")]

    def mistral(request):
        messages = request.body["messages"]
        if "tool user" in " ".join(message["role"] for message in messages):
            return refusal("Unexpected role 'user' after role 'tool'")
        if any(len(message.get("tool_call_id", "123456789")) != 9 for message in messages):
            return refusal("Tool call id was call_a but must be a-z, A-Z, 0-9, with a length of 9.")
        return replies.pop(0)

    server.respond = mistral
    for answer in ("one", "two"):
        with agent_at(server, spec, session_id="s") as agent:
            assert agent.run("go").answer == answer
    assert lab.verify(lab.load("s")).ok


@pytest.mark.parametrize("calls_without_tools", [False, True])
def test_a_call_in_place_of_a_gist(server, agent_at, calls_without_tools):
    def respond(request):
        if not asks_for_gist(request.body["messages"][-1]["content"]):
            return says("fine " * 300)
        return calls("1") if calls_without_tools or "tools" in request.body else says("THE GIST")

    server.respond = respond
    agent = agent_at(server, "chat:m", actions="native")
    agent.run("one")
    agent.run("two")
    agent.command("/fold")
    agent.run("three")
    gist = b"None was written" if calls_without_tools else b"THE GIST"
    assert gist in server.requests[-1].raw
    assert lab.verify(lab.load(agent.session_id)).ok


def test_a_bare_400_for_the_largest_prompt_so_far_is_an_overflow(server, agent_at):
    server.respond = lambda request: failure(400, {}) if len(request.raw) > 30_000 else says("ok")
    agent = agent_at(server, "chat:m")
    assert {agent.run("word " * 1000).stop_reason for _ in range(8)} == {"answered"}
    assert stored(agent, events.Folded)


def test_a_wrong_guess_gives_the_refusal_and_leaves_the_window(server, agent_at):
    server.responses = [says("ok"), *[refusal("Try later.")] * 9]
    agent = agent_at(server, "chat:m", context_limit=50_000)
    agent.run("word " * 3000)
    with pytest.raises(ModelError, match="Try later"):
        agent.run("word " * 100)
    assert stored(agent, events.Routed)[-1].route.context_limit == 50_000
    assert not stored(agent, events.Folded)


def test_ollamas_window_is_learnt_once_the_model_is_loaded(server, agent_at):
    def respond(_):
        server.pages["/api/ps"] = {"models": [{"name": "m:latest", "context_length": 4096}]}
        return says("ok")

    server.respond = respond
    agent = agent_at(server, "ollama:m")
    agent.run("go")
    assert [e.route.context_limit for e in stored(agent, events.Routed)] == [None, 4096]


@pytest.mark.parametrize(
    ("spec", "limit"),
    [("openai:gpt-5", 272_000), ("openai:gpt-5.2", 272_000), ("gemini:gemini-2.5-pro", 1_048_576)],
)
def test_the_limit_is_the_inputs(server, agent_at, spec, limit):
    server.responses = [RESPONSE if "openai" in spec else says("ok")]
    agent = agent_at(server, spec)
    agent.run("go")
    assert agent.session["utilization"]["limit"] == limit


@pytest.mark.parametrize(
    ("spec", "asked", "marked"),
    [
        ("openrouter:~anthropic/claude-sonnet-latest", None, True),
        ("chat:house-model", None, False),
        ("chat:house-model", True, True),
        ("litellm:claude", False, False),
    ],
)
def test_who_gets_cache_markers(server, spec, asked, marked):
    ask(server, says("ok"), spec, cache_markers=asked)
    assert (b"cache_control" in server.requests[0].raw) == marked
