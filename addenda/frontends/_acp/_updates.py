"""A session's events as `session/update` notifications, whether live or from a journal.

Cells, and the tools that they call, become the protocol's tool calls, which an editor shows as
cards. Editors render Markdown, but only the model's prose is meant as such, so all other text is
escaped or fenced.
"""

import asyncio
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from acp import schema
from attrs import evolve

from addenda import events as ev
from addenda._util.log import ignoring
from addenda.context._data._images import Image, in_base64
from addenda.context._files import FileChange, worth_showing
from addenda.context._goal import Goal
from addenda.context._messages import Route, sendable
from addenda.errors import JournalError, StateError
from addenda.events import CellEnded, ToolEnded, ToolStarted
from addenda.frontends._notices import child_line, notice_of
from addenda.frontends._terminal.output import inert
from addenda.loop import Agent, PermissionRequest
from addenda.loop._insides import stored_of
from addenda.renderers._dialects._statements import fenced, read_arguments
from addenda.renderers._narrator import Narrator, Words
from addenda.renderers._values import cut_text
from addenda.tools._permissions import ToolCall
from addenda.workspace._trees import Contents, render_changed_files, text_of

MOST_CALLS = 20  # cards for one cell's tool calls; a later call gets one only if it asks
_SHOWN_CHARS = 4000
_MOST_DIFFS, _DIFF_CHARS = 20, 500_000
_PATIENCE_SECONDS = 5
_KINDS = {"read": "read", "write": "edit", "execute": "execute"}  # by a tool's tag
_SEARCHES = ("find", "grep", "apropos")
_CHUNKS: dict[str, type[schema.ContentChunk]] = {
    "user": schema.UserMessageChunk,
    "text": schema.AgentMessageChunk,
    "reasoning": schema.AgentThoughtChunk,
}


class Updates:
    """Sends an editor the messages, cards, plan and usage that a session's events stand for."""

    def __init__(self, agent: Agent, send: Callable[[Any], None]) -> None:
        self.cards = Cards(agent, send)
        self._agent = agent
        self._send = send
        self._route: Route | None = None
        self._used = 0  # tokens of the window
        self._narrator = Narrator(lambda: bool(self._route and self._route.actions == "fenced"))
        self._prose = ""  # the part of this reply's prose that has been sent
        self._replaying = False
        self._message: tuple[str, str] | None = None  # the kind and id of the open one
        self._spoke_last = False

    def replay(self, events: Iterable[ev.Event]) -> None:
        self._replaying = True
        for event in events:
            if isinstance(event, ev.TurnStarted):
                self.end_turn("the host stopped")
            self._show(event)
            match event:
                case ev.TurnEnded(stop_reason="cancelled"):
                    self.end_turn("cancelled")
                case ev.TurnEnded(error=str(error)):
                    self.notify(error)
        self._replaying = False
        self.end_turn("the host stopped")
        self._report_usage()

    def add(self, event: ev.Event) -> None:
        self._show(event)
        if isinstance(event, ev.ReplyReceived | ev.Completed):
            self._report_usage()

    def end_turn(self, why_unfinished: str) -> None:
        self.cards.abandon(why_unfinished)
        self._message, self._spoke_last = None, False

    def say(self, text: str, kind: str = "text") -> None:
        """Send `text` as a whole message of its own."""
        self._message = None
        self._chunk(kind, text)
        self._message = None

    def notify(self, text: str) -> None:
        """Send a notice from the host, as a quotation, to set it apart from the model's words."""
        self.say("\n".join(f"> {line}" for line in escaped(text).split("\n")))

    def _show(self, event: ev.Event) -> None:
        is_void = isinstance(event, ev.RequestRetried) and self._narrator.has_streamed_text
        for words in self._narrator.words(event):
            self._add_words(words)
        match event:
            case ev.TurnStarted(images=images) if self._replaying:
                for block in image_blocks(images):
                    self._send(schema.UserMessageChunk(content=block))
            case ev.Routed(route):
                self._route = route
            case ev.RequestSent(tokens=tokens):
                self._used, self._message, self._prose = tokens, None, ""
            case ev.TextStreamed(_, "code", text):
                self.cards.add_code(text)
            case ev.ReplyReceived(_, reply):
                self._used = (reply.usage.input or self._used) + (reply.usage.output or 0)
            case ev.RequestRetried(error=error):
                self.cards.abandon("not run")
                void = "; the reply above is void" if is_void else ""
                event = evolve(event, error=one_line(error, 500) + void)
            case ev.ReplyRejected():
                self.cards.abandon("not run")
            case ev.CellStarted(_, code):
                self.cards.start_cell(code)
                self._spoke_last = False
            case ev.OutputStreamed(text=text):
                self.cards.add_output(text)
            case ev.CellEnded():
                self.cards.end_cell(event)
            case ev.ToolStarted():
                self.cards.start_call(event)
            case ev.ToolEnded():
                self.cards.end_call(event)
            case ev.GoalSet(goal):
                self._send(_as_plan(goal))
        if nested := child_line(event):
            self.cards.add_output(f"{'  ' * nested[0]}{nested[1]}\n")
        if (notice := notice_of(event)) and notice.kind not in ("cache", "goal", "files"):
            self.notify(f"warning: {notice.text}" if notice.kind == "warning" else notice.text)

    def _add_words(self, words: Words) -> None:
        match words.kind:
            case "user" if self._replaying:  # a client shows by itself what its user types
                self.say(words.text, "user")
            case "thought":
                self._chunk("reasoning", words.text)
            case "prose" if not words.anew:
                self._prose += words.text
                self._chunk("text", words.text)
            case "prose" if words.text.strip() not in self._prose:
                self.say(words.text)
            case "answer":
                self.say(words.text)

    def _chunk(self, kind: str, text: str) -> None:
        if not text:
            return
        if not self._message or self._message[0] != kind:
            self._message = kind, str(uuid.uuid4())
            if kind == "text" and self._spoke_last:
                text = f"\n\n{text}"  # for clients that ignore ids, and join all that they get
        self._spoke_last = kind == "text"
        self._send(_CHUNKS[kind](content=text_block(text), message_id=self._message[1]))

    def _report_usage(self) -> None:
        if self._route:
            dollars = self._agent.usage.cost
            cost = None if dollars is None else schema.Cost(amount=dollars, currency="USD")
            size = self._route.context_limit or 0  # the protocol has no word for unknown
            self._send(schema.UsageUpdate(used=self._used, size=size, cost=cost))


