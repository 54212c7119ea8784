"""`addenda run`: the answer on stdout, and the way there on stderr."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from addenda.errors import AddendaError


def run(
    prompt: Annotated[str, Argument(help="The task.")],
    model: Annotated[
        str | None, Option(metavar="KIND:NAME", help="Such as chat:NAME or script:FILE.")
    ] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The model's server.")] = None,
    cwd: Annotated[Path, Option(help="The workspace.")] = Path(),
    session_id: Annotated[str | None, Option(metavar="ID", help="Name the new session.")] = None,
    max_steps: Annotated[int, Option(min=1, help="Stop after this many replies.")] = 100,
    context_limit: Annotated[
        int | None, Option(min=1, help="The model's window, in tokens.")
    ] = None,
    max_output_tokens: Annotated[int | None, Option(min=1, help="Cap each reply.")] = None,
    actions: Annotated[
        Literal["auto", "native", "fenced"], Option(help="Tool calls, or fenced code.")
    ] = "auto",
    isolation: Annotated[
        Literal["auto", "kernel", "language"], Option(help="How cells are confined.")
    ] = "auto",
    timeout: Annotated[float, Option(help="Seconds that a cell may run.")] = 120,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Give the agent one task, and print its answer."""
    from addenda.frontends._progress import Progress
    from addenda.frontends._terminal import make_console, styled, write_out
    from addenda.loop import Agent

    console = make_console(stderr=True)
    with Agent(
        model,
        workspace=cwd,
        base_url=base_url,
        session_id=session_id,
        max_steps=max_steps,
        context_limit=context_limit,
        max_output_tokens=max_output_tokens,
        actions=actions,
        isolation=isolation,
        timeout=timeout,
    ) as agent:
        turn = agent.run(prompt, on_event=None if quiet else Progress(console, whole=False))
    if turn.answer:
        write_out(turn.answer)
    if not quiet:
        console.print(styled(f"session {agent.session_id}", "dim"))
    if turn.error:
        raise AddendaError(turn.error)
