"""The formats that a log may have. Each value shows by its shape which one it is in."""

from collections.abc import Iterable, Iterator
from typing import Any

from addenda.lab._audit._formats.claude_code import ClaudeCodeSessions
from addenda.lab._audit._formats.codex import CodexSessions
from addenda.lab._audit._formats.entry import Entry, Mark, usage_in
from addenda.lab._audit._formats.otel import Spans
from addenda.lab._audit._formats.pi import PiSessions
from addenda.lab._audit._formats.requests import VERSION, request_entry

__all__ = ["VERSION", "Entry", "Mark", "entries_in", "usage_in"]


def entries_in(values: Iterable[tuple[Any, str]]) -> Iterator[Entry]:
    """Turn a log's JSON values, each with its place, into entries."""
    claude_code = ClaudeCodeSessions()
    formats = (claude_code, PiSessions(), CodexSessions(), Spans())
    for value, place in values:
        if isinstance(value, Entry):  # what could not be read
            yield value
            continue
        entry = request_entry(value, place)
        owners = (f for f in formats if entry.skipped and isinstance(value, dict) and f.owns(value))
        owner = next(owners, None)
        yield from owner.read(value, place) if owner else [entry]
    yield from claude_code.finish()
