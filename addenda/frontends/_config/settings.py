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

# The settings that `AgentKeywords` does not declare. `make_agent` applies them.
_OWN = {
    "model": Option(type=str, help="Such as chat:NAME.", metavar="KIND:NAME"),
    "strategy": Option(type=str, help="Carry state a rival way, outside the promises."),
    "extension": Option(
        type=list[Path], help="Load this extension file. Repeatable.", metavar="PATH"
    ),
    "mcp_config": Option(
        type=list[Path], help="Use these MCP servers. Repeatable.", metavar="PATH"
    ),
}
# The headings of `--help`, each with its settings. The most useful come first.
_GROUPS = {
    "Model": "model base_url effort context_limit vision actions coaching allow_models",
    "Sandbox and permissions": "read_only approve_writes approve_commands yolo allow_read "
    "allow_write allow_net allow_hosts publish python isolation unconfined_shell keep_workspace",
    "Tools and extensions": "mcp_config skills extension builtins",
    "Limits": "max_cost max_time max_steps max_output_tokens fold_above result_chars timeout "
    "memory_mb max_processes max_file_mb max_disk_mb",
    "Requests and caching": "headers extra_body key_command max_retries idle_timeout prices "
    "cache_ttl cache_markers keep_warm tracing",
    "Experiments": "dialect rebase strategy",
}
_HEADINGS = {name: heading for heading, names in _GROUPS.items() for name in names.split()}
_DECLARED = _OWN | {name: o for name, o in options_of(AgentKeywords).items() if o.help}
_FLAGS = {name: _DECLARED[name] for name in _HEADINGS} | _DECLARED  # in the order of `--help`

SANDBOX_SETTINGS = tuple(name for name, o in options_of(SandboxKeywords).items() if o.help)
# Any setting may be left unset, which a flag, a file and a variable all say by None.
SETTING_TYPES = {name: (option.flag_type or option.type) | None for name, option in _FLAGS.items()}


@attrs.frozen(kw_only=True, these={name: attrs.field(default=None) for name in _FLAGS})
class Settings:
    """The values of the flags, each under the name of its keyword. None means not given."""

    if TYPE_CHECKING:  # the fields come from the declaration of the options

        def __getattr__(self, name: str) -> Any: ...

    def changed(self, **settings: Any) -> "Settings":
        return attrs.evolve(self, **settings)

    def as_flags(self) -> Iterator[str]:
        """Yield the flags that give these settings, to show to the user.

        A header's value is left out, since it may be a key.
        """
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


def with_settings_showing(shown: Collection[str]) -> Callable[[Command], Command]:
    """Give a command a flag for every setting, but list only those `shown` in its `--help`."""
    return functools.partial(with_settings, shown=shown)


def with_settings(
    command: Command, names: Collection[str] = _FLAGS, shown: Collection[str] = _FLAGS
) -> Command:
    """Give `command` a flag for each setting. It gets them together, as `settings`."""
    wanted = [name for name in _FLAGS if name in names]

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        settings = Settings(**{name: given.pop(name) for name in wanted})
        command(settings=settings, **given)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    flags = [_as_parameter(name, hidden=name not in shown) for name in wanted]
    expanded.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
    return expanded


def _as_parameter(name: str, *, hidden: bool) -> inspect.Parameter:
    option = _FLAGS[name]
    names = [f"--{option.flag}"] if option.flag else []
    flag = typer.Option(
        *names,
        help=option.help,
        metavar=option.metavar,
        show_default=False,
        hidden=hidden,
        rich_help_panel=_HEADINGS.get(name),
    )
    kind: Any = SETTING_TYPES[name]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, flag]
    )
