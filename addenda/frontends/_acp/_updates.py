"""A session's events as `session/update`s, whether live or from a journal."""

import uuid
from collections.abc import Callable, Iterable
from typing import Any

from acp import schema

from addenda import events as ev
from addenda.context._api import HOSTS_CALL, Goal, Reply, Route, Span
from addenda.frontends._acp._cards import Cards
from addenda.frontends._acp._prose import Piece, Prose
from addenda.frontends._acp._text import escaped, one_line, text_block
from addenda.loop import Agent

_CHUNKS: dict[str, type[schema.ContentChunk]] = {
    "user": schema.UserMessageChunk,
    "text": schema.AgentMessageChunk,
    "reasoning": schema.AgentThoughtChunk,
}


class Updates:
    def __init__(self, agent: Agent, send: Callable[[Any], None]) -> None:
        self.cards = Cards(agent, send)
        self._agent = agent
        self._send = send
        self._route: Route | None = None
        self._used = 0  # tokens of the window
        self._prose = Prose(fenced=False)
        self._streamed: set[str] = set()  # the kinds that have come of this reply
        self._ran_last = False  # a cell, so that an answer would be one from `finish`
        self._message: tuple[str, str] | None = None  # the kind and id of the open one
        self._spoke_last = False

    def replay(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            match event:
                case ev.TurnStarted(_, text):
                    self.end_turn("the host stopped")
                    self.say(text, "user")
                case ev.MessageAdded(message) if message.kind == "aside":
                    text = message.text.partition("</context>\n")[2]
                    if not text.startswith(HOSTS_CALL):
                        self.say(text, "user")
                case ev.TurnEnded(stop_reason="cancelled"):
                    self.end_turn("cancelled")
                case ev.TurnEnded(error=str(error)):
                    self.notify(error)
                case _:
                    self._show(event)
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
        match event:
            case ev.Routed(route):
                self._route = route
            case ev.RequestSent(tokens=tokens):
                self._used = tokens
                self._expect_reply()
            case ev.TextStreamed(_, kind, text):
                self._stream(kind, text)
            case ev.ReplyReceived(_, reply):
                self._finish_reply(reply)
            case ev.RequestRetried(_, attempt, error, wait):
                self.cards.abandon("not run")
                void = "; the reply above is void" if "text" in self._streamed else ""
                self.notify(f"{one_line(error, 500)}{void}; retry {attempt} in {wait:.1f} s")
                self._expect_reply()
            case ev.ReplyRejected(_, reason):
                self.cards.abandon("not run")
                self.notify(f"reply rejected: {reason}")
            case ev.CellStarted(_, code):
                self.cards.start_cell(code)
                self._ran_last, self._spoke_last = True, False
            case ev.OutputStreamed(text=text):
                self.cards.add_output(text)
            case ev.CellEnded():
                self.cards.end_cell(event)
            case ev.ToolStarted():
                self.cards.start_call(event)
            case ev.ToolEnded():
                self.cards.end_call(event)
            case ev.TurnEnded(answer=answer) if answer and self._ran_last:
                self.say(answer)
            case ev.GoalSet(goal):
                self._send(_as_plan(goal))
            case ev.Said(text):
                self.notify(text)
            case ev.Warned(text):
                self.notify(f"warning: {text}")
            case ev.Folded(message=gist):
                self.notify(f"{Span.of(gist)} folded")
            case ev.HandedOff(successor, reason):
                self.notify(f"handed off to {successor}: {reason}")

    def _expect_reply(self) -> None:
        self._prose = Prose(fenced=bool(self._route and self._route.actions == "fenced"))
        self._streamed, self._ran_last, self._message = set(), False, None

    def _stream(self, kind: str, text: str) -> None:
        self._streamed.add(kind)
        if kind == "code":
            return self.cards.add_code(text)
        pieces: Iterable[Piece] = self._prose.add(text) if kind == "text" else [("reasoning", text)]
        for piece in pieces:
            self._chunk(*piece)
        return None

    def _finish_reply(self, reply: Reply) -> None:
        for kind, text in (("reasoning", reply.reasoning), ("text", reply.text)):
            if kind not in self._streamed:
                self._stream(kind, text)
        self._chunk(*self._prose.end())
        self._used = (reply.usage.input or self._used) + (reply.usage.output or 0)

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
