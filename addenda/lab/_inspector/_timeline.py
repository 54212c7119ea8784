"""A session as the entries of a timeline, with what the page says about each event.

An entry holds its changes to the dict, never the dict itself.
"""

import itertools
import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal

from attrs import Factory, evolve, frozen

from addenda import events as ev
from addenda.context._data._images import Image
from addenda.context._events import Stored
from addenda.context._files import worth_showing
from addenda.context._messages import Message, Place, Reply
from addenda.context._state import Change, paths_of
from addenda.context._window import estimate_tokens
from addenda.errors import JournalError, StateError
from addenda.journal._lines import Record
from addenda.journal._snapshots import Cursor, standing, starts
from addenda.lab._causes import Causes
from addenda.renderers._dialects._dialects import NEWEST_DIALECT
from addenda.renderers._for_people import render_usage
from addenda.renderers._literals import literal
from addenda.renderers._replies._code import sound_fence
from addenda.renderers._values import cut_text
from addenda.workspace._trees import Contents, render_file_diffs

if TYPE_CHECKING:
    from addenda.lab._sessions import History

Kind = Literal["start", "turn", "step", "fold", "break", "handoff"]

_BREAKS: dict[str, Kind] = {"fold": "fold", "rebase": "fold", "handoff": "handoff", "undo": "break"}
_TOOL_CHARS = 2000  # the model read only what the cell showed
_DIFF_CHARS, _MOST_DIFFS = 10_000, 30
_CHANGED_BY = {
    "agent": "changed by the agent",
    "user": "changed by the user",
    "unknown": "changed by the user, a job or an interrupted cell",
    "undo": "put back",
}


@frozen
class Part:
    """One labelled piece of an entry, such as a message, a cell or its result.

    A "note" is one line. A "detail" or "child" is closed at first. An "image" has a `url`.
    """

    kind: Literal[
        "user", "prose", "code", "result", "delta", "note", "detail", "image", "diff", "child"
    ]
    label: str
    text: str
    tone: Literal["", "error", "warning"] = ""
    aside: str = ""
    url: str = ""


@frozen
class Tokens:
    """One request's tokens, for the strip along the steps."""

    cached: int
    fresh: int  # including those written to the cache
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
    cause: str = ""  # the reason for its break or its cache miss


@frozen
class Timeline:
    """All that the inspector shows of a session."""

    sessions: tuple[str, ...]
    models: tuple[str, ...]
    cost: float | None
    entries: tuple[Entry, ...]


def timeline(history: "History") -> Timeline:
    """Build the timeline of a session, with those that it was handed off from and to."""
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

    def __init__(self, history: "History") -> None:
        self._history = history
        self._contents = Contents(history._stored.store)
        self._stands = starts(standing(history.records))
        self.sessions: list[str] = []
        self.entries: list[Entry] = []
        self.cursor, self._causes = Cursor(), Causes()
        self._owners: list[int | None] = []  # for each message of the prompt, its entry's index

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
        """Whether a message is the current entry's own, so that folding it folds the entry.

        A result or a notice is not, since it may be folded apart from the entry that it fell in.
        """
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


# What the page says about each event.


def add_parts(parts: list[Part], event: Stored) -> None:
    """Add what `event` shows to the parts that came before it."""
    if isinstance(event, ev.CellStarted) and parts and parts[-1].label == "Model":
        parts[-1:] = _without_cell(parts[-1], event.code)
    parts += _words(event)
    if isinstance(event, ev.TurnStarted | ev.CellEnded):
        parts += map(_picture, event.images)


def _without_cell(said: Part, code: str) -> list[Part]:
    """The model's words without the fence that ran, which is shown as the cell."""
    fence = sound_fence(said.text)
    if not fence or fence.code != code:
        return [said]
    words = (said.text[: fence.start] + said.text[fence.end :]).strip()
    return [evolve(said, text=words)] if words else []


def files_part(event: ev.FilesChanged, contents: Contents) -> Iterator[Part]:
    diffs = render_file_diffs(event.changes, contents.of)
    if shown := [cut_text(diff, _DIFF_CHARS) for diff in itertools.islice(diffs, _MOST_DIFFS)]:
        more = len(worth_showing(event.changes)) - len(shown)
        text = "\n".join([*shown, f"and {more:,} more"] if more else shown)
        yield Part("diff", "Files", text, aside=_CHANGED_BY[event.by])


def child_part(parent: "History", ended: ev.ChildEnded) -> Part:
    """A child's task, cells and answer, with its own children's indented under them."""
    aside = f"{ended.stop_reason}; {render_usage(ended.usage)}"
    tone: Literal["", "warning"] = "" if ended.stop_reason == "answered" else "warning"
    if not (child := parent._child(ended.id)):
        return Part("child", f"Child {ended.id}", "Its journal is not here.", tone, aside)
    parts: list[Part] = []
    for event in child._own_events():
        if isinstance(event, ev.ChildEnded):
            parts.append(child_part(child, event))
        else:
            add_parts(parts, event)
    lines = [
        f"{part.label}:\n{textwrap.indent(_cut(part.text), '    ')}"
        for part in parts
        if part.kind in ("user", "prose", "code", "result", "child")
    ]
    return Part("child", f"Child {ended.id}", "\n".join(lines), tone, aside)


