"""Requests to the model: choosing it, asking it, and keeping its cache warm.

This keeps promise 2: a step's request leaves only if it extends the last. Every request has one
event at its start and one at its end, is charged to the running budget, and is tried again after a
passing fault.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Literal

from attrs import evolve

from addenda import events as ev
from addenda._util import clock
from addenda._util.aio import close_if_possible
from addenda._util.files import several
from addenda._util.log import ignoring
from addenda.context._messages import (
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
from addenda.context._transcript import break_between
from addenda.errors import AddendaError, ConfigError, JournalError, ModelError, PromiseError
from addenda.events import BreakDeclared, Routed, Said
from addenda.journal._log import Log
from addenda.loop._advice import Advice
from addenda.loop._limits import Current
from addenda.loop._options import AgentKeywords, model_settings
from addenda.loop._silent_cuts import CutFinder
from addenda.models._presets import is_self_hosted
from addenda.models._prices import Rules, rules_for
from addenda.models._protocol import (
    Fragment,
    Model,
    ModelSettings,
    Resumable,
    read_stream,
    with_retries,
)
from addenda.models._registry import create_model, default_model
from addenda.renderers._replies._code import without_thought

FEWEST_REPLY_TOKENS = 16  # the lowest cap that every wire takes
Other = tuple[str, Model]  # a model that is not the session's, with its name

_RENEWED_AFTER = 0.9  # the share of a cache entry's lifetime


# Choosing the model


class Routing:
    """Holds the chosen model, and alone records the session's route.

    A choice takes effect between steps, in `apply_choice`. Any change of route after which the
    next request would not extend the last is declared as a break.
    """

    def __init__(self, model: str | Model | None, options: AgentKeywords, log: Log) -> None:
        self._log = log
        self._settings = evolve(
            model_settings(options),
            on_progress=lambda text: log.record(Said(text)),
            on_waiting=log.record,
        )
        # These overrule what a model says of itself.
        self._actions = None if options["actions"] == "auto" else options["actions"]
        self._context_limit = options["context_limit"]
        self._effort = options["effort"]
        self._vision = options["vision"]
        self._models_window = 0  # from its server or the price data, whatever the user has set
        self._first_name: str | None = None
        self._rules: tuple[Route, Rules] | None = None
        self._made: list[Model] = []  # the models made from names, which are ours to close
        given = options["allow_models"]
        self.allowed: dict[str, str | Model] = (
            dict(given) if isinstance(given, Mapping) else {str(n): str(n) for n in several(given)}
        )
        self._others: list[Model] = []  # the allowed models that were made here
        self._applied: tuple[Model, str | None] | None = None  # the model and the effort in force
        self.in_force = self.chosen = self._make(model)

    @property
    def route(self) -> Route:
        """The route in force. There is none before the first `apply_choice`."""
        assert self._log.transcript.route
        return self._log.transcript.route

    @property
    def cache_rules(self) -> Rules:
        """How the cache of the route in force behaves, and what it charges."""
        route = self.route
        if not self._rules or self._rules[0] is not route:
            is_first = f"{route.provider}:{route.model}" == self._first_name
            self._rules = route, rules_for(route, self._settings.prices if is_first else None)
        return self._rules[1]

    def choose_model(self, model: str | Model) -> None:
        self.chosen = self._make(model)

    def other_model(self, name: str) -> Model:
        """The model that a cell has named for `ask` or `spawn`, if the user has allowed it."""
        if name not in self.allowed:
            known = ", ".join(self.allowed) or "none; leave `model` out"
            raise PermissionError(f"the models that the user has allowed are: {known}")
        if isinstance(model := self.allowed[name], str):
            model = self.allowed[name] = self._create(model)
            self._others.append(model)
        return model

    def choose_effort(self, effort: str | None) -> None:
        self._effort = effort

    def save(self) -> Callable[[], None]:
        """Return a function that chooses the present model and effort again."""
        model, effort = self.chosen, self._effort

        def restore() -> None:
            self.chosen, self._effort = model, effort

        return restore

    async def apply_choice(self, describe: Callable[[Model], Awaitable[Route]]) -> None:
        """Between steps: make the chosen model and effort those in force."""
        model, old = self.chosen, self._log.transcript.route
        if self._applied and self._applied[0] is model and self._applied[1] == self._effort:
            return
        said = await describe(model)
        self._models_window = said.context_limit or 0
        is_same = old is not None and (old.provider, old.model) == (said.provider, said.model)
        if old and is_same and not self._applied:  # a resumed session goes on as it was
            self._effort = self._effort or old.effort
            said = await model.resume(old) if isinstance(model, Resumable) else said
        route = evolve(
            said,
            actions=self._actions or said.actions,
            context_limit=self._context_limit or said.context_limit,
            effort=self._effort or said.effort,
            vision=said.vision if self._vision is None else self._vision,
        )
        if old and is_same and model is self.in_force:
            route = self._with_what_was_learned(route, old)
        self._log.meter.vocabulary.load(download=route.provider != "script")
        self._change_to(route)  # first, so that a choice which was not recorded is applied again
        self.in_force, self._applied = model, (model, self._effort)
        if self._made and self._made[-1] is model:  # else it may wrap one of the others
            self.close(keep=1)

    async def note_what_was_learned(self) -> None:
        """After a reply, update the route: the model may have a new request form or window."""
        if self._applied and isinstance(self.in_force, Resumable):
            said, route = await self.in_force.describe(), self.route
            limit = route.context_limit or said.context_limit
            self._change_to(evolve(route, wire_options=said.wire_options, context_limit=limit))

    @property
    def calls_untried(self) -> bool:
        """Whether native calls are our own choice, and none has arrived to confirm it."""
        native = self.route.actions == "native"
        return native and not self._actions and not self._log.transcript.calls_work

    @property
    def calls_in_doubt(self) -> bool:
        """Whether native calls are untried, on a server that may silently ignore tools."""
        return self.calls_untried and is_self_hosted(self.route.provider)

    @property
    def window_in_doubt(self) -> bool:
        """Whether the window is unknown, or rests only on the word of the user or of a gateway."""
        route, is_overruled = self.route, (self._context_limit or 0) > self._models_window
        return not route.context_limit or is_overruled or route.provider == "litellm"

    def use_fences(self) -> None:
        """Give up on native calls for this model."""
        self._log.record(Said("native tool calls do not work here, so fenced code is used"))
        self._change_to(evolve(self.route, actions="fenced"))

    def lower_window(self, tokens: int) -> None:
        """Lower the window to at most `tokens`, since the provider does not take more."""
        route = self.route
        limit = min(tokens, route.context_limit or tokens)
        stated = (route.context_limit or 0) if route.stated_limit is None else route.stated_limit
        self._change_to(evolve(route, context_limit=limit, stated_limit=stated))

    def note_probe(self, tokens: int) -> None:
        """Remember that the window has been measured up to `tokens`."""
        self._change_to(evolve(self.route, probed_tokens=tokens))

    def restore_window(self, earlier: Route) -> None:
        """Put back the window of `earlier`, after it was lowered on a wrong guess."""
        limit, stated = earlier.context_limit, earlier.stated_limit
        self._change_to(evolve(self.route, context_limit=limit, stated_limit=stated))

    def limit_images(self, most: int) -> None:
        """Limit a request's images, since the provider refused more. 0 turns vision off."""
        self._change_to(evolve(self.route, image_limit=most or None, vision=most > 0))

    def close(self, keep: int = 0) -> None:
        """Close the models that were made here. A `local:` one holds a server's memory."""
        while len(self._made) > keep:
            close_if_possible(self._made.pop(0))
        while self._others and not keep:
            close_if_possible(self._others.pop())

    def _make(self, model: str | Model | None) -> Model:
        """Make the model from its name, or take it as given.

        With none named, a resumed session keeps its model, if its name is enough to reach it.
        """
        model, stored = model or os.environ.get("ADDENDA_MODEL"), self._log.transcript.route
        if not model and stored and stored.wire and stored.provider != "local":
            model = f"{stored.provider}:{stored.model}"
        if isinstance(model, Model):
            return model
        if not isinstance(model, str | None):
            raise ConfigError("model must be KIND:NAME, or an object with describe and stream")
        if not model and self._settings.base_url:
            raise ConfigError("a base URL needs its model too, as in --model chat:NAME")
        self._made.append(self._create(model or default_model()))
        return self._made[-1]

    def _create(self, name: str) -> Model:
        settings = self._settings
        first = self._first_name = self._first_name or name
        if name != first:
            settings = evolve(settings, prices=None)
        if name.partition(":")[0] != first.partition(":")[0]:
            # One provider's key must never go to another's address.
            settings = ModelSettings(
                max_output_tokens=settings.max_output_tokens,
                idle_timeout=settings.idle_timeout,
                on_progress=settings.on_progress,
                on_waiting=settings.on_waiting,
            )
        return create_model(name, settings)

    def _with_what_was_learned(self, route: Route, old: Route) -> Route:
        """Keep in `route` what replies have shown: that calls fail, or that limits are lower.

        A window that is now stated otherwise, by the server or the user, is believed again. A free
        server is probed again, since it may have been restarted with a smaller one.
        """
        spent = self._log.transcript.usage
        if spent.cost or not spent.input:  # a fork has spent nothing yet
            route = evolve(route, probed_tokens=old.probed_tokens)
        images = old.image_limit or route.image_limit
        route = evolve(route, actions=self._actions or old.actions, image_limit=images)
        if old.stated_limit is not None and route.context_limit in (None, old.stated_limit):
            return evolve(route, context_limit=old.context_limit, stated_limit=old.stated_limit)
        return route

    def _change_to(self, route: Route) -> None:
        log, old = self._log, self._log.transcript.route
        if route != old:
            if old and (cause := break_between(old, route)):
                log.record(BreakDeclared(cause, log.meter.tokens))
            log.record(Routed(route))