def _as_plan(goal: Goal) -> schema.AgentPlanUpdate:
    if goal.status == "cancelled":
        return schema.AgentPlanUpdate(entries=[])
    status: Any = {"active": "in_progress", "complete": "completed"}.get(goal.status, "pending")
    content = one_line(goal.objective, 500) + (f" ({goal.status})" if status == "pending" else "")
    return schema.AgentPlanUpdate(
        entries=[schema.PlanEntry(content=content, priority="high", status=status)]
    )


class Cards:
    """Opens a card for each cell and tool call, keeps it up to date, and closes it."""

    def __init__(
        self, agent: Agent, send: Callable[[schema.ToolCallStart | schema.ToolCallProgress], None]
    ) -> None:
        self._agent = agent
        self._send = send
        self._open: dict[str, list[Any]] = {}  # what stays on each unfinished card
        self._cell: str | None = None
        self._code = self._output = ""
        self._calls: dict[int, ToolStarted] = {}  # the calls that are running
        self._cards_of_calls: dict[int, str] = {}
        self._call_started = asyncio.Event()
        self._calls_in_cell = 0

    # A cell

    def add_code(self, text: str) -> None:
        self._cell = self._cell or self._start("python", kind="execute", status="pending")
        self._code += text

    def start_cell(self, code: str) -> None:
        self._code, self._output, self._calls_in_cell = code, "", 0
        title = one_line(code) or "python"
        fields = {
            "kind": "execute",
            "status": "in_progress",
            "content": self._cell_content(),
            "raw_input": {"code": sendable(code)},
        }
        if self._cell:
            self._change(self._cell, title=title, **fields)
        else:
            self._cell = self._start(title, **fields)

    def add_output(self, text: str) -> None:
        self._output = (self._output + text)[-_SHOWN_CHARS:]

    def refresh_cell(self) -> None:
        """Send the cell's code and output so far.

        Each update replaces a card's whole content, so the caller sets the pace.
        """
        if self._cell:
            self._change(self._cell, content=self._cell_content())

    def end_cell(self, ended: CellEnded) -> None:
        if not self._cell:  # advice gave the result, and no cell ran
            self.start_cell("")
        self._end_cell(ended.result, ended.images, failed=ended.status != "ok")

    def _end_cell(self, result: str, images: Sequence[Image] = (), *, failed: bool) -> None:
        if self._cell:
            self._output, self._open[self._cell] = result, []
            pictures = [schema.ContentToolCallContent(content=b) for b in image_blocks(images)]
            content = [*self._cell_content(), *pictures]
            self._end(self._cell, content, failed, raw_output=sendable(result))
        self._cell, self._code, self._output, self._calls_in_cell = None, "", "", 0

    def _cell_content(self) -> list[Any]:
        return [*_shown(self._code, "python"), *_shown(self._output)]

    # The tools that it calls

    def start_call(self, call: ToolStarted) -> None:
        self._calls[call.call] = call
        self._call_started.set()
        self._calls_in_cell += 1
        if self._calls_in_cell <= MOST_CALLS:
            self._card_of(call)

    def end_call(self, ended: ToolEnded) -> None:
        self._calls.pop(ended.call, None)
        if card := self._cards_of_calls.pop(ended.call, None):
            result = cut_text(ended.error or ended.result or "", _SHOWN_CHARS)
            self._end(card, _shown(result), ended.error is not None)

    def _card_of(self, call: ToolStarted) -> str:
        if call.call not in self._cards_of_calls:
            title = one_line(f"{call.name}({call.arguments})")
            card = self._start(title, status="in_progress", **self._details(call))
            self._cards_of_calls[call.call] = card
        return self._cards_of_calls[call.call]

    def _details(self, call: ToolStarted) -> dict[str, Any]:
        """The fields of a call's card: its kind, and for a file tool the path and any diff.

        The path lets the editor follow the agent.
        """
        tools, workspace = self._agent.tools, self._agent.workspace
        if call.name not in tools:
            return {"kind": "other"}
        op = tools[call.name]
        details: dict[str, Any] = {"kind": "search" if op.name in _SEARCHES else _KINDS[op.tag]}
        if workspace and op.name in ("read", "write", "edit"):
            given = ToolCall(op, *_arguments_of(call)).arguments
            texts = {name: sendable(text) for name, text in given.items() if isinstance(text, str)}
            if "path" in texts:
                path = sendable(
                    str(workspace / self._agent.session["workspace"].get("cwd", "") / texts["path"])
                )
                details["locations"] = [schema.ToolCallLocation(path=path)]
                if "old" in texts and "new" in texts:
                    details["content"] = [
                        schema.FileEditToolCallContent(
                            path=path, old_text=texts["old"], new_text=texts["new"]
                        )
                    ]
        return details

    def show_files(self, changes: Sequence[FileChange]) -> None:
        """Send one card with all that a turn changed in the workspace, by whatever means."""
        if not (shown := worth_showing(changes)) or not (workspace := self._agent.workspace):
            return
        contents, diffs = Contents(stored_of(self._agent).store), []
        for change in shown[:_MOST_DIFFS]:
            old, new = (text_of(state, contents.of) for state in (change.before, change.after))
            if old is not None and new is not None and len(old) + len(new) <= _DIFF_CHARS:
                path, was = sendable(str(workspace / change.path)), old if change.before else None
                diffs.append(schema.FileEditToolCallContent(path=path, old_text=was, new_text=new))
        title = one_line(f"files: {render_changed_files({c.path: c.kind for c in shown})}", 300)
        del self._open[self._start(title, kind="edit", status="completed", content=diffs)]

    # Asking the user

    async def ask(self, request: PermissionRequest) -> schema.ToolCallUpdate:
        """Make the card for a question. Its content has the whole action, which a title may cut."""
        title = one_line(request.action)
        call = await self._heard_of(request.call_number) if request.call_number else None
        card = self._card_of(call) if call else self._start(title, kind="other", status="pending")
        action = _shown(request.action, "python" if call else "text")
        content = [*self._open[card], *(_shown(request.diff, "diff") if request.diff else action)]
        return schema.ToolCallUpdate(
            tool_call_id=card, title=title, status="pending", content=content
        )

    async def _heard_of(self, number: int) -> ToolStarted | None:
        """Wait a few seconds for the event that started this call, and return it if it came.

        The event is recorded before the call's question, but arrives through a queue.
        """
        with ignoring(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while number not in self._calls:
                    self._call_started.clear()
                    await self._call_started.wait()
        return self._calls.get(number)

    def answered(self, card: str, *, allowed: bool) -> None:
        if card not in self._cards_of_calls.values():
            self._end(card, [], not allowed)
        elif allowed:
            self._change(card, status="in_progress")

    # Any card

    def abandon(self, why: str) -> None:
        """Fail the cards whose end will not be heard of, or they would spin for good."""
        self._end_cell(f"{self._output.rstrip()}\n[{why}]".lstrip("\n"), failed=True)
        for card in list(self._open):
            self._end(card, _shown(f"[{why}]"), True)
        self._calls, self._cards_of_calls = {}, {}

    def _start(self, title: str, **fields: Any) -> str:
        card = str(uuid.uuid4())  # a count would repeat in a resumed session
        self._open[card] = fields.get("content", [])
        self._send(schema.ToolCallStart(tool_call_id=card, title=title, **fields))
        return card

    def _change(self, card: str, **fields: Any) -> None:
        self._send(schema.ToolCallProgress(tool_call_id=card, **fields))

    def _end(self, card: str, result: list[Any], failed: bool, **fields: Any) -> None:
        if (kept := self._open.pop(card, None)) is not None:
            content = result if failed else [*kept, *result]  # no diff of an edit that failed
            status = "failed" if failed else "completed"
            self._change(card, status=status, content=content or None, **fields)


def _shown(text: str, language: str = "text") -> list[schema.ContentToolCallContent]:
    if not text:
        return []
    return [schema.ContentToolCallContent(content=text_block(verbatim(text, language)))]


def _arguments_of(call: ToolStarted) -> tuple[tuple[Any, ...], dict[str, Any]]:
    with ignoring(StateError):
        return read_arguments(call.arguments)
    return (), {}


# Text and images for an editor


def text_block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=sendable(text))


def image_blocks(images: Iterable[Image]) -> Iterator[schema.ImageContentBlock]:
    """Yield a block for each image that is still in the blob store."""
    for image in images:
        with ignoring(JournalError):
            yield schema.ImageContentBlock(data=in_base64(image), mime_type=image.media_type)


def verbatim(text: str, language: str = "text") -> str:
    return fenced(inert(text).rstrip("\n"), language)


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<&~]", r"\\\g<0>", inert(text))


def one_line(text: str, limit: int = 100) -> str:
    line = inert(" ".join(text[: limit * 10].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"
