"""The session files of pi, which hold each reply's counts and its cost."""

from collections.abc import Iterator
from typing import Any

from attrs import evolve

from addenda._util.figures import count, dollars, field_at
from addenda.context._messages import Usage
from addenda.lab._audit._formats.entry import Entry, Mark, seconds_of
from addenda.models._protocol import Prices

_TYPES = (
    *("session", "message", "model_change", "thinking_level_change", "compaction"),
    *("branch_summary", "custom", "custom_message", "label", "session_info"),
    *("usage", "context_edit"),
)
_PARTS = ("input", "output", "cacheRead", "cacheWrite")


class PiSessions:
    """Turns the lines of pi's files into one entry for each reply."""

    def __init__(self) -> None:
        self._session = self._level = self._model = ""
        self._marks: set[Mark] = set()
        self._last_id: object = None
        self._renewed_at: float | None = None
        self._rates: dict[tuple[str, str], float] = {}  # by model and part

    def owns(self, line: dict[str, Any]) -> bool:
        is_its_kind = line.get("type") in _TYPES or {"type", "id", "parentId"} <= line.keys()
        return is_its_kind and "timestamp" in line and "sessionId" not in line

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
            case {"type": "context_edit"}:
                self._marks.add("edit")
            case {"type": "usage", "kind": "cache_warm"}:
                self._renewed_at = seconds_of(line["timestamp"])
            case {"message": {"role": "user"}}:
                self._marks.add("user message")
            case {"message": {"role": "assistant"} as reply}:
                self._model = str(reply.get("model"))
                self._level = str(reply.get("thinkingLevel", self._level))
                entry = self._entry(reply, place)
                yield evolve(entry, after=frozenset(self._marks), renewed_at=self._renewed_at)
                if entry.usage and entry.usage.input:  # one that was cancelled has no counts
                    self._marks, self._renewed_at = set(), None
                return
        # A renewal, a summary, or a tool that asked a model of its own.
        for holder in (line, line.get("message")):
            if isinstance(field_at(holder, "usage"), dict):
                yield evolve(self._entry(holder, place), conversation=None, is_aside=True)

    def _entry(self, reply: Any, place: str) -> Entry:
        counts, model = reply.get("usage"), str(reply.get("model") or self._model)
        fresh, output, read, written = (count(counts, part) or 0 for part in _PARTS)
        cost, time = dollars(counts, "cost", "total"), seconds_of(reply.get("timestamp"))
        usage = Usage(fresh + read + written, read, written, output, cost)
        long = count(counts, "cacheWrite1h") or 0
        return Entry(
            place,
            model=model,
            usage=usage,
            time=time,
            session=self._session,
            conversation=f"pi {self._session}",
            identity=time and (time, usage),
            reasoning=count(counts, "reasoning") or 0,
            setting=self._level,
            lasts_an_hour=bool(long),
            short_writes=written - long,
            prices=self._prices(model, counts),
        )

    def _prices(self, model: str, usage: object) -> Prices | None:
        for part in _PARTS:
            if (tokens := count(usage, part)) and (cost := dollars(field_at(usage, "cost"), part)):
                self._rates[model, part] = cost / tokens * 1e6
        fresh, output, read, write = (self._rates.get((model, part)) for part in _PARTS)
        return Prices(fresh, output, read, write) if fresh and output and read else None
