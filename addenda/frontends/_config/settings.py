"""The settings that every command with an agent takes, as flags."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
from typer import Option


def _flag(help: str, **more: Any) -> Any:
    return Option(help=help, show_default=False, **more)


@attrs.frozen(kw_only=True)
class Settings:
    """Each is named as `Agent` names it. None leaves it to the environment and files."""

    model: Annotated[str | None, _flag("Such as chat:NAME.", metavar="KIND:NAME")] = None
    base_url: Annotated[str | None, _flag("The model's server.", metavar="URL")] = None
    actions: Annotated[
        Literal["auto", "native", "fenced"] | None, _flag("Tool calls, or fenced code.")
    ] = None
    context_limit: Annotated[int | None, _flag("The model's window, in tokens.")] = None
    fold_above: Annotated[int | None, _flag("Fold past this many tokens (80% of the window).")] = (
        None
    )
    max_output_tokens: Annotated[int | None, _flag("Cap each reply.")] = None
    effort: Annotated[str | None, _flag("Reasoning effort, such as low or high.")] = None
    cache_ttl: Annotated[str | None, _flag("The cache's lifetime, such as 5m or 1h.")] = None
    prices: Annotated[
        str | None, _flag("Dollars a million tokens.", metavar="IN,OUT[,READ,WRITE]")
    ] = None
    idle_timeout: Annotated[float | None, _flag("Seconds to wait for a silent model (300).")] = None
    max_retries: Annotated[int | None, _flag("Further tries of a failed request (4).")] = None
    max_cost: Annotated[float | None, _flag("Stop once this many dollars are spent.")] = None
    max_time: Annotated[float | None, _flag("Stop after this many seconds.")] = None
    max_steps: Annotated[
        int | None, _flag("Stop a turn after this many replies (100; none with a goal).")
    ] = None
    isolation: Annotated[
        Literal["auto", "kernel", "language"] | None, _flag("How cells are confined (auto).")
    ] = None
    allow_read: Annotated[
        list[Path] | None, _flag("Let cells read this too. Repeatable.", metavar="PATH")
    ] = None
    allow_write: Annotated[
        list[Path] | None, _flag("Let cells write this too. Repeatable.", metavar="PATH")
    ] = None
    allow_net: Annotated[bool | None, _flag("Let cells use the network.")] = None
    read_only: Annotated[bool | None, _flag("Change nothing in the workspace.")] = None
    python: Annotated[
        str | None, _flag("Run cells in this Python (the workspace's .venv).", metavar="PATH")
    ] = None
    timeout: Annotated[float | None, _flag("Seconds that a cell may run (120).")] = None
    memory_mb: Annotated[int | None, _flag("Memory that cells may use (4096).")] = None
    max_processes: Annotated[int | None, _flag("Processes that cells may have (128).")] = None
    max_file_mb: Annotated[int | None, _flag("The largest file that cells may write (4096).")] = (
        None
    )
    yolo: Annotated[bool | None, _flag("Approve every request. No wall is removed.")] = None
    approve_writes: Annotated[bool | None, _flag("Ask before the workspace is changed.")] = None
    unconfined_shell: Annotated[bool | None, _flag("Allow shell without kernel isolation.")] = None
    builtins: Annotated[bool | None, _flag("Give the model file tools, shell and ask (yes).")] = (
        None
    )
    keep_workspace: Annotated[bool | None, _flag("Copy a small workspace, for replay (yes).")] = (
        None
    )
    strategy: Annotated[str | None, _flag("Carry state a rival way, outside the promises.")] = None
    extension: Annotated[
        list[Path] | None, _flag("Load this extension file. Repeatable.", metavar="PATH")
    ] = None
    mcp_config: Annotated[
        list[Path] | None, _flag("Use these MCP servers. Repeatable.", metavar="PATH")
    ] = None

    def as_flags(self) -> Iterator[str]:
        for name, value in attrs.asdict(self).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                yield f"--{flag}" if value else f"--no-{flag}"
            elif value is not None:
                for item in value if isinstance(value, list) else [value]:
                    yield from (f"--{flag}", str(item))


SANDBOX_SETTINGS = (
    "isolation", "allow_read", "allow_write", "allow_net", "read_only", "python", "timeout",
    "memory_mb", "max_processes", "max_file_mb",
)  # fmt: skip
Command = Callable[..., None]


def with_some(names: Collection[str]) -> Callable[[Command], Command]:
    return functools.partial(with_settings, names=names)


def with_settings(command: Command, names: Collection[str] | None = None) -> Command:
    """Give `command` a flag for each setting. It gets them together, as `settings`."""
    fields = [field for field in attrs.fields(Settings) if names is None or field.name in names]

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        settings = Settings(**{field.name: given.pop(field.name) for field in fields})
        command(settings=settings, **given)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    kind = inspect.Parameter.KEYWORD_ONLY
    flags = [inspect.Parameter(f.name, kind, default=None, annotation=f.type) for f in fields]
    expanded.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
    return expanded
