"""Which model answers: making it from its name, changing it between steps, and closing it."""

import functools
import os
from collections.abc import Awaitable, Callable, Mapping

from attrs import evolve

from addenda._util.callbacks import close_if_possible
from addenda._util.files import several
from addenda.context._api import Route, break_between
from addenda.errors import ConfigError
from addenda.events import BreakDeclared, Routed, Said
from addenda.journal._api import Log
from addenda.loop._options import AgentKeywords, model_settings
from addenda.models._api import (
    Model,
    ModelSettings,
    Resumable,
    Rules,
    create_model,
    default_model,
    is_self_hosted,
    rules_for,
)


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
        self._first_name: str | None = None
        self._rules: tuple[Route, Rules] | None = None
        self._made: list[Model] = []  # from names, and so ours to close
        given = options["allow_models"]
        self.allowed: dict[str, str | Model] = (
            dict(given) if isinstance(given, Mapping) else {str(n): str(n) for n in several(given)}
        )
        self._others: list[Model] = []  # of those, the ones that were made here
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
        """One that a cell has named, for `ask` or `spawn`."""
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
        """Returns what chooses the present model again."""
        return functools.partial(self.choose_model, self.chosen)

    async def apply_choice(self, describe: Callable[[Model], Awaitable[Route]]) -> None:
        """Between steps: make the chosen model and effort those in force."""
        model, old = self.chosen, self._log.transcript.route
        if self._applied and self._applied[0] is model and self._applied[1] == self._effort:
            return
        said = await describe(model)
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
        self.in_force, self._applied = model, (model, self._effort)
        if self._made and self._made[-1] is model:  # else it may wrap one of the others
            self.close(keep=1)
        self._log.meter.vocabulary.load(download=route.provider != "script")
        self._change_to(route)

    async def note_what_was_learned(self) -> None:
        """After a reply: the model may have changed its requests' form, or found its window."""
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
        """Whether, besides, the server is of a kind that may ignore tools without saying so."""
        return self.calls_untried and is_self_hosted(self.route.provider)

    def use_fences(self) -> None:
        """Give up on native calls for this model."""
        self._log.record(Said("native tool calls do not work here, so fenced code is used"))
        self._change_to(evolve(self.route, actions="fenced"))

    def lower_window(self) -> None:
        """The provider refused the prompt as too long, so its window is below the prompt's size."""
        route, tokens = self.route, self._log.meter.tokens
        limit = min(tokens * 9 // 10, route.context_limit or tokens)
        stated = (route.context_limit or 0) if route.stated_limit is None else route.stated_limit
        self._change_to(evolve(route, context_limit=limit, stated_limit=stated))

    def restore_window(self, earlier: Route) -> None:
        """It was lowered on a guess, and the guess was wrong."""
        limit, stated = earlier.context_limit, earlier.stated_limit
        self._change_to(evolve(self.route, context_limit=limit, stated_limit=stated))

    def limit_images(self, most: int) -> None:
        """The provider has refused more. With 0, the model cannot see at all."""
        self._change_to(evolve(self.route, image_limit=most or None, vision=most > 0))

    def close(self, keep: int = 0) -> None:
        """Close the models that were made here. A `local:` one holds a server's memory."""
        while len(self._made) > keep:
            close_if_possible(self._made.pop(0))
        while self._others and not keep:
            close_if_possible(self._others.pop())

    def _make(self, model: str | Model | None) -> Model:
        """With none named, a resumed session keeps its model, if its name is enough to reach it."""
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
        """Replies may have shown that calls fail, or that the window is smaller than is stated.

        A window that is now stated otherwise, by the server or the user, is believed again.
        """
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
