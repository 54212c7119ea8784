"""A session's events as lines on a screen, whether live or from a journal."""

from rich.console import Console
from rich.text import Text

from addenda.context._api import Message, Span
from addenda.errors import StateError
from addenda.events import (
    BreakDeclared,
    CellEnded,
    CellStarted,
    Event,
    Folded,
    GoalSet,
    HandedOff,
    MessageAdded,
    Miss,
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
from addenda.frontends._terminal.output import python, styled
from addenda.renderers._api import block_literal, cut_text, render_usage, split_section


class Progress:
    """With `whole`, also the block, the user's words, the answers and the utilization."""

    def __init__(
        self, console: Console, session_id: str = "", *, whole: bool = False, most_calls: int = 4
    ) -> None:
        self._console = console
        self._session_id = session_id
        self._whole = whole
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
                self._console.print(
                    styled(f"{event.place}  ", "bold") + styled(_size(event), "dim")
                )
            case ReplyReceived(reply=reply) if reply.usage.input is not None:
                self._lines("  ", styled(render_usage(reply.usage), "dim"))
            case MessageAdded(message):
                self._message(message)
            case CellStarted(_, code):
                if self._prose.strip():
                    self._lines("  ", styled(self._prose.strip(), "italic"))
                self._prose = ""
                self._lines("  > ", python(code))
            case ToolStarted():
                self._calls += 1
                if self._calls <= self._most_calls:
                    self._lines("  · ", styled(call_line(event), "dim"))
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
        if said := remark(event):
            self._lines(*said)
        if self._whole and isinstance(event, Folded):
            self._lines("  ≡ ", styled(event.message.text.partition("</context>\n")[2], "blue"))

    def _message(self, message: Message) -> None:
        if message.role == "assistant":
            self._prose = message.text if message.calls else message.text.partition("```")[0]
            return
        if message.kind == "aside" and self._whole:
            self._lines("  + ", styled(message.text.partition("</context>\n")[2], "cyan"))
        if shown := news(message, routine=self._whole):
            self._lines("  Δ ", styled("\n".join(shown), "magenta"))

    def _lines(self, gutter: str, text: Text) -> None:
        lines = (Text.assemble((gutter, "dim"), line) for line in text.split(allow_blank=True))
        self._console.print(Text("\n").join(lines))


def remark(event: Event) -> tuple[str, Text] | None:
    """The gutter and the line for an event that every view words the same."""
    match event:
        case RequestRetried(_, attempt, error, wait):
            return "  ! ", styled(f"{error}; retry {attempt} in {wait:.1f} s", "yellow")
        case ReplyReceived(miss=Miss(cause, tokens)):
            return "  ! ", styled(f"cache miss of {tokens:,} tokens: {cause}", "yellow")
        case ReplyRejected(_, reason):
            return "  ! ", styled(f"reply rejected: {reason}", "yellow")
        case Said(text):
            return "  ", styled(text, "cyan")
        case Warned(text):
            return "warning: ", styled(text, "yellow")
        case BreakDeclared(why, tokens) if tokens:
            return "  ! ", styled(f"cache break ({why}): {tokens:,} tokens", "yellow")
        case Folded(message=gist):
            return "  ≡ ", styled(f"{Span.of(gist)} folded", "blue")
        case HandedOff(successor, reason):
            return "  ≡ ", styled(f"handed off to {successor}: {reason}", "blue")
        case GoalSet(goal):
            return "  ", styled(f"goal {goal.status}: {goal.reason or goal.objective}", "cyan")
    return None


def news(message: Message, *, routine: bool = False) -> list[str]:
    """The statements of a host's message. The turn and the utilization are `routine`."""
    try:
        statements = split_section(message.text)[0].split("\n")
    except StateError:
        return []
    left_out = () if routine else ('session["turn"]', 'session["utilization"]')
    return [line for line in statements if line and not line.startswith(left_out)]


def call_line(call: ToolStarted) -> str:
    return f"{call.name}({call.arguments[:100]}{'...' * (len(call.arguments) > 100)})"


def _size(request: RequestSent) -> str:
    size = f"request of {'about ' * request.estimated}{request.tokens:,} tokens"
    if not request.reused_tokens:
        return size
    return f"{size}, {request.reused_tokens / request.tokens:.0%} a reused prefix"
