"""The prompt as a view of events: the running agent and the lab build it the same way."""

from addenda.context._events import (
    CellEnded,
    CellStarted,
    Event,
    MessageAdded,
    NoteSet,
    PromptFrozen,
    Routed,
    TurnStarted,
)
from addenda.context._messages import Message, Prompt, Route, System, chain_hash
from addenda.errors import JournalError


class Transcript:
    def __init__(self) -> None:
        self.route: Route | None = None
        self.system: System | None = None
        self.messages: list[Message] = []
        self.hash = ""
        self.turn = 0
        self.last_cell: CellStarted | CellEnded | None = None
        self.notes: dict[str, str] = {}

    def add(self, event: Event) -> None:
        match event:
            case MessageAdded(message):
                self.messages.append(message)
                self.hash = chain_hash(self.hash, message)
            case PromptFrozen(system):
                self.system = system
                self.hash = chain_hash("", system)
                for message in self.messages:
                    self.hash = chain_hash(self.hash, message)
            case CellStarted() | CellEnded():
                self.last_cell = event
            case Routed(route):
                self.route = route
            case TurnStarted(turn):
                self.turn = turn
            case NoteSet(app, text) if text:
                self.notes[app] = text
            case NoteSet(app):
                self.notes.pop(app, None)

    @property
    def prompt(self) -> Prompt:
        if self.system is None:
            raise JournalError("the session has no prompt yet")
        return Prompt(self.system, tuple(self.messages))
