"""Which model answers: making it from its name, changing it between steps, and closing it."""

import os
from collections.abc import Awaitable, Callable

from attrs import evolve

from addenda._util.callbacks import close_if_possible
from addenda.context._api import Route, break_between
from addenda.errors import ConfigError
from addenda.events import BreakDeclared, Routed, Said
from addenda.loop._log import Log
from addenda.loop._options import AgentOptions
from addenda.models._api import (
    Model,
    ModelSettings,
    Prices,
    Resumable,
    create_model,
    default_model,
    is_self_hosted,
)


class Routing:
    def __init__(self, model: str | Model | None, options: AgentOptions, log: Log) -> None:
        self._log = log
        self._settings = ModelSettings(
            base_url=options.base_url or os.environ.get("ADDENDA_BASE_URL"),
            api_key=options.api_key,
            headers=options.headers or {},
            max_output_tokens=options.max_output_tokens,
            cache_ttl=options.cache_ttl,
            prices=Prices.parse(p) if isinstance(p := options.prices, str) else p,
            idle_timeout=options.idle_timeout,
            on_progress=lambda text: log.record(Said(text)),
            on_waiting=log.record,
        )
        # These three overrule what a model says of itself.
        self._actions = None if options.actions == "auto" else options.actions
        self._context_limit = options.context_limit
        self.effort = options.effort
        self._first_name: str | None = None
        self._made: list[Model] = []  # from names, and so ours to close
        self._settled: tuple[Model, str | None] | None = None
        self.current = self.chosen = self.make(model)

    def make(self, model: str | Model | None) -> Model:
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
        name, settings = model or default_model(), self._settings
        first = self._first_name = self._first_name or name
        if name != first:
            settings = evolve(settings, prices=None)
        if name.partition(":")[0] != first.partition(":")[0]:
            # One provider's key must never go to another's address.
            settings = evolve(settings, base_url=None, api_key=None, headers={}, cache_ttl=None)
        self._made.append(create_model(name, settings))
        return self._made[-1]

    async def settle(self, describe: Callable[[Model], Awaitable[Route]]) -> None:
        """Between steps: make the chosen model and effort those in force."""
        model, log = self.chosen, self._log
        if self._settled and self._settled[0] is model and self._settled[1] == self.effort:
            return
        said, old = await describe(model), log.transcript.route
        if old and not self._settled and (old.provider, old.model) == (said.provider, said.model):
            # A resumed session goes on as it was, unless told otherwise.
            self.effort = self.effort or old.effort
            said = await model.resume(old) if isinstance(model, Resumable) else said
            said = evolve(said, actions=old.actions)
        elif old and model is self.current and self._settled:
            said = evolve(said, actions=old.actions)  # which its replies may have corrected
        route = evolve(
            said,
            actions=self._actions or said.actions,
            context_limit=self._context_limit or said.context_limit,
            effort=self.effort or said.effort,
        )
        self.current, self._settled = model, (model, self.effort)
        if self._made and self._made[-1] is model:  # else it may wrap one of the others
            self.close(keep=1)
        log.meter.vocabulary.load(download=route.provider != "script")
        self._change_to(route)

    @property
    def calls_untried(self) -> bool:
        """Whether native calls are our own choice, and none has arrived to confirm it."""
        route = self._log.transcript.route
        native = route is not None and route.actions == "native"
        return native and not self._actions and not self._log.transcript.calls_work

    @property
    def calls_in_doubt(self) -> bool:
        """Whether, besides, the server is of a kind that may ignore tools without saying so."""
        route = self._log.transcript.route
        return self.calls_untried and route is not None and is_self_hosted(route.provider)

    def use_fences(self) -> None:
        """Give up on native calls for this model. It is a declared break."""
        assert self._log.transcript.route
        self._log.record(Said("native tool calls do not work here, so fenced code is used"))
        self._change_to(evolve(self._log.transcript.route, actions="fenced"))

    def _change_to(self, route: Route) -> None:
        log, old = self._log, self._log.transcript.route
        if route != old:
            if old and (cause := break_between(old, route)):
                log.record(BreakDeclared(cause, log.meter.tokens))
            log.record(Routed(route))

    def close(self, keep: int = 0) -> None:
        """A `local:` model holds a server's memory until then."""
        while len(self._made) > keep:
            close_if_possible(self._made.pop(0))
