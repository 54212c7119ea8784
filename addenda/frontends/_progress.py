"""A session's events as lines on a screen, whether live or from a journal."""

from rich.console import Console
from rich.text import Text

from addenda.context._events import (
    BreakDeclared,
    CellEnded,
    CellStarted,
    Event,
    Folded,
    GoalSet,
    HandedOff,
    MessageAdded,
    PromptFrozen,
    ReplyReceived,
    ReplyRejected,
    RequestRetried,
    RequestSent,
    Said,
    ToolEnded,
    ToolStarted,
    TurnEnded,
    TurnStarted,
    Warned,
)
from addenda.context._messages import Message
from addenda.context._steps import Span
from addenda.errors import StateError
from addenda.frontends._terminal import python, styled
from addenda.renderers._block import block_literal
from addenda.renderers._sections import split_section
from addenda.renderers._usage import render_usage
from addenda.renderers._values import cut_text


class Progress:
    """With `whole`, also the block, the user's words, the answers and the utilization."""

    def __init__(
        self, console: Console, session_id: str = "", *, whole: bool = False, most_calls: int = 4
    ) -> None:
        self._console = console
        self._session_id = session_id
        self._whole = whole
        self._request: RequestSent | None = None
        self._prose = ""
        self._most_calls = most_calls  # listed for one cell
        self._calls = 0

    def __call__(self, event: Event) -> None:
        match event:
            case PromptFrozen(system) if self._whole:
                self._console.print(styled("the block, frozen once", "bold"))
                self._lines("  ", python(f"session = {block_literal(system.block)}"))
            case TurnStarted(turn, text) if self._whole:
                self._console.print(styled(f"\nt{turn}  user: {text}", "bold cyan"))
            case TurnStarted():
                self._console.print(styled(f"session {self._session_id}", "dim"))
            case RequestSent():
                self._request = event
                self._console.print(
                    styled(f"{event.place}  ", "bold") + styled(_size(event), "dim")
                )
            case RequestRetried(_, attempt, error, wait):
                self._lines("  ! ", styled(f"{error}; retry {attempt} in {wait:.1f} s", "yellow"))
            case ReplyReceived(_, reply, _, miss) if reply.usage.input is not None:
                self._lines("  ", styled(render_usage(reply.usage), "dim"))
                if miss:
                    self._lines(
                        "  ! ",
                        styled(f"cache miss of {miss.tokens:,} tokens: {miss.cause}", "yellow"),
                    )
            case ReplyRejected(_, reason):
                self._lines("  ! ", styled(f"reply rejected: {reason}", "yellow"))
            case Said(text):
                self._lines("  ", styled(text, "cyan"))
            case Warned(text):
                self._lines("warning: ", styled(text, "yellow"))
            case BreakDeclared(cause, tokens):
                self._lines("  ! ", styled(f"cache break ({cause}): {tokens:,} tokens", "yellow"))
            case Folded(message=gist):
                self._lines("  ≡ ", styled(f"{Span.of(gist)} folded", "blue"))
                if self._whole:
                    self._lines("  ≡ ", styled(gist.text.partition("</context>\n")[2], "blue"))
            case HandedOff(successor, reason):
                self._lines("  ≡ ", styled(f"handed off to {successor}: {reason}", "blue"))
            case GoalSet(goal):
                self._lines(
                    "  ", styled(f"goal {goal.status}: {goal.reason or goal.objective}", "cyan")
                )
            case MessageAdded(message):
                self._message(message)
            case CellStarted(_, code):
                if self._prose.strip():
                    self._lines("  ", styled(self._prose.strip(), "italic"))
                self._prose = ""
                self._lines("  > ", python(code))
            case ToolStarted(_, _, name, arguments):
                self._calls += 1
                if self._calls <= self._most_calls:
                    call = f"{name}({arguments[:100]}{'...' * (len(arguments) > 100)})"
                    self._lines("  · ", styled(call, "dim"))
            case ToolEnded(name=name, error=str(error)):
                self._lines("  · ", styled(cut_text(f"{name} raised {error}", 300), "dim red"))
            case CellEnded(_, result, status):
                if (more := self._calls - self._most_calls) > 0:
                    self._lines("  · ", styled(f"and {more:,} more calls", "dim"))
                self._calls = 0
                shown = result if self._whole else cut_text(result, 1500)
                self._lines("  | ", styled(shown, "" if status == "ok" else "red"))
            case TurnEnded(turn, reason, answer, usage, error=error):
                if self._whole:
                    ending = error or answer or f"({reason})"
                    self._lines("  ", styled(ending, "red" if error else "bold green"))
                if usage.input:
                    self._console.print(styled(f"t{turn} in all: {render_usage(usage)}", "dim"))

    def _message(self, message: Message) -> None:
        if message.role == "assistant":
            self._prose = message.text if message.calls else message.text.partition("```")[0]
            return
        try:
            statements = split_section(message.text)[0].split("\n")
        except StateError:
            statements = []
        routine = ('session["turn"]', 'session["utilization"]')
        shown = [line for line in statements if self._whole or not line.startswith(routine)]
        if message.kind == "aside" and self._whole:
            self._lines("  + ", styled(message.text.partition("</context>\n")[2], "cyan"))
        if any(shown):
            self._lines("  Δ ", styled("\n".join(shown), "magenta"))

    def _lines(self, gutter: str, text: Text) -> None:
        lines = (Text.assemble((gutter, "dim"), line) for line in text.split(allow_blank=True))
        self._console.print(Text("\n").join(lines))


def _size(request: RequestSent) -> str:
    size = f"request of {'about ' * request.estimated}{request.tokens:,} tokens"
    if not request.reused_tokens:
        return size
    return f"{size}, {request.reused_tokens / request.tokens:.0%} a reused prefix"