# Asking the model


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
        self._cuts = CutFinder(routing, log, self.probe)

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
            window = self._routing.route.context_limit
            reply, seconds, tried_at = await self._exchange(prompt, place, side_number=0)
            try:
                await self._cuts.check(reply.usage, window)
            except ModelError as error:
                log.record(ev.RequestFailed(place, str(error), seconds, usage=reply.usage))
                raise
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
        text, system = self._log.hide_secrets(text), self._log.hide_secrets(system)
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

    async def probe(self, prompt: Prompt) -> Reply:
        """Send a prompt only to learn whether the provider takes it. Raises if it does not."""
        cap = None if prompt.effort else FEWEST_REPLY_TOKENS  # a budget for thinking must fit in it
        return await self.send_side_request(evolve(prompt, max_output=cap), "probe")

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
        """Send a request, with retries. Returns the reply, its seconds, and the last try's time.

        The seconds are those of all tries together. `side_number` counts side requests. It is 0
        for a step's own, which is shown as it comes.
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


# Renewing the cache while a cell runs or the user is being asked


@contextlib.asynccontextmanager
async def kept_warm(log: Log, requester: Requester, rules: Rules) -> AsyncIterator[None]:
    """While the body runs, send the last request again each time that its entry is about to expire.

    That stops once the renewals would have cost more than writing the entry again.
    """
    tokens, is_over = log.meter.reused, asyncio.Event()
    each = tokens * rules.read + FEWEST_REPLY_TOKENS * rules.output
    worth = int(tokens * (rules.write - rules.read) / each) if each else 0

    async def renew(lifetime: float) -> None:
        for _ in range(worth):
            await clock.wait(is_over, log.cache.last_used + lifetime * _RENEWED_AFTER - time.time())
            if is_over.is_set() or time.time() > log.cache.last_used + lifetime:
                return
            await requester.renew_cache()

    if rules.ttl is None or tokens < rules.minimum:
        yield
        return
    renewing = asyncio.ensure_future(renew(rules.ttl))
    try:
        yield
        is_over.set()  # a renewal that is under way is waited for, so that its cost is counted
        with ignoring(ModelError):  # which is journaled, and costs at most a miss
            await renewing
    finally:
        renewing.cancel()
        await asyncio.gather(renewing, return_exceptions=True)
