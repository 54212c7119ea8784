"""The wire format of Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from addenda._util.figures import count
from addenda.context._data._images import Image, in_base64
from addenda.context._messages import Call, Message, Prompt, Reply, Usage
from addenda.models._presets import Options
from addenda.models._protocol import Fragment
from addenda.models._wires._wire import (
    PARAMETERS,
    Json,
    Layout,
    Wire,
    laid_out,
    marked_messages,
    messages_of,
    stop_of,
    with_safe_ids,
)

_NAME = "messages/1"
_HELD = ("type", "text", "id", "name", "input")  # a block's fields that the `Message` holds
_DELTAS: dict[str, tuple[str, Any]] = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "reasoning"),
    "input_json_delta": ("partial_json", "code"),
}


def cache_control(options: Options) -> Json:
    return {
        "cache_control": {"type": "ephemeral"}
        | ({"ttl": ttl} if (ttl := options.cache_ttl) else {})
    }


def system_blocks(prompt: Prompt, marker: Json) -> list[Json]:
    """The system prompt as text blocks, with cache markers.

    One marker follows the anchor, which all sessions share, and one follows the session's block.
    """
    system = prompt.system
    parts = ((system.anchor, True), (system.instructions, False), (system.block, True))
    return [
        {"type": "text", "text": text} | (marker if marked and system.block else {})
        for text, marked in parts
        if text
    ]


def encode(model: str, options: Options, prompt: Prompt) -> Json:
    body: Json = {"model": model, "max_tokens": options.max_tokens, "stream": True}
    if options.thinking:
        body["thinking"] = {"type": "adaptive", "display": "summarized"}
    if prompt.effort:
        body["output_config"] = {"effort": prompt.effort}
    if description := prompt.system.tool_description:
        tool = {
            "name": prompt.system.tool_name,
            "description": description,
            "input_schema": PARAMETERS,
        }
        body["tools"] = [tool | {"eager_input_streaming": True} if options.eager_input else tool]
        if prompt.constraint.cells == "ruled out":
            body["tool_choice"] = {"type": "none"}
    if system := system_blocks(prompt, cache_control(options)):
        body["system"] = system
    # The messages are cached under the `tool_choice`, so no later request could read these.
    marked = set() if "tool_choice" in body else marked_messages(prompt)
    messages, role_before = [], None
    for index, message in enumerate(with_safe_ids(messages_of(prompt))):
        if message.role == "assistant":
            messages.append({"role": "assistant", "content": list(_reply_blocks(message))})
        else:
            if not message.role == role_before == "tool":  # a step's results go in one message
                blocks: list[Json] = []
                messages.append({"role": "user", "content": blocks})
            *earlier, last = _host_blocks(message, options)
            blocks += [*earlier, last | (cache_control(options) if index in marked else {})]
        role_before = message.role
    return body | {"messages": messages}


def _host_blocks(message: Message, options: Options) -> list[Json]:
    blocks = [{"type": "text", "text": message.text}, *map(_image_block, message.images)]
    if not message.call_id:
        return blocks
    result: Json = {
        "type": "tool_result",
        "tool_use_id": message.call_id,
        "content": blocks if message.images else message.text,
    }
    is_flagged = message.is_error and not (message.images and options.text_only_errors)
    return [result | {"is_error": True} if is_flagged else result]


def _image_block(image: Image) -> Json:
    source = {"type": "base64", "media_type": image.media_type, "data": in_base64(image)}
    return {"type": "image", "source": source}


def _reply_blocks(message: Message) -> Iterator[Json]:
    for item, content in laid_out(message, _NAME):
        if content is None:
            yield item
        elif isinstance(content, Call):
            call = {
                "id": content.id,
                "name": content.name,
                "input": json.loads(content.arguments),
            }
            yield {"type": "tool_use", **call, **item}
        elif content.strip():  # a blank text block is refused
            yield {"type": "text", "text": content, **item}


class Decoder:
    """Puts one reply together from the events of its stream."""

    def __init__(self) -> None:
        self.finished = self.whole = False
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, list[str]] = {}
        self._usage: Json = {}
        self.reason: str | None = None

    def feed(self, event: Json) -> Iterator[Fragment]:
        match event:
            case {"type": "message_start", "message": {"usage": dict(usage)}}:
                self._usage = usage
            case {"type": "content_block_start", "index": index, "content_block": dict(block)}:
                self._blocks[index], self._pieces[index] = block, []
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                yield from self._add(index, delta)
            case {"type": "message_delta"}:
                self.reason = event["delta"].get("stop_reason") or self.reason
                self._usage |= {
                    k: n for k, n in (event.get("usage") or {}).items() if n is not None
                }
            case {"type": "message_stop"}:
                self.finished = self.whole = True
            case {"type": "message", "content": list(blocks)}:  # not streamed after all
                self._blocks, self._pieces = dict(enumerate(blocks)), {}
                self.reason, self._usage = event["stop_reason"], event.get("usage") or {}
                self.finished = self.whole = True

    def reply(self) -> Reply:
        stop = stop_of(self.reason)
        text, reasoning, calls, layout = "", "", [], Layout()
        for index, block in self._blocks.items():
            streamed = "".join(self._pieces.get(index, ()))
            extras = {k: v for k, v in block.items() if v is not None and k not in _HELD}
            if block["type"] == "text":
                layout.text(extras, piece := block.get("text", "") + streamed)
                text += piece
            elif block["type"] == "tool_use":
                arguments = streamed or json.dumps(block.get("input") or {})
                calls.append(Call(str(block.get("id") or ""), str(block["name"]), arguments))
                layout.call(extras)
            elif block["type"] == "thinking":
                layout.keep(block | {"thinking": (piece := block.get("thinking", "") + streamed)})
                reasoning += piece
            else:
                layout.keep(block)
        return Reply(text, tuple(calls), stop, self._counts(), reasoning, layout.opaque(_NAME))

    def _add(self, index: int, delta: Json) -> Iterator[Fragment]:
        if delta["type"] == "signature_delta":
            self._blocks[index]["signature"] = delta["signature"]
        elif delta["type"] in _DELTAS:
            field, kind = _DELTAS[delta["type"]]
            self._pieces[index].append("" + delta[field])
            yield Fragment(kind, delta[field])

    def _counts(self) -> Usage:
        names = (
            "input_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "output_tokens",
        )
        fresh, read, written, output = (count(self._usage, name) for name in names)
        # Here, and only here, the input count leaves out what was cached.
        return Usage(
            None if fresh is None else fresh + (read or 0) + (written or 0), read, written, output
        )


WIRE = Wire(_NAME, "messages", encode, Decoder)
