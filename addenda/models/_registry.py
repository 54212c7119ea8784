"""Model kinds by name. Each is imported only when it is asked for."""

import functools
import os
import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points

from addenda.context._messages import Prompt, Route
from addenda.errors import ConfigError
from addenda.models._presets import PRESETS
from addenda.models._protocol import Model, ModelSettings

Factory = Callable[[str, ModelSettings], Model]

_NO_MODEL = """\
no model is configured. Do one of these:
  set ANTHROPIC_API_KEY, OPENAI_API_KEY, OPENROUTER_API_KEY, DEEPSEEK_API_KEY or GEMINI_API_KEY
  use --model local: (downloads 2.5 GB), local:FILE, ollama:NAME, or chat:NAME --base-url URL"""


def _late(target: str, *first: object) -> Factory:
    def create(name: str, settings: ModelSettings) -> Model:
        model: Model = pkgutil.resolve_name(target)(*first, name, settings)
        return model

    return create


_KINDS: dict[str, Factory] = {
    **{kind: _late("addenda.models._wires._model:HttpModel", kind) for kind in PRESETS},
    "local": _late("addenda.models._local._model:LocalModel"),
    "script": _late("addenda.models._script:create"),
}


def register_model(kind: str, factory: Factory) -> None:
    """Make `KIND:NAME` mean `factory(NAME, settings)`."""
    _KINDS[kind] = factory


def default_model() -> str:
    """The configured model, else the default of the first provider whose key is set."""
    if configured := os.environ.get("ADDENDA_MODEL"):
        return configured
    for kind, preset in PRESETS.items():
        if preset.default_model and any(map(os.environ.get, preset.key_variables)):
            return f"{kind}:{preset.default_model}"
    raise ConfigError(_NO_MODEL)


def create_model(spec: str, settings: ModelSettings | None = None) -> Model:
    """Create the model that `spec`, written `KIND:NAME`, stands for."""
    kind, _, name = spec.partition(":")
    name = name or (kind in PRESETS and PRESETS[kind].default_model) or ""
    factory = _KINDS.get(kind) or _installed().get(kind)
    if not factory or not (name or spec == "local:"):
        known = ", ".join(sorted({*_KINDS, *_installed()}))
        raise ConfigError(f"the model {spec!r:.80} is not KIND:NAME with a known kind ({known})")
    return factory(name, settings or ModelSettings())


def encode_request(route: Route, prompt: Prompt) -> bytes | None:
    """The bytes that `prompt` was sent as, or None for a model with no known wire."""
    body: bytes | None = pkgutil.resolve_name("addenda.models._wires._model:encode")(route, prompt)
    return body


def _installed() -> dict[str, Factory]:
    points = entry_points(group="addenda.models")
    return {point.name: functools.partial(_from_entry_point, point.value) for point in points}


def _from_entry_point(target: str, name: str, settings: ModelSettings) -> Model:
    try:
        factory: Factory = pkgutil.resolve_name(target)
    except Exception as error:
        raise ConfigError(f"the model kind at {target} cannot be loaded: {error!r}") from None
    return factory(name, settings)
