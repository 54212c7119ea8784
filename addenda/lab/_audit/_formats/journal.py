"""addenda's own journals."""

from collections.abc import Iterator
from typing import Any

from attrs import evolve

from addenda._util.figures import count, dollars, field_at
from addenda.context._messages import Usage
from addenda.lab._audit._formats.entry import Entry, Mark, seconds_of


class Journals:
    """Turns the lines of a journal into one entry for each reply."""

    def __init__(self) -> None:
        self._session: str | None = None
        self._route: object = None
        self._marks: set[Mark] = set()
        self._renewed_at: float | None = None

    def owns(self, line: dict[str, Any]) -> bool:
        is_first = line.get("type") == "session_started"
        return (is_first or bool(self._session)) and "type" in line and "time" in line

    def read(self, line: dict[str, Any], place: str) -> Iterator[Entry]:
        match line:
            case {"type": "session_started"}:
                self._session, self._marks = str(line.get("id") or place), set()
            case {"type": "routed", "route": route}:
                self._route = route
            case {"type": "turn_started"}:
                self._marks.add("user message")
            case {"type": "break_declared", "cause": "fold" | "handoff"}:
                self._marks.add("compaction")
            case {"type": "break_declared", "cause": cause} if cause not in ("model", "effort"):
                self._marks.add("edit")
            case {"type": "completed"}:
                yield (entry := evolve(self._entry(line, place), conversation=None, is_aside=True))
                self._renewed_at = entry.time if line.get("kept_warm") else self._renewed_at
            case {"type": "reply_received"}:
                entry = self._entry(line, place)
                yield evolve(entry, after=frozenset(self._marks), renewed_at=self._renewed_at)
                self._marks, self._renewed_at = set(), None

    def _entry(self, line: dict[str, Any], place: str) -> Entry:
        counts, ended = field_at(line, "reply", "usage"), seconds_of(line["time"])
        names = ("input", "cache_read", "cache_write", "output")
        prompt, read, written, output = (count(counts, name) for name in names)
        prompt = prompt and max(prompt, (read or 0) + (written or 0))
        usage = Usage(prompt, read, written, output, dollars(counts, "cost"))
        return Entry(
            place,
            model=str(field_at(self._route, "model")),
            usage=usage,
            time=ended and ended - (dollars(line, "seconds") or 0),
            session=str(self._session),
            conversation=f"addenda {self._session}",
            identity=(ended, usage, str(line.get("seconds"))),
            setting=str(field_at(self._route, "effort") or ""),
            lasts_an_hour=(count(self._route, "cache_seconds") or 0) >= 3600,
        )
