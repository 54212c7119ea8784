"""Getting one reply from a model: reading its stream, and trying again after a passing fault."""

import asyncio
import contextlib
import random
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Literal, TypeVar

from addenda._util.callbacks import do_nothing
from addenda.context._api import Prompt, Reply
from addenda.errors import ModelError
from addenda.models._protocol import Fragment, Model

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.5, 8.0, 120.0
# As in "does not support tools" (Ollama) and '"auto" tool choice requires ...' (vLLM).
_TOOLS_REFUSED = re.compile(
    r"(?:not support|unsupported|no endpoints found that support)\b.{0,30}\b(?:tool|function)"
    r"|\b(?:tool|function).{0,30}\b(?:requires --|(?:not |un)(?:supported|enabled))",
    re.IGNORECASE,
)
_ABOUT_IMAGES = re.compile(r"\b(?:image|vision\b|multi-?modal)", re.IGNORECASE)
_TOO_MANY = re.compile(
    r"too (?:many|much)|at most \d+ image|max\w* (?:number )?of (?:\d+ )?image", re.IGNORECASE
)
_CANNOT_SEE = re.compile(
    r"not (?:a multi|support)|only supported|unknown variant|no endpoints", re.IGNORECASE
)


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


def refuses_tools(error: ModelError) -> bool:
    """Whether the server says that it cannot give this model a tool."""
    return bool(_TOOLS_REFUSED.search(str(error)))


def fault_of_images(error: ModelError) -> Literal["too many", "cannot see", "unfit"] | None:
    """What the server has against a request's images, if its refusal is about them."""
    said = str(error).partition(" ")[2]  # without the server's address
    if error.fault in ("auth", "quota") or not _ABOUT_IMAGES.search(said):
        return None
    if _TOO_MANY.search(said):
        return "too many"
    return "cannot see" if _CANNOT_SEE.search(said) else "unfit"


def _backoff(attempt: int) -> float:
    return min(_FIRST_WAIT * 2.0 ** min(attempt - 1, 10), _LONGEST_WAIT) * random.uniform(0.75, 1)
