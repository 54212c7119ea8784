"""A session's events as lines on a screen, whether live or from a journal."""

import asyncio
import functools
import re
from collections.abc import Callable

from rich.console import Console
from rich.text import Text

from addenda._util.wording import clipped
from addenda.context._messages import Message
from addenda.errors import StateError
from addenda.events import (
    CellEnded,
    CellStarted,
    Event,
    FilesChanged,
    Folded,
    MessageAdded,
    MessageQueued,
    OutputStreamed,
    PromptFrozen,
    ReplyReceived,
    RequestRetried,
    RequestSent,
    ToolEnded,
    ToolStarted,
    TurnEnded,
    TurnStarted,
    Undone,
)
from addenda.frontends._notices import child_line, notice_of
from addenda.frontends._terminal.output import QUESTION_IS_OPEN, python, styled
from addenda.frontends._terminal.results import diffs_of, saved_as_file
from addenda.journal._store import Store
from addenda.renderers._dialects._dialects import NEWEST_DIALECT, body_of
from addenda.renderers._dialects._statements import block_literal, render_path
from addenda.renderers._for_people import render_usage
from addenda.renderers._instructions import USERS_CELL
from addenda.renderers._narrator import Narrator, with_prose
from addenda.renderers._values import cut_text

_PACE_SECONDS = 0.3
_MOST_COMPARED_CHARS = 20_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_NOTICE_STYLES = {
    "trouble": ("  ! ", "yellow"),
    "cache": ("  ! ", "yellow"),
    "said": ("  ", "cyan"),
    "warning": ("warning: ", "yellow"),
    "fold": ("  ≡ ", "blue"),
    "goal": ("  ", "cyan"),
    "files": ("  ± ", "green"),
}


class Progress:
    """Prints each step. With `whole`, also the block, the user's words and the answers.

    With the `store` of a running session, it shows the steps' diffs and names their pictures.
    """

    def __init__(
        self,
        console: Console,
        session_id: str = "",
        *,
        whole: bool = False,
        most_calls: int = 4,
        stored: bool = False,
        store: Store | None = None,
        margin: str = "",
    ) -> None:
        self._console = console
        self._margin = margin  # before each line, as for a child's steps
        self._session_id = session_id
        self._whole = whole
        self._narrator = Narrator()
        self._prose = ""
        self._most_calls = most_calls  # how many tool calls are listed for one cell
        self._stored = stored  # the events are a journal's, which lists only some calls
        self._calls = 0
        self._store = store
        self._output: _LiveOutput | None = None

    def __call__(self, event: Event) -> None:
        self._prose = with_prose(self._prose, self._narrator.words(event))
        match event:
            case PromptFrozen(system) if self._whole:
                self.lines("", styled("the block, frozen once", "bold"))
                self.lines("  ", python(f"session = {block_literal(system.block)}"))
            case TurnStarted(turn, text, images, by) if self._whole:
                words = " ".join([text, *(f"[{image}]" for image in images)])
                self.lines("", styled(f"\nt{turn}  {by}: {words}", "bold cyan"))
            case TurnStarted():
                self.lines("", styled(f"session {self._session_id}", "dim"))
            case Undone(place, step, is_redo=is_redo) if self._whole:
                redo = f"redo: the undo at {step} is taken back"
                undo = f"undo: back to before {step}"
                self.lines("", styled(f"\n{place}  {redo if is_redo else undo}", "bold blue"))
            case MessageQueued(text, "undo") if self._stored:
                self.lines("  ! ", styled(text, "yellow"))
            case RequestRetried():
                self._prose = ""
            case RequestSent():
                self._prose = ""
                self.lines("", styled(f"{event.place}  ", "bold") + styled(_size(event), "dim"))
            case ReplyReceived(reply=reply) if reply.usage.input is not None:
                self.lines("  ", styled(render_usage(reply.usage), "dim"))
            case MessageAdded(message):
                self._message(message)
            case CellStarted(place, code, by):
                if by == "user" and self._stored:
                    self.lines("", styled(f"\n{place}  the user's own cell", "bold cyan"))
                if by == "model" and self._prose.strip():
                    self.lines("  ", styled(self._prose.strip(), "italic"))
                self._prose = ""
                self.lines("  > ", python(code))
            case OutputStreamed(text=text):
                self._output = self._output or _LiveOutput(functools.partial(self.lines, "  : "))
                self._output.add(text)
            case FilesChanged() if self._store:
                for diff in diffs_of(event, self._store):
                    self.lines("  ± ", diff)
            case ToolStarted():
                self._calls += 1
                if self._calls <= self._most_calls:
                    self.lines("  · ", styled(call_line(event), "dim"))
            case ToolEnded(name=name, error=str(error)) if not error.startswith("CancelledError"):
                self.lines("  · ", styled(cut_text(f"{name} raised {error}", 300), "dim red"))
            case CellEnded(_, result, status):
                unlisted = event.unstored_calls if self._stored else 0
                if more := max(self._calls - self._most_calls, 0) + unlisted:
                    self.lines("  · ", styled(f"and {more:,} more calls", "dim"))
                self._calls = 0
                shown = result if self._whole else cut_text(result, 1500)
                output, self._output = self._output, None
                if not output or output.end() != result.strip():
                    self.lines("  | ", styled(shown, "" if status == "ok" else "red"))
                for image in event.images if self._store else ():
                    self.lines("  ", saved_as_file(image))
            case TurnEnded(turn, reason, answer, usage, error=error):
                if self._whole:
                    ending = error or answer or f"({reason})"
                    self.lines("  ", styled(ending, "red" if error else "bold green"))
                if usage.input:
                    self.lines("", styled(f"t{turn} in all: {render_usage(usage)}", "dim"))
        if said := remark(event):
            self.lines(*said)
        if self._whole and isinstance(event, Folded):
            self.lines("  ≡ ", styled(body_of(event.message), "blue"))

    def _message(self, message: Message) -> None:
        if message.role == "assistant":
            return
        is_said = (
            self._whole if message.kind == "aside" else self._stored and message.kind == "notice"
        )
        if is_said and (body := body_of(message)) and not body.startswith(USERS_CELL):
            self.lines("  + ", styled(body, "cyan"))
        if shown := news(message, routine=self._whole):
            self.lines("  Δ ", styled("\n".join(shown), "magenta"))

    def lines(self, gutter: str, text: Text) -> None:
        """Print `text`, with `gutter` before each of its lines."""
        gutter = self._margin + gutter
        lines = (Text.assemble((gutter, "dim"), line) for line in text.split(allow_blank=True))
        self._console.print(Text("\n").join(lines))


