"""Blocking work, awaited without holding up the event loop."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import os
import threading
from collections.abc import Callable, Collection
from typing import Any, TypeVar

T = TypeVar("T")


async def awaited(result: Any) -> Any:
    """The result of a function that may be sync or async."""
    return await result if inspect.isawaitable(result) else result


def in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Like `asyncio.to_thread`, but with a thread of its own.

    Cells and tools can block for minutes. In the loop's small shared pool they would starve
    other sessions, and one that hangs would keep the process from ending.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    context = contextvars.copy_context()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(context.run(work))
            except BaseException as error:
                # A future cannot carry StopIteration, and SystemExit would end the loop.
                usual = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if usual else RuntimeError(repr(error)))

    # Wrapped first, so that its end reaches the loop behind all that the thread has sent there.
    waiter = asyncio.wrap_future(future)
    threading.Thread(target=run, name="addenda", daemon=True).start()
    return waiter


class Stop(threading.Event):
    """Set by a cancellation, which is raised again once the work has stopped."""

    cancellation: asyncio.CancelledError | None = None

    def raise_if_set(self) -> None:
        # That very exception: anyio, and so Starlette, takes any other for a foreign one.
        if self.cancellation:
            raise self.cancellation


async def to_the_end(work: Callable[[], T], stop: Stop) -> T:
    """Await `work`. A cancellation sets `stop`, and still waits."""
    await outlast([future := in_thread(work)], stop)
    return future.result()


async def outlast(futures: Collection["asyncio.Future[Any]"], stop: Stop) -> None:
    """Wait until all are done. A cancellation only sets `stop`."""
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError as cancellation:
            stop.cancellation = cancellation
            stop.set()


async def stoppable(work: Callable[[threading.Event], T]) -> T:
    """Await `work`. A cancellation sets its event, and is raised once it has stopped."""
    stop = Stop()
    try:
        return await to_the_end(lambda: work(stop), stop)
    finally:
        stop.raise_if_set()


_background: dict[int, asyncio.AbstractEventLoop] = {}
_background_lock = threading.Lock()


def background_loop() -> asyncio.AbstractEventLoop:
    """For async work of a caller that has no event loop. By pid, since a fork loses threads."""
    with _background_lock:
        if os.getpid() not in _background:
            loop = _background[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="addenda-tools", daemon=True).start()
        return _background[os.getpid()]
