"""Showing the one turn that a command takes: its progress, and then how it ended."""

import contextlib
from collections.abc import Callable, Iterator

import typer

from addenda.errors import AddendaError
from addenda.events import Event, Warned
from addenda.frontends._terminal.output import inert, make_console, styled, write_out
from addenda.frontends._terminal.progress import Progress
from addenda.frontends._terminal.wait_line import WaitLine
from addenda.loop import Agent, Turn

WAITING_STATUS = 3


@contextlib.contextmanager
def watching(agent: Agent, *, quiet: bool) -> Iterator[Callable[[Event], None]]:
    """Gives the listener that shows the turn on stderr."""
    console = make_console(stderr=True)
    for warning in agent.warnings:
        console.print(styled(f"warning: {warning}", "yellow"))
    progress = Progress(console, agent.session_id)
    with contextlib.closing(WaitLine(console)) as wait_line:

        def show(event: Event) -> None:
            if not quiet:
                wait_line(event)
            if not quiet or isinstance(event, Warned):
                progress(event)

        yield show


def conclude(turn: Turn, session_id: str) -> None:
    """Print the answer, or the calls that wait. Raises unless the turn was answered."""
    if turn.answer:
        write_out(turn.answer)
    if turn.error:
        raise AddendaError(turn.error)
    if turn.stop_reason == "waiting":
        for request in turn.pending:
            write_out(request_line(request.id, request.action))
        how = f"addenda decide {session_id} {turn.pending[0].id} --allow (or --reject)"
        make_console(stderr=True).print(styled(f"The turn waits. Go on with: {how}", "yellow"))
        raise typer.Exit(WAITING_STATUS)


def request_line(request_id: str, action: str) -> str:
    return inert(f"{request_id}  {action}")
