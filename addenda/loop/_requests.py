"""Requests to the model. This keeps promise 2: a step's request leaves only if it extends the last.

Every request has one event at its start and one at its end, is charged to the running budget, and
is tried again after a passing fault.
"""

import asyncio
import functools
import itertools
import time
from typing import Literal

from attrs import evolve

from addenda import events as ev
from addenda._util.log import ignoring
from addenda.context._api import (
    NO_USAGE,
    Constraint,
    Message,
    Place,
    Prompt,
    Reply,
    Route,
    System,
    sendable,
)
from addenda.errors import AddendaError, JournalError, ModelError, PromiseError
from addenda.journal._api import Log
from addenda.loop._advice import Advice
from addenda.loop._current import Current
from addenda.loop._routing import Routing
from addenda.models._api import Fragment, Model, read_stream, with_retries
from addenda.renderers._api import without_thought

FEWEST_REPLY_TOKENS = 16  # that every wire takes as a cap
Other = tuple[str, Model]  # a model that is not the session's, with its name


class Requester:
    """Sends a step's request, and those beside the session, to the model in force."""

    def __init__(
        self, routing: Routing, log: Log, advice: Advice, current: Current, max_retries: int
    ) -> None:
        self._routing = routing
        self._log = log
        self._advice = advice
        self._current = current
        self._max_retries = max_retries
        self._last = log.transcript.last_sent
        self.last_refused: Prompt | None = None
        self._side_numbers = itertools.count(1)

    async def describe(self, model: Model) -> Route:
        on_retry = functools.partial(self._note_retry, Place(self._log.transcript.turn + 1))
        return await with_retries(model.describe, self._max_retries, on_retry)

    async def send(self, place: Place, digest: dict[str, str], constraint: Constraint) -> Reply:
        """Send the prompt for the step at `place`. `digest` is the worker's hash of its dict."""
        log = self._log
        prompt = evolve(log.transcript.prompt, constraint=constraint)
        if self._last and not log.transcript.broken and not prompt.extends(self._last):
            raise PromiseError(f"the request for {place} does not extend the one before it")
        replies_before = log.transcript.replies

        async def call_model(given: Prompt) -> Reply:
            if given != prompt:
                raise PromiseError("advice may read the prompt but not change it; use append")
            self._note_sent(place, prompt, digest)
            reply, seconds, tried_at = await self._exchange(prompt, place, side_number=0)
            if warning := log.cache.truncation(reply.usage):
                log.warn(warning)
            miss = log.cache.miss(reply.usage, self._routing.route, tried_at)
            # The reply's opaque part is kept once, in its message.
            log.record(ev.ReplyReceived(place, evolve(reply, opaque=None), seconds, miss))
            return reply

        reply = await self._advice.around("call_model", call_model)(prompt)
        if log.transcript.replies == replies_before:
            # Advice answered by itself. That is a step too, though no model was paid for it.
            self._note_sent(place, prompt, digest)
            unpaid = evolve(reply, opaque=None, usage=NO_USAGE, body_hash=None)
            log.record(ev.ReplyReceived(place, unpaid, 0.0))
        return reply

    async def complete(self, text: str, system: str = "", other: Other | None = None) -> str:
        """Ask one question beside the session, with no tool and no transcript."""
        message = Message("user", Place(self._log.transcript.turn), sendable(text))
        prompt = Prompt(System(None, sendable(system), "", ""), (message,))
        try:
            async with asyncio.timeout(self._current.budget.seconds_left) as clock:
                reply = await self.send_side_request(prompt, "complete", other)
        except TimeoutError:
            if not clock.expired():
                raise
            raise ModelError("the time limit passed before the model replied", "quota") from None
        if reply.stop in ("length", "refusal"):
            fate = "cut off" if reply.stop == "length" else "withheld"
            raise ModelError(f"the model's reply was {fate}")
        return without_thought(reply.text)

    async def send_side_request(
        self,
        prompt: Prompt,
        purpose: Literal["gist", "complete", "probe"],
        other: Other | None = None,
    ) -> Reply:
        """Send a request whose last message, and whose reply, stay out of the transcript."""
        if why := self._current.budget.overspent:
            raise ModelError(why, "quota")
        *earlier, asked = prompt.messages
        place, number = self._current.cell.get() or asked.place, next(self._side_numbers)
        name, model = other or (None, None)
        self._log.record(ev.SideRequestSent(place, number, purpose, name))
        reply, seconds, _ = await self._exchange(prompt, place, side_number=number, model=model)
        system, kept = "" if earlier else prompt.system.text, evolve(reply, opaque=None)
        self._log.record(ev.Completed(system, asked.text, kept, seconds, len(earlier), number))
        return reply

    async def probe(self, prompt: Prompt) -> None:
        """Send a prompt only to learn whether the provider takes it. Raises if it does not."""
        cap = None if prompt.effort else FEWEST_REPLY_TOKENS  # a budget for thinking must fit in it
        await self.send_side_request(evolve(prompt, max_output=cap), "probe")

    async def renew_cache(self) -> None:
        """Send the last step's request again, for a reply that is cut short and thrown away."""
        if why := self._current.budget.overspent:
            raise ModelError(why, "quota")
        assert self._last
        prompt = evolve(self._last, max_output=FEWEST_REPLY_TOKENS)
        number = next(self._side_numbers)
        place = self._log.transcript.last_place
        self._log.record(ev.SideRequestSent(place, number, "keep warm"))
        reply, seconds, _ = await self._exchange(prompt, place, side_number=number)
        paid, messages = Reply(usage=reply.usage), len(prompt.messages)
        self._log.record(ev.Completed("", "", paid, seconds, messages, number, kept_warm=True))

    async def _exchange(
        self, prompt: Prompt, place: Place, *, side_number: int, model: Model | None = None
    ) -> tuple[Reply, float, float]:
        """The reply, the seconds that all tries took, and the time of the last try.

        `side_number` counts side requests. It is 0 for a step's own, which is shown as it comes.
        """
        budget, started, tried_at = self._current.budget, time.monotonic(), time.time()

        def show(fragment: Fragment) -> None:
            if not side_number:
                self._log.record(ev.TextStreamed(place, fragment.kind, fragment.text))

        async def try_once() -> Reply:
            nonlocal tried_at
            tried_at = time.time()
            return await read_stream(model or self._routing.in_force, prompt, show)

        on_retry = functools.partial(self._note_retry, place)
        try:
            reply = await with_retries(try_once, self._max_retries, on_retry)
        except BaseException as error:
            self.last_refused = prompt
            why = str(error) if isinstance(error, AddendaError) else type(error).__name__
            with ignoring(JournalError):  # an abandoned request may end after its session
                self._log.record(ev.RequestFailed(place, why, _since(started), side_number))
            raise
        budget.charge(reply.usage)
        await self._routing.note_what_was_learned()
        return reply, _since(started), tried_at

    def _note_sent(self, place: Place, prompt: Prompt, digest: dict[str, str]) -> None:
        meter, hashed = self._log.meter, self._log.transcript.hash
        sent = ev.RequestSent(place, hashed, meter.tokens, meter.reused, meter.estimated, digest)
        self._log.record(evolve(sent, constraint=prompt.constraint))
        self._last = prompt

    def _note_retry(self, place: Place, attempt: int, error: ModelError, wait: float) -> None:
        self._log.record(ev.RequestRetried(place, attempt, str(error), round(wait, 3)))


def _since(started: float) -> float:
    return round(time.monotonic() - started, 4)
