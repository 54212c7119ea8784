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

    # Ctrl-C kills the process, since the SDK's reader of stdin cannot be stopped. The sandbox
    # ends with this process, however that ends.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    chosen = choose(settings, cwd)
    options = {name: chosen[name] for name in SANDBOX_SETTINGS if name in chosen}
    with Sandbox(cwd, allow_programs=allow_programs, **options) as box:
        asyncio.run(PythonTool(box).serve())


@with_settings
def acp(settings: Settings) -> None:
    """Be an editor's agent, over the Agent Client Protocol on stdin and stdout."""
    require("acp", "addenda acp")
    from addenda.frontends._acp._server import serve

    serve(settings)
