"""A request of any wire format as the blocks that a prompt cache sees, in the cache's order."""

import json
import marshal
import re
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any

from attrs import frozen

from addenda.context._window import estimate_tokens

CLOCK = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d(?:[T ]\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?)?"
    r"|\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?"
    r"|\d\d?[/.]\d\d?[/.]\d{4}"
    r"|\b1\d{9}(?:\d{3}|\.\d+)?\b"  # seconds or milliseconds since 1970
    r"|(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?(?:\d\d? )?"
    r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6} +\d{1,4}\b(?:, \d{4})?"
)
UUID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_HINT = re.compile(r"\d(?:[:/.-]\w|\d{3})")  # a quick first test for a clock or a UUID

BILLING_LINE = "x-anthropic-billing-header"
_MARKERS = ("cache_control", "prompt_cache_breakpoint")
# These reach the prompt as they were written, so the order of their keys counts.
_VERBATIM = ("input_schema", "parameters", "input", "arguments", "schema")
# Providers document that a change to one of these loses the cache.
_SETTINGS = (
    *("tool_choice", "parallel_tool_calls", "response_format", "text", "prompt_cache_key"),
    *("thinking", "reasoning", "reasoning_effort", "output_config", "speed", "service_tier"),
)
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_TEXT_TYPES = ("text", "input_text", "output_text")
_UNSEEN_FIELDS = ("role", "type", "id", "status", "annotations", "tool_call_id")
_ENCODED = re.compile(r'[",][A-Za-z0-9+/=_-]{4000,}')
_ENCODED_TOKENS = 1000  # an image costs about this, however long its base64 is


class Section(IntEnum):
    """The parts of a request, in the order in which a cache reads them."""

    MODEL = 0
    TOOLS = 1
    SYSTEM = 2
    SETTINGS = 3
    MESSAGES = 4


@frozen(eq=False)
class Block:
    """One piece of a request that a cache compares as a whole, such as a tool or a text."""

    section: Section
    role: str  # "tool" for a result and "reasoning" for reasoning, on every wire
    path: str  # within its tool or message
    value: Any
    key: str  # equal for blocks that a cache takes for the same
    # Equal for blocks that differ only in clocks and random ids. 0 for those that do not tell one
    # conversation from another.
    likeness: int
    tokens: int

    @property
    def from_model(self) -> bool:
        return self.role in ("assistant", "reasoning")


@frozen(eq=False)
class Layout:
    """One request as its blocks, with what is needed to name the JSON path of each."""

    model: str
    blocks: list[Block]
    owners: list[tuple[str, int | None, int]]  # a field, an index into it, and how many blocks

    def path(self, position: int) -> str:
        suffix = self.blocks[position].path
        for name, index, count in self.owners:
            if (position := position - count) < 0:
                return f"$.{name}{'' if index is None else f'[{index}]'}{suffix}"
        raise IndexError(position)

    def shared(self, other: "Layout") -> int:
        """How many blocks both start with."""
        pairs = enumerate(zip(self.blocks, other.blocks, strict=False))
        shorter = min(len(self.blocks), len(other.blocks))
        return next((i for i, (a, b) in pairs if a is not b and a.key != b.key), shorter)


def is_request(body: object) -> bool:
    if not isinstance(body, Mapping):
        return False
    return isinstance(body.get("messages"), list) or isinstance(body.get("input"), list | str)


def is_stateful(body: Mapping[str, Any]) -> bool:
    """Whether the server holds the history, so that the request shows only its end."""
    return bool(body.get("previous_response_id") or body.get("conversation"))


def is_billing_line(part: object) -> bool:
    """Whether this is Claude Code's first system block, which has a nonce.

    Anthropic leaves that block out when it looks for a cached prefix.
    """
    text = part.get("text") if isinstance(part, dict) else None
    return isinstance(text, str) and text.startswith(BILLING_LINE) and "\n" not in text.strip()


def last_marked_section(body: Mapping[str, Any]) -> Section | None:
    """How far a request's cache markers reach."""

    def is_marked(value: Any) -> bool:
        if isinstance(value, dict):
            return "cache_control" in value or is_marked(value.get("content"))
        return isinstance(value, list) and any(map(is_marked, reversed(value)))

    messages = body.get("messages") or []
    said = [m for m in messages if not isinstance(m, dict) or m.get("role") != "system"]
    if "cache_control" in body or is_marked(said):
        return Section.MESSAGES
    if is_marked(body.get("system")) or is_marked(messages):
        return Section.SYSTEM
    return Section.TOOLS if is_marked(body.get("tools")) else None


class Splitter:
    """Splits requests into blocks.

    Logs repeat each message many times, so each is split once and its blocks are shared.
    """

    def __init__(self) -> None:
        self._known: dict[str, dict[bytes, tuple[Block, ...]]] = {}

    def layout(self, body: Mapping[str, Any]) -> Layout:
        layout = Layout(str(body.get("model") or ""), [], [])
        for name, split in _FIELDS:
            if (value := body.get(name)) in (None, ""):
                continue
            known = self._known.setdefault(name, {})
            listed = isinstance(value, list)
            for index, item in enumerate(value if listed else [value]):
                # The quickest exact key there is; version 2 does not depend on object identity.
                if (blocks := known.get(key := marshal.dumps(item, 2))) is None:
                    blocks = known[key] = tuple(split(name, item))
                layout.blocks.extend(blocks)
                layout.owners.append((name, index if listed else None, len(blocks)))
        return layout


def _model(name: str, model: Any) -> Iterator[Block]:
    yield _block(Section.MODEL, name, "", model)


def _tool(name: str, tool: Any) -> Iterator[Block]:
    yield _block(Section.TOOLS, name, "", _clean(tool))


def _system(_: str, part: Any) -> Iterator[Block]:
    if not is_billing_line(part):
        yield _block(Section.SYSTEM, "system", *_part("", part))


def _setting(name: str, value: Any) -> Iterator[Block]:
    # Only Anthropic's tool_choice loses the cache, and "auto" is its default.
    kind = value.get("type") if isinstance(value, dict) else None
    if name != "tool_choice" or kind in ("any", "tool", "none"):
        yield _block(Section.SETTINGS, name, "", _clean(value))


def _message(_: str, message: Any) -> Iterator[Block]:
    if not isinstance(message, dict):
        yield _block(Section.MESSAGES, "user", "", message)
    elif "role" not in message:  # an item of the Responses API
        yield _block(Section.MESSAGES, _role(message, "assistant"), "", _clean(message))
    else:
        for role, path, value in _pieces(message):
            yield _block(Section.MESSAGES, role, path, value, message.get("tool_call_id"))


def _pieces(message: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    role = str(message["role"])
    rest = {k: v for k, v in message.items() if v and k not in _UNSEEN_FIELDS + _MARKERS}
    for name in _REASONING_FIELDS:
        if name in rest:
            yield "reasoning", f".{name}", _clean(rest.pop(name))
    content = rest.pop("content", [])
    if isinstance(content, list):
        for index, part in enumerate(content):
            if role != "system" or not is_billing_line(part):
                yield _role(part, role), *_part(f".content[{index}]", part)
    else:
        yield role, ".content", content
    for name in sorted(rest):
        yield role, f".{name}", _clean(rest[name])


def _role(part: Any, default: str) -> str:
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if kind in _REASONING_TYPES:
        return "reasoning"
    return "tool" if kind == "tool_result" or kind.endswith("_output") else default


def _part(path: str, part: Any) -> tuple[str, Any]:
    """The path and the value of a content part, with a text part reduced to its text.

    A string must become a text part to carry a marker, so the two count as the same.
    """
    if isinstance(part, dict) and part.get("type") in _TEXT_TYPES and "text" in part:
        return f"{path}.text", part["text"]
    return path, _clean(part)


def _clean(value: Any) -> Any:
    """Copy a value without markers and nulls, and sort its keys where their order means nothing."""
    if isinstance(value, list):
        return [_clean(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: item if name in _VERBATIM else _clean(item)
        for name, item in sorted(value.items())
        if item is not None and name not in _MARKERS
    }


def _flattened(value: Any) -> Any:
    """A tool's result, with a lone text part as its text."""
    for name in ("content", "output") if isinstance(value, dict) else ():
        if isinstance(parts := value.get(name), list) and len(parts) == 1:
            return value | {name: _part("", parts[0])[1]}
    return value


def _block(section: Section, role: str, path: str, value: Any, call: Any = None) -> Block:
    plain = _flattened(value) if role == "tool" else value
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    key = f"{role} {call or ''} {text}"
    text, encoded = _ENCODED.subn("", text) if len(text) > 4000 else (text, 0)
    seen = section not in (Section.MODEL, Section.SETTINGS)
    tokens = estimate_tokens(text) + encoded * _ENCODED_TOKENS if seen else 0
    said = section == Section.MESSAGES and role not in ("system", "developer", "reasoning")
    return Block(section, role, path, value, key, _likeness(key) if said else 0, tokens)


def _likeness(key: str) -> int:
    return hash(CLOCK.sub("", UUID.sub("", key)) if _HINT.search(key) else key)


_FIELDS: tuple[tuple[str, Callable[[str, Any], Iterator[Block]]], ...] = (
    ("model", _model),
    ("tools", _tool),
    ("functions", _tool),
    ("system", _system),
    ("instructions", _system),
    *((name, _setting) for name in _SETTINGS),
    ("messages", _message),
    ("input", _message),
)
