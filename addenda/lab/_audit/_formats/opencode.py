"""The messages of opencode: from its database, from `opencode export`, or from its older files."""

from collections.abc import Iterable
from typing import Any

from addenda._util.figures import count, dollars, field_at
from addenda.context._messages import Usage
from addenda.lab._audit._formats.entry import Entry, Mark, seconds_of


class OpencodeMessages:
    """Turns each message of the model's into an entry."""

    def __init__(self) -> None:
        self._marks: dict[str, set[Mark]] = {}  # by session

    def owns(self, value: dict[str, Any]) -> bool:
        return any("sessionID" in each and "role" in each for each in _messages(value))

    def read(self, value: dict[str, Any], place: str) -> Iterable[Entry]:
        for number, message in enumerate(listed := _messages(value), start=1):
            marks = self._marks.setdefault(session := str(message.get("sessionID")), set())
            if message.get("role") == "user":
                marks.add("user message")
                continue
            where = f"{place}, message {number}" if len(listed) > 1 else place
            yield (entry := _entry(message, where, session, frozenset(marks)))
            if entry.usage and entry.usage.input:
                self._marks[session] = {"compaction"} if entry.is_aside else set()


def _messages(value: dict[str, Any]) -> list[dict[str, Any]]:
    listed = value.get("messages")
    found = [field_at(each, "info") for each in listed] if isinstance(listed, list) else [value]
    return [each for each in found if isinstance(each, dict)]


def _entry(message: dict[str, Any], place: str, session: str, marks: frozenset[Mark]) -> Entry:
    parts = (("input",), ("output",), ("reasoning",), ("cache", "read"), ("cache", "write"))
    fresh, output, reasoning, read, written = (count(message, "tokens", *p) or 0 for p in parts)
    prompt = fresh + read + written
    if count(message, "tokens", "total") != prompt + output:  # in older versions it includes them
        output += reasoning
    usage = Usage(prompt, read, written, output, dollars(message, "cost"))
    time = seconds_of(field_at(message, "time", "created"))
    is_summary = message.get("summary") is True
    return Entry(
        place,
        model=str(message.get("modelID")),
        usage=usage,
        time=time,
        session=session,
        conversation=None if is_summary else f"opencode {session}",
        identity=time and (time, usage),  # a fork gives its copies new ids
        is_aside=is_summary,
        reasoning=reasoning,
        setting=str(message.get("variant") or ""),
        after=marks,
    )
