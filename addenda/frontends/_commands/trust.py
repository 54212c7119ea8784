"""`addenda trust`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from addenda.errors import AddendaError
from addenda.frontends._commands.flags import Workspace
from addenda.frontends._config.project import Project
from addenda.frontends._terminal.output import write_out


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
