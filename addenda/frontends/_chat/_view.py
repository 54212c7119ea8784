"""Events as the chat draws them: what is finished is printed, and the rest is redrawn."""

from collections.abc import Callable

from rich.cells import cell_len
from rich.console import RenderableType
from rich.text import Text

from addenda import events as ev
from addenda.context._data._images import Image
from addenda.frontends._chat._markdown import blocks_of, markdown, settled_length
from addenda.frontends._terminal.output import inert, python, styled
from addenda.frontends._terminal.progress import as_last_drawn, call_line, news, remark
from addenda.frontends._terminal.results import diffs_of
from addenda.journal._store import Store
from addenda.loop import Agent
from addenda.renderers._narrator import Narrator, Words, with_prose
from addenda.renderers._values import cut_text
from addenda.sandbox._host._bridge import CellClock

_MOST_CALLS = 4
_MOST_LINES = 16  # of a result, or of a delta
_LIVE_CHARS = 4000
_ENDS_PROSE = (ev.CellStarted, ev.ReplyRejected, ev.TurnEnded)

Show = Callable[[str, RenderableType], None]  # a gutter, and what stands beside it


class View:
    """Follows a session's events, and prints each thing once it can no longer change."""

    def __init__(
        self,
        show: Show,
        show_picture: Callable[[Image], None],
        store: Store,
        is_fenced: Callable[[], bool],
    ) -> None:
        self._show, self._show_picture, self._store = show, show_picture, store
        self._narrator = Narrator(is_fenced)
        self._in_turn = False
        self._prose = ""  # the prose that is not printed yet
        self._passing = ""  # reasoning, code or output, shown only while it streams
        self._calls: dict[int, str] = {}
        self._ended_calls = 0
        self.begin("")

    def begin(self, activity: str) -> None:
        """Name what is going on, and count its time from now."""
        self.activity, self.clock = activity, CellClock()

    @property
    def live(self) -> list[tuple[str, RenderableType]]:
        rest = self._prose + self._narrator.held
        parts: list[tuple[str, RenderableType]] = []
        if rest.strip():
            parts.append(("", markdown(rest[-_LIVE_CHARS:])))
        if self._passing.strip():
            parts.append(("  │ ", styled(as_last_drawn(self._passing).rstrip(), "dim")))
        return parts

    def __call__(self, event: ev.Event) -> None:
        for words in self._narrator.words(event):
            self._add(words)
        if isinstance(event, _ENDS_PROSE):
            self._show_prose(whole=True)
        match event:
            case ev.TurnStarted():
                self._in_turn = True
                self.begin("starting")
            case ev.RequestSent() | ev.RequestRetried():
                self._prose = self._passing = ""
                self.begin("thinking")
            case ev.Waiting(what, done, total):
                self.activity = f"{what}, {done / total:.0%}" if done < total else "thinking"
            case ev.TextStreamed(_, "code", text) | ev.OutputStreamed(text=text):
                self._watch(text)
            case ev.MessageAdded(message) if message.role != "assistant":
                self._show_prose(whole=True)
                if statements := news(message):
                    self._show(
                        "  Δ ", styled(_brief("\n".join(s[:300] for s in statements)), "dim")
                    )
            case ev.CellStarted(place, code):
                self._passing = ""
                self.begin(f"running {place}")
                if self._in_turn:
                    self._show("  > ", python(code))
            case ev.ToolStarted(call=call):
                self._calls[call] = call_line(event)
            case ev.ToolEnded(call=call, error=error) if call in self._calls:
                self._ended_calls += 1
                line = self._calls.pop(call)
                if self._ended_calls <= _MOST_CALLS:
                    self._show("  · ", styled(line, "dim red" if error else "dim"))
            case ev.CellEnded():
                self._cell_ended(event)
            case ev.FilesChanged():
                for diff in diffs_of(event, self._store):
                    self._show("  ± ", diff)
            case ev.TurnEnded():
                self._turn_ended(event)
            case ev.GoalSet() if not self._in_turn:
                return  # the command that set the goal reports it
        if said := remark(event):
            self._show(*said)

    def show_typed(self, text: str) -> None:
        self._show("", Text())
        self._show("> ", styled(text, "bold"))

    def _add(self, words: Words) -> None:
        match words.kind:
            case "user":
                self.show_typed(words.text)
            case "thought":
                self._watch(words.text)
            case "prose":
                self._prose, self._passing = with_prose(self._prose, [words]), ""
                if "\n" in self._prose[-len(words.text) - 1 :]:
                    self._show_prose(whole=False)
            case "answer":
                self._prose = words.text

    def _watch(self, text: str) -> None:
        self._passing = (self._passing + text)[-_LIVE_CHARS:]

    def _show_prose(self, *, whole: bool) -> None:
        """Print what is settled of the prose, or all of it."""
        length = len(self._prose) if whole else settled_length(self._prose)
        ready, self._prose = self._prose[:length], self._prose[length:]
        if ready.strip():
            for block in blocks_of(ready):
                self._show("", Text())
                self._show("", block)

    def _cell_ended(self, ended: ev.CellEnded) -> None:
        if (more := self._ended_calls - _MOST_CALLS) > 0:
            self._show("  · ", styled(f"and {more:,} more calls", "dim"))
        self._passing, self._ended_calls, self._calls = "", 0, {}  # its result names any left
        if self._in_turn:
            self._show("  │ ", styled(_brief(ended.result), "" if ended.status == "ok" else "red"))
        for image in ended.images:
            self._show_picture(image)

    def _turn_ended(self, ended: ev.TurnEnded) -> None:
        self._in_turn, self._passing = False, ""
        if ended.stop_reason == "cancelled":
            self._show("  ! ", styled("stopped", "yellow"))
        elif ended.error and ended.stop_reason != "error":  # which is raised, and shown then
            self._show("  ! ", styled(ended.error, "red"))


def _brief(text: str) -> str:
    lines, half = cut_text(text, 2000).split("\n"), _MOST_LINES // 2
    if len(lines) > _MOST_LINES + 1:
        lines[half:-half] = ["… (`addenda show` has the rest)"]
    return "\n".join(lines)


# The status line


def status_line(agent: Agent, width: int) -> str:
    """One line with the model, the context used, the cache's share, the cost and the goal.

    On a narrow terminal the model's name is left out first.
    """
    route, usage, goal = agent.route, agent.usage, agent.goal
    limit = route and route.context_limit
    used = f"context {_thousands(agent.tokens)}"
    parts = [f"{used}/{_thousands(limit)} ({agent.tokens / limit:.0%})" if limit else used]
    if usage.input and usage.cache_read is not None:
        parts.append(f"cache {usage.cache_read / usage.input:.0%}")
    parts.append("cost unknown" if usage.cost is None else f"${usage.cost:.4f}")
    if goal:
        parts.append(f"goal {goal.status}: {' '.join(goal.objective[:200].split())}")
    line = " · ".join(parts)
    named = f"{route.provider}:{route.model} · {line}" if route else line
    return inert(named if cell_len(named) <= width else line)


def _thousands(count: int) -> str:
    return str(count) if count < 1000 else f"{count / 1000:.1f}k".replace(".0k", "k")
