"""One request to a model, as much of it as a log has kept."""

import re
from collections.abc import Hashable
from datetime import datetime
from typing import Any, Literal

from attrs import frozen

from addenda._util.figures import count
from addenda._util.log import ignoring
from addenda.context._messages import Usage
from addenda.models._protocol import Prices

Mark = Literal["user message", "compaction", "edit", "new version"]


@frozen
class Entry:
    """A request's body, or its counts, or both. If `skipped` gives a reason, it is neither."""

    place: str  # such as "line 7"
    body: dict[str, Any] | None = None
    skipped: str = ""
    note: str = ""  # for the report's reader
    model: str = ""
    usage: Usage | None = None
    time: float | None = None  # when it was sent, in seconds since 1970
    session: str = ""  # as the log names it
    conversation: str | None = None  # a name for the requests that follow each other, if it has one
    identity: Hashable = None  # the same for each copy of this request, as in a fork's file
    is_aside: bool = False  # it is paid for, but is no part of a conversation
    reasoning: int = 0  # of the output's tokens
    setting: str = ""  # the level of reasoning, a change of which loses the cache
    after: frozenset[Mark] = frozenset()  # what happened since the conversation's last request
    renewed_at: float | None = None  # when the cache was last renewed since that request
    lasts_an_hour: bool = False  # whether what it wrote to the cache is kept for an hour
    short_writes: int = 0  # the tokens that it wrote for five minutes all the same
    prices: Prices | None = None  # that the log's own costs imply
    framework: str = ""  # which sent it, if that has an adapter


def framework_in(text: object) -> str:
    """The framework that a client's name or a span's source shows, as its adapter is named."""
    signs = {"pydantic_ai": "pydantic.ai", "langchain": "lang(chain|graph)|ls_provider"}
    signs |= {"openai_agents": "Agents/Python|openai.agents"}
    return next((name for name, sign in signs.items() if re.search(sign, str(text))), "")


def details_in(fields: object) -> dict[str, Any]:
    """The fields of an `Entry` that a wire's `usage` object has, besides its `Usage`."""
    reasoning = count(fields, "reasoning_output_tokens")
    for details in ("completion_tokens_details", "output_tokens_details"):
        reasoning = reasoning or count(fields, details, "reasoning_tokens")
    long, short = (
        count(fields, "cache_creation", f"ephemeral_{n}_input_tokens") for n in ("1h", "5m")
    )
    return {"reasoning": reasoning or 0, "lasts_an_hour": bool(long), "short_writes": short or 0}


def seconds_of(time: object) -> float | None:
    """Read a time as seconds since 1970.

    It may be in ISO 8601, or in seconds, milliseconds or nanoseconds since 1970.
    """
    with ignoring(ValueError, TypeError, OverflowError):
        if isinstance(time, str) and not time.isdigit():
            return datetime.fromisoformat(time).timestamp()
        number = float(time)  # type: ignore[arg-type]
        return next((number / unit for unit in (1, 1e3, 1e9) if 0 < number / unit < 1e10), None)
    return None


def usage_in(fields: object) -> Usage | None:
    """Read the `usage` object of any of the three wires."""

    def first(*paths: str) -> int | None:
        found = (count(fields, *path.split(".")) for path in paths)
        return next((number for number in found if number is not None), None)

    read = first(
        "cache_read_input_tokens",
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "cached_input_tokens",
        "prompt_cache_hit_tokens",
    )
    written = first(
        "cache_creation_input_tokens",
        "prompt_tokens_details.cache_write_tokens",
        "prompt_tokens_details.cache_creation_tokens",
        "input_tokens_details.cache_write_tokens",
        "cache_write_input_tokens",
    )
    if (total := first("prompt_tokens", "input_tokens")) is None:
        return None
    is_messages = first("cache_read_input_tokens", "cache_creation_input_tokens") is not None
    cached = (read or 0) + (written or 0)
    if cached > total or (is_messages and first("prompt_tokens") is None):
        total += cached  # Anthropic's count leaves out what was cached
    return Usage(total, read, written, first("completion_tokens", "output_tokens"))
