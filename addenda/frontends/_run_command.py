"""`addenda run`: the answer on stdout, and the way there on stderr."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from addenda.errors import AddendaError
from addenda.frontends._settings import Settings, with_settings


@with_settings
def run(
    settings: Settings,
    prompt: Annotated[str, Argument(help="The task.")],
    cwd: Annotated[Path, Option(help="The workspace.")] = Path(),
    session_id: Annotated[str | None, Option(metavar="ID", help="Name the new session.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Give the agent one task, and print its answer."""
    from addenda.frontends._progress import Progress
    from addenda.frontends._terminal import make_console, styled, write_out
    from addenda.loop import Agent

    console = make_console(stderr=True)
    with Agent(workspace=cwd, session_id=session_id, **settings.keywords()) as agent:
        for warning in agent.warnings:
            console.print(styled(f"warning: {warning}", "yellow"))
        turn = agent.run(prompt, on_event=None if quiet else Progress(console, agent.session_id))
    if turn.answer:
        write_out(turn.answer)
    if turn.error:
        raise AddendaError(turn.error)
