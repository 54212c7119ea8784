"""The commands that need no model, since someone else writes the cells."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from addenda.errors import ConfigError
from addenda.frontends._run_command import Workspace
from addenda.frontends._settings import SANDBOX_SETTINGS, Settings, with_settings, with_some


@with_settings
def repl(
    settings: Settings,
    session: Annotated[
        str | None, Argument(metavar="ID", help="A stored session, or `last`. Else a new one.")
    ] = None,
    step: Annotated[str, Argument(help="Such as t2/i3.")] = "end",
    task: Annotated[str, Option(help="A new session's first message.")] = "Look around.",
    cwd: Annotated[
        Path | None, Option(help="The workspace; for a stored session, a copy as it was found.")
    ] = None,
) -> None:
    """Play the model: see just what it would see, and write its cells."""
    from addenda.frontends import _repl
    from addenda.frontends._configure import make_agent
    from addenda.lab import load

    if session is None:
        _repl.play_afresh(lambda model: make_agent(settings, cwd or Path(), model=model), task)
    elif settings != Settings():
        raise ConfigError("a stored session is played as it was, and takes no settings")
    else:
        _repl.play_at(load(session), step, cwd)


@with_some(SANDBOX_SETTINGS)
def mcp(settings: Settings, cwd: Workspace = Path()) -> None:
    """Serve the sandbox to an MCP host, as one `python` tool, on stdin and stdout."""
    import asyncio
    import signal

    from addenda._extras import require

    require("mcp", "addenda mcp")
    from addenda.frontends._configure import choose
    from addenda.frontends._mcp_server import PythonTool
    from addenda.sandbox import Sandbox

    # The SDK's reader of stdin cannot be stopped, and the sandbox ends with us however we end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    chosen = choose(settings, cwd)
    with Sandbox(cwd, **{name: chosen[name] for name in SANDBOX_SETTINGS if name in chosen}) as box:
        asyncio.run(PythonTool(box).serve())
