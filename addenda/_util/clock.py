"""The clock by which a session measures how long something has taken, and waits.

Use it as `clock.monotonic()`, so that a test can move it forward and need not sleep. The time of
day is always read from `time.time`, which a program may patch to simulate a long session.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

monotonic: Callable[[], float] = time.monotonic


async def wait(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set, or until so much time has passed."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
