"""Keeps promise 2: no request leaves unless it extends the last. Failures are tried again."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from attrs import evolve

from addenda.context._api import Message, Place, Prompt, Reply, Route, System, sendable
from addenda.errors import ModelError, PromiseError
from addenda.events import Completed, ReplyReceived, RequestRetried, RequestSent, TextStreamed
from addenda.loop._advice import Advice
from addenda.loop._budget import Budget
from addenda.loop._log import Log
from addenda.loop._routing import Routing
from addenda.models._api import Model
from addenda.renderers._api import without_thought

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.5, 8.0, 120.0


class Requester:
    def __init__(
        self,
        routing: Routing,
        log: Log,
        advice: Advice,
        max_retries: int,
        warn: Callable[[str], None],
    ) -> None:
        self._routing = routing
        self.budget = Budget()
        self._warn = warn
        self._log = log
        self._advice = advice
        self._max_retries = max_retries
        self._last = log.transcript.last_sent

    async def describe(self, model: Model) -> Route:
        return await self._with_retries(model.describe, Place(self._log.transcript.turn + 1))

    async def send(self, place: Place, digest: dict[str, str]) -> Reply:
        log, prompt = self._log, self._log.transcript.prompt
        if self._last and not log.transcript.broken and not prompt.extends(self._last):
            raise PromiseError(f"the request for {place} does not extend the one before it")

        async def call_model(given: Prompt) -> Reply:
            if given != prompt:
                raise PromiseError("advice may read the prompt but not change it; use append")
            started = time.monotonic()
            reply, tried_at = await self._with_retries(lambda: self._once(prompt, place), place)
            self.budget.charge(reply.usage)
            if warning := log.cache.truncation(reply.usage):
                self._warn(warning)
            assert log.transcript.route
            miss = log.cache.miss(reply.usage, log.transcript.route, tried_at)
            seconds = round(time.monotonic() - started, 4)
            # Its opaque part is kept once, in its message.
            log.record(ReplyReceived(place, evolve(reply, opaque=None), seconds, miss))
            return reply

        meter = log.meter
        log.record(
            RequestSent(
                place, log.transcript.hash, meter.tokens, meter.reused, meter.estimated, digest
            )
        )
        self._last = prompt
        return await self._advice.around("call_model", call_model)(prompt)

    async def complete(self, text: str, system: str = "") -> str:
        """A call beside the session: no tool and no transcript."""
        message = Message("user", Place(self._log.transcript.turn), sendable(text))
        reply = await self.aside(Prompt(System(None, sendable(system), "", ""), (message,)))
        if reply.stop in ("length", "refusal"):
            raise ModelError(
                f"the model's reply was {'cut off' if reply.stop == 'length' else 'withheld'}"
            )
        return without_thought(reply.text)

    async def aside(self, prompt: Prompt) -> Reply:
        """A request whose last message, and whose reply, stay out of the transcript."""
        if why := self.budget.overspent:
            raise ModelError(why, "quota")
        started, (*earlier, asked) = time.monotonic(), prompt.messages
        reply, _ = await self._with_retries(lambda: self._once(prompt, None), asked.place)
        self.budget.charge(reply.usage)
        system = "" if earlier else prompt.system.text
        seconds = round(time.monotonic() - started, 4)
        self._log.record(
            Completed(system, asked.text, evolve(reply, opaque=None), seconds, len(earlier))
        )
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

    async def _once(self, prompt: Prompt, shown_at: Place | None) -> tuple[Reply, float]:
        """The reply, and when it was asked for."""
        asked_at = time.time()
        async with contextlib.AsyncExitStack() as stack:
            parts = self._routing.current.stream(prompt)
            if isinstance(parts, AsyncGenerator):
                stack.push_async_callback(parts.aclose)
            async for part in parts:
                if isinstance(part, Reply):
                    return part, asked_at
                if shown_at:
                    self._log.record(TextStreamed(shown_at, part.kind, part.text))
        raise ModelError("the model's stream ended without a reply", "transient")


def _backoff(attempt: int) -> float:
    return min(_FIRST_WAIT * 2.0 ** min(attempt - 1, 10), _LONGEST_WAIT) * random.uniform(0.75, 1)
