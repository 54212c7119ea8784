"""Model kinds by name. Each is imported only when it is asked for."""

import pkgutil
from collections.abc import Callable

from addenda.context._messages import Prompt, Route
from addenda.errors import ConfigError
from addenda.models._protocol import Model, ModelSettings

Factory = Callable[[str, ModelSettings], Model]

_KINDS: dict[str, Factory | str] = {
    "chat": "addenda.models._wires._chat:create",
    "script": "addenda.models._script:create",
}
_ENCODERS = {"chat/1": "addenda.models._wires._chat:encode"}


def register_model(kind: str, factory: Factory) -> None:
    """Make `KIND:NAME` mean `factory(NAME, settings)`."""
    _KINDS[kind] = factory


def create_model(spec: str | None, settings: ModelSettings | None = None) -> Model:
    """The model that `spec`, written `KIND:NAME`, stands for."""
    if not spec:
        raise ConfigError(
            "no model is configured; give one, as in "
            "--model chat:NAME --base-url http://localhost:8080/v1, or set ADDENDA_MODEL"
        )
    kind, colon, name = spec.partition(":")
    if kind not in _KINDS or not colon or not name:
        known = ", ".join(sorted(_KINDS))
        raise ConfigError(f"the model {spec!r} is not KIND:NAME with a known kind ({known})")
    factory = _KINDS[kind]
    create: Factory = pkgutil.resolve_name(factory) if isinstance(factory, str) else factory
    return create(name, settings or ModelSettings())


def encode_request(route: Route, prompt: Prompt) -> bytes | None:
    """The bytes that `prompt` was sent as, or None for a model with no known wire."""
    if route.wire not in _ENCODERS:
        return None
    body: bytes = pkgutil.resolve_name(_ENCODERS[route.wire])(route, prompt)
    return body
