"""Who made a change to the dict. `blame` and the inspector both name the author this way."""

from typing import Literal

from attrs import Factory, define

from addenda import events as ev
from addenda.context._events import Stored
from addenda.context._messages import Message
from addenda.context._state import RESERVED_KEYS, KeyPath

Who = Literal["cell", "application", "user", "host", "undo"]


@define
class Causes:
    """Follows a session's events, and remembers the recent ones that could have changed a key."""

    cell: ev.CellStarted | None = None
    in_cell: bool = False
    goal_by: Who = "user"
    calls: list[str] = Factory(list)
    asked: str | None = None

    def add(self, event: Stored) -> None:
        match event:
            case ev.TurnStarted(text=text):
                self.asked, self.calls = text, []
            case ev.RequestSent():
                self.calls = []
            case ev.CellStarted():
                self.cell, self.in_cell = event, True
            case ev.CellEnded():
                self.in_cell = False
            case ev.ToolStarted(name=name, arguments=arguments):
                self.calls.append(f"{name}({arguments})")
            case ev.GoalSet(goal):
                stopped = goal.status in ("out of budget", "blocked")
                self.goal_by = "cell" if self.in_cell else "host" if stopped else "user"

    def who(self, keys: KeyPath, message: Message | None) -> Who:
        """Who made a change that `message` states, or that the first block does."""
        return self.goal_by if keys[0] == "goal" else owner(keys, self.author(message))

    def author(self, message: Message | None) -> Who:
        if not message or not self.cell or self.cell.place != message.place:
            return "host"
        if message.kind == "notice" and self.cell.by == "user":
            return "user"
        return "cell" if message.kind == "result" else "host"


def owner(keys: KeyPath, of_cells_keys: Who) -> Who:
    """Who changes the value at `keys`. For the keys that cells write, that is `of_cells_keys`."""
    if keys[0] in ("memory", "symbols"):
        return of_cells_keys
    if keys[0] in ("notes", "turn"):
        return "user"
    return "host" if keys[0] in RESERVED_KEYS else "application"
