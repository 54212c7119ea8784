"""OpenAI's Chat Completions, and the many servers that speak it."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from addenda._util.figures import count, dollars, field_at
from addenda.context._api import Call, Constraint, Image, Message, Opaque, Prompt, Reply, Usage
from addenda.models._presets import Options
from addenda.models._protocol import Fragment
from addenda.models._wires._chat_calls import PartialCalls
from addenda.models._wires._chat_reasoning import PartialReasoning
from addenda.models._wires._endings import stop_of
from addenda.models._wires._messages import cache_control, system_blocks
from addenda.models._wires._wire import (
    PARAMETERS,
    Json,
    Wire,
    cache_key,
    marked_messages,
    messages_of,
    opaque_data,
    with_safe_ids,
)
from addenda.renderers._api import fenced

_NAME = "chat/1"
_FILLER = {"role": "assistant", "content": "..."}  # for a template whose roles must take turns
_IMAGES_FOLLOW = "[The images that the cells showed.]"
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_PROSE = '([^`] | "`" [^`])*'  # in llama.cpp's grammar: never two backticks in a row
_NO_SIGNATURE = {
    "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
}


def encode(model: str, options: Options, prompt: Prompt) -> Json:
    body: Json = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    if options.max_tokens:
        body[options.max_tokens_field] = options.max_tokens
    if prompt.effort and options.effort_style == "nested":
        body["reasoning"] = {"effort": prompt.effort}
    elif prompt.effort:
        body["reasoning_effort"] = prompt.effort
    if options.cache_key_field:
        body[options.cache_key_field] = cache_key(prompt)
    if options.llama_cpp:
        # With thoughts kept apart, a fence in the text is never one that was only thought.
        body |= {"return_progress": True, "timings_per_token": True, "reasoning_format": "deepseek"}
    if description := prompt.system.tool_description:
        function = {
            "name": prompt.system.tool_name,
            "description": description,
            "parameters": PARAMETERS,
        }
        body["tools"] = [{"type": "function", "function": function}]
        body |= {"tool_choice": "none"} if prompt.constraint.cells == "ruled out" else {}
    # llama.cpp takes no grammar of ours while it applies its own for calls. Nor is a call ever
    # required: llama.cpp then only forbids the reply's end, and a small model writes on to its cap.
    may_call = "tools" in body and prompt.constraint.cells != "ruled out"
    if options.llama_cpp and prompt.constraint != Constraint() and not may_call:
        body["grammar"] = f"root ::= {_grammar(prompt.constraint)}"
    marker, marked = cache_control(options) if options.markers else {}, marked_messages(prompt)
    system = system_blocks(prompt, marker) if options.markers else prompt.system.text
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    # Markers mean that Claude is behind this server, with its rules for ids.
    needs_safe_ids = options.markers or options.unique_ids
    said = list(with_safe_ids(messages_of(prompt)) if needs_safe_ids else messages_of(prompt))
    said = [*map(_with_short_ids, said)] if options.short_ids else said
    of_results: list[Image] = []
    for index, message in enumerate(said):
        if message.role == "assistant":
            messages.append(_reply(message, options))
            continue
        before = messages[-1]["role"] if messages else None
        needs_reply = {"user": options.alternate, "tool": options.reply_after_results}
        if message.role == "user" and before and needs_reply.get(before):
            messages.append(_FILLER)
        images = () if message.call_id else message.images
        *earlier, last = [{"type": "text", "text": message.text}, *map(_image_part, images)]
        parts = [*earlier, last | (marker if index in marked else {})]
        encoded = {
            "role": message.role,
            "content": parts if options.markers or images else message.text,
        }
        messages.append(encoded | ({"tool_call_id": message.call_id} if message.call_id else {}))
        # A tool's message may hold only text, so a step's images follow all of its results.
        of_results += message.images if message.call_id else ()
        if of_results and not any(later.call_id for later in said[index + 1 : index + 2]):
            parts = [{"type": "text", "text": _IMAGES_FOLLOW}, *map(_image_part, of_results)]
            messages += [_FILLER] if options.alternate or options.reply_after_results else []
            messages.append({"role": "user", "content": parts})
            of_results = []
    if words := prefilled(options, prompt):
        messages.append({"role": "assistant", "content": words})
        body |= _CONTINUE if options.prefill == "vllm" else {}
    return body | {"messages": messages}


def prefilled(options: Options, prompt: Prompt) -> str:
    """The reply's first words, if the request holds them for the model to go on from.

    The next request has the whole reply in their place, so this is kept for a turn's last request.
    """
    is_last = prompt.constraint.cells == "ruled out"
    return (
        prompt.constraint.first_words
        if is_last and options.prefill and not options.llama_cpp
        else ""
    )


def _grammar(constraint: Constraint) -> str:
    def exactly(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    if constraint.only_cell:
        cell = exactly(fenced(constraint.only_cell))
        return cell if constraint.cells == "required" else f"{cell} | {_PROSE}"
    with_cell = rf'{_PROSE} "```python\n" {_PROSE} "\n```"'
    rest = {"allowed": ".*", "required": with_cell, "ruled out": _PROSE}[constraint.cells]
    return f"{exactly(constraint.first_words)} {rest}"


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take only nine letters and digits, which another model's ids are not."""

    def short(given: str) -> str:
        fits = len(given) == 9 and given.isascii() and given.isalnum()
        return given if fits else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    calls = tuple(evolve(call, id=short(call.id)) for call in message.calls)
    return evolve(message, calls=calls, call_id=message.call_id and short(message.call_id))


