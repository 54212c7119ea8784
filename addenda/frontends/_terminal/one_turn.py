"""Showing the one turn that a command takes: its progress, and then how it ended."""

import contextlib
from collections.abc import Callable, Iterator

import typer
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from addenda.errors import AddendaError
from addenda.events import Event, RequestRetried, RequestSent, TextStreamed, Waiting, Warned
from addenda.frontends._terminal.output import (
    inert,
    make_console,
    print_warnings,
    styled,
    write_out,
)
from addenda.frontends._terminal.progress import Progress
from addenda.loop import Agent, Turn
from addenda.loop._insides import stored_of
from addenda.renderers._values import render_bytes

WAITING_STATUS = 3
_LOGGED_STEPS = 10
_FEWEST_LOGGED_TOKENS = 500


@contextlib.contextmanager
def watching(agent: Agent, *, quiet: bool) -> Iterator[Callable[[Event], None]]:
    """Print the agent's warnings, and yield a listener that shows the turn on stderr."""
    console = make_console(stderr=True)
    print_warnings(agent.warnings, console)
    progress = Progress(console, agent.session_id, store=stored_of(agent).store)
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
        how += ", and this run's settings"
        make_console(stderr=True).print(styled(f"The turn waits. Go on with: {how}", "yellow"))
        raise typer.Exit(WAITING_STATUS)


def request_line(request_id: str, action: str) -> str:
    return inert(f"{request_id}  {action}")


class WaitLine:
    """A listener that shows that a slow model is at work, and how far it has got.

    On a terminal it redraws one bar. Elsewhere it prints a line at each tenth.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar: Bar | None = None
        self._what = ""
        self._written = 0
        self._logged: tuple[str, int] | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case Waiting() if not self._console.is_interactive:
                self._log(event)
            case Waiting(what, done, total):
                self._draw(what, _amounts(event), done, total)
            case RequestSent() | RequestRetried():
                self._written = 0
                self._draw("waiting for the model")
            case TextStreamed(text=text):
                self._written += len(text)
                self._draw("the model is writing", f"{self._written:,} characters")
            case _:  # whatever follows may need the screen, as a question does
                self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def _draw(self, what: str, amounts: str = "", done: int = 0, total: int | None = None) -> None:
        if not self._console.is_interactive:
            return
        if what != self._what:
            self.close()
        if not self._bar:
            self._what = what
            self._bar = Bar(
                TextColumn("  {task.description}", style="dim", markup=False),
                BarColumn(20),
                TextColumn("{task.fields[amounts]}", style="dim", markup=False),
                TimeElapsedColumn(),
                console=self._console,
                transient=True,
                refresh_per_second=2,  # the model needs the processor
                redirect_stdout=False,
            )
            self._bar.add_task(inert(what), total=total, amounts=amounts)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, amounts=amounts)

    def _log(self, event: Waiting) -> None:
        step = event.what, event.done * _LOGGED_STEPS // max(event.total, 1)
        is_long = event.unit == "bytes" or event.total >= _FEWEST_LOGGED_TOKENS
        if is_long and step != self._logged:
            self._logged = step
            self._console.print(styled(f"  {event.what}: {_amounts(event)}", "dim"))


def _amounts(event: Waiting) -> str:
    if event.unit == "bytes":
        return f"{render_bytes(event.done)} of {render_bytes(event.total)}"
    return f"{event.done:,} of {event.total:,} tokens"
