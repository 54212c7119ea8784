"""The clock that a session's decisions go by, such as whether a cache has expired.

Use it as `clock.now()`, so that a test can move it forward and need not sleep.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

now: Callable[[], float] = time.time
monotonic: Callable[[], float] = time.monotonic


async def wait(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set, or until `seconds` have passed."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
