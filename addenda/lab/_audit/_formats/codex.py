"""The session files of Codex, which it calls rollouts."""

from collections.abc import Iterator
from typing import Any

from addenda._util.figures import field_at
from addenda.lab._audit._formats.entry import Entry, Mark, details_in, seconds_of, usage_in


class CodexSessions:
    """Turns the lines of Codex's files into one entry for each reply."""

    def __init__(self) -> None:
        self._session = self._model = self._effort = ""
        self._marks: set[Mark] = set()
        self._totals: object = None
        self._asked_at: float | None = None
        self._families: dict[str, str] = {}  # the first ancestor of each fork and subagent
        self._is_at_start = False

    def owns(self, line: dict[str, Any]) -> bool:
        return "type" in line and isinstance(line.get("payload"), dict)

    def read(self, line: dict[str, Any], place: str) -> Iterator[Entry]:
        payload, time = line["payload"], seconds_of(line.get("timestamp"))
        was_at_start, self._is_at_start = self._is_at_start, line["type"] == "session_meta"
        match line["type"], payload.get("type"), field_at(payload, "item", "type"):
            case "session_meta", _, _:
                if not was_at_start:  # else a fork has copied its parent's first line
                    self._start(str(payload.get("id") or place), payload)
            case "turn_context", _, _:
                self._model, self._effort = (str(payload.get(n) or "") for n in ("model", "effort"))
            case ("compacted", _, _) | (_, "context_compacted", _):
                self._marks.add("compaction")
            case _, "thread_rolled_back", _:
                self._marks.add("edit")
            case (_, "user_message", _) | (_, "item_completed", "UserMessage"):
                self._marks.add("user message")
                self._asked_at = time
            case _, "token_count", _:
                yield from self._counted(payload.get("info"), time, place)

    def _start(self, session: str, facts: dict[str, Any]) -> None:
        self._session, self._marks, self._totals, self._asked_at = session, set(), None, None
        spawner = field_at(facts, "source", "subagent", "thread_spawn", "parent_thread_id")
        parent = str(facts.get("forked_from_id") or spawner or session)
        self._families[session] = self._families.get(parent, parent)

    def _counted(self, info: object, time: float | None, place: str) -> Iterator[Entry]:
        """Yield an entry for a report of token counts, unless it repeats the last.

        The same counts come again with each report of the rate limits.
        """
        totals, last = (field_at(info, f"{name}_token_usage") for name in ("total", "last"))
        usage, family = usage_in(last), self._families.get(self._session)
        if usage and usage.input and (totals is None or totals != self._totals):
            yield Entry(
                place,
                model=self._model,
                usage=usage,
                time=self._asked_at or time,
                session=self._session,
                conversation=f"codex {self._session}",
                # A copy may have a new time, but it has the same running totals.
                identity=(family, str(totals), str(last)) if totals else None,
                **details_in(last),
                setting=self._effort,
                after=frozenset(self._marks),
            )
            self._marks, self._totals, self._asked_at = set(), totals, None
