"""Making an agent's models from their names, and closing those that it made."""

import contextlib
import os
from collections.abc import Callable

from attrs import evolve

from addenda.context._messages import Route
from addenda.errors import ConfigError
from addenda.loop._options import AgentOptions
from addenda.models._protocol import Model, ModelSettings, Prices
from addenda.models._registry import create_model, default_model


class ModelChoice:
    def __init__(self, options: AgentOptions, parts: contextlib.ExitStack) -> None:
        self.on_progress: Callable[[str], object] = len
        prices = options.prices
        self._settings = ModelSettings(
            base_url=options.base_url or os.environ.get("ADDENDA_BASE_URL"),
            api_key=options.api_key,
            headers=options.headers or {},
            max_output_tokens=options.max_output_tokens,
            cache_ttl=options.cache_ttl,
            prices=Prices.parse(prices) if isinstance(prices, str) else prices,
            idle_timeout=options.idle_timeout,
            on_progress=lambda text: self.on_progress(text),
        )
        self._first: str | None = None
        self._made = parts.enter_context(contextlib.ExitStack())

    def make(self, model: str | Model | None, stored: Route | None = None) -> Model:
        """With none named, a resumed session keeps its model, if its name is enough to reach it."""
        model = model or os.environ.get("ADDENDA_MODEL")
        if not model and stored and stored.wire and stored.provider != "local":
            model = f"{stored.provider}:{stored.model}"
        if isinstance(model, Model):
            return model
        if not isinstance(model, str | None):
            raise ConfigError("model must be KIND:NAME, or an object with describe and stream")
        if not model and self._settings.base_url:
            raise ConfigError("a base URL needs its model too, as in --model chat:NAME")
        spec, settings = model or default_model(), self._settings
        self._first = self._first or spec
        if spec != self._first:
            settings = evolve(settings, prices=None)
        if spec.partition(":")[0] != self._first.partition(":")[0]:
            # One provider's key must never go to another's address.
            settings = evolve(settings, base_url=None, api_key=None, headers={}, cache_ttl=None)
        made = create_model(spec, settings)
        self._made.callback(getattr(made, "close", str))
        return made