def _image_part(image: Image) -> Json:
    return {"type": "image_url", "image_url": {"url": image.url}}


def _reply(message: Message, options: Options) -> Json:
    came_with = opaque_data(message, _NAME) or {"fields": {}, "calls": []}
    encoded: Json = {"role": "assistant", "content": message.text}
    encoded |= {"reasoning_content": ""} if options.reasoning_required else {}
    encoded |= came_with["fields"]
    extras = came_with["calls"] or [{}] * len(message.calls)
    if options.signature_required and extras and not extras[0]:  # made by another model
        extras = [_NO_SIGNATURE, *extras[1:]]
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        | extra
        for c, extra in zip(message.calls, extras, strict=False)
    ]
    encoded |= {"tool_calls": calls, "content": message.text or None} if calls else {}
    if thought := came_with.get("thought"):
        words = [{"type": "text", "text": message.text}] if message.text else []
        encoded["content"] = [thought, *words]
    return encoded


class Decoder:
    """Puts one reply together from the chunks of its stream."""

    def __init__(self) -> None:
        self.finished = self.whole = False
        self._texts: dict[str, list[str]] = {}  # by the field that they came in
        self._reasoning = PartialReasoning()
        self._calls = PartialCalls()
        self.reason: str | None = None
        self._usage = Usage()

    def feed(self, event: Json) -> Iterator[Fragment]:
        self.finished = event.get("type") == "done"
        if usage := event.get("usage") or field_at(event, "x_groq", "usage"):
            self._usage = _usage(usage, event.get("timings"))
        elif self._usage.input is None or self.reason is None:
            self._usage = _usage_so_far(event.get("timings")) or self._usage
        for choice in (event.get("choices") or [])[:1]:
            self.reason = choice.get("finish_reason") or self.reason
            delta = choice.get("delta") or choice.get("message") or {}
            yield Fragment("reasoning", self._reasoning.add(delta))
            for field in ("reasoning_content", "reasoning", "content", "refusal"):
                if text := _text_of(delta.get(field)):
                    self._texts.setdefault(field, []).append(text)
                    if field != "reasoning" or "reasoning_content" not in self._texts:
                        yield Fragment("reasoning" if "reasoning" in field else "text", text)
            for piece in delta.get("tool_calls") or []:
                yield Fragment("code", self._calls.add(piece))
        # Some servers close the stream after the finish reason, without `[DONE]`.
        self.whole = self.finished or self.reason is not None

    def reply(self) -> Reply:
        ending = stop_of(self.reason)
        fields: Json = {field: "".join(pieces) for field, pieces in self._texts.items()}
        text, refusal = fields.pop("content", ""), fields.pop("refusal", "")
        reasoning = fields.get("reasoning_content") or fields.get("reasoning", "")
        thought = {"thought": self._reasoning.thought} if self._reasoning.thought else {}
        # Reasoning goes back in the field that it came in.
        fields |= self._reasoning.fields
        extras = [call.extra for call in self._calls.all]
        opaque = Opaque(_NAME, json.dumps({"fields": fields, "calls": extras} | thought))
        calls = tuple(Call(call.id, call.name, str(call.arguments)) for call in self._calls.all)
        stop = "refusal" if refusal else ending
        return Reply(
            text + refusal,
            calls,
            stop,
            self._usage,
            reasoning or self._reasoning.text,
            opaque if fields or thought or any(extras) else None,
        )


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return "" + (content or "")


def _usage(usage: Json, timings: Any) -> Usage:
    prompt, output = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
    cached = (
        count(usage, "prompt_tokens_details", "cached_tokens"),
        count(usage, "prompt_cache_hit_tokens"),
        count(usage, "cached_tokens"),
        count(timings, "cache_n"),
    )
    if prompt is not None and (total := count(usage, "total_tokens") or 0) > prompt + (output or 0):
        output = total - prompt  # reasoning that is billed, but left out of the completion's count
    written = count(usage, "prompt_tokens_details", "cache_write_tokens")
    cost = dollars(usage, "cost")
    return Usage(prompt, next((n for n in cached if n is not None), None), written, output, cost)


def _usage_so_far(timings: Any) -> Usage | None:
    """llama.cpp's running counts, which are all that a reply has if we stop reading it."""
    cached, read = count(timings, "cache_n"), count(timings, "prompt_n")
    if cached is None or read is None:
        return None
    return Usage(cached + read, cached, None, count(timings, "predicted_n"))


WIRE = Wire(_NAME, "chat/completions", encode, Decoder)
