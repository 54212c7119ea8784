"""Events as the chat draws them: what is finished is printed, and the rest is redrawn."""

from collections.abc import Callable

from rich.console import RenderableType
from rich.text import Text

from addenda import events as ev
from addenda.context._api import HOSTS_CALL, Message
from addenda.frontends._chat._markdown import before_cell, markdown, settled_length
from addenda.frontends._terminal.output import python, styled
from addenda.frontends._terminal.progress import call_line, news, remark
from addenda.renderers._api import cut_text, without_thought

_MOST_CALLS = 4
_MOST_LINES = 16  # of a result, or of a delta
_LIVE_CHARS = 4000

Show = Callable[[str, RenderableType], None]  # a gutter, and what stands beside it


class View:
    def __init__(self, show: Show, is_fenced: Callable[[], bool]) -> None:
        self._show = show
        self._is_fenced = is_fenced
        self._in_turn = False
        self._last_prose = ""
        self._reply = ""  # so far
        self._shown = ""  # of its prose
        self._passing = ""  # reasoning, code or output, which is only watched
        self._calls: dict[int, str] = {}
        self._ended_calls = 0
        self.activity = ""

    @property
    def live(self) -> list[tuple[str, RenderableType]]:
        rest = without_thought(self._reply).removeprefix(self._shown)
        parts: list[tuple[str, RenderableType]] = []
        if rest.strip():
            parts.append(("", markdown(rest[-_LIVE_CHARS:])))
        if self._passing.strip():
            # A progress bar redraws its line with a carriage return.
            lines = (line.rstrip("\r").rpartition("\r")[2] for line in self._passing.split("\n"))
            parts.append(("  │ ", styled("\n".join(lines).rstrip(), "dim")))
        return parts

    def __call__(self, event: ev.Event) -> None:
        match event:
            case ev.TurnStarted(_, text):
                self._in_turn, self.activity = True, "starting"
                self.show_typed(text)
            case ev.MessageQueued(text) if not text.startswith(HOSTS_CALL):
                self.show_typed(text)
            case ev.RequestSent() | ev.RequestRetried():
                self._forget_reply()
                self.activity = "thinking"
            case ev.Waiting(what, done, total):
                self.activity = f"{what}, {done / total:.0%}" if done < total else "thinking"
            case ev.TextStreamed(_, "text", text):
                self._reply, self._passing = self._reply + text, ""
                if "\n" in self._reply[-len(text) - 1 :]:
                    self._show_prose(whole=False)
            case ev.TextStreamed(text=text) | ev.OutputStreamed(text=text):
                self._passing = (self._passing + text)[-_LIVE_CHARS:]
            case ev.ReplyReceived():
                self._show_prose(whole=True)
            case ev.MessageAdded(message):
                self._message(message)
            case ev.CellStarted(place, code):
                self._passing, self.activity = "", f"running {place}"
                if self._in_turn:
                    self._show("  > ", python(code))
            case ev.ToolStarted(call=call):
                self._calls[call] = call_line(event)
            case ev.ToolEnded(call=call, error=error):
                self._ended_calls += 1
                line = self._calls.pop(call, event.name)
                if self._ended_calls <= _MOST_CALLS:
                    self._show("  · ", styled(line, "dim red" if error else "dim"))
            case ev.CellEnded():
                self._cell_ended(event)
            case ev.TurnEnded():
                self._turn_ended(event)
            case ev.GoalSet() if not self._in_turn:
                return  # the command says so
        if said := remark(event):
            self._show(*said)

    def show_typed(self, text: str) -> None:
        self._show("", Text())
        self._show("> ", styled(text, "bold"))

    def _message(self, message: Message) -> None:
        if message.role == "assistant":
            self._reply = message.text  # a stored one was never streamed
            self._show_prose(whole=True)
            self._last_prose = without_thought(message.text)
            self._forget_reply()
        elif statements := news(message):
            self._show("  Δ ", styled(_brief("\n".join(s[:300] for s in statements)), "dim"))

    def _show_prose(self, *, whole: bool) -> None:
        prose = without_thought(self._reply)
        if not prose.startswith(self._shown):  # it turned out to be a thought
            self._shown = ""
        rest = (before_cell(prose) if self._is_fenced() else prose)[len(self._shown) :]
        if (ready := rest if whole else rest[: settled_length(rest)]).strip():
            self._shown += ready
            self._show("", Text())
            self._show("", markdown(ready))

    def _cell_ended(self, ended: ev.CellEnded) -> None:
        if (more := self._ended_calls - _MOST_CALLS) > 0:
            self._show("  · ", styled(f"and {more:,} more calls", "dim"))
        self._passing, self._ended_calls = "", 0
        if self._in_turn:
            self._show("  │ ", styled(_brief(ended.result), "" if ended.status == "ok" else "red"))

    def _turn_ended(self, ended: ev.TurnEnded) -> None:
        self._show_prose(whole=True)  # what had come of a reply that was cut short
        self._forget_reply()
        self._in_turn = False
        if ended.answer.strip() and ended.answer != self._last_prose:  # it came through finish()
            self._show("", Text())
            self._show("", markdown(ended.answer))
        if ended.stop_reason == "cancelled":
            self._show("  ! ", styled("stopped", "yellow"))
        elif ended.error and ended.stop_reason != "error":  # which is raised, and shown then
            self._show("  ! ", styled(ended.error, "red"))

    def _forget_reply(self) -> None:
        self._reply, self._passing, self._shown = "", "", ""


def _brief(text: str) -> str:
    lines, half = cut_text(text, 2000).split("\n"), _MOST_LINES // 2
    if len(lines) > _MOST_LINES + 1:
        lines[half:-half] = ["… (`addenda show` has the rest)"]
    return "\n".join(lines)
