"""Where a running session's events go: to its journal first, then to its views and listeners."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

from attrs import evolve

from addenda import events as ev
from addenda._util.aio import awaited
from addenda._util.log import ignoring
from addenda.context._events import Passing, Stored, check_room
from addenda.context._transcript import Transcript
from addenda.context._window import CacheWatch, Meter, Vocabulary
from addenda.errors import ConfigError, JournalError
from addenda.events import Event
from addenda.journal._folder import SessionFolder
from addenda.journal._inbox import take_letters
from addenda.journal._lines import EventFile, Record
from addenda.journal._payloads import images_of, needed_blobs, with_images_linked
from addenda.journal._snapshots import Cursor
from addenda.journal._variables import SavedVariables

T = TypeVar("T")
Listener = Callable[[Event], object]

_MOST_WARNINGS = 10


class Log:
    """The writer of one session. Events may be recorded from any thread.

    Its views (`transcript`, `meter`, `cache`) change only through events, so opening a stored
    session brings them back just as they were.
    """

    def __init__(
        self, folder: SessionFolder, vocabulary: Vocabulary, warnings: Iterable[str] = ()
    ) -> None:
        self.warnings = list(warnings)  # since it was opened, for the user and the model
        self.is_new = True
        self._vocabulary = vocabulary
        self._listeners: list[Listener] = []
        self._lock = threading.RLock()
        self._store = folder.blob_store()
        self.variables = SavedVariables(folder.path, self._store)
        self._start(folder, folder.open_journal())
        try:
            for record in self._journal.replay():
                self._replay(record)
            self._inboxes = folder.inboxes()
        except BaseException:
            self._journal.close()
            raise

    @property
    def transcript(self) -> Transcript:
        return self.cursor.transcript

    def record(self, event: Event) -> None:
        self.record_as(event, *([] if isinstance(event, Passing) else [event]))

    def record_as(self, event: Event, *stored: Stored) -> None:
        """Give listeners `event`, and the journal `stored` in its place."""
        with self._lock:
            for each in stored:
                self._keep_blobs(each)
                self._journal.append(each, now := time.time())
                self._view(each, now)
            for listener in self._listeners:
                listener(event)

    def warn(self, text: str) -> None:
        """Tell the user now, and the model with the next delta."""
        text = " ".join(text.split())[:500]
        self.warnings = [*(old for old in self.warnings if old != text), text][-_MOST_WARNINGS:]
        self.record(ev.Warned(text))

    def put_blob(self, data: bytes) -> str | None:
        """Returns its name, or None if the store has no room for it."""
        return self._store.put(data, self.folder.path)

    def get_blob(self, name: str) -> bytes | None:
        return self._store.get(name)

    def stored_records(self) -> list[Record]:
        """All of them, read from the disk, with those from before any handoffs."""
        records = self.folder.lineage()
        return [evolve(r, event=with_images_linked(r.event, self._store)) for r in records]

    def read_inbox(self) -> None:
        """Record the notes and messages that other processes have posted."""
        for letter in take_letters(self._inboxes):
            try:
                if isinstance(letter, ev.NoteSet):
                    check_room(letter, self.transcript.notes)
                self.record(letter)
            except ConfigError as error:
                self.warn(f"a note was dropped: {error}")

    def hand_off(self, successor: SessionFolder, seed: Iterable[Stored], reason: str) -> None:
        """Go on in `successor`'s journal, which starts with `seed`.

        The old journal points to the new one only once that is whole. `seed` is read under the
        lock, so that it misses no note or message that another thread records.
        """
        with self._lock:
            events, journal = list(seed), successor.open_journal()
            try:
                if parent_id := self.folder.parent_id:
                    successor.mark_as_child_of(parent_id)
                self.variables.move_to(successor.path)
                for event in events:
                    journal.append(event, time.time())
                journal.sync()
                self.record(ev.BreakDeclared("handoff", self.meter.tokens))
                self.record(ev.HandedOff(successor.id, reason))
            except JournalError:
                self.variables.move_to(self.folder.path)
                successor.discard()
                journal.close()
                raise
            self._journal.close()
            self._start(successor, journal)
            for event in events:
                self._view(event, time.time())
            self._inboxes = successor.inboxes()

    def sync(self) -> None:
        self._journal.sync()

    def close(self) -> None:
        """A new session in which nothing was said leaves nothing behind."""
        with self._lock:
            told = self.transcript
            said = told.turn or told.messages or told.notes or told.queued or told.goal
            if self.is_new and not said and not self._journal.closed:
                self.folder.discard()
            self._journal.close()

    def _start(self, folder: SessionFolder, journal: EventFile) -> None:
        self.folder, self._journal, self.cursor = folder, journal, Cursor()
        self.meter, self.cache = Meter(self._vocabulary), CacheWatch()

    def _keep_blobs(self, event: Stored) -> None:
        """Before the record that names them."""
        if needed := needed_blobs(event):
            self.folder.pin(needed)
            for image in images_of(event):
                with ignoring(JournalError):  # it is lost, and will leave the prompt
                    self.put_blob(image.data)
            self._store.share(needed, self._store, self.folder.path)  # as after a handoff

    def _view(self, event: Stored, when: float) -> None:
        self.cache.add(event, when)
        self.cursor.feed(event)
        self.meter.add(event, self.transcript.messages)

    def _replay(self, record: Record) -> None:
        self.is_new, event = False, record.event
        if isinstance(event, ev.RequestSent | ev.TurnEnded) and event.hash != self.transcript.hash:
            raise JournalError(
                f"{self._journal.path} is damaged before line {record.line}: "
                "its messages are not those that were sent"
            )
        self._view(with_images_linked(event, self._store), record.time)

    # Listening

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` with each event as it is recorded. Returns what stops that."""

        def deliver(event: Event) -> None:
            try:
                listener(event)
            except Exception as error:
                unsubscribe()
                self.warn(f"a listener raised {type(error).__name__}, and was dropped: {error}")

        def unsubscribe() -> None:
            with self._lock:
                self._listeners = [other for other in self._listeners if other is not deliver]

        with self._lock:
            self._listeners = [*self._listeners, deliver]
        return unsubscribe

    def save_listeners(self) -> Callable[[], None]:
        """Returns what drops each listener that is subscribed from now until then."""
        earlier = self._listeners

        def restore() -> None:
            with self._lock:
                self._listeners = [each for each in self._listeners if each in earlier]

        return restore

    async def watch(self, work: Callable[[], Awaitable[T]], listener: Listener | None) -> T:
        """Do `work`, and hand its events to `listener`. If that raises, the work is cancelled."""
        if listener is None:
            return await work()
        async with self._listening(work) as (task, queue):
            try:
                while event := await queue.get():
                    await awaited(listener(event))
            except asyncio.CancelledError:
                await _stop(task)
                while not queue.empty():  # how it ended is worth showing too
                    if event := queue.get_nowait():
                        await awaited(listener(event))
                raise
            return await task

    async def events_of(self, work: Callable[[], Awaitable[object]]) -> AsyncGenerator[Event, None]:
        """The events recorded while `work` runs, and then its exception, if it raised one."""
        async with self._listening(work) as (task, queue):
            while event := await queue.get():
                yield event
            await task

    @contextlib.asynccontextmanager
    async def _listening(
        self, work: Callable[[], Awaitable[T]]
    ) -> AsyncIterator[tuple[asyncio.Future[T], asyncio.Queue[Event | None]]]:
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Event | None] = asyncio.Queue()

        unsubscribe = self.subscribe(
            lambda event: loop.call_soon_threadsafe(queue.put_nowait, event)
        )
        task = asyncio.ensure_future(work())
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            yield task, queue
        finally:
            unsubscribe()
            await _stop(task)


async def _stop(task: asyncio.Future[T]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
