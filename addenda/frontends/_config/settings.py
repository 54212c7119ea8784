"""The settings that every command with an agent takes, as flags."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import attrs
import typer

from addenda._util.options import Option, options_of
from addenda.loop._options import AgentKeywords
from addenda.sandbox._options import SandboxKeywords

# The command line's own, which `make_agent` turns into keywords of `Agent`.
_MODEL = {"model": Option(type=str, help="Such as chat:NAME.", metavar="KIND:NAME")}
_OWN = {
    "strategy": Option(type=str, help="Carry state a rival way, outside the promises."),
    "extension": Option(
        type=list[Path], help="Load this extension file. Repeatable.", metavar="PATH"
    ),
    "mcp_config": Option(
        type=list[Path], help="Use these MCP servers. Repeatable.", metavar="PATH"
    ),
}
_SANDBOX = {name: option for name, option in options_of(SandboxKeywords).items() if option.help}
_AGENT = {name: option for name, option in options_of(AgentKeywords).items() if option.help}
_SWITCHES = {name: o for name, o in _AGENT.items() if o.type is bool and name not in _SANDBOX}
_OF_REQUESTS = {name: o for name, o in _AGENT.items() if name not in _SANDBOX | _SWITCHES}
_FLAGS = _MODEL | _OF_REQUESTS | _SANDBOX | _SWITCHES | _OWN  # in the order of `--help`

SANDBOX_SETTINGS = tuple(_SANDBOX)
# Any setting may be left unset, which a flag, a file and a variable all say by None.
SETTING_TYPES = {name: (option.flag_type or option.type) | None for name, option in _FLAGS.items()}


@attrs.frozen(kw_only=True, these={name: attrs.field(default=None) for name in _FLAGS})
class Settings:
    """What the flags said, each under the name of its keyword. None: no flag set it."""

    if TYPE_CHECKING:  # the fields come from the declaration of the options

        def __getattr__(self, name: str) -> Any: ...

    def changed(self, **settings: Any) -> "Settings":
        return attrs.evolve(self, **settings)

    def as_flags(self) -> Iterator[str]:
        """For showing, so a header's value, which may be a key, is left out."""
        headers = [f"{line.partition(':')[0]}: ..." for line in self.headers or ()]
        for name, value in (attrs.asdict(self) | {"headers": headers}).items():
            flag = _FLAGS[name].flag or name.replace("_", "-")
            if isinstance(value, bool):
                yield f"--{flag}" if value else f"--no-{flag}"
            elif value is not None:
                for item in value if isinstance(value, list) else [value]:
                    yield from (f"--{flag}", str(item))


Command = Callable[..., None]


def with_some(names: Collection[str]) -> Callable[[Command], Command]:
    return functools.partial(with_settings, names=names)


def with_settings(command: Command, names: Collection[str] | None = None) -> Command:
    """Give `command` a flag for each setting. It gets them together, as `settings`."""
    wanted = [name for name in _FLAGS if names is None or name in names]

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        settings = Settings(**{name: given.pop(name) for name in wanted})
        command(settings=settings, **given)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    flags = [_as_parameter(name) for name in wanted]
    expanded.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
    return expanded


def _as_parameter(name: str) -> inspect.Parameter:
    option = _FLAGS[name]
    names = [f"--{option.flag}"] if option.flag else []
    flag = typer.Option(*names, help=option.help, metavar=option.metavar, show_default=False)
    kind: Any = SETTING_TYPES[name]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, flag]
    )
