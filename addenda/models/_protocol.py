"""What the loop needs of a model, and how it gets one reply: reading the stream, and retrying."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Literal, Protocol, TypeVar, runtime_checkable

from attrs import Factory, field, frozen

from addenda._util.aio import do_nothing
from addenda.context._messages import Prompt, Reply, Route
from addenda.errors import ConfigError, ModelError
from addenda.events import Waiting

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.5, 8.0, 120.0


@frozen
class Fragment:
    """Part of a reply, for showing it as it arrives."""

    kind: Literal["text", "reasoning", "code"]
    text: str


@runtime_checkable
class Model(Protocol):
    """A language model, as the loop uses it: it describes itself, and streams replies.

    A model that the agent made from `KIND:NAME` may also have `close()`, which is called at the
    end.
    """

    async def describe(self) -> Route:
        """Say which model this is and what it can take. Called before its first request."""

    def stream(self, prompt: Prompt) -> AsyncIterator[Fragment | Reply]:
        """Yield any fragments of the reply to `prompt`, then the whole reply.

        A failure raises `ModelError`. The loop does the retrying.
        """


@runtime_checkable
class Resumable(Protocol):
    """A model that can keep a stored session's requests in the form that they had.

    It may learn from its server too, so `describe` is asked again after each reply.
    """

    async def resume(self, stored: Route) -> Route:
        """Return the route, as `describe` does, for a session that last used `stored`."""


@frozen
class Prices:
    """US dollars for a million tokens. Cached tokens cost as much as fresh ones unless stated."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Prices":
        """Read `INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE]]`, the form that `--prices` takes."""
        try:
            rates = [float(part) for part in text.split(",")]
        except ValueError:
            rates = []
        if not 2 <= len(rates) <= 4 or not all(0 <= rate < float("inf") for rate in rates):
            raise ConfigError(
                f"prices are INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE]], not {text!r:.60}"
            )
        return cls(*rates)


@frozen(kw_only=True)
class ModelSettings:
    """What a kind's factory is given, besides the model's name."""

    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default=Factory(dict), repr=False)
    max_output_tokens: int | None = None
    cache_ttl: str | None = None
    prices: Prices | None = None
    idle_timeout: float = 300
    on_progress: Callable[[str], object] | None = None  # of getting a model ready
    on_waiting: Callable[[Waiting], object] | None = None  # often, and from any thread
    key_command: str | None = field(default=None, repr=False)
    extra_body: Mapping[str, object] = Factory(dict)
    cache_markers: bool | None = None


# Getting one reply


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
    """Await `ask()`, and try again after each transient error, up to `max_retries` times.

    `on_retry` gets the number of the try that failed, its error, and the wait in seconds.
    """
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
