"""The commands that serve another program: `mcp` and `acp`."""

import asyncio
import signal
from pathlib import Path
from typing import Annotated

from typer import Option

from addenda._util.extras import require
from addenda.frontends._commands.flags import Workspace
from addenda.frontends._config.agent import choose
from addenda.frontends._config.settings import SANDBOX_SETTINGS, Settings, with_settings, with_some
from addenda.sandbox import Sandbox

# `addenda mcp`.


@with_some(SANDBOX_SETTINGS)
def mcp(
    settings: Settings,
    cwd: Workspace = Path(),
    allow_programs: Annotated[
        bool, Option("--allow-programs", help="Let cells start programs, inside the same walls.")
    ] = False,
) -> None:
    """Serve the sandbox to an MCP host, as one `python` tool, on stdin and stdout."""
    require("mcp", "addenda mcp")
    from addenda.frontends._mcp_server import PythonTool

    # The SDK's reader of stdin cannot be stopped, and the sandbox ends with us however we end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    chosen = choose(settings, cwd)
    options = {name: chosen[name] for name in SANDBOX_SETTINGS if name in chosen}
    with Sandbox(cwd, allow_programs=allow_programs, **options) as box:
        asyncio.run(PythonTool(box).serve())


# `addenda acp`.


@with_settings
def acp(settings: Settings) -> None:
    """Be an editor's agent, over the Agent Client Protocol on stdin and stdout."""
    require("acp", "addenda acp")
    from addenda.frontends._acp._server import serve

    serve(settings)
