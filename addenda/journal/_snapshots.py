"""A session as it stood at a step."""

from collections.abc import Iterable, Iterator, Sequence

from addenda import events as ev
from addenda.context._data._plain import Data, copy_plain
from addenda.context._events import Stored
from addenda.context._messages import Place
from addenda.context._state import Change
from addenda.context._transcript import Transcript
from addenda.journal._lines import Record
from addenda.renderers._dialects._dialects import DIALECT_1, dialect_of, state_of
from addenda.renderers._dialects._folds import net_changes

# A journal's steps as a tree. An undo deletes nothing: it starts a branch from an earlier step.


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


# The one replay of a session's events. The running agent and every report use it.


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
