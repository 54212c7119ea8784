"""Running the async loop for a caller that is not async, in a notebook too."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_blocking(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """A Ctrl-C cancels the work, waits for it to tidy up, and is then raised."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _in_another_thread(start)
    # With a factory, the runner leaves the thread's current event loop as it is.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(start())


def _in_another_thread(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    started: concurrent.futures.Future[asyncio.Task[Any]] = concurrent.futures.Future()

    async def work() -> T:
        task = asyncio.current_task()
        assert task
        started.set_result(task)
        return await start()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(contextvars.copy_context().run, asyncio.run, work()).result()
        except KeyboardInterrupt:
            task = started.result()
            with contextlib.suppress(RuntimeError):  # it has just finished
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise
