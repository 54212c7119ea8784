"""A session as the entries of a timeline. Each holds its changes to the dict, never the dict."""

from collections.abc import Iterable
from typing import Literal

from attrs import Factory, evolve, frozen

from addenda import events as ev
from addenda.context._api import Change, Message, Place, Reply, Stored, estimate_tokens, paths_of
from addenda.errors import JournalError, StateError
from addenda.journal._api import Contents, Cursor, Record, SessionFolder, standing, starts
from addenda.lab._inspector._parts import Part, add_parts, child_part, files_part
from addenda.lab._sessions._blame import Causes
from addenda.lab._sessions._history import History
from addenda.renderers._api import literal

Kind = Literal["start", "turn", "step", "fold", "break", "handoff"]
_BREAKS: dict[str, Kind] = {"fold": "fold", "rebase": "fold", "handoff": "handoff", "undo": "break"}


@frozen
class Tokens:
    """One request's tokens, for the strip along the steps."""

    cached: int
    fresh: int  # with those written to the cache
    output: int
    reported: bool  # by the provider; otherwise `cached` is the prefix that the host reused


@frozen
class Entry:
    """One row of the inspector's list: a turn, a step, a fold or a break."""

    kind: Kind
    name: str
    time: float
    parts: list[Part] = Factory(list)
    changes: list[Change] = Factory(list)
    tokens: Tokens | None = None
    missed: bool = False
    folded_by: int | None = None  # the entry that took it out of the prompt
    undone: bool = False
    by: dict[str, str] = Factory(dict)  # who changed each top-level key, by its literal
    cause: str = ""  # of its break or its cache miss


@frozen
class Timeline:
    """All that the inspector shows of a session."""

    sessions: tuple[str, ...]
    models: tuple[str, ...]
    cost: float | None
    entries: tuple[Entry, ...]


def timeline(history: History) -> Timeline:
    """The whole session, with those that it was handed off from and to."""
    builder, records = _Builder(history), history.records
    for record in records:
        try:
            builder.add(record)
        except StateError as error:
            session = builder.sessions[-1]
            raise JournalError(f"{session} is damaged at line {record.line}: {error}") from None
    routes = (r.event.route for r in records if isinstance(r.event, ev.Routed))
    models = dict.fromkeys(f"{route.provider}:{route.model}" for route in routes)
    cost = builder.cursor.transcript.usage.cost
    return Timeline(tuple(builder.sessions), tuple(models), cost, tuple(builder.entries))


class _Builder:
    """Takes a session's records in order, and opens an entry at each turn, step and break."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._contents = Contents(SessionFolder(history.path).blob_store())
        self._stands = starts(standing(history.records))
        self.sessions: list[str] = []
        self.entries: list[Entry] = []
        self.cursor, self._causes = Cursor(), Causes()
        self._owners: list[int | None] = []  # of each message in the prompt: whose own it is

    def add(self, record: Record) -> None:
        event = record.event
        if isinstance(event, ev.SessionStarted):
            self.sessions.append(event.id)
            self._fold(self._owners)
            self._owners = []
        size = self._size() if isinstance(event, ev.Folded | ev.Rebased) else 0
        self.cursor.feed(event)
        self._causes.add(event)
        if entry := self._opened_by(event, record.time):
            is_undone = (
                entry.kind in ("turn", "step") and Place.parse(entry.name) not in self._stands
            )
            self.entries.append(evolve(entry, undone=is_undone))
        add_parts(self.entries[-1].parts, event)
        self._add_changes(event)
        if size:
            freed = f"about {max(size - self._size(), 0):,} of {size:,} tokens"
            self.entries[-1].parts.append(Part("note", "Freed", freed))
        match event:
            case ev.MessageAdded(message):
                self._owners.append(len(self.entries) - 1 if self._is_own(message) else None)
            case ev.Undone(kept=kept, messages=messages):
                self._owners[kept:] = [None] * len(messages)
            case ev.FilesChanged():
                self.entries[-1].parts.extend(files_part(event, self._contents))
            case ev.ChildEnded():
                self.entries[-1].parts.append(child_part(self._history, event))
            case ev.Folded(start, stop):
                self._fold(self._owners[start:stop])
                self._owners[start:stop] = [len(self.entries) - 1]
                if self.entries[-1].name == "rebase":  # a rebase with a gist
                    self.entries[-1] = evolve(
                        self.entries[-1], name="compaction", cause="compaction"
                    )
            case ev.ReplyReceived(reply=reply, miss=miss) if sent := self.entries[-1].tokens:
                tokens = _answered(sent, reply)
                self.entries[-1] = evolve(
                    self.entries[-1],
                    tokens=tokens,
                    missed=bool(miss),
                    cause=miss.cause if miss else "",
                )

    def _add_changes(self, event: Stored) -> None:
        entry = self.entries[-1]
        message = event.message if isinstance(event, ev.MessageAdded) else None
        for change in self.cursor.catch_up():
            entry.changes.append(change)
            for path in paths_of(change):
                who = "undo" if isinstance(event, ev.Undone) else self._causes.who(path, message)
                entry.by[literal(path[0])] = who

    def _size(self) -> int:
        prompt = self.cursor.transcript.prompt
        calls = (call.arguments for message in prompt.messages for call in message.calls)
        texts = [prompt.system.text, *(message.text for message in prompt.messages), *calls]
        return estimate_tokens("".join(texts))

    def _opened_by(self, event: Stored, time: float) -> Entry | None:
        match event:
            case ev.SessionStarted() if not self.entries:
                return Entry("start", "start", time)
            case ev.TurnStarted(turn):
                return Entry("turn", f"t{turn}", time)
            case ev.RequestSent(place, tokens=tokens, reused_tokens=reused):
                counted = Tokens(reused, max(tokens - reused, 0), 0, reported=False)
                return Entry("step", str(place), time, tokens=counted)
            case ev.BreakDeclared(cause):
                kind = _BREAKS.get(cause, "break")
                return Entry(kind, cause if cause in _BREAKS else kind, time, cause=cause)
        return None

    def _is_own(self, message: Message) -> bool:
        """Not a result or a notice, which may be folded apart from the entry that it fell in."""
        opens_turn = message.kind == "turn" and self.entries[-1].kind == "turn"
        return opens_turn or message.role == "assistant" or message.kind == "gist"

    def _fold(self, owners: Iterable[int | None]) -> None:
        for index in owners:
            if index is not None:
                self.entries[index] = evolve(self.entries[index], folded_by=len(self.entries) - 1)


def _answered(sent: Tokens, reply: Reply) -> Tokens:
    usage, output = reply.usage, reply.usage.output
    if output is None:
        written = [reply.reasoning, reply.text, *(call.arguments for call in reply.calls)]
        output = estimate_tokens("".join(written))
    if usage.input is None or usage.cache_read is None:
        return evolve(sent, output=output)
    return Tokens(usage.cache_read, max(usage.input - usage.cache_read, 0), output, reported=True)
