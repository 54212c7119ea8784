"""Where events go: to the journal first, then to the views that are made from them."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import TypeVar

from addenda._util.aio import awaited
from addenda.context._api import CacheWatch, Meter, Passing, Stored, Transcript, Vocabulary
from addenda.errors import JournalError
from addenda.events import BreakDeclared, Event, HandedOff, RequestSent, TurnEnded
from addenda.loop._journal import Journal
from addenda.loop._records import Record

T = TypeVar("T")
Listener = Callable[[Event], object]


class Log:
    def __init__(self, journal: Journal, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._listeners: list[Listener] = []
        self._lock = threading.RLock()  # notes come from any thread
        self._start(journal)
        self.is_new = True
        try:
            for record in journal.replay():
                self._replay(record)
        except BaseException:
            journal.close()
            raise

    def record(self, event: Event) -> None:
        with self._lock:
            if not isinstance(event, Passing):
                self.journal.append(event, now := time.time())
                self._view(event, now)
            for listener in self._listeners:
                listener(event)

    def move_to(self, journal: Journal, seed: list[Stored], farewell: HandedOff) -> None:
        """Go on in another journal. The old one points to it only once it is whole."""
        with self._lock:
            try:
                for event in seed:
                    journal.append(event, time.time())
                journal.sync()
                self.record(BreakDeclared("handoff", self.meter.tokens))
                self.record(farewell)
            except JournalError:
                journal.close(discard=True)
                raise
            self.journal.close()
            self._start(journal)
            for event in seed:
                self._view(event, time.time())

    def close(self) -> None:
        """A session in which nothing was said leaves nothing behind."""
        with self._lock:
            told = self.transcript
            said = told.turn or told.messages or told.notes or told.queued or told.goal
            self.journal.close(discard=self.is_new and not said)

    def _start(self, journal: Journal) -> None:
        self.journal, self.transcript = journal, Transcript()
        self.meter, self.cache = Meter(self._vocabulary), CacheWatch()

    def _view(self, event: Stored, when: float) -> None:
        self.cache.add(event, when)
        self.transcript.add(event)
        self.meter.add(event)

    def _replay(self, record: Record) -> None:
        self.is_new, event = False, record.event
        if isinstance(event, RequestSent | TurnEnded) and event.hash != self.transcript.hash:
            raise JournalError(
                f"{self.journal.path} is damaged before line {record.line}: "
                "its messages are not those that were sent"
            )
        self._view(event, record.time)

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

        def enqueue(event: Event) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, event)

        self._listeners = [*self._listeners, enqueue]
        task = asyncio.ensure_future(work())
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            yield task, queue
        finally:
            self._listeners = [other for other in self._listeners if other is not enqueue]
            await _stop(task)


async def _stop(task: asyncio.Future[T]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
