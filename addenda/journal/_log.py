"""The writer of a running session. Each event goes to the journal first, then to the listeners."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterable

from attrs import evolve

from addenda import events as ev
from addenda._util.aio import in_thread
from addenda._util.log import ignoring, note_ignored
from addenda.context._data._plain import Data
from addenda.context._events import Passing, Stored, check_room
from addenda.context._messages import Place
from addenda.context._transcript import Transcript, images_of
from addenda.context._window import CacheWatch, Meter, Vocabulary
from addenda.errors import ConfigError, JournalError
from addenda.events import Event
from addenda.journal._bookmarks import Bookmark, KnownState, Position, bookmark_of
from addenda.journal._format import JOURNAL, with_images_linked
from addenda.journal._lines import EventFile, Record
from addenda.journal._sessions import Letter, StoredSession
from addenda.journal._snapshots import Snapshot
from addenda.journal._store import STORE_IS_FULL
from addenda.renderers._dialects._dialects import dialect_of, state_of
from addenda.renderers._dialects._patches import Patches

Listener = Callable[[Event], object]

_MOST_WARNINGS = 10
_RECORDS_A_BOOKMARK = 2000


class Log:
    """Records the events of one session, from any thread.

    Its views (`transcript`, `meter`, `cache`) change only through events, so opening a stored
    session brings them back just as they were. Hold `lock` to keep other threads from recording.
    """

    _marked: Position  # of the last bookmark
    _since_bookmark: int  # records
    _known: KnownState | None  # from that bookmark, until it is used

    def __init__(
        self, stored: StoredSession, vocabulary: Vocabulary, warnings: Iterable[str] = ()
    ) -> None:
        self.warnings = list(warnings)  # since it was opened, for the user and the model
        self.store = stored.store
        self.variables = stored.saved_variables()
        self.variables.when_full = self._warn_of_unsaved_variables
        self.lock = threading.RLock()
        self.is_new = True
        self.hide_secrets: Callable[[str], str] = str  # until the workspace's are known
        self._vocabulary = vocabulary
        self._listeners: list[Listener] = []
        self._start(stored, stored.lock())
        try:
            if bookmark := bookmark_of(stored, vocabulary):
                self._skip_to(bookmark)
            for record in self._journal.replay():
                self._replay(record)
            self._addresses = [stored.id, *stored.former_ids()]  # for letters that missed a handoff
        except BaseException:
            self._journal.close()
            raise

    def record(self, event: Event) -> None:
        event = _without_secrets(event, self.hide_secrets)
        self.record_as(event, *([] if isinstance(event, Passing) else [event]))

    def record_as(self, event: Event, *stored: Stored) -> None:
        """Give listeners `event`, and the journal `stored` in its place."""
        with self.lock:
            for each in stored:
                self._keep_blobs(each)
                self._journal.append(each, now := time.time())
                self._view(each, now)
            for listener in self._listeners:
                listener(event)

    def warn(self, text: str) -> None:
        """Tell the user now, and the model with the next delta."""
        text = " ".join(self.hide_secrets(text).split())[:500]
        self.warnings = [*(old for old in self.warnings if old != text), text][-_MOST_WARNINGS:]
        self.record(ev.Warned(text))

    def _warn_of_unsaved_variables(self) -> None:
        text = STORE_IS_FULL.format("the variables, which a resume would lack")
        if text not in self.warnings:
            with ignoring(JournalError):
                self.warn(text)

    def put_blob(self, data: bytes) -> str | None:
        """Keep a blob for this session. Returns its name, or None if the store has no room."""
        return self.store.put(self.id, data)

    def stored_records(self) -> list[Record]:
        """Every record, read from the store. A session that was closed unused has none."""
        return self.stored.lineage() if self.stored.exists() else []

    def read_inbox(self) -> None:
        """Record the notes and messages that other processes have posted."""
        for line, remove in self.store.letters(self._addresses):
            try:
                _, letter = JOURNAL.decode(json.loads(line))
            except (ValueError, RecursionError) as error:
                note_ignored(error)
                continue
            try:
                if isinstance(letter, ev.NoteSet):
                    check_room(letter, self.transcript.notes)
                if isinstance(letter, Letter):
                    self.record(letter)
            except ConfigError as error:
                self.warn(f"a note was dropped: {error}")
            remove()

    def snapshot(self, place: Place | None = None) -> Snapshot:
        """The session as it stood before `place`, or as it stands."""
        return evolve(self.stored.snapshot(place), present=self.transcript)

    def restore(self, snapshot: Snapshot) -> None:
        """Write a snapshot's events. If they start another session, go on in that one."""
        events = [event for event, _ in snapshot.to_write]
        with self.lock:
            if events and isinstance(events[0], ev.SessionStarted):
                self._hand_off(self.stored.sibling(events[0].id), snapshot)
            elif events:
                for event in events:
                    self.record(event)
                self.sync()

    def flush(self) -> None:
        """Wait until all that was recorded would outlast this process."""
        self._journal.flush()

    async def flushed(self) -> None:
        """`flush` for an event loop. A store on this machine has nothing to wait for."""
        if self.store.is_remote:
            await in_thread(self.flush)

    def sync(self) -> None:
        """Wait until all that was recorded would outlast this machine."""
        self._journal.sync()

    def state(self) -> tuple[Data, Patches]:
        """The dict that running the prompt gives, and the patches on the way to it."""
        known, self._known, prompt = self._known, None, self.transcript.prompt
        # A rewrite makes every later message anew, so this one stands for all before it.
        last = prompt.messages[known.count - 1 : known.count] if known else ()
        if not known or not last or last[0] is not known.last:
            return state_of(prompt, patches := Patches()), patches
        for message in prompt.messages[known.count :]:
            known.patches.note(dialect_of(prompt.system).advance(known.state, message))
        return known.state, known.patches

    def leave_bookmark(self, state: Data, patches: Patches) -> None:
        """Store a bookmark, if the journal has grown much since the last. `state` is the dict."""
        with self.lock, ignoring(JournalError):
            if self._since_bookmark >= _RECORDS_A_BOOKMARK and (
                messages := self.transcript.messages
            ):
                self._marked, self._since_bookmark = self._marked.moved_to_end(self.stored), 0
                known = KnownState(len(messages), messages[-1], state, patches)
                Bookmark(self._marked, self.transcript, self.meter, self.cache, known).store_for(
                    self.stored
                )

    def close(self) -> None:
        """Give up the lock. A new session in which nothing was said leaves nothing behind."""
        with self.lock:
            told = self.transcript
            said = told.turn or told.messages or told.notes or told.queued or told.goal
            if self.is_new and not said and not self._journal.closed:
                with ignoring(JournalError):
                    self.store.remove(self.id)
            self._journal.close()

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` with each event as it is recorded. Returns a function that stops that."""

        def deliver(event: Event) -> None:
            try:
                listener(event)
            except Exception as error:
                unsubscribe()
                self.warn(f"a listener raised {type(error).__name__}, and was dropped: {error}")

        def unsubscribe() -> None:
            with self.lock:
                self._listeners = [other for other in self._listeners if other is not deliver]

        with self.lock:
            self._listeners = [*self._listeners, deliver]
        return unsubscribe

    def save_listeners(self) -> Callable[[], None]:
        """Return a function that drops every listener that was subscribed after this call."""
        earlier = self._listeners

        def restore() -> None:
            with self.lock:
                self._listeners = [each for each in self._listeners if each in earlier]

        return restore

    def _start(self, stored: StoredSession, journal: EventFile) -> None:
        self.stored, self.id, self._journal = stored, stored.id, journal
        self.transcript, self.cache = Transcript(), CacheWatch()
        self.meter = Meter(self._vocabulary)
        self._marked, self._since_bookmark = Position(), 0
        self._known = None

    def _skip_to(self, bookmark: Bookmark) -> None:
        self.transcript = bookmark.transcript
        self.meter = bookmark.meter
        self.cache = bookmark.cache
        self._marked, self._known, self.is_new = bookmark.position, bookmark.known, False
        reader = self._journal.reader
        reader.lines.line, reader.lines.end = self._marked.number, self._marked.end
        reader.version = JOURNAL.version  # since the code that left it had written there

    def _hand_off(self, successor: StoredSession, snapshot: Snapshot) -> None:
        """Make the successor, and point this journal to it only once it is whole."""
        successor.restore(snapshot)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.store.remove, successor.id)
            on_failure.callback((journal := successor.lock()).close)
            self.variables.move_to(successor.id)
            on_failure.callback(self.variables.move_to, self.id)
            self.record(ev.BreakDeclared("handoff", self.meter.tokens))
            self.record(ev.HandedOff(successor.id, snapshot.reason))
            on_failure.pop_all()
        self._journal.close()
        self._start(successor, journal)
        self._addresses = [successor.id, *self._addresses]
        # They are not read back, since their images may hold bytes that the store has no room for.
        for event, when in snapshot.to_write:
            self._view(event, when)

    def _keep_blobs(self, event: Stored) -> None:
        """Store the blobs that an event needs, before the record that names them."""
        if self.store.keep_for(self.id, [event]):
            for image in images_of(event):
                with ignoring(JournalError):  # it is lost, and will leave the prompt
                    self.put_blob(image.data)

    def _view(self, event: Stored, when: float) -> None:
        self._since_bookmark += 1
        self.cache.add(event, when)
        self.transcript.add(event)
        self.meter.add(event, self.transcript.messages)

    def _replay(self, record: Record) -> None:
        self.is_new, event = False, record.event
        if isinstance(event, ev.RequestSent | ev.TurnEnded) and event.hash != self.transcript.hash:
            raise JournalError(
                f"{self.stored.journal_path} is damaged before line {record.line}: "
                "its messages are not those that were sent"
            )
        self._view(with_images_linked(event, self.store), record.time)


def _without_secrets(event: Event, hide: Callable[[str], str]) -> Event:
    """Put placeholders for the secrets in what a user or an application tells the model."""
    match event:
        case ev.MessageQueued() | ev.NoteSet() | ev.CallSettled():
            return evolve(event, text=hide(event.text))
        case ev.TurnStarted(instructions=str(instructions)):
            return evolve(event, instructions=hide(instructions))
        case ev.CellStarted(by="user"):
            return evolve(event, code=hide(event.code))
        case ev.CallDecided():
            return evolve(event, reason=hide(event.reason))
        case ev.GoalSet(goal):
            return ev.GoalSet(
                evolve(goal, objective=hide(goal.objective), reason=hide(goal.reason))
            )
    return event