class _LiveOutput:
    """Prints a running cell's output, a few times a second. That of a quick cell is left out."""

    def __init__(self, show: Callable[[Text], None]) -> None:
        self._show = show
        self._unshown = self._shown = ""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, text: str) -> None:
        self._unshown += text
        self._timer = self._timer or self._later()

    def end(self) -> str:
        """Stop, and return the end of what has been printed."""
        if self._timer:
            self._timer.cancel()
        if self._shown:
            self._print(len(self._unshown))
        return self._shown.strip()

    def _later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_PACE_SECONDS, self._print_some)

    def _print_some(self) -> None:
        if not QUESTION_IS_OPEN.is_set():  # a line that has no end yet waits for one more round
            self._print(self._unshown.rfind("\n") + 1 or len(self._unshown))
        self._timer = self._later() if self._unshown else None

    def _print(self, length: int) -> None:
        text, self._unshown = self._unshown[:length], self._unshown[length:]
        self._shown = (self._shown + text)[-_MOST_COMPARED_CHARS:]
        if text.strip():
            self._show(styled(as_last_drawn(text).strip("\n"), "dim"))


def as_last_drawn(output: str) -> str:
    """Output as a terminal would leave it: a progress bar redraws its line, and colours go."""
    lines = _COLOUR.sub("", output).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def remark(event: Event) -> tuple[str, Text] | None:
    """The gutter and the line for an event that has a notice."""
    if nested := child_line(event):
        return f"  {'  ' * nested[0]}↳ ", styled(nested[1], "dim")
    if not (notice := notice_of(event)):
        return None
    gutter, style = _NOTICE_STYLES[notice.kind]
    return gutter, styled(notice.text, style)


def news(message: Message, *, routine: bool = False) -> list[str]:
    """The statements of a host's message. Those on the turn and the utilization are `routine`."""
    try:
        statements = NEWEST_DIALECT.split_section(message.text)[0].split("\n")
    except StateError:
        return []
    left_out = () if routine else (render_path(("turn",)), render_path(("utilization",)))
    return [line for line in statements if line and not line.startswith(left_out)]


def call_line(call: ToolStarted) -> str:
    return f"{call.name}({clipped(call.arguments, 100)})"


def _size(request: RequestSent) -> str:
    size = f"request of {'about ' if request.estimated else ''}{request.tokens:,} tokens"
    if not request.reused_tokens:
        return size
    return f"{size}, {request.reused_tokens / request.tokens:.0%} a reused prefix"
