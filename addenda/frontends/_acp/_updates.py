"""A session's events as `session/update`s, whether live or from a journal."""

import uuid
from collections.abc import Callable, Iterable
from typing import Any

from acp import schema
from attrs import evolve

from addenda import events as ev
from addenda.context._api import Goal, Route
from addenda.frontends._acp._cards import Cards
from addenda.frontends._acp._text import escaped, image_blocks, one_line, text_block
from addenda.frontends._narrator import Narrator, Words, child_line, notice_of
from addenda.loop import Agent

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
        self._prose = ""  # that has been sent of this reply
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
        """A whole message."""
        self._message = None
        self._chunk(kind, text)
        self._message = None

    def notify(self, text: str) -> None:
        """A word of the host's, set apart from the model's."""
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
