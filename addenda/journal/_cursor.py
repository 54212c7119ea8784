"""The one replay of a session's events. The running agent and every report use it."""

from collections.abc import Iterable, Iterator

from addenda import events as ev
from addenda.context._api import Change, Data, Stored, Transcript, copy_plain
from addenda.journal._lines import Record
from addenda.renderers._api import DIALECT_1, dialect_of, net_changes, state_of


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
