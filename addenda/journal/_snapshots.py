"""Snapshots: a session as it stood at one place, and the events that put a journal there.

Undo, resume, fork, handoff, a forked child and replay all start from a `Snapshot`. Its `for_`
methods add the events that each of them writes, and `restore` carries those out: that of a
`StoredSession` makes a new session, and that of a running `Session` moves it.

A journal's steps form a tree. An undo deletes nothing: it starts a branch from an earlier step.

An undo's event holds the prompt to go back to, so a reader needs only one pass, and no step's name
is used twice.
"""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from addenda import __version__
from addenda import events as ev
from addenda.context._data._plain import Data, copy_plain
from addenda.context._events import Stored
from addenda.context._messages import NO_USAGE, Place
from addenda.context._state import Change
from addenda.context._transcript import Transcript, break_between
from addenda.journal._format import JOURNAL, with_preview_only
from addenda.journal._lines import Record
from addenda.journal._variables import SavedVariables
from addenda.renderers._dialects._align import common_length
from addenda.renderers._dialects._dialects import DIALECT_1, dialect_of, state_of
from addenda.renderers._dialects._folds import net_changes

if TYPE_CHECKING:
    from addenda.journal._sessions import StoredSession


@frozen(kw_only=True)
class Snapshot:
    """A session as it stood just before `place`, or as it stands now if that is None.

    Each part is read only when it is asked for, so a snapshot costs little to take.
    """

    session: "StoredSession"
    place: Place | None
    read_records: Callable[[], Sequence[Record]]  # all that the session has, across its handoffs
    present: Transcript | None = None  # the current transcript, if the session is running
    # The events, with their times, that bring a journal to this place. A resume needs none.
    to_write: Sequence[tuple[Stored, float]] = ()
    has_variables: bool = True  # False if the sandbox is to keep those that it has
    reason: str = ""  # for a handoff
    has_past: bool = False  # whether a new session also gets what earlier steps stored

    @functools.cached_property
    def records(self) -> Sequence[Record]:
        """The records that led up to the place."""
        every = self.read_records()
        first = (n for n, record in enumerate(every) if _opens(record.event, self.place))
        return every[: next(first, None)]

    @property
    def later(self) -> Sequence[Record]:
        """The records from the place on."""
        return self.read_records()[len(self.records) :]

    @functools.cached_property
    def transcript(self) -> Transcript:
        """The prompt and the facts that go with it. A step's own request counts as sent."""
        if self.present and not self.place:
            return self.present
        cursor, request = Cursor(), self.later[:1]
        for record in (*self.records, *(r for r in request if isinstance(r.event, ev.RequestSent))):
            cursor.feed(record.event)
        return cursor.transcript

    @property
    def variables(self) -> SavedVariables:
        """The saved variables, whose newest save is the last one before the place."""
        return self.session.saved_variables(self.place)

    def for_undo(
        self, files: ev.FilesChanged, lost_tokens: Sequence[int], *, is_redo: bool
    ) -> "Snapshot":
        """Add the events that take the running session back here, and plan to change `files`.

        `lost_tokens` has the size of the system text and of each message, as the prompt is now.
        """
        assert self.place
        assert self.present
        then, now, messages = self.transcript, self.present, self.transcript.messages
        if (
            then.route
            and now.route
            and break_between(then.route, now.route) not in (None, "effort")
        ):
            messages = [evolve(message, opaque=None) for message in messages]  # of another model
        kept = common_length(messages, now.messages)
        undone = ev.Undone(
            now.next_cell,
            self.place,
            kept,
            tuple(messages[kept:]),
            frozen=then.frozen if then.frozen != now.frozen else None,
            request_ends=then.request_ends,
            answered=then.answered,
            request=tuple(then.request),
            request_turn=then.request_turn,
            goal=then.goal,
            pending=self._still_waiting(),
            files=files.changes,
            private=files.private,
            is_redo=is_redo,
        )
        lost = sum(lost_tokens[0 if undone.frozen else kept + 1 :])
        return self._writing(ev.BreakDeclared("undo", lost), undone)

    def for_fork(self, new_id: str, step: str, *, with_files: bool) -> "Snapshot":
        """Add the events of a new session that has this past, since its last handoff."""
        starts = (n for n, r in enumerate(self.records) if isinstance(r.event, ev.SessionStarted))
        first, *rest = self.records[max(starts) :]
        assert isinstance(first.event, ev.SessionStarted)
        started = evolve(
            first.event, format=JOURNAL.version, id=new_id, version=__version__, spawned_by=None
        )
        past = [
            (with_preview_only(r.event), r.time)
            for r in rest
            if not isinstance(r.event, ev.HandedOff)
        ]
        forked = ev.Forked(first.event.id, step, variables=True, files=with_files)
        now = time.time()
        return evolve(self, to_write=[(started, now), *past, (forked, now)], has_past=True)

    def for_child(self, started: ev.SessionStarted) -> "Snapshot":
        """Add the events of a child that starts from its running parent's prompt at this place.

        That prompt is a prefix of the parent's present one, so no record need be read.
        """
        assert self.place
        assert self.present
        parent = self.present
        assert parent.route
        assert parent.frozen
        messages = [message for message in parent.messages if message.place < self.place]
        last_cell = Place.parse(saved.after) if (saved := self.variables.newest_line()) else None
        ends = tuple(end for end in parent.request_ends if end <= len(messages))
        return self._writing(
            started,
            ev.Routed(parent.route),
            *(ev.NoteSet(app, text) for app, text in parent.notes.items()),
            parent.frozen,
            *map(ev.MessageAdded, messages),
            ev.Inherited(parent.turn, (), NO_USAGE, NO_USAGE, None, 0, last_cell, ends),
        )

    def for_handoff(self, started: ev.SessionStarted, gist: ev.Folded, reason: str) -> "Snapshot":
        """Add the events of a successor, which has the same totals, and `gist` for a prompt."""
        old = self.transcript
        assert old.route
        assert old.frozen
        assert gist.system
        totals = old.usage, old.turn_usage, old.goal, old.goal_steps, old.last_finished
        return evolve(self, has_variables=False, reason=reason)._writing(
            started,
            ev.Inherited(old.turn, tuple(old.request), *totals),
            ev.Routed(old.route),
            *(ev.NoteSet(app, text) for app, text in old.notes.items()),
            *old.queued,
            *old.pending.values(),
            evolve(old.frozen, system=gist.system),
            ev.MessageAdded(gist.message),
        )

    def _writing(self, *events: Stored) -> "Snapshot":
        return evolve(self, to_write=[(event, time.time()) for event in events])

    def _still_waiting(self) -> tuple[ev.CallDeferred, ...]:
        """The calls that waited here and were not decided since. None may be made twice."""
        events = [record.event for record in self.later]
        if any(isinstance(event, ev.Forked) for event in events):  # they are the original's
            return ()
        decided = {event.id for event in events if isinstance(event, ev.CallDecided)}
        return tuple(call for call in self.transcript.pending.values() if call.id not in decided)


