"""The account of a session: what happened in it, what became of that, and who changed each key.

`show`, `blame` and the inspector only lay this out, so they cannot disagree. Every record is in
exactly one entry.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from attrs import Factory, define, evolve, frozen

from addenda import events as ev
from addenda._util.log import ignoring
from addenda.context._events import Stored
from addenda.context._files import FileChange, net_file_changes, worth_showing
from addenda.context._messages import Place, Span
from addenda.context._state import RESERVED_KEYS, Change, paths_of
from addenda.errors import JournalError, StateError
from addenda.journal._lines import Record
from addenda.journal._snapshots import Cursor, standing, starts
from addenda.renderers._dialects._statements import read_literal

# A "cell" is one that the user ran between turns. The model's cells are part of their "step".
Kind = Literal["start", "turn", "step", "cell", "undo", "fold", "handoff", "break"]
Who = Literal["cell", "application", "user", "host", "undo", "redo"]

# What happened.


@frozen
class Entry:
    """One thing that happened in a session, such as a step, a fold or an undo."""

    kind: Kind
    name: str
    place: Place | None  # None for a break, which takes no name from the prompt
    records: Sequence[Record]
    undone: bool = False
    folded_by: int | None = None  # the index of the entry whose gist took its place
    turns_files: Sequence[FileChange] = ()  # of a turn: what the agent changed in all of it
    not_put_back: tuple[str, ...] = ()  # of an undo: the files that still have the agent's changes

    @property
    def events(self) -> list[Stored]:
        return [record.event for record in self.records]

    @property
    def failed(self) -> bool:
        return any(map(is_a_failure, self.events))


def account(records: Sequence[Record]) -> list[Entry]:
    """Divide a session's records into entries, and say what later became of each."""
    records = in_order(records)
    cuts = [n for n, record in enumerate(records) if n and _opens_an_entry(record.event)]
    bounds = list(itertools.pairwise([0, *cuts, len(records)]))
    entries = [_named(records[start:stop]) for start, stop in bounds]
    stands, begins = {id(record) for record in standing(records)}, starts(records)
    gists: list[tuple[int, Span]] = []  # those that stand and come later, the nearest first
    for index in reversed(range(len(entries))):
        entry = entries[index]
        undo = next((r for r in entry.records if isinstance(r.event, ev.Undone)), None)
        if id(undo or entry.records[0]) not in stands:
            entry = evolve(entry, undone=True)
        elif entry.place and entry.kind in ("turn", "step", "cell"):
            own = Span(step := evolve(entry.place, cell=1), step)
            entry = evolve(entry, folded_by=next((n for n, s in gists if s.covers(own)), None))
        if entry.kind == "turn":
            entry = evolve(entry, turns_files=_files_of_turn(entries, index))
        if undo and isinstance(undone := undo.event, ev.Undone):
            since = records[begins.get(undone.step, 0) : bounds[index][1]]
            entry = evolve(entry, not_put_back=_not_put_back(undone, since))
        gists[:0] = [(index, span) for span in _gists(entry) if not entry.undone]
        entries[index] = entry
    return entries


def in_order(records: Sequence[Record]) -> list[Record]:
    """The records, with each cell's changes to files in that cell's own step.

    They are recorded while the model thinks, so the journal may have them after the next request.
    """
    ordered: list[Record] = []
    cell, end_of_step = Place(0), None
    for record in records:
        at = len(ordered)
        match record.event:
            case ev.FilesChanged(place, "agent" | "unknown") if end_of_step and place <= cell:
                at, end_of_step = end_of_step, end_of_step + 1
            case ev.CellStarted(place):
                cell, end_of_step = place, None
            case ev.FilesChanged() | ev.Undone():  # which no other change may overtake
                end_of_step = None
            case event if _opens_an_entry(event):
                end_of_step = end_of_step or at
        ordered.insert(at, record)
    return ordered


def _opens_an_entry(event: Stored) -> bool:
    is_users_cell = isinstance(event, ev.CellStarted) and event.by == "user"
    return is_users_cell or isinstance(event, ev.TurnStarted | ev.RequestSent | ev.BreakDeclared)


def _named(records: Sequence[Record]) -> Entry:
    match [record.event for record in records[:2]]:
        case [ev.TurnStarted(turn), *_]:
            return Entry("turn", f"t{turn}", Place(turn), records)
        case [ev.RequestSent(place), *_]:
            return Entry("step", str(place), place, records)
        case [ev.CellStarted(place), *_]:
            return Entry("cell", str(place), place, records)
        case [ev.BreakDeclared(), ev.Undone(place, is_redo=is_redo)]:
            return Entry("undo", "redo" if is_redo else "undo", place, records)
        case [ev.BreakDeclared("rebase"), ev.Folded()]:
            return Entry("fold", "compaction", None, records)
        case [ev.BreakDeclared("fold" | "rebase" as cause), *_]:
            return Entry("fold", cause, None, records)
        case [ev.BreakDeclared("handoff"), *_]:
            return Entry("handoff", "handoff", None, records)
        case [ev.BreakDeclared(), *_]:
            return Entry("break", "break", None, records)
    return Entry("start", "start", Place(0), records)


def _gists(entry: Entry) -> list[Span]:
    messages = (e.message for e in entry.events if isinstance(e, ev.Folded | ev.MessageAdded))
    return [Span.of(message) for message in messages if message.kind == "gist"]


