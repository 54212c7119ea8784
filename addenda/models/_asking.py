"""Getting one reply from a model: reading its stream, and trying again after a passing fault."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from addenda._util.callbacks import do_nothing
from addenda.context._api import Prompt, Reply
from addenda.errors import ModelError
from addenda.models._protocol import Fragment, Model

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.5, 8.0, 120.0


async def read_stream(
    model: Model, prompt: Prompt, on_fragment: Callable[[Fragment], object]
) -> Reply:
    async with contextlib.AsyncExitStack() as stack:
        parts = model.stream(prompt)
        if isinstance(parts, AsyncGenerator):
            stack.push_async_callback(parts.aclose)
        async for part in parts:
            if isinstance(part, Reply):
                return part
            on_fragment(part)
    raise ModelError("the model's stream ended without a reply", "transient")


async def with_retries(
    ask: Callable[[], Awaitable[T]],
    max_retries: int,
    on_retry: Callable[[int, ModelError, float], object] = do_nothing,
) -> T:
    """`on_retry` gets the number of the try that failed, its error, and the wait in seconds."""
    attempt = 0
    while True:
        try:
            return await ask()
        except ModelError as error:
            attempt += 1
            wait = _backoff(attempt) if error.retry_after is None else error.retry_after
            if error.fault != "transient" or attempt > max_retries:
                raise
            if wait > _LONGEST_ASKED_WAIT:
                raise ModelError(f"{error} (it asks for a wait of {wait:.0f} s)", "quota") from None
            on_retry(attempt, error, wait)
        await asyncio.sleep(wait)


def _backoff(attempt: int) -> float:
    return min(_FIRST_WAIT * 2.0 ** min(attempt - 1, 10), _LONGEST_WAIT) * random.uniform(0.75, 1)
