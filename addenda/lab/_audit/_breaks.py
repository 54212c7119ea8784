"""Where one request stops extending another, and the likely reason."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from attrs import frozen

from addenda._util.secrets import part_without_keys
from addenda.errors import ConfigError
from addenda.lab._audit._blocks import (
    CLOCK,
    UUID,
    Block,
    Layout,
    Section,
    Splitter,
    is_request,
    is_stateful,
)
from addenda.renderers._dialects._align import common_length

Cause = Literal[
    "timestamp",
    "random id",
    "tool order",
    "key order",
    "dropped reasoning",
    "edited history",
    "changed model",
    "changed tools",
    "changed system prompt",
    "changed setting",
    "missing marker",
    "expired",
    "compaction",
    "unexplained",
]
_BY_SECTION: dict[Section, Cause] = {
    Section.MODEL: "changed model",
    Section.TOOLS: "changed tools",
    Section.SYSTEM: "changed system prompt",
    Section.SETTINGS: "changed setting",
    Section.MESSAGES: "edited history",
}
_BEFORE, _AFTER = 40, 60  # characters shown around the first that differs


@frozen
class Break:
    """Where a request stops extending an earlier one, and the likely reason."""

    # A JSON path in the later request, or in the earlier one for what was removed. Empty if no text
    # differs, or if the log has only counts.
    path: str
    cause: Cause
    before: str | None  # the text around the difference; None where there is nothing
    after: str | None
    tokens: int  # that a cache could have served: counted where the log has counts, else estimated

    def __str__(self) -> str:
        was, now = ("nothing" if t is None else repr(t) for t in (self.before, self.after))
        return (
            f"the prefix breaks at {self.path} (likely cause: {self.cause}; "
            f"about {self.tokens:,} tokens lost)\n  was: {was}\n  now: {now}"
        )


def first_break(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> Break | None:
    """Find where the request `later` stops extending `earlier`.

    Both are bodies for Anthropic Messages, OpenAI Responses or Chat Completions. Gives None if
    `later` starts with the whole prompt of `earlier`, cache markers aside.
    """
    bodies = [json.loads(json.dumps(body, default=_plain)) for body in (earlier, later)]
    if not all(map(is_request, bodies)):
        raise ConfigError('a request is a mapping that holds "messages" or "input"')
    if is_stateful(bodies[1]):
        bodies = [body | {"input": []} for body in bodies]
    splitter = Splitter()
    return break_between(splitter.layout(bodies[0]), splitter.layout(bodies[1]))


def break_between(earlier: Layout, later: Layout, end: int | None = None) -> Break | None:
    """Find the first block at which `later` departs from `earlier`, and the likely cause.

    The blocks of `later` from `end` on are new, and so are not counted as lost.
    """
    at = earlier.shared(later)
    if at == len(earlier.blocks):
        return None
    lost = min(sum(b.tokens for b in rest) for rest in (earlier.blocks[at:], later.blocks[at:end]))
    old = earlier.blocks[at]
    new = later.blocks[at] if at < len(later.blocks) else None
    if new and new.section < old.section:
        return Break(later.path(at), _BY_SECTION[new.section], None, _excerpt(new.value), lost)
    if old.role == "reasoning" and all(block.key != old.key for block in later.blocks[at:]):
        return Break(earlier.path(at), "dropped reasoning", _excerpt(old.value), None, lost)
    if new is None or new.section > old.section:
        return Break(earlier.path(at), _BY_SECTION[old.section], _excerpt(old.value), None, lost)
    if old.section == Section.SETTINGS and old.role != new.role:
        if any(block.role == old.role for block in later.blocks):
            return Break(later.path(at), "changed setting", None, _excerpt(new.value), lost)
        return Break(earlier.path(at), "changed setting", _excerpt(old.value), None, lost)
    if old.section == Section.TOOLS and _tools(earlier) == _tools(later):
        return Break(later.path(at), "tool order", _name(old), _name(new), lost)
    path, was, now = _descend(later.path(at), old.value, new.value)
    if _text(was) == _text(now):  # only the role differs, or the call that it answers
        was, now = old.key, new.key
    first = common_length(_text(was), _text(now))
    cause = _cause(old, was, now, first)
    return Break(path, cause, _excerpt(was, first), _excerpt(now, first), lost)


def _cause(old: Block, was: Any, now: Any, first: int) -> Cause:
    if isinstance(was, dict) and was == now:
        return "key order"
    was, now = _text(was), _text(now)
    if old.section != Section.MODEL:  # a model's name may hold a date
        if _within(UUID, was, first) and _within(UUID, now, first):
            return "random id"
        if _within(CLOCK, was, first) and _within(CLOCK, now, first):
            return "timestamp"
    if old.from_model and "</think>" in was[first:] and was.partition("</think>")[0] not in now:
        return "dropped reasoning"
    instructs = old.role in ("system", "developer")
    return _BY_SECTION[Section.SYSTEM if instructs else old.section]


def _descend(path: str, was: Any, now: Any) -> tuple[str, Any, Any]:
    """The innermost values that hold the first difference."""
    steps: list[tuple[str, Any, Any]] = []
    if isinstance(was, dict) and isinstance(now, dict) and list(was) == list(now):
        steps = [(f".{k}" if k.isidentifier() else f"[{k!r}]", was[k], now[k]) for k in was]
    elif isinstance(was, list) and isinstance(now, list):
        steps = [(f"[{i}]", a, b) for i, (a, b) in enumerate(zip(was, now, strict=False))]
    for step, a, b in steps:
        if json.dumps(a) != json.dumps(b):
            return _descend(path + step, a, b)
    return path, was, now


def _within(pattern: re.Pattern[str], text: str, index: int) -> bool:
    matches = pattern.finditer(text, max(0, index - 60), index + 60)
    return any(match.start() <= index < match.end() for match in matches)


def _tools(layout: Layout) -> list[str]:
    return sorted(block.key for block in layout.blocks if block.section == Section.TOOLS)


def _name(tool: Block) -> str:
    match tool.value:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return _excerpt(name)
    return _excerpt(tool.value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _excerpt(value: Any, around: int = 0) -> str:
    text = _text(value)
    start, end = max(0, around - _BEFORE), around + _AFTER
    return (
        ("…" if start else "")
        + part_without_keys(text, start, end)
        + ("…" if end < len(text) else "")
    )


def _plain(value: Any) -> Any:
    """Convert an object that `json` cannot encode.

    The vendors' SDKs accept their own objects as parts of a request.
    """
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True)
    raise ConfigError(f"a request holds a {type(value).__name__}, which is not JSON")
