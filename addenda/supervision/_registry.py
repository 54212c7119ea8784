"""Agent kinds by name. Each is imported only when it is asked for."""

import pkgutil
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points

from addenda.errors import ConfigError
from addenda.supervision._protocol import AgentSettings, Supervised

Factory = Callable[[AgentSettings], Supervised]

_KINDS: dict[str, Factory | str] = {
    "acp": "addenda.supervision._kinds._acp:create",
    "addenda": "addenda.supervision._kinds._own:OwnAgent",
    "omp": "addenda.supervision._kinds._headless:omp",
    "pi": "addenda.supervision._kinds._headless:pi",
    "script": "addenda.supervision._kinds._script:ScriptedAgent",
}


def register_agent(kind: str, factory: Factory) -> None:
    """Make `kind` mean `factory(settings)`."""
    _KINDS[kind] = factory


def create_agent(kind: str, settings: AgentSettings, own: Mapping[str, Factory]) -> Supervised:
    installed = {point.name: point.value for point in entry_points(group="addenda.agents")}
    kinds: dict[str, Factory | str] = {**installed, **_KINDS, **own}
    if kind not in kinds:
        raise ConfigError(f"{kind!r:.60} is no kind of agent ({', '.join(sorted(kinds))})")
    factory = kinds[kind]
    agent = (_load(factory) if isinstance(factory, str) else factory)(settings)
    if not isinstance(agent, Supervised):
        raise ConfigError(f"an agent of the kind {kind} lacks step, inject or reset")
    return agent


def _load(target: str) -> Factory:
    try:
        factory: Factory = pkgutil.resolve_name(target)
    except Exception as error:
        raise ConfigError(f"the agent kind at {target} cannot be loaded: {error!r}") from None
    return factory
