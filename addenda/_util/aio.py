"""Calling between blocking code and asyncio, in both directions, and helpers for callbacks."""

import asyncio
import collections
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import threading
from collections.abc import Callable, Collection, Coroutine
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from addenda.errors import SessionBusyError

T = TypeVar("T")

_background: dict[int, asyncio.AbstractEventLoop] = {}
_background_lock = threading.Lock()
_queues = WeakKeyDictionary[asyncio.AbstractEventLoop, collections.deque[Callable[[], object]]]()

# Awaiting blocking work


async def awaited(result: Any) -> Any:
    """Await `result` if it is awaitable, so that a callback may be sync or async."""
    return await result if inspect.isawaitable(result) else result


def started_thread(name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
    """A daemon thread that is already running `work`, so that any other thread may join it."""
    thread = threading.Thread(target=work, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Run `work` like `asyncio.to_thread`, but in a thread of its own.

    Cells and tools can block for minutes. In the loop's small shared pool they would starve other
    sessions, and one that hangs would keep the process from ending.
    """
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[T] = loop.create_future()

    def run() -> None:
        if future.cancelled():
            return
        try:
            end = partial(future.set_result, context.run(work))
        except BaseException as error:
            # A future cannot carry StopIteration, and SystemExit would end the loop.
            usual = isinstance(error, Exception) and not isinstance(error, StopIteration)
            end = partial(future.set_exception, error if usual else RuntimeError(repr(error)))
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_in_a_round_of_its_own, lambda: future.done() or end())

    started_thread("addenda", run)
    return future


def _in_a_round_of_its_own(callback: Callable[[], object]) -> None:
    """Call back after those that came earlier, one in each round of the event loop.

    A loop looks at its timers and sockets only between rounds. If twenty agents were woken in one,
    the application would have to wait for a step of each.
    """
    loop = asyncio.get_running_loop()
    queue = _queues.setdefault(loop, collections.deque())

    def call_first() -> None:
        queue.popleft()()
        if queue:
            loop.call_soon(call_first)

    queue.append(callback)
    if len(queue) == 1:
        loop.call_soon(call_first)


class Stop(threading.Event):
    """An event that a cancellation sets. It keeps the cancellation, to raise once work stops."""

    cancellation: asyncio.CancelledError | None = None

    def raise_if_set(self) -> None:
        # Raise the original: anyio, and so Starlette, would not know a new one as its own.
        if self.cancellation:
            raise self.cancellation


async def to_the_end(work: Callable[[], T], stop: Stop) -> T:
    """Run `work` in a thread, and wait for its result. A cancellation only sets `stop`."""
    await outlast([future := in_thread(work)], stop)
    return future.result()


async def outlast(futures: Collection["asyncio.Future[Any]"], stop: Stop) -> None:
    """Wait until all of `futures` are done. A cancellation only sets `stop`."""
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError as cancellation:
            stop.cancellation = cancellation
            stop.set()


def discard_error(done: "asyncio.Future[Any]") -> None:
    """Mark the error of abandoned work as read, so that asyncio does not print it."""
    if not done.cancelled():
        done.exception()


async def stoppable(work: Callable[[threading.Event], T]) -> T:
    """Run `work` in a thread, and give it an event that tells it to stop.

    A cancellation sets that event, and is raised once the work has stopped.
    """
    stop = Stop()
    try:
        return await to_the_end(lambda: work(stop), stop)
    finally:
        stop.raise_if_set()


# Running async work from blocking code


def background_loop() -> asyncio.AbstractEventLoop:
    """The shared event loop that runs async work for callers that have no loop.

    There is one for each process id, since a fork loses the thread that runs it.
    """
    with _background_lock:
        if os.getpid() not in _background:
            loop = _background[os.getpid()] = asyncio.new_event_loop()
            started_thread("addenda-tools", loop.run_forever)
        return _background[os.getpid()]


class Blocking:
    """Runs coroutines for a caller that is not async, in a notebook too.

    All of an agent's turns share one event loop, since async tools may hold things bound to it.
    """

    def __init__(self) -> None:
        # With a factory, the runner leaves the thread's current event loop as it is.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._in_use = threading.Lock()
        self._closed = False
        self._task: asyncio.Task[Any] | None = None

    def run(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run the coroutine that `start` makes, and return its result.

        A Ctrl-C cancels the work, waits for it to tidy up, and is then raised.
        """

        async def work() -> T:
            self._task = asyncio.current_task()
            return await start()

        if not self._in_use.acquire(blocking=False):
            raise SessionBusyError("the session is in the middle of a turn")
        context = contextvars.copy_context()
        try:
            return self._outside_any_loop(lambda: self._runner.run(work(), context=context))
        finally:
            self._in_use.release()
            if self._closed:
                self.close()

    def close(self) -> None:
        """Close the event loop: at once, or when the turn that is running has ended."""
        self._closed = True
        if self._in_use.acquire(blocking=False):
            try:
                self._outside_any_loop(self._runner.close)
            finally:
                self._in_use.release()

    def _outside_any_loop(self, work: Callable[[], T]) -> T:
        if not loop_is_running():
            return work()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(work).result()
            except KeyboardInterrupt:
                if self._task and not self._task.done():
                    self._task.get_loop().call_soon_threadsafe(self._task.cancel)
                raise


def loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


# Callbacks, and objects that a user supplied


def do_nothing(*_: object) -> None:
    """The default of a callback that only reports."""


def always_yes(*_: object) -> bool:
    """The default of a callback that asks for consent."""
    return True


def close_if_possible(thing: object) -> None:
    if close := getattr(thing, "close", None):
        close()
