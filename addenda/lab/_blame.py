"""Every change to one key of the dict, and who made it."""

import re
from typing import Any, Literal

from attrs import frozen

from addenda.context import _events as ev
from addenda.context._changes import KeyPath, apply, lookup
from addenda.context._messages import Message
from addenda.context._plain import Data, copy_plain
from addenda.context._projection import RESERVED_KEYS
from addenda.errors import ConfigError, JournalError, StateError
from addenda.lab._history import History
from addenda.renderers._delta import diff, render_change, render_path
from addenda.renderers._reading import read_block, read_changes
from addenda.renderers._results import USERS_CELL
from addenda.renderers._sections import split_section

Who = Literal["cell", "application", "user", "host"]


@frozen
class Edit:
    place: str  # of the section that stated it, or "start" for the block
    who: Who
    statements: tuple[str, ...]
    present: bool  # whether the key exists afterwards
    value: Any
    code: str | None = None  # of the cell


def blame(history: History, path: str) -> list[Edit]:
    """`path` is like `memory.plan[0]`, or `session["memory"]["plan"][0]`."""
    keys, edits = parse_path(path), []
    state: Data | None = None
    cell: ev.CellStarted | None = None
    goal_by: Who = "user"
    in_cell = False
    try:
        for event in history.events:
            match event:
                case ev.PromptFrozen(system) if state is None:
                    state = read_block(system.block)
                    if found := _at(state, keys):
                        edits.append(Edit("start", _owner(keys, "host"), (), True, found["value"]))
                case ev.CellStarted():
                    cell, in_cell = event, True
                case ev.CellEnded():
                    in_cell = False
                case ev.GoalSet(goal):
                    stopped = goal.status in ("out of budget", "blocked")
                    goal_by = "cell" if in_cell else "host" if stopped else "user"
                # A fold or a handoff restates the dict without changing it.
                case ev.MessageAdded(message) if state and message.kind not in (None, "gist"):
                    changes = read_changes(split_section(message.text)[0])
                    near = [c for c in changes if _overlaps(c.path, keys)]
                    before = _at(state, keys) if near else {}
                    apply(state, changes)
                    if near and diff(before, after := _at(state, keys)):
                        author = (
                            _author(message) if cell and cell.place == message.place else "host"
                        )
                        who = goal_by if keys[0] == "goal" else _owner(keys, author)
                        by_code = who == "cell" or who == author == "user"
                        stated, place = tuple(map(render_change, near)), str(message.place)
                        code = cell.code if cell and by_code else None
                        edits.append(
                            Edit(place, who, stated, bool(after), after.get("value"), code)
                        )
    except (StateError, LookupError, TypeError) as error:
        raise JournalError(f"{history.path} is damaged: {error}; verify says where") from None
    if not edits:
        raise ConfigError(f"{render_path(keys)} never existed in this session")
    return edits


def parse_path(text: str) -> KeyPath:
    if text.startswith("session["):
        try:
            (change,) = read_changes(f"del {text}")
            return change.path
        except ValueError:
            pass
    elif re.fullmatch(r"[^.\[\]]+(\.[^.\[\]]+|\[\d{1,9}\])*", text):
        parts = re.findall(r"\[(\d+)\]|([^.\[\]]+)", text)
        return tuple(int(index) if index else key for index, key in parts)
    raise ConfigError(
        f'{text!r:.60} is not a path like cart.items[0] or session["cart"]["items"][0]'
    )


def _at(state: Data, keys: KeyPath) -> Data:
    """Empty if there is no such key, so that absence differs from None."""
    try:
        return {"value": copy_plain(lookup(state, keys))}
    except (LookupError, TypeError):
        return {}


def _overlaps(changed: KeyPath, keys: KeyPath) -> bool:
    """A change anywhere in a list may move its other items."""
    return all(a == b or not isinstance(a, str) for a, b in zip(changed, keys, strict=False))


def _author(message: Message) -> Who:
    if message.kind == "notice" and split_section(message.text)[1].startswith(USERS_CELL):
        return "user"
    return "cell" if message.kind == "result" else "host"


def _owner(keys: KeyPath, of_cells_keys: Who) -> Who:
    if keys[0] in ("memory", "symbols"):
        return of_cells_keys
    if keys[0] in ("notes", "turn"):
        return "user"
    return "host" if keys[0] in RESERVED_KEYS else "application"
