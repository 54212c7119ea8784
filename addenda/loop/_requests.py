"""Keeps promise 2: no request leaves unless it extends the last. Failures are tried again."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from attrs import evolve

from addenda.context._events import ReplyReceived, RequestRetried, RequestSent, TextStreamed
from addenda.context._messages import Place, Prompt, Reply, Route
from addenda.errors import ModelError, PromiseError
from addenda.loop._log import Log
from addenda.models._protocol import Model

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.5, 8.0, 120.0


class Requester:
    def __init__(self, model: Model, log: Log, max_retries: int) -> None:
        self.model = model
        self._log = log
        self._max_retries = max_retries
        self._last: Prompt | None = None
        self._last_tokens = 0

    async def describe(self) -> Route:
        return await self._with_retries(self.model.describe, Place(self._log.transcript.turn + 1))

    async def send(self, place: Place, digest: dict[str, str]) -> Reply:
        log, prompt = self._log, self._log.transcript.prompt
        if self._last and not prompt.extends(self._last):
            raise PromiseError(f"the request for {place} does not extend the one before it")
        tokens, estimated = log.meter.tokens, log.meter.estimated
        reused = min(self._last_tokens, tokens)
        log.record(RequestSent(place, log.transcript.hash, tokens, reused, estimated, digest))
        self._last, self._last_tokens, started = prompt, tokens, time.monotonic()
        reply = await self._with_retries(lambda: self._once(prompt, place), place)
        self._last_tokens = reply.usage.input or tokens
        seconds = round(time.monotonic() - started, 4)
        log.record(ReplyReceived(place, evolve(reply, opaque=None), seconds))  # the message has it
        return reply

    async def _with_retries(self, ask: Callable[[], Awaitable[T]], place: Place) -> T:
        attempt = 0
        while True:
            try:
                return await ask()
            except ModelError as error:
                attempt += 1
                wait = _backoff(attempt) if error.retry_after is None else error.retry_after
                if error.fault != "transient" or attempt > self._max_retries:
                    raise
                if wait > _LONGEST_ASKED_WAIT:
                    raise ModelError(
                        f"{error} (it asks for a wait of {wait:.0f} s)", "quota"
                    ) from None
                self._log.record(RequestRetried(place, attempt, str(error), round(wait, 3)))
            await asyncio.sleep(wait)

    async def _once(self, prompt: Prompt, place: Place) -> Reply:
        async with contextlib.AsyncExitStack() as stack:
            parts = self.model.stream(prompt)
            if isinstance(parts, AsyncGenerator):
                stack.push_async_callback(parts.aclose)
            async for part in parts:
                if isinstance(part, Reply):
                    return part
                self._log.record(TextStreamed(place, part.kind, part.text))
        raise ModelError("the model's stream ended without a reply", "transient")


def _backoff(attempt: int) -> float:
    return min(_FIRST_WAIT * 2.0 ** min(attempt - 1, 10), _LONGEST_WAIT) * random.uniform(0.75, 1)
