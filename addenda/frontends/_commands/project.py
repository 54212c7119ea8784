"""The commands that set a project up: `trust`, `allowed` and `login`."""

import asyncio
import contextlib
import threading
import webbrowser
from pathlib import Path
from typing import Annotated

from attrs import evolve
from typer import Argument, Option

from addenda._util.wording import counted
from addenda.errors import AddendaError, ConfigError
from addenda.frontends._commands.flags import Workspace
from addenda.frontends._config.agent import choose, configured_servers
from addenda.frontends._config.answers import KeptAnswers
from addenda.frontends._config.project import Project
from addenda.frontends._config.settings import Settings, with_some
from addenda.frontends._terminal.output import inert, write_out
from addenda.tools._mcp._servers import McpServers

_PATIENCE_SECONDS = 300  # for the user to log in


def trust(
    cwd: Workspace = Path(),
    revoke: Annotated[bool, Option("--revoke", help="Withdraw the trust.")] = False,
) -> None:
    """Trust this project's settings, extension and MCP servers, as they are now."""
    project = Project.at(cwd)
    if not project.files:
        raise AddendaError(f"{project.root} has no .addenda/ files and no .mcp.json to trust")
    project.set_trusted(not revoke)
    write_out(f"{'no longer trusted' if revoke else 'trusted'}: {', '.join(project.files)}")


def allowed(
    cwd: Workspace = Path(),
    forget: Annotated[
        str | None, Option(metavar="NUMBER", help="Ask about this one again; or `all`.")
    ] = None,
) -> None:
    """List what you have allowed for good in this project, or take some of it back."""
    answers = KeptAnswers(cwd)
    write_out(inert(answers.listed() if forget is None else answers.forget(forget)))


@with_some(["mcp_config"])
def login(
    settings: Settings,
    name: Annotated[str, Argument(metavar="NAME", help="The server, as your list names it.")],
    cwd: Workspace = Path(),
) -> None:
    """Log in to an MCP server in the browser. Later runs use the stored token, and renew it."""
    configured = configured_servers(Project.at(cwd), choose(settings, cwd).get("mcp_config", ()))
    if not (server := configured.get(name)) or not server.url:
        known = ", ".join(other for other, config in configured.items() if config.url) or "none"
        problem = server and server.problem
        raise ConfigError(problem or f"the MCP servers that have a url are: {known}")
    patient = {name: evolve(server, connect_timeout=_PATIENCE_SECONDS)}
    with contextlib.closing(McpServers(patient, cwd, show_login=_show)) as servers:
        ops, warnings = asyncio.run(servers.connect())
    if warnings and not ops:
        raise AddendaError(warnings[0])
    write_out(inert(f"{name} lets us in, and has {counted(len(ops), 'tool')}."))


def _show(address: str) -> None:
    write_out(inert(f"If no browser opens, go to {address}"))
    threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
