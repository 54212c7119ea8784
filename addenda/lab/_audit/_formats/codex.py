"""The session files of Codex, which it calls rollouts."""

from collections.abc import Iterator
from typing import Any

from addenda._util.figures import field_at
from addenda.lab._audit._formats.entry import Entry, Mark, seconds_of, usage_in


class CodexSessions:
    """Turns the lines of Codex's files into one entry for each reply."""

    def __init__(self) -> None:
        self._session = self._model = self._effort = ""
        self._marks: set[Mark] = set()
        self._totals: object = None
        self._asked_at: float | None = None

    def owns(self, line: dict[str, Any]) -> bool:
        return "type" in line and isinstance(line.get("payload"), dict)

    def read(self, line: dict[str, Any], place: str) -> Iterator[Entry]:
        payload, time = line["payload"], seconds_of(line.get("timestamp"))
        match line["type"], payload.get("type"):
            case "session_meta", _:
                self._session = str(payload.get("id") or place)
                self._marks, self._totals, self._asked_at = set(), None, None
            case "turn_context", _:
                self._model, self._effort = (str(payload.get(n) or "") for n in ("model", "effort"))
            case ("compacted", _) | (_, "context_compacted"):
                self._marks.add("compaction")
            case _, "thread_rolled_back":
                self._marks.add("edit")
            case _, "user_message":
                self._marks.add("user message")
                self._asked_at = time
            case _, "token_count":
                yield from self._counted(payload.get("info"), time, place)

    def _counted(self, info: object, time: float | None, place: str) -> Iterator[Entry]:
        """Yield an entry for a report of token counts, unless it repeats the last.

        The same counts come again with each report of the rate limits.
        """
        totals = field_at(info, "total_token_usage")
        usage = usage_in(field_at(info, "last_token_usage"))
        if usage and usage.input and (totals is None or totals != self._totals):
            yield Entry(
                place,
                model=self._model,
                usage=usage,
                time=self._asked_at or time,
                conversation=f"codex {self._session}",
                setting=self._effort,
                after=frozenset(self._marks),
            )
            self._marks, self._totals, self._asked_at = set(), totals, None
