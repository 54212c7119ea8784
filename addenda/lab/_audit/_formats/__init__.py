"""The formats that a log may have. Each value shows by its shape which one it is in."""

from collections.abc import Iterable, Iterator
from typing import Any

from addenda.lab._audit._formats.claude_code import ClaudeCodeSessions
from addenda.lab._audit._formats.codex import CodexSessions
from addenda.lab._audit._formats.entry import Entry, Mark, framework_in, usage_in
from addenda.lab._audit._formats.journal import Journals
from addenda.lab._audit._formats.langfuse import Observations
from addenda.lab._audit._formats.opencode import OpencodeMessages
from addenda.lab._audit._formats.otel import Spans
from addenda.lab._audit._formats.pi import PiSessions
from addenda.lab._audit._formats.requests import VERSION, request_entry, wraps_a_request

__all__ = ["VERSION", "Entry", "Mark", "entries_in", "framework_in", "usage_in"]


def entries_in(values: Iterable[tuple[Any, str]]) -> Iterator[Entry]:
    """Turn a log's JSON values, each with its place, into entries."""
    holding_back = (ClaudeCodeSessions(), Observations(), Spans())
    formats = (OpencodeMessages(), *holding_back, PiSessions(), CodexSessions(), Journals())
    for value, place in values:
        if isinstance(value, Entry):  # what could not be read
            yield value
            continue
        may_be_owned = isinstance(value, dict) and not wraps_a_request(value)
        owner = next((each for each in formats if may_be_owned and each.owns(value)), None)
        yield from owner.read(value, place) if owner else [request_entry(value, place)]
    for each in holding_back:
        yield from each.finish()
