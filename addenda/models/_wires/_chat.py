"""OpenAI's Chat Completions, and the many servers that speak it."""

import contextlib
import hashlib
import json
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any

from attrs import Factory, define, evolve

from addenda.context._messages import TOOL_NAME, Call, Message, Prompt, Reply, Route, Usage
from addenda.errors import ConfigError, ModelError
from addenda.models._protocol import Fragment, ModelSettings
from addenda.models._wires._http import Endpoint

WIRE = "chat/1"
PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string"}},
    "required": ["code"],
    "additionalProperties": False,
}


class ChatModel:
    def __init__(self, name: str, endpoint: Endpoint, max_output_tokens: int | None) -> None:
        self._endpoint = endpoint
        options = json.dumps({"max_tokens": max_output_tokens} if max_output_tokens else {})
        self._route = Route("chat", name, wire=WIRE, wire_options=options)

    async def describe(self) -> Route:
        match await self._endpoint.get("/props"):  # llama.cpp
            case {"default_generation_settings": {"n_ctx": int(limit)}} as props if limit > 0:
                native = (props.get("chat_template_caps") or {}).get("supports_tools", True)
                actions: Any = "native" if native else "fenced"
                return evolve(self._route, context_limit=limit, actions=actions)
        return self._route

    async def stream(self, prompt: Prompt) -> AsyncIterator[Fragment | Reply]:
        body, decoder = encode(self._route, prompt), Decoder()
        async with contextlib.aclosing(self._endpoint.post("chat/completions", body)) as chunks:
            async for chunk in chunks:
                try:
                    fragments = list(decoder.feed(chunk))
                except (TypeError, AttributeError, LookupError):
                    name = self._endpoint.name
                    raise ModelError(f"{name} sent a malformed chunk", "transient") from None
                for fragment in fragments:
                    yield fragment
                if chunk.get("type") == "done":
                    break
        yield decoder.reply(hashlib.sha256(body).hexdigest())


def create(name: str, settings: ModelSettings) -> ChatModel:
    base_url = settings.base_url or os.environ.get("OPENAI_BASE_URL")
    if not base_url:
        raise ConfigError(
            "a chat: model needs its server, as in --base-url http://localhost:8080/v1"
        )
    key = settings.api_key or os.environ.get("ADDENDA_API_KEY") or os.environ.get("OPENAI_API_KEY")
    key = key and key.strip()
    headers = {"authorization": f"Bearer {key}"} if key else {}
    endpoint = Endpoint(base_url, headers, key, settings.idle_timeout)
    return ChatModel(name, endpoint, settings.max_output_tokens)


def encode(route: Route, prompt: Prompt) -> bytes:
    body: dict[str, Any] = {"model": route.model, "stream": True}
    body |= {"stream_options": {"include_usage": True}, **json.loads(route.wire_options)}
    if description := prompt.system.tool_description:
        function = {"name": TOOL_NAME, "description": description, "parameters": PARAMETERS}
        body["tools"] = [{"type": "function", "function": function}]
    messages = [{"role": "system", "content": text}] if (text := prompt.system.text) else []
    body["messages"] = messages + [_message(message) for message in prompt.messages]
    return json.dumps(body, ensure_ascii=False).encode("utf-8", "backslashreplace")


def _message(message: Message) -> dict[str, Any]:
    encoded: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.call_id:
        encoded["tool_call_id"] = message.call_id
    if message.calls:
        encoded["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.calls
        ]
    return encoded


@define
class _PartialCall:
    index: object
    id: str = ""
    name: str = ""
    arguments: list[str] = Factory(list)


class Decoder:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_PartialCall] = []
        self._finish: str | None = None
        self._usage = Usage()

    def feed(self, chunk: dict[str, Any]) -> Iterator[Fragment]:
        if chunk.get("type") == "done":
            self._finish = self._finish or "stop"
        if usage := chunk.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            counts = usage.get("prompt_tokens"), cached, None, usage.get("completion_tokens")
            self._usage = Usage(*(n if type(n) is int else None for n in counts))
        for choice in (chunk.get("choices") or [])[:1]:
            self._finish = choice.get("finish_reason") or self._finish
            delta = choice.get("delta") or choice.get("message") or {}
            if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
                self._reasoning.append("" + reasoning)
                yield Fragment("reasoning", reasoning)
            if text := delta.get("content"):
                self._text.append("" + text)
                yield Fragment("text", text)
            for piece in delta.get("tool_calls") or []:
                yield self._add_to_call(piece)

    def reply(self, body_hash: str) -> Reply:
        if self._finish is None:
            raise ModelError("the reply's stream ended before the reply did", "transient")
        if self._finish in ("error", "abort", "aborted", "insufficient_system_resource"):
            raise ModelError(f"the server gave up on its reply ({self._finish})", "transient")
        calls = tuple(Call(c.id, c.name, "".join(c.arguments)) for c in self._calls)
        stop: Any = {"length": "length", "content_filter": "refusal", "tool_calls": "calls"}.get(
            self._finish, "done"
        )
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        return Reply(text, calls, stop, self._usage, reasoning, body_hash=body_hash)

    def _add_to_call(self, piece: dict[str, Any]) -> Fragment:
        index, function = piece.get("index"), piece.get("function") or {}
        call = next((c for c in reversed(self._calls) if c.index == index), None)
        if call is None or (piece.get("id") and call.id and piece["id"] != call.id):
            self._calls.append(call := _PartialCall(index))
        call.id = call.id or str(piece.get("id") or "")
        call.name = call.name or "" + (function.get("name") or "")
        call.arguments.append("" + (function.get("arguments") or ""))
        return Fragment("code", call.arguments[-1])
