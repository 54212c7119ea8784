"""The commands that work in a workspace: `run`, `tools` and `trust`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from addenda.errors import AddendaError
from addenda.frontends._settings import Settings, with_settings

Workspace = Annotated[Path, Option(help="The workspace.")]


@with_settings
def run(
    settings: Settings,
    prompt: Annotated[str, Argument(help="The task.")],
    cwd: Workspace = Path(),
    session_id: Annotated[str | None, Option(metavar="ID", help="Name the new session.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Give the agent one task, and print its answer."""
    from addenda.events import Event, Warned
    from addenda.frontends._configure import make_agent
    from addenda.frontends._progress import Progress
    from addenda.frontends._terminal import make_console, styled, write_out

    console = make_console(stderr=True)
    with make_agent(settings, cwd, session_id=session_id) as agent:
        for warning in agent.warnings:
            console.print(styled(f"warning: {warning}", "yellow"))
        progress = Progress(console, agent.session_id)

        def show(event: Event) -> None:
            if not quiet or isinstance(event, Warned):
                progress(event)

        if prompt.startswith("/") and prompt.split()[0][1:] in agent.commands:
            return write_out(agent.command(prompt, on_event=show) or "")
        turn = agent.run(prompt, on_event=show)
    if turn.answer:
        write_out(turn.answer)
    if turn.error:
        raise AddendaError(turn.error)
    return None


@with_settings
def tools(settings: Settings, cwd: Workspace = Path()) -> None:
    """List the tools that an agent here starts with, as a Markdown table."""
    from addenda.frontends._configure import make_agent
    from addenda.frontends._terminal import write_out
    from addenda.models import ScriptedModel

    with make_agent(settings, cwd, model=ScriptedModel([])) as agent:
        write_out(agent.tools.reference())


def trust(
    cwd: Workspace = Path(),
    revoke: Annotated[bool, Option("--revoke", help="Withdraw the trust.")] = False,
) -> None:
    """Trust this project's settings, extension and MCP servers, as they are now."""
    from addenda.frontends._project import Project
    from addenda.frontends._terminal import write_out

    project = Project.at(cwd)
    if not project.files:
        raise AddendaError(f"{project.root} has no .addenda/ files and no .mcp.json to trust")
    project.set_trusted(not revoke)
    write_out(f"{'no longer trusted' if revoke else 'trusted'}: {', '.join(project.files)}")