def _picture(image: Image) -> Part:
    try:
        return Part("image", "Image", str(image), url=image.url)
    except JournalError as error:
        return Part("note", "Image", str(error), "warning")


def _words(event: Stored) -> Iterator[Part]:
    match event:
        case ev.TurnStarted(_, text, by=by):
            yield Part("user", by.capitalize(), text)
        case ev.MessageAdded(message) | ev.Folded(message=message):
            yield from _message(message)
        case ev.PromptFrozen(system):
            yield Part("detail", "System text", system.text)
        case ev.ReplyReceived(_, reply, _, miss):
            if miss:
                lost = f"{miss.tokens:,} tokens were not served: {miss.cause}"
                yield Part("note", "Cache miss", lost, "warning")
            if reply.reasoning:
                yield Part("detail", "Reasoning", reply.reasoning)
        case ev.CellStarted(place, code):
            yield Part("code", "Cell" if place.cell == 1 else f"Cell {place.cell}", code)
        case ev.ToolStarted(name=name, arguments=arguments):
            yield Part("detail", f"Called {name}", _cut(arguments))
        case ev.ToolEnded(name=name, error=str(error)):
            yield Part("detail", f"{name} raised", _cut(error), "warning")
        case ev.CellEnded(_, result, "ok", seconds):
            yield Part("result", "Result", result, aside=_duration(seconds))
        case ev.CellEnded(_, result, status, seconds):
            yield Part("result", status.capitalize(), result, "error", _duration(seconds))
        case ev.Rebased(sections=[*_, (_, section)]):
            delta = NEWEST_DIALECT.split_section(section)[0]
            yield Part("delta", "Net delta", delta, aside="in place of the earlier deltas")
        case ev.Mended(message=Message() as message):
            yield Part("detail", f"{message.place}, as it is sent from now on", message.text)
        case ev.Completed(reply=reply, kept_warm=True):
            yield Part("note", "Cache renewed", render_usage(reply.usage))
        case ev.Completed(_, prompt, reply, seconds):
            exchange = f"{_cut(prompt)}\n\n→ {_cut(reply.text)}"
            yield Part("detail", "Side call to the model", exchange, aside=_duration(seconds))
        case _ if note := _note(event):
            yield note


def _message(message: Message) -> Iterator[Part]:
    if message.role == "assistant":
        if message.text:
            yield Part("prose", "Model", message.text)
        return
    delta, body = NEWEST_DIALECT.split_section(message.text)
    if message.kind == "gist":
        yield Part("prose", "Gist", body, aside=f"for {message.place} to {message.until}")
    elif body and message.kind in ("notice", "aside"):
        yield Part("prose", "Host" if message.kind == "notice" else "Added message", body)
    if delta and message.kind == "gist":
        yield Part("delta", "Net delta", delta, aside="in place of the folded steps")
    elif delta:
        yield Part("delta", "Delta", delta, aside="appended to the prompt")


def _note(event: Stored) -> Part | None:
    match event:
        case ev.SessionStarted(id=name, version=version):
            return Part("note", "Session", f"{name}, recorded by addenda {version}")
        case ev.Routed(route):
            return Part("note", "Model", f"{route.provider}:{route.model}")
        case ev.BreakDeclared(cause, tokens, reason):
            lost = f"{cause}: a cache can no longer serve {tokens:,} tokens"
            return Part("note", "Declared break", f"{lost}; {reason}" if reason else lost)
        case ev.Decided(_, action, reason) if action != "continue":
            return Part("note", "Policy", f"{action}: {reason}")
        case ev.HandedOff(to, reason):
            return Part("note", "Handed off", f"to {to}: {reason}")
        case ev.Forked(source, at):
            return Part("note", "Forked", f"from {source}, at {at}")
        case ev.RequestRetried(error=error, wait=wait):
            return Part("note", "Retried", f"after {_duration(wait)}: {error}", "warning")
        case ev.RequestFailed(error=error):
            return Part("note", "Request failed", error, "error")
        case ev.ReplyRejected(_, reason):
            return Part("note", "Reply rejected", reason, "error")
        case ev.PermissionDecided(_, key, allowed):
            return Part("note", "Allowed", key) if allowed else Part("note", "Denied", key, "error")
        case ev.CallDeferred(request_id, action=action):
            return Part("note", "Waits", f"{request_id}: {_cut(action)}", "warning")
        case ev.CallDecided(request_id, allowed, reason):
            return Part(
                "note", "Allowed" if allowed else "Denied", f"{request_id} {reason}".strip()
            )
        case ev.Undone(step=step, is_redo=is_redo):
            return Part("note", "Redo" if is_redo else "Undo", f"back to before {step}")
        case ev.Warned(text):
            return Part("note", "Warning", text, "warning")
        case ev.Said(text):
            return Part("note", "Said", text)
        case ev.TurnEnded(stop_reason=reason, error=error) if reason not in ("answered", "waiting"):
            return Part("note", "Turn stopped", f"{reason}: {error}" if error else reason, "error")
    return None


def _cut(text: str) -> str:
    left = len(text) - _TOOL_CHARS
    return f"{text[:_TOOL_CHARS]}… [{left:,} more characters]" if left > 0 else text


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
