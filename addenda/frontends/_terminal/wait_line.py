"""The line that shows that a slow model is at work, and how far it has got."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from addenda.events import Event, RequestRetried, RequestSent, TextStreamed, Waiting
from addenda.frontends._terminal.output import inert, styled
from addenda.renderers._api import render_bytes

_LOGGED_STEPS = 10
_FEWEST_LOGGED_TOKENS = 500


class WaitLine:
    """A listener. On a terminal it redraws one bar; elsewhere it prints a line at each tenth."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar: Progress | None = None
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
            self._bar = Progress(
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