def begins(event: Stored, place: Place | None) -> bool:
    """Whether this is the event with which the model's view of a step or a cell begins."""
    if isinstance(event, ev.MessageAdded):  # a turn's boundary, or a cell that was not run
        return event.message.place == place and event.message.kind != "gist"
    return isinstance(event, ev.RequestSent | ev.CellStarted | ev.Undone) and event.place == place


def _opens(event: Stored, place: Place | None) -> bool:
    return Place(event.turn) == place if isinstance(event, ev.TurnStarted) else begins(event, place)


def starts(records: Sequence[Record]) -> dict[Place, int]:
    """Where each turn, step and undo begins, as the index of its first record."""
    found: dict[Place, int] = {}
    for index, record in enumerate(records):
        match record.event:
            case ev.TurnStarted(turn):
                found.setdefault(Place(turn), index)
            case ev.RequestSent(place) | ev.Undone(place):
                found.setdefault(place, index)
    return found


def standing(records: Sequence[Record]) -> list[Record]:
    """The records of the branch that the session is on: all but what has been undone."""
    begins, branch, index = starts(records), [], len(records) - 1
    while index >= 0:
        branch.append(record := records[index])
        if isinstance(record.event, ev.Undone):
            index = min(begins.get(record.event.step, index), index)
        index -= 1
    return branch[::-1]


def messages_of(records: Sequence[Record]) -> list[dict[str, str]]:
    """What the user said and what each turn answered, without the cells between."""
    said = []
    for record in standing(records):
        match record.event:
            case ev.TurnStarted(text=text, images=images, by="user"):
                said.append(("user", text or " ".join(f"[{image}]" for image in images)))
            case ev.MessageQueued(text, "user"):
                said.append(("user", text))
            case ev.TurnEnded(answer=answer) if answer:
                said.append(("assistant", answer))
    return [{"role": role, "content": text} for role, text in said]


class Cursor:
    """A session as it stood after the events that were fed so far.

    The dict is read from the prompt, which is slow, so it is read only when it is asked for.
    That raises `StateError` if the prompt cannot be run.
    """

    def __init__(self) -> None:
        self.transcript = Transcript()
        self._state: Data = {}
        self._messages_read: int | None = None  # None: the whole prompt must be read again

    def feed(self, event: Stored) -> None:
        if isinstance(event, ev.SessionStarted):  # after a handoff, a new prompt begins
            self.transcript = Transcript()
        self.transcript.add(event)
        if isinstance(event, ev.PromptFrozen | ev.Folded | ev.Rebased | ev.Mended | ev.Undone):
            self._messages_read = None

    @property
    def state(self) -> Data:
        """The dict that the prompt gives. Later events change it in place."""
        self.catch_up()
        return self._state

    def catch_up(self) -> list[Change]:
        """Bring the dict up to the prompt, and return the changes since that was last done."""
        if not (frozen := self.transcript.frozen):
            return []
        dialect, messages = dialect_of(frozen.system), self.transcript.messages
        if self._messages_read is None:
            state = state_of(self.transcript.prompt)
            changes = net_changes(DIALECT_1, self._state, state)
            self._state = copy_plain(state)  # or later events would alter the changes' values
        else:
            unread = messages[self._messages_read :]
            changes = [c for message in unread for c in dialect.advance(self._state, message)]
        self._messages_read = len(messages)
        return changes


def walk(records: Iterable[Record]) -> Iterator[tuple[Record, Cursor]]:
    """Each record, with the cursor as it stands after that record."""
    cursor = Cursor()
    for record in records:
        cursor.feed(record.event)
        yield record, cursor
