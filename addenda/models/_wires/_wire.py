"""What a wire format is, and the helpers that the formats share to encode and decode."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from attrs import evolve, frozen

from addenda.context._messages import Call, Message, Opaque, Prompt, Reply, Stop
from addenda.errors import ModelError
from addenda.models._presets import Options
from addenda.models._protocol import Fragment
from addenda.renderers._dialects._statements import fenced

Json = dict[str, Any]

_CONTROL_TOKEN = re.compile(r"<\|(?=\w[\w =.]{0,60}\|>)")

PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string"}},
    "required": ["code"],
    "additionalProperties": False,
}

# Why a reply ended, in any server's words. Only an ending known to be good makes an answer.
_WORDS: dict[Stop, str] = {
    "done": "stop end end_turn stop_sequence eos eos_token complete completed",
    "calls": "tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens model_length pause_turn",
    "refusal": "refusal content_filter content_filtered guardrail_intervened sensitive safety "
    "recitation blocklist prohibited_content spii image_safety model_armor",
    "invalid": "schema_enforcement_failed malformed_function_call malformed_tool_use "
    "unexpected_tool_call",
}
_STOPS = {word: stop for stop, words in _WORDS.items() for word in words.split()}


class Decoder(Protocol):
    """A reader of one streamed reply: `feed` it the events, then ask for `reply`."""

    finished: bool  # the stream's last event has come
    whole: bool  # enough has come for the stream to end

    @property
    def reason(self) -> str | None:
        """Why the reply ended, if the server has said."""

    def feed(self, event: Json) -> Iterator[Fragment]: ...
    def reply(self) -> Reply: ...


@frozen
class Wire:
    """One provider's format: how a prompt becomes a request, and a stream a reply."""

    name: str  # with a version, which goes up whenever a stored prompt would encode differently
    path: str
    encode: Callable[[str, Options, Prompt], Json]
    decoder: Callable[[], Decoder]


# A prompt's messages


def messages_of(prompt: Prompt) -> tuple[Message, ...]:
    """The messages, with each call under the tool's present name, or as a fence if it has none."""
    if prompt.system.actions == "native":
        return tuple(_with_calls_named(m, prompt.system.tool_name) for m in prompt.messages)
    return tuple(_as_fenced(m) if m.calls or m.call_id else m for m in prompt.messages)


def _with_calls_named(message: Message, name: str) -> Message:
    if all(call.name == name for call in message.calls):
        return message
    return evolve(message, calls=tuple(evolve(call, name=name) for call in message.calls))


def _as_fenced(message: Message) -> Message:
    cells = (fenced(json.loads(call.arguments)["code"]) for call in message.calls)
    text = "\n".join(filter(None, [message.text, *cells]))
    role = "user" if message.role == "tool" else message.role
    return evolve(message, role=role, text=text, calls=(), call_id=None)


def with_tokens_escaped(prompt: Prompt) -> Prompt:
    """The prompt with each text such as `<|im_end|>` written as `<\\u007cim_end|>`.

    A server may take such text for a control token, so a file that holds one could open a message
    of its own, or have the request blocked. In a Python string the escape means the same text. So
    the block and the deltas stay true, and the model can copy it into a cell.
    """

    def escaped(text: str, escape: str = r"<\u007c") -> str:
        return _CONTROL_TOKEN.sub(lambda _: escape, text) if "<|" in text else text

    def safe(message: Message) -> Message:
        if not any("<|" in text for text in (message.text, *(c.arguments for c in message.calls))):
            return message
        calls = (evolve(c, arguments=escaped(c.arguments, r"<\\u007c")) for c in message.calls)
        return evolve(message, text=escaped(message.text), calls=tuple(calls))

    system = prompt.system
    system = evolve(system, instructions=escaped(system.instructions), block=escaped(system.block))
    return evolve(prompt, system=system, messages=tuple(map(safe, prompt.messages)))


def marked_messages(prompt: Prompt) -> set[int]:
    """The indexes of the messages that get a cache marker.

    They are the end of the last request, which a cache may not find by looking back, and the new
    end.
    """
    if not prompt.system.block:  # a side call, which no later request extends
        return set()
    return {prompt.cached_messages - 1, len(prompt.messages) - 1}


