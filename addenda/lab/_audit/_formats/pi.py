"""The session files of pi, which hold each reply's counts and its cost."""

from collections.abc import Iterator
from typing import Any

from addenda._util.figures import count, dollars, field_at
from addenda.context._messages import Usage
from addenda.lab._audit._formats.entry import Entry, Mark, seconds_of
from addenda.models._protocol import Prices

_TYPES = (
    *("session", "message", "model_change", "thinking_level_change", "compaction"),
    *("branch_summary", "custom", "custom_message", "label", "session_info"),
)
_PARTS = ("input", "output", "cacheRead", "cacheWrite")


class PiSessions:
    """Turns the lines of pi's files into one entry for each reply."""

    def __init__(self) -> None:
        self._session = self._level = ""
        self._marks: set[Mark] = set()
        self._last_id: object = None
        self._rates: dict[tuple[str, str], float] = {}  # by model and part

    def owns(self, line: dict[str, Any]) -> bool:
        return line.get("type") in _TYPES and "timestamp" in line and "sessionId" not in line

    def read(self, line: dict[str, Any], place: str) -> Iterator[Entry]:
        if line.get("parentId") and self._last_id not in (None, line["parentId"]):
            self._marks.add("edit")  # a session is a tree, and this is another branch
        self._last_id = line.get("id")
        match line:
            case {"type": "session"}:
                self._session, self._marks = str(line.get("id") or place), set()
                self._level, self._last_id = str(line.get("thinkingLevel", "")), None
            case {"type": "thinking_level_change", "thinkingLevel": level}:
                self._level = str(level)
            case {"type": "compaction"}:
                self._marks.add("compaction")
            case {"message": {"role": "user"}}:
                self._marks.add("user message")
            case {"message": {"role": "assistant"} as reply}:
                yield self._entry(reply, place)

    def _entry(self, reply: dict[str, Any], place: str) -> Entry:
        usage, model = reply.get("usage"), str(reply.get("model"))
        fresh, output, read, written = (count(usage, part) or 0 for part in _PARTS)
        total, marks = fresh + read + written, frozenset(self._marks)
        if total:  # one that was cancelled has no counts
            self._marks = set()
        return Entry(
            place,
            model=model,
            usage=Usage(total, read, written, output, dollars(usage, "cost", "total")),
            time=seconds_of(reply.get("timestamp")),
            conversation=f"pi {self._session}",
            setting=self._level,
            after=marks,
            prices=self._prices(model, usage),
        )

    def _prices(self, model: str, usage: object) -> Prices | None:
        for part in _PARTS:
            if (tokens := count(usage, part)) and (cost := dollars(field_at(usage, "cost"), part)):
                self._rates[model, part] = cost / tokens * 1e6
        fresh, output, read, write = (self._rates.get((model, part)) for part in _PARTS)
        return Prices(fresh, output, read, write) if fresh and output and read else None
