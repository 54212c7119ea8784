"""Running the async loop for a caller that is not async, in a notebook too."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from addenda.errors import SessionBusyError

T = TypeVar("T")


class Blocking:
    """One event loop for all of an agent's turns, since async tools may hold things bound to it."""

    def __init__(self) -> None:
        # With a factory, the runner leaves the thread's current event loop as it is.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._in_use = threading.Lock()
        self._closed = False
        self._task: asyncio.Task[Any] | None = None

    def run(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """A Ctrl-C cancels the work, waits for it to tidy up, and is then raised."""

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
        """Now, or else when the turn that is running has ended."""
        self._closed = True
        if self._in_use.acquire(blocking=False):
            try:
                self._outside_any_loop(self._runner.close)
            finally:
                self._in_use.release()

    def _outside_any_loop(self, work: Callable[[], T]) -> T:
        if not _loop_is_running():
            return work()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(work).result()
            except KeyboardInterrupt:
                if self._task and not self._task.done():
                    self._task.get_loop().call_soon_threadsafe(self._task.cancel)
                raise


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
