"""The prompt as a view of events: the running agent and the lab build it the same way."""

from attrs import evolve

from addenda.context._events import (
    BreakDeclared,
    CellEnded,
    CellStarted,
    Completed,
    Event,
    MessageAdded,
    MessageQueued,
    NoteSet,
    PromptFrozen,
    ReplyReceived,
    RequestSent,
    Routed,
    TurnStarted,
)
from addenda.context._messages import NO_USAGE, Message, Prompt, Route, chain_hash
from addenda.errors import JournalError


class Transcript:
    def __init__(self) -> None:
        self.route: Route | None = None
        self.frozen: PromptFrozen | None = None
        self.broken = False  # a break has been declared since the last request
        self.queued: list[str] = []
        self.usage = self.turn_usage = NO_USAGE
        self.messages: list[Message] = []
        self._request_ends: list[int] = []  # how many messages each request had
        self.hash = ""
        self.turn = 0
        self.last_cell: CellStarted | CellEnded | None = None
        self.notes: dict[str, str] = {}

    def add(self, event: Event) -> None:
        match event:
            case MessageAdded(message):
                self.messages.append(message)
                if message.kind == "aside":
                    del self.queued[:1]
                self.hash = chain_hash(self.hash, message)
            case PromptFrozen():
                self.frozen = event
                self._rehash()
            case CellStarted() | CellEnded():
                self.last_cell = event
            case Routed(route):
                self.route = route
            case TurnStarted(turn):
                self.turn, self.turn_usage = turn, NO_USAGE
            case BreakDeclared(cause):
                self.broken = True
                if cause != "effort":  # signed reasoning holds only for its own model and prefix
                    self.messages = [evolve(message, opaque=None) for message in self.messages]
                    self._request_ends = []
                    self._rehash()
            case RequestSent():
                self.broken = False
                if self._request_ends[-1:] != [len(self.messages)]:
                    self._request_ends.append(len(self.messages))
            case ReplyReceived(reply=reply) | Completed(reply=reply):
                self.usage += reply.usage
                self.turn_usage += reply.usage
            case MessageQueued(text):
                self.queued.append(text)
            case NoteSet(app, text) if text:
                self.notes[app] = text
            case NoteSet(app):
                self.notes.pop(app, None)

    @property
    def prompt(self) -> Prompt:
        if self.frozen is None:
            raise JournalError("the session has no prompt yet")
        cached = next((end for end in self._request_ends[:-3:-1] if end < len(self.messages)), 0)
        effort = self.route.effort if self.route else None
        return Prompt(self.frozen.system, tuple(self.messages), effort, cached)

    def _rehash(self) -> None:
        self.hash = chain_hash("", self.frozen.system) if self.frozen else ""
        for message in self.messages:
            self.hash = chain_hash(self.hash, message)
