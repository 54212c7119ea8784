"""The strict servers themselves: they refuse bad requests, and the real SDKs read their streams."""

import json

import anthropic
import httpx
import openai
import pytest

from addenda.events import Place
from addenda.models import Message, Prompt
from tests.models.formats import Chat, Messages, Responses
from tests.models.helpers import PROMPT, SYSTEM, ask, model_at, parts_of
from tests.models.strict import Say

SAY = Say("é \u2028 one|, two", ("print('a\\n')", "{'漢': \"\\\\\"}"), "First this, then that.")
MARK = {"type": "text", "text": "x", "cache_control": {"type": "ephemeral"}}
POINT = {"type": "input_text", "text": "x", "prompt_cache_breakpoint": {"mode": "explicit"}}
CLIENT = httpx.Client(trust_env=False, headers={"anthropic-version": "2023-06-01"})


def second_request(server):
    reply, place = ask(server, SAY), Place(1, 1)
    said = Message("assistant", place, reply.text, reply.calls, opaque=reply.opaque)
    results = [Message("tool", place, "ok", call_id=call.id) for call in reply.calls]
    ask(server, Say("done"), prompt=Prompt(SYSTEM, (*PROMPT.messages, said, *results), None, 1))
    return server.requests[-1].body


def block(body, message, index):
    return body["messages"][message]["content"][index]


SPOILERS = {
    Messages: [
        ("unknown field temperature", lambda b: b.update(temperature=1)),
        ("unknown field colour", lambda b: block(b, 2, 0).update(colour=1)),
        ("unknown field cache_control", lambda b: block(b, 1, 0).update(cache_control={})),
        ("missing max_tokens", lambda b: b.pop("max_tokens")),
        ("wrong value", lambda b: b.update(output_config={"effort": "huge"})),
        ("at most 4", lambda b: b["messages"][2]["content"].append(MARK)),
        ("must precede", lambda b: block(b, 2, 1)["cache_control"].update(ttl="1h")),
        ("come first", lambda b: b["messages"][2]["content"].insert(0, block(b, 1, 2))),
        ("without its result", lambda b: b["messages"][2]["content"].pop()),
        ("without its call", lambda b: block(b, 2, 0).update(tool_use_id="x")),
        ("empty text", lambda b: block(b, 1, 2).update(text=" ")),
        ("malformed", lambda b: block(b, 1, -1).update(id="a.b")),
        ("unique", lambda b: block(b, 1, -1).update(id=block(b, 1, -2)["id"])),
        ("different conversation", lambda b: block(b, 1, 0).update(thinking="edited")),
        ("different conversation", lambda b: b["system"][1].update(text="edited")),
    ],
    Responses: [
        ("unknown field max_tokens", lambda b: b.update(max_tokens=1)),
        ("unknown field cache_control", lambda b: b["input"][1]["content"][0].update(MARK | POINT)),
        ("stateless", lambda b: b.pop("store")),
        ("at most 4", lambda b: b["input"][-1].update(output=[POINT])),
        ("without its result", lambda b: b["input"].pop()),
        ("without its reasoning", lambda b: b["input"].pop(2)),
        ("changed", lambda b: b["input"][3].pop("phase")),
        ("different conversation", lambda b: b["input"][2].update(encrypted_content="partial")),
    ],
    Chat: [
        ("unknown field session_id", lambda b: b.update(session_id="s")),
        ("unknown field x", lambda b: b["messages"][2]["tool_calls"][0]["function"].update(x=1)),
        ("come first", lambda b: b["messages"].insert(3, b["messages"][1])),
        ("without its result", lambda b: b["messages"].pop()),
        ("different conversation", lambda b: b["messages"][2].update(reasoning_content="edited")),
    ],
}


def test_bad_requests_are_refused(strict):
    good = json.dumps(second_request(strict))
    for rule, spoil in SPOILERS[type(strict)]:
        spoil(body := json.loads(good))
        answer = CLIENT.post(strict.url.removesuffix("/v1") + strict.path, json=body)
        assert answer.status_code == 400
        assert rule in answer.json()["error"]["message"]


def read_messages(url, body):
    client = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="k", max_retries=0)
    with client, client.messages.stream(**body) as stream:
        message = stream.get_final_message()
    of = {kind: [b for b in message.content if b.type == kind] for kind in ("text", "tool_use")}
    usage = message.usage
    cached = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    return (
        "".join(part.text for part in of["text"]),
        message.content[0].thinking,
        [(call.id, call.name, call.input) for call in of["tool_use"]],
        (usage.input_tokens + sum(cached), *cached, usage.output_tokens),
    )


def read_responses(url, body):
    client = openai.OpenAI(base_url=url, api_key="k", max_retries=0)
    with client, client.responses.stream(**body) as stream:
        response = stream.get_final_response()
    calls = [item for item in response.output if item.type == "function_call"]
    usage, cached = response.usage, response.usage.input_tokens_details
    return (
        response.output_text,
        response.output[0].summary[0].text,
        [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
        (usage.input_tokens, cached.cached_tokens, cached.cache_write_tokens, usage.output_tokens),
    )


def read_chat(url, body):
    client = openai.OpenAI(base_url=url, api_key="k", max_retries=0)
    with client, client.chat.completions.stream(**body) as stream:
        completion = stream.get_final_completion()
    message, usage = completion.choices[0].message, completion.usage
    cached = (
        usage.prompt_tokens_details.cached_tokens,
        usage.prompt_tokens_details.cache_write_tokens,
    )
    return (
        message.content,
        message.reasoning_content,
        [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls],
        (usage.prompt_tokens, *cached, usage.completion_tokens),
    )


def test_the_vendors_sdk_reads_a_stream_as_we_do(strict):
    strict.responses = [SAY] * 3
    parts_of(model_at(strict))  # so that both readers find the cache warm
    *fragments, reply = parts_of(model_at(strict))
    body = strict.requests[-1].body
    del body["stream"]
    read = {Messages: read_messages, Responses: read_responses, Chat: read_chat}[type(strict)]
    usage = reply.usage
    assert read(strict.url, body) == (
        reply.text,
        reply.reasoning,
        [(call.id, call.name, json.loads(call.arguments)) for call in reply.calls],
        (usage.input, usage.cache_read, usage.cache_write, usage.output),
    )
    assert usage.cache_read > 1000
    assert tuple(json.loads(call.arguments)["code"] for call in reply.calls) == SAY.cells
    code = "".join(call.arguments for call in reply.calls)
    for kind, whole in {"text": reply.text, "reasoning": SAY.thinking, "code": code}.items():
        assert "".join(part.text for part in fragments if part.kind == kind) == whole


@pytest.mark.parametrize(("added", "found"), [(19, True), (20, False)])
def test_the_messages_cache_looks_back_twenty_blocks(closing, added, found):
    server = closing(Messages())
    ask(server, Say("ok"))
    more = [Message("user", Place(1), "more")] * added
    reply = ask(server, Say("ok"), prompt=Prompt(SYSTEM, (*PROMPT.messages, *more)))
    assert (reply.usage.cache_read == server.counts[0][0]) is found
