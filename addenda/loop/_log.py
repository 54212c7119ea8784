"""Where events go: to the journal first, then to the views that are made from them."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from addenda.context._events import Event, OutputStreamed, TextStreamed
from addenda.context._meter import Meter
from addenda.context._transcript import Transcript
from addenda.context._vocabulary import Vocabulary
from addenda.loop._advice import awaited
from addenda.loop._cache_watch import CacheWatch
from addenda.loop._journal import Journal

T = TypeVar("T")
Listener = Callable[[Event], object]


class Log:
    def __init__(self, journal: Journal, vocabulary: Vocabulary) -> None:
        self.journal = journal
        self.transcript = Transcript()
        self.meter = Meter(vocabulary)
        self.cache = CacheWatch()
        self._listeners: list[Listener] = []
        self._lock = threading.RLock()  # notes come from any thread

    def record(self, event: Event) -> None:
        with self._lock:
            if not isinstance(event, TextStreamed | OutputStreamed):
                self.journal.append(event, now := time.time())
                self.cache.add(event, now)
                self.transcript.add(event)
                self.meter.add(event)
            for listener in self._listeners:
                listener(event)

    def close(self) -> None:
        """A session in which nothing was said leaves nothing behind."""
        with self._lock:
            told = self.transcript
            self.journal.close(discard=not (told.turn or told.notes or told.queued))

    async def watch(self, work: Callable[[], Awaitable[T]], listener: Listener | None) -> T:
        """Do `work`, and hand its events to `listener`. If that raises, the work is cancelled."""
        if listener is None:
            return await work()
        results: list[T] = []

        async def keep_result() -> None:
            results.append(await work())

        async with contextlib.aclosing(self.events_of(keep_result)) as events:
            async for event in events:
                await awaited(listener(event))
        return results[0]

    async def events_of(self, work: Callable[[], Awaitable[object]]) -> AsyncGenerator[Event, None]:
        """The events recorded while `work` runs, and then its exception, if it raised one."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Event | None] = asyncio.Queue()

        def enqueue(event: Event) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, event)

        self._listeners = [*self._listeners, enqueue]
        task = asyncio.ensure_future(work())
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                yield event
            await task
        finally:
            self._listeners = [other for other in self._listeners if other is not enqueue]
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
