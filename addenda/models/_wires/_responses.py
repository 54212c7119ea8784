"""The wire format of OpenAI's Responses API.

It is used without state: nothing is stored at the provider, and every item is sent back.
"""

import json
from collections.abc import Iterator
from typing import Any

from addenda._util.figures import count
from addenda.context._messages import Call, Message, Prompt, Reply, Usage
from addenda.models._presets import Options
from addenda.models._protocol import Fragment
from addenda.models._refusals import fault_in
from addenda.models._wires._wire import (
    PARAMETERS,
    Json,
    Layout,
    Wire,
    cache_key,
    laid_out,
    marked_messages,
    messages_of,
    stop_of,
    with_safe_ids,
)

_NAME = "responses/1"
_DELTAS: dict[str, Any] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "code",
}


def encode(model: str, options: Options, prompt: Prompt) -> Json:
    body: Json = {"model": model, "stream": True, "store": False}
    if options.max_tokens:
        body["max_output_tokens"] = options.max_tokens
    if options.thinking or options.encrypted_reasoning:
        body["include"] = ["reasoning.encrypted_content"]
    reasoning = {"effort": prompt.effort, "summary": "auto" if options.thinking else None}
    if any(reasoning.values()):
        body["reasoning"] = {key: value for key, value in reasoning.items() if value}
    if options.cache_key_field:
        body[options.cache_key_field] = cache_key(prompt)
    if options.cache_ttl and options.markers:
        body["prompt_cache_options"] = {"ttl": options.cache_ttl}
    elif options.cache_ttl == "12h":
        body["prompt_cache_retention"] = "24h"  # the longer of an earlier model's two choices
    if description := prompt.system.tool_description:
        tool = {
            "name": prompt.system.tool_name,
            "description": description,
            "parameters": PARAMETERS,
        }
        body["tools"] = [{"type": "function", **tool, "strict": True}]
        body |= {"tool_choice": "none"} if prompt.constraint.cells == "ruled out" else {}

    marker: Json = {"prompt_cache_breakpoint": {"mode": "explicit"}} if options.markers else {}

    def part(text: str, marked: bool) -> Json:
        return {"type": "input_text", "text": text} | (marker if marked else {})

    system, messages = prompt.system, messages_of(prompt)
    parts = [part(t, bool(system.block) and t is not system.instructions) for t in system.parts]
    # The service caches the new end by itself, which takes the last of the four markers allowed.
    marked = marked_messages(prompt) - {len(messages) - 1}
    items = [{"type": "message", "role": "developer", "content": parts}] if parts else []
    for index, message in enumerate(with_safe_ids(messages)):
        # "auto" would mean "original" on some models, which has no cap on its cost.
        images = (
            {"type": "input_image", "image_url": i.url, "detail": "high"} for i in message.images
        )
        *earlier, last = [part(message.text, marked=False), *images]
        content = [*earlier, last | marker if index in marked else last]
        if message.role == "assistant":
            items += _reply_items(message)
        elif message.call_id:
            call_id = message.call_id
            output = content if options.markers or message.images else message.text
            items.append({"type": "function_call_output", "call_id": call_id, "output": output})
        else:
            items.append({"type": "message", "role": "user", "content": content})
    return body | {"input": items}


def _reply_items(message: Message) -> Iterator[Json]:
    for item, content in laid_out(message, _NAME):
        if content is None:
            yield item
        elif isinstance(content, Call):
            call = {
                "call_id": content.id,
                "name": content.name,
                "arguments": content.arguments,
            }
            yield {"type": "function_call", **item, **call}
        elif "id" in item:
            yield item | {"content": [{"type": "output_text", "text": content, "annotations": []}]}
        else:
            yield {"type": "message", "role": "assistant", "content": content}


class Decoder:
    """Puts one reply together from the events of its stream."""

    def __init__(self) -> None:
        self.finished = self.whole = False
        self._items: list[Json] = []
        self._response: Json = {}

    @property
    def reason(self) -> str | None:
        """The response's status. On this wire the last event itself says why the reply ended."""
        return self._response.get("status") or "completed"

    def feed(self, event: Json) -> Iterator[Fragment]:
        kind = event.get("type")
        if kind in _DELTAS:
            yield Fragment(_DELTAS[kind], "" + event["delta"])
        elif kind == "response.output_item.done":  # the copy in `.added` may be partial
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._response, self.finished, self.whole = event["response"], True, True
            if kind == "response.failed" or self._response.get("error"):
                raise fault_in(
                    json.dumps({"error": self._response.get("error") or "failed"}), None, {}
                )
        elif event.get("object") == "response":  # not streamed after all
            self._response, self.finished, self.whole = event, True, True

    def reply(self) -> Reply:
        text, reasoning, refused, calls, layout = "", "", False, [], Layout()
        items = self._whole_items()
        # Nothing is stored, so reasoning that lacks its content would be refused as not found.
        # So would the items that follow it, if they went back with their ids.
        lost = [item for item in items if item["type"] == "reasoning" and not _has_content(item)]
        for item in items:
            fields = {k: v for k, v in item.items() if v is not None and not (lost and k == "id")}
            if item["type"] == "message":
                parts = fields.pop("content")
                refused |= any(part["type"] == "refusal" for part in parts)
                layout.text(
                    fields, piece := "".join(p.get("text") or p.get("refusal") or "" for p in parts)
                )
                text += piece
            elif item["type"] == "function_call":
                calls.append(
                    Call(*(str(fields.pop(key, "")) for key in ("call_id", "name", "arguments")))
                )
                layout.call(fields)
            else:
                reasoning += "\n".join(
                    p["text"] for p in item.get("summary") or item.get("content") or []
                )
                if item not in lost:
                    layout.keep({key: value for key, value in item.items() if value is not None})
        if (status := self._response.get("status")) == "incomplete":
            why = (self._response.get("incomplete_details") or {}).get("reason")
            status = why if why == "content_filter" else "length"
        stop = "refusal" if refused else stop_of(status)
        usage = self._response.get("usage")
        cached = (
            count(usage, "input_tokens_details", n) for n in ("cached_tokens", "cache_write_tokens")
        )
        counts = Usage(
            count(usage, "input_tokens"), next(cached), next(cached), count(usage, "output_tokens")
        )
        return Reply(text, tuple(calls), stop, counts, reasoning, layout.opaque(_NAME))

    def _whole_items(self) -> list[Json]:
        """The reply's items. Azure may give encrypted reasoning only in the final response."""
        final = self._response.get("output") or []
        sealed = {item.get("id"): item.get("encrypted_content") for item in final}
        return [
            item
            | {"encrypted_content": item.get("encrypted_content") or sealed.get(item.get("id"))}
            for item in self._items or final
        ]


def _has_content(reasoning: Json) -> bool:
    return bool(reasoning["encrypted_content"] or reasoning.get("content"))


WIRE = Wire(_NAME, "responses", encode, Decoder)
