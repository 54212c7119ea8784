"""Starting a session from a conversation that is the usual list of roles and contents."""

import base64
import binascii
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from attrs import evolve, frozen

from addenda import events as ev
from addenda.context._data._images import Image
from addenda.context._messages import NO_USAGE, Message, Place, sendable
from addenda.errors import ConfigError
from addenda.journal._log import Log
from addenda.loop._session._state import SessionDict
from addenda.loop._window._images import read_images
from addenda.renderers._instructions import (
    CONVERSATION_BEGINS,
    EARLIER_CALL,
    EARLIER_INSTRUCTIONS,
    EARLIER_RESULT,
)

_OPENINGS = {
    "system": EARLIER_INSTRUCTIONS,
    "developer": EARLIER_INSTRUCTIONS,
    "tool": EARLIER_RESULT,
}


@frozen
class Earlier:
    """One earlier message. A system prompt or a tool's result counts as a message of the host's."""

    by: Literal["user", "host", "assistant"]
    text: str
    images: tuple[Image, ...] = ()


def read_history(history: Iterable[Mapping[str, Any]]) -> list[Earlier]:
    """Read messages in OpenAI's or Anthropic's form.

    Calls and results become text, and reasoning is left out.
    """
    if isinstance(history, str | Mapping) or not isinstance(history, Iterable):
        raise ConfigError("history must be a list of messages, each with a role and a content")
    found = []
    for number, message in enumerate(history):
        try:
            found.append(_read_message(message))
        except (ConfigError, binascii.Error) as error:
            raise ConfigError(f"history[{number}]: {error}") from None
    return [earlier for earlier in found if earlier.text.strip() or earlier.images]


def _read_message(message: object) -> Earlier:
    match _as_data(message):
        case {"type": "function_call" | "reasoning"} as item:
            return _read_message({"role": "assistant", "content": item})
        case {"type": "function_call_output", "output": output}:
            return _read_message({"role": "tool", "content": output})
        case {"role": "user", "content": [_, *_] as blocks} if all(map(_is_result, blocks)):
            return _read_message({"role": "tool", "content": [b.get("content") for b in blocks]})
        case {"role": "user" | "assistant" | "system" | "developer" | "tool" as role, **fields}:
            parts = [*_parts(fields.get("content")), *_parts(fields.get("tool_calls"))]
            text = sendable("\n".join(part for part in parts if isinstance(part, str)))
            images = read_images(part for part in parts if isinstance(part, bytes))
            if role in _OPENINGS:
                return Earlier("host", text and f"{_OPENINGS[role]}\n{text}", images)
            return Earlier(role, text, images)
    raise ConfigError("it needs a role: user, assistant, system, developer or tool")


def _as_data(value: Any) -> Any:
    """Convert a pydantic model, such as the vendors' SDKs give, to plain data."""
    return value.model_dump(exclude_none=True) if hasattr(value, "model_dump") else value


def _is_result(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_result"


def _parts(content: object) -> Iterator[str | bytes]:
    match content := _as_data(content):
        case None | {"type": "thinking" | "redacted_thinking" | "reasoning"}:
            return
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            yield text
        case list() | tuple():
            for part in content:
                yield from _parts(part)
        case {"type": "image", "source": {"data": str(data)}}:
            yield base64.b64decode(data)
        case {"image_url": {"url": str(url)} | str(url)} if url.startswith("data:"):
            yield base64.b64decode(url.partition(",")[2])
        case {"type": "tool_use" | "server_tool_use", "name": name, "input": arguments}:
            yield EARLIER_CALL.format(name=name, arguments=json.dumps(arguments, default=str))
        case {"function": {"name": name, "arguments": arguments}} | {
            "name": name,
            "arguments": arguments,
        }:
            yield EARLIER_CALL.format(name=name, arguments=arguments)
        case {"type": "tool_result", **fields}:
            yield from (EARLIER_RESULT, *_parts(fields.get("content")))
        case {"type": str(kind), "content": result} if kind.endswith("_tool_result"):
            yield from (EARLIER_RESULT, json.dumps(result, default=str))
        case _:
            raise ConfigError(f"this is no text, inline image or call: {content!r:.80}")


def tell_history(history: list[Earlier], log: Log, state: SessionDict) -> None:
    """Record the history as ended turns, so that views and folds treat them like any others."""
    hidden = [evolve(earlier, text=log.hide_secrets(earlier.text)) for earlier in history]
    for asked, answer in _as_turns(hidden):
        place = Place(log.transcript.turn + 1)
        by: Literal["user", "host"] = "user" if asked.by == "user" else "host"
        log.record(ev.TurnStarted(place.turn, asked.text, asked.images, by, from_history=True))
        text = state.with_images_named(asked.text, asked.images)
        state.tell("turn", place, text, ends_step=False, images=asked.images)
        if answer:
            log.record(ev.MessageAdded(Message("assistant", Place(place.turn, 1), answer)))
        log.record(ev.TurnEnded(place.turn, "answered", answer, NO_USAGE, 0, log.transcript.hash))


def _as_turns(history: list[Earlier]) -> list[tuple[Earlier, str]]:
    turns: list[tuple[Earlier, list[str]]] = []
    for earlier in history:
        if earlier.by != "assistant":
            turns.append((earlier, []))
            continue
        turns = turns or [(Earlier("host", CONVERSATION_BEGINS), [])]
        turns[-1][1].append(earlier.text)
    return [(asked, "\n\n".join(answers).strip()) for asked, answers in turns]