def _files_of_turn(entries: Sequence[Entry], index: int) -> list[FileChange]:
    later = (entries[n] for n in range(index + 1, len(entries)))
    steps = itertools.takewhile(lambda entry: entry.kind not in ("turn", "cell", "undo"), later)
    found = (e for entry in steps for e in entry.events if isinstance(e, ev.FilesChanged))
    agents = (event for event in found if event.by != "user" and event.place.step)
    return worth_showing(net_file_changes(c for event in agents for c in event.changes))


def _not_put_back(undo: ev.Undone, since: Sequence[Record]) -> tuple[str, ...]:
    """The files that an undo left alone, as it does in a conflict. The journal does not list them.

    They are those that the agent changed since the undo's step, and that are still not as then.
    """
    found = [r.event for r in since if isinstance(r.event, ev.FilesChanged)]
    found = [event for event in found if event.place >= undo.step]  # others were recorded late
    differ = {c.path for c in net_file_changes(c for e in found for c in e.changes)}
    made = {c.path for e in found if (e.by, e.place) == ("undo", undo.place) for c in e.changes}
    agents = net_file_changes(c for e in found if e.by != "user" for c in e.changes)
    left = differ - made
    return tuple(change.path for change in worth_showing(agents) if change.path in left)


def is_a_failure(event: Stored) -> bool:
    """Whether a request, a reply, a cell, a tool, a command or the turn went wrong."""
    match event:
        case ev.CellEnded(status=status):
            return status != "ok"
        case ev.TurnEnded(stop_reason=reason):
            return reason not in ("answered", "waiting")
        case ev.PermissionDecided(allowed=allowed):
            return not allowed
        case ev.ToolEnded(error=str()):
            return True
        case ev.ToolEnded(name="shell", result=str(result)):
            with ignoring(StateError):
                ran = read_literal(result)
                return isinstance(ran, dict) and ran.get("exit_code", 0) != 0
    return isinstance(event, ev.ReplyRejected | ev.RequestRetried | ev.RequestFailed)


# Who changed the dict.


@frozen
class Cause:
    """Who changed a key, and what led to it."""

    who: Who
    code: str | None = None  # the cell that made the change
    calls: tuple[str, ...] = ()  # the tool calls of the step before an application's change
    asked: str | None = None  # the user's words, in the turn that a cell or those calls served


@frozen
class Update:
    """The changes to the dict that one message stated, or that one undo made."""

    entry: int  # its index
    place: str  # or "start" for the block, and the entry's name for a gist
    changes: Sequence[Change]
    causes: dict[str, Cause]  # for each top-level key that it changes


def updates(entries: Sequence[Entry]) -> Iterator[Update]:
    """Every update of the dict, in order. Applied to an empty dict, they give each step's."""
    cursor, recent = Cursor(), _Recent()
    for index, entry in enumerate(entries):
        for record in entry.records:
            cursor.feed(event := record.event)
            recent.add(event)
            if not (place := _place_of_update(event, entry)):
                continue
            try:
                changes = cursor.catch_up()
            except (StateError, LookupError, TypeError) as error:
                raise JournalError(
                    f"{recent.id} is damaged at line {record.line}: {error}"
                ) from None
            if keys := dict.fromkeys(str(path[0]) for c in changes for path in paths_of(c)):
                yield Update(index, place, changes, {key: recent.cause(key, event) for key in keys})


def _place_of_update(event: Stored, entry: Entry) -> str | None:
    match event:
        case ev.MessageAdded(message) if message.kind != "gist":
            return str(message.place)
        case ev.Undone(place):
            return str(place)
        case ev.PromptFrozen() if entry.kind == "handoff":
            return None  # that block is whole only with the gist that follows it
        case ev.PromptFrozen():
            return "start"
        case ev.MessageAdded() | ev.Folded() | ev.Rebased() | ev.Mended():
            return entry.name
    return None


@define
class _Recent:
    """Follows a session's events, and remembers the recent ones that could have changed a key."""

    id: str = ""
    asked: str | None = None
    calls: list[str] = Factory(list)
    cell: ev.CellStarted | None = None
    in_cell: bool = False
    of_goal: Cause = Cause("user")

    def add(self, event: Stored) -> None:
        match event:
            case ev.SessionStarted():
                self.id = event.id
            case ev.TurnStarted(text=text):
                self.asked, self.calls = text, []
            case ev.RequestSent():
                self.calls = []
            case ev.CellStarted():
                self.cell, self.in_cell = event, True
                if event.by == "user":
                    self.asked, self.calls = None, []
            case ev.CellEnded():
                self.in_cell = False
            case ev.ToolStarted(name=name, arguments=arguments):
                self.calls.append(f"{name}({arguments})")
            case ev.GoalSet() if self.cell and self.in_cell:
                self.of_goal = self._by(self.cell)
            case ev.GoalSet(goal):
                self.of_goal = Cause(
                    "host" if goal.status in ("out of budget", "blocked") else "user"
                )

    def cause(self, key: str, event: Stored) -> Cause:
        """The cause of the change to a top-level key that `event` brought."""
        if isinstance(event, ev.Undone):
            return Cause("redo" if event.is_redo else "undo")
        if key == "goal":
            return self.of_goal
        if key in ("notes", "turn"):
            return Cause("user")
        if key not in RESERVED_KEYS:
            return Cause("application", None, tuple(self.calls), self.asked if self.calls else None)
        if key in ("memory", "symbols") and self.cell and isinstance(event, ev.MessageAdded):
            kind = "notice" if self.cell.by == "user" else "result"
            if (event.message.place, event.message.kind) == (self.cell.place, kind):
                return self._by(self.cell)
        return Cause("host")

    def _by(self, cell: ev.CellStarted) -> Cause:
        return Cause("user" if cell.by == "user" else "cell", cell.code, asked=self.asked)
