"""The session files of Claude Code, which repeat a reply's counts on a line for each block."""

from collections.abc import Iterator
from typing import Any

from attrs import Factory, define, evolve

from addenda._util.figures import dollars, field_at
from addenda.lab._audit._formats.entry import Entry, Mark, details_in, seconds_of, usage_in

_WITHOUT_A_SESSION = ("summary", "file-history-snapshot")


@define
class _Thread:
    """The main conversation, or a subagent's."""

    marks: set[Mark] = Factory(set)
    asked_at: float | None = None
    version: object = None
    reply_id: object = None
    reply: Entry | None = None  # whose last line, with the final counts, may be still to come


class ClaudeCodeSessions:
    """Turns the lines of Claude Code's files into one entry for each reply."""

    def __init__(self) -> None:
        self._threads: dict[str, _Thread] = {}
        self._session: object = None
        self._side_threads: dict[str, str] = {}  # by the id of each line

    def owns(self, line: dict[str, Any]) -> bool:
        return "type" in line and ("sessionId" in line or line["type"] in _WITHOUT_A_SESSION)

    def read(self, line: dict[str, Any], place: str) -> Iterator[Entry]:
        if line.get("sessionId") not in (None, self._session):  # whose copies come after these
            yield from self.finish()
            self._session = line["sessionId"]
        name = f"claude {line.get('sessionId')} {self._side_of(line)}"
        thread = self._threads.setdefault(name, _Thread())
        if version := line.get("version"):
            thread.marks |= {"new version"} if thread.version not in (None, version) else set()
            thread.version = version
        match line:
            case {"subtype": "compact_boundary"} | {"isCompactSummary": True}:
                thread.marks.add("compaction")
            case {"type": "user", "message": {"content": content}}:
                thread.asked_at = seconds_of(line.get("timestamp"))
                parts = content if isinstance(content, list) else []
                if not any(field_at(part, "type") == "tool_result" for part in parts):
                    thread.marks.add("user message")
            case {"type": "assistant", "message": dict(reply)}:
                yield from self._reply(name, line, reply, place)

    def finish(self) -> Iterator[Entry]:
        """Give up the replies that were held back, since their session has ended."""
        threads, self._threads = self._threads, {}
        yield from (thread.reply for thread in threads.values() if thread.reply)

    def _reply(
        self, name: str, line: dict[str, Any], reply: dict[str, Any], place: str
    ) -> Iterator[Entry]:
        thread, reply_id = self._threads[name], str(reply.get("id") or place)
        if reply.get("model") == "<synthetic>" or not (usage := usage_in(reply.get("usage"))):
            return
        usage = evolve(usage, cost=dollars(line, "costUSD"))
        if thread.reply and reply_id == thread.reply_id:
            thread.reply = evolve(thread.reply, usage=usage)
        else:
            yield from [thread.reply] if thread.reply else []
            thread.reply_id = reply_id
            thread.reply = Entry(
                place,
                model=str(reply.get("model")),
                usage=usage,
                time=thread.asked_at or seconds_of(line.get("timestamp")),
                session=str(line.get("sessionId")),
                conversation=name,
                identity=reply_id,
                after=frozenset(thread.marks),
                **details_in(reply.get("usage")),
            )
            thread.marks, thread.asked_at = set(), None

    def _side_of(self, line: dict[str, Any]) -> str:
        """Name the subagent that a line belongs to, or give an empty string for the main thread.

        Older files do not name a subagent, so its lines are followed from parent to child.
        """
        if line.get("agentId") or not line.get("isSidechain"):
            return str(line.get("agentId") or "")
        own = str(line.get("uuid"))
        self._side_threads[own] = self._side_threads.get(str(line.get("parentUuid")), own)
        return self._side_threads[own]