def cache_key(prompt: Prompt) -> str:
    """The key that routes requests to a cache. A session's forks start alike, so they share it."""
    return hashlib.sha256(prompt.system.text.encode()).hexdigest()[:32]


def with_safe_ids(messages: tuple[Message, ...]) -> Iterator[Message]:
    """Yield the messages with call ids that are unique and have only safe characters.

    Another server's call ids may hold other characters, or come again in every step.
    """
    newest: dict[str, str] = {}  # what each id was last sent as
    for message in messages:
        for call in message.calls:
            fits = call.id not in newest and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", call.id)
            seed = f"{message.place} {call.id}".encode(errors="replace")
            newest[call.id] = call.id if fits else "call_" + hashlib.sha256(seed).hexdigest()[:24]
        if any(newest[call.id] != call.id for call in message.calls):
            yield evolve(message, calls=tuple(evolve(c, id=newest[c.id]) for c in message.calls))
        elif message.call_id and newest.get(message.call_id, message.call_id) != message.call_id:
            yield evolve(message, call_id=newest[message.call_id])
        else:
            yield message


# A reply's items, kept so that they can be sent back


def opaque_data(message: Message, wire: str) -> Any:
    return (
        json.loads(message.opaque.data) if message.opaque and message.opaque.wire == wire else None
    )


class Layout:
    """A reply's items in the order in which they came, without what the message itself holds."""

    def __init__(self) -> None:
        self._items: list[Json] = []

    def keep(self, item: Json) -> None:
        self._items.append({"item": item})

    def text(self, item: Json, text: str) -> None:
        self._items.append({"item": item, "chars": len(text)})

    def call(self, item: Json) -> None:
        self._items.append({"item": item, "call": True})

    def opaque(self, wire: str) -> Opaque:
        only_layout = all("chars" in entry or "call" in entry for entry in self._items)
        return Opaque(wire, json.dumps(self._items), only_layout)


def laid_out(message: Message, wire: str) -> Iterator[tuple[Json, str | Call | None]]:
    """Yield each item that a `Layout` recorded, with the message's text or call that goes in it."""
    text, calls = message.text, list(message.calls)
    entries = opaque_data(message, wire) or []
    last_text = max((n for n, entry in enumerate(entries) if "chars" in entry), default=None)
    for number, entry in enumerate(entries):
        if "chars" in entry:
            end = len(text) if number == last_text else entry["chars"]
            piece, text = text[:end], text[end:]
            yield entry["item"], piece
        elif "call" not in entry:
            yield entry["item"], None
        elif calls:
            yield entry["item"], calls.pop(0)
    if text:
        yield {}, text
    yield from (({}, call) for call in calls)


# A request's body


def finished(body: Json, options: Options) -> Json:
    """Finish a request's body: drop the fields that were refused, and merge in the user's own."""
    for path in options.without:
        body = _without(body, path.split("."))
    return _merged(body, options.extra_body or {})


def _without(value: Any, path: list[str]) -> Any:
    """Return `value` without the field at `path`.

    A path leads through every item of a list. An object that is left empty is dropped too.
    """
    if isinstance(value, list):
        return [_without(item, path) for item in value]
    name, *rest = path
    if not isinstance(value, dict) or name not in value:
        return value
    if rest and (inner := _without(value[name], rest)):
        return value | {name: inner}
    return {key: item for key, item in value.items() if key != name}


def _merged(body: Json, extra: Mapping[str, Any]) -> Json:
    """Merge `extra` into `body` as JSON Merge Patch does: objects merge, and a null removes."""
    merged = dict(body)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = _merged(merged[name], value)
        else:
            merged[name] = value
    return merged


# The end of a reply


def stop_of(reason: object) -> Stop:
    """What a server's reason for ending a reply means. Raises if the reply is not to be used."""
    word = str(reason or "stop").lower()
    if "malformed_function_call" in word:  # Gemini puts other words before it
        return "invalid"
    if word.startswith("content_filter"):  # and a cause after this
        return "refusal"
    if word == "model_context_window_exceeded":
        raise ModelError("the reply ran past the end of the context window", "overflow")
    if word not in _STOPS:
        raise ModelError(f"gave up on its reply ({word:.80})", "transient")
    return _STOPS[word]
