"""The wire format of OpenAI's Chat Completions, and of the many servers that speak it.

Servers differ most in how they stream a reply. They cut tool calls into pieces in many ways, and
each gateway sends signed reasoning in a form of its own. A signature holds only for the whole text,
so the fragments of reasoning are joined before they are sent back.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from attrs import Factory, define, evolve

from addenda._util.figures import count, dollars, field_at
from addenda.context._data._images import Image
from addenda.context._messages import Call, Constraint, Message, Opaque, Prompt, Reply, Usage
from addenda.errors import ModelError
from addenda.models._presets import Options
from addenda.models._protocol import Fragment
from addenda.models._wires._messages import cache_control, system_blocks
from addenda.models._wires._wire import (
    PARAMETERS,
    Json,
    Wire,
    cache_key,
    marked_messages,
    messages_of,
    opaque_data,
    stop_of,
    with_safe_ids,
)
from addenda.renderers._dialects._statements import fenced

_NAME = "chat/1"
_FILLER = {"role": "assistant", "content": "..."}  # for a template whose roles must take turns
_IMAGES_FOLLOW = "[The images that the cells showed.]"
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_PROSE = '([^`] | "`" [^`])*'  # in llama.cpp's grammar: never two backticks in a row
_NO_SIGNATURE = {
    "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
}
MAX_CALLS = 1000
_JOINED = ("text", "summary", "thinking")  # the fields of reasoning that come in fragments


# Encoding a request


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
    """Return the message with call ids of nine letters and digits.

    Mistral's templates take no others, and another model's ids do not have that form.
    """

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


# Decoding a reply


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


# Tool calls, from their pieces


@define
class _Arguments:
    """JSON text that grows. Whether it is whole is known without parsing it for every piece."""

    pieces: list[str] = Factory(list)
    size: int = 0
    whole: bool = False
    _depth: int = 0
    _quoted: bool = False
    _escaped: bool = False

    def __str__(self) -> str:
        return "".join(self.pieces)

    def add(self, piece: str) -> None:
        self.pieces += [piece] if piece else []
        self.size += len(piece)
        for char in piece:
            if self._escaped:
                self._escaped = False
            elif char in '"\\':
                self._quoted ^= char == '"'
                self._escaped = char == "\\"
            elif char in "{}" and not self._quoted:
                self._depth += 1 if char == "{" else -1
                self.whole = not self._depth


@define
class PartialCall:
    """As much of one tool call as has arrived."""

    index: object
    id: str = ""
    name: str = ""
    arguments: _Arguments = Factory(_Arguments)
    extra: Json = Factory(dict)


class PartialCalls:
    """The tool calls of one reply. It works out which call each new piece belongs to."""

    def __init__(self) -> None:
        self.all: list[PartialCall] = []

    def add(self, piece: Json) -> str:
        """Add a streamed piece to its call, and return the text that it adds to the arguments."""
        function = piece.get("function") or {}
        name, text = "" + (function.get("name") or ""), function.get("arguments")
        text = json.dumps(text) if isinstance(text, dict) else "" + (text or "")
        call = self._call_for(piece.get("index"), str(piece.get("id") or ""), name, text)
        if text.startswith("{"):
            so_far = call.arguments
            if so_far.size == 2 and so_far.whole:  # {} was a placeholder
                call.arguments = _Arguments()
            elif so_far.size <= len(text) and text.startswith(str(so_far)):
                text = text[so_far.size :]  # each piece restates all so far
            elif so_far.whole:  # nothing else tells the next call from this one
                call = self._new(PartialCall(call.index, name=name or call.name))
        # A name may be repeated, or come in parts.
        call.name = (name if name.startswith(call.name) else call.name + name)[:200]
        call.arguments.add(text)
        call.extra |= {
            k: v for k, v in piece.items() if v and k not in ("index", "id", "type", "function")
        }
        return text

    def _call_for(self, index: object, call_id: str, name: str, text: str) -> PartialCall:
        """Find the call that a piece belongs to, or start a new one.

        Servers number calls, or give them all 0, or give no number, or no id, or neither.
        """
        same_index = [c for c in self.all if index is None or c.index in (index, None)]
        call = next((c for c in reversed(same_index) if call_id and c.id == call_id), None)
        if call is None and same_index:
            call, whole = same_index[-1], same_index[-1].arguments.whole
            other_id = call_id and call.id and (name or whole)
            call = None if other_id or (name and text.strip() and whole) else call
        if call is None and self.all and not name:
            last = self.all[-1]  # the number may have gone up with every piece
            call = last if call_id in ("", last.id) and not last.arguments.whole else None
        call = call or self._new(PartialCall(index))
        call.id = call.id or call_id
        return call

    def _new(self, call: PartialCall) -> PartialCall:
        if len(self.all) == MAX_CALLS:
            raise ModelError(f"sent more than {MAX_CALLS:,} tool calls in one reply")
        self.all.append(call)
        return call


# Signed reasoning, from its fragments


class PartialReasoning:
    """Gathers OpenRouter's `reasoning_details`, LiteLLM's `thinking_blocks` and Mistral's parts."""

    def __init__(self) -> None:
        self._blocks: dict[str, list[Json]] = {}  # by the field that they came in
        self._pieces: list[str] = []  # of Mistral's thought
        self._signature: str | None = None

    def add(self, delta: Json) -> str:
        """Take one chunk's delta, and return any new text of Mistral's thought.

        No other field of the delta has that text.
        """
        for field in ("reasoning_details", "thinking_blocks"):
            for fragment in delta.get(field) or []:
                _add_fragment(self._blocks.setdefault(field, []), fragment)
        content, known = delta.get("content"), len(self._pieces)
        for part in content if isinstance(content, list) else []:
            if part.get("type") == "thinking":
                self._pieces += ["" + piece.get("text", "") for piece in part["thinking"]]
                self._signature = part.get("signature") or self._signature
        return "".join(self._pieces[known:])

    @property
    def fields(self) -> Json:
        """The reasoning fields to send back with the assistant's message."""
        return {field: [*map(_joined, blocks)] for field, blocks in self._blocks.items()}

    @property
    def text(self) -> str:
        """Mistral's thought, to be shown."""
        return "".join(self._pieces)

    @property
    def thought(self) -> Json | None:
        """Mistral's thought as the one part of `content` in which it must go back."""
        if not self.text:
            return None
        signed = {"signature": self._signature} if self._signature else {}
        return {"type": "thinking", "thinking": [{"type": "text", "text": self.text}], **signed}


def _add_fragment(blocks: list[Json], fragment: Json) -> None:
    if not blocks or _starts_another(blocks[-1], fragment):
        blocks.append({})
    last = blocks[-1]
    for key, value in fragment.items():
        if key in _JOINED and value is not None:
            last[key] = last.get(key) or []
            last[key].append("" + value)
        elif value or key not in last:
            last[key] = value


def _starts_another(last: Json, fragment: Json) -> bool:
    """Whether a fragment starts a new block of reasoning, instead of continuing `last`.

    Encrypted data comes whole, and a signature ends a block of thinking.
    """
    if any(last.get(key) != fragment.get(key) for key in ("type", "index")):
        return True
    is_closed = last.get("data") or (last.get("signature") and "thinking" in last)
    has_more = any(fragment.get(key) for key in ("data", "thinking"))
    ids = {block["id"] for block in (last, fragment) if "id" in block}
    return len(ids) > 1 or bool(is_closed and has_more)


def _joined(block: Json) -> Json:
    return block | {key: "".join(block[key]) for key in _JOINED if block.get(key)}


WIRE = Wire(_NAME, "chat/completions", encode, Decoder)
