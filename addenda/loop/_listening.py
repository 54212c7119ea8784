"""Handing the events of one call to its caller, on the caller's event loop."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import TypeVar

from addenda._util.aio import Stop, awaited, outlast
from addenda.events import CellEnded, Event, TurnEnded
from addenda.journal._log import Listener, Log

T = TypeVar("T")


async def watch(log: Log, work: Callable[[], Awaitable[T]], listener: Listener | None) -> T:
    """Do `work`, and hand its events to `listener`. If that raises, the work is cancelled."""
    if listener is None:
        return await work()
    async with _listening(log, work) as (task, queue):
        try:
            while event := await _next(queue, log):
                await awaited(listener(event))
        except asyncio.CancelledError:
            await _stop(task)
            while not queue.empty():  # how it ended is worth showing too
                if event := queue.get_nowait():
                    await awaited(listener(event))
            raise
        return await task


async def events_of(log: Log, work: Callable[[], Awaitable[object]]) -> AsyncGenerator[Event, None]:
    """Yield the events recorded while `work` runs, and then raise its exception, if it had one."""
    async with _listening(log, work) as (task, queue):
        while event := await _next(queue, log):
            yield event
        await task


@contextlib.asynccontextmanager
async def _listening(
    log: Log, work: Callable[[], Awaitable[T]]
) -> AsyncIterator[tuple[asyncio.Future[T], asyncio.Queue[Event | None]]]:
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[Event | None] = asyncio.Queue()

    unsubscribe = log.subscribe(lambda event: loop.call_soon_threadsafe(queue.put_nowait, event))
    task = asyncio.ensure_future(work())
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        yield task, queue
    finally:
        unsubscribe()
        await _stop(task)


async def _next(queue: "asyncio.Queue[Event | None]", log: Log) -> Event | None:
    """The next event. Nobody is told that a cell or a turn has ended before that is stored."""
    if isinstance(event := await queue.get(), CellEnded | TurnEnded) and log.store.is_remote:
        await outlast([stored := asyncio.ensure_future(log.flushed())], stop := Stop())
        stored.result()
        if stop.is_set() and (task := asyncio.current_task()):
            task.uncancel()
            task.cancel()  # at its next wait, so that this event is still shown
    return event


async def _stop(task: asyncio.Future[T]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
