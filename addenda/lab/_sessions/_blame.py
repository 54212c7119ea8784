"""How the dict changed: between two steps, and for one key through a whole session."""

import difflib
import html
import re
from typing import Any, Literal

from attrs import frozen

from addenda import events as ev
from addenda._util.log import ignoring
from addenda._util.syntax import parse_literal
from addenda.context._data._plain import Data, copy_plain
from addenda.context._messages import Message
from addenda.context._state import Assign, Change, KeyPath, apply, lookup, paths_of
from addenda.errors import ConfigError, JournalError, StateError
from addenda.journal._snapshots import walk
from addenda.lab._causes import Causes, Who, owner
from addenda.lab._sessions._history import History
from addenda.renderers._dialects._assignments import diff
from addenda.renderers._dialects._edits import text_edits
from addenda.renderers._dialects._statements import (
    read_changes,
    render_change,
    render_joined,
    render_path,
)
from addenda.renderers._values import cut_text, render_value

_SHOWN_CHARS = 1000
_CELL_STYLE = "white-space: pre-wrap; text-align: left"
_NAME = r"[^.\[\]]+"
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""

# Between two steps.


@frozen
class Difference:
    """One key that differs, with the statement that would change it."""

    kind: Literal["added", "changed", "removed"]
    path: str
    statement: str
    old: Any = None
    new: Any = None


class _Differences(list[Difference]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        rows = ["<tr><th></th><th>statement</th><th>before</th></tr>"]
        for each in self:
            old = "" if each.kind == "added" else render_value(each.old, _SHOWN_CHARS)
            texts = each.kind, cut_text(each.statement, _SHOWN_CHARS), old
            cells = (f'<td><pre style="{_CELL_STYLE}">{html.escape(t)}</pre></td>' for t in texts)
            rows.append(f"<tr>{''.join(cells)}</tr>")
        return f"<table>{''.join(rows)}</table>" if self else "<p>no differences</p>"


def differences(before: Data, after: Data) -> list[Difference]:
    """List the changes that turn `before` into `after`, in the order that a delta has them."""
    found, state = _Differences(), copy_plain(before)
    for change in diff(before, after):
        old, existed = None, False
        with ignoring(LookupError):
            old = copy_plain(lookup(state, change.path))
            existed = bool(old) or not isinstance(change.path[-1], slice)
        path, statement = render_path(change.path), render_change(change)
        if not isinstance(change, Assign):
            found.append(Difference("removed", path, statement, old))
        elif existed:
            statement = render_joined(text_edits(old, change.value, change.path)) or statement
            found.append(Difference("changed", path, statement, old, change.value))
        else:
            found.append(Difference("added", path, statement, new=change.value))
        apply(state, [change])
    return found


# For one key.


@frozen
class Edit:
    """One change to a key, and what led to it."""

    place: str  # of the section that stated it, or "start" for the block
    who: Who
    statements: tuple[str, ...]
    present: bool  # whether the key exists afterwards
    value: Any
    code: str | None = None  # the cell that made the change
    calls: tuple[str, ...] = ()  # the tool calls of the step before an application's change
    asked: str | None = None  # the user's words, in the turn that a cell or those calls served


def blame(history: History, path: str) -> list[Edit]:
    """List each change to one key of the dict, with who made it.

    `path` is like `memory.plan[0]` or `session["memory"]["plan"][0]`.
    """
    keys, edits, causes = parse_path(path), [], Causes()
    state: Data = {}
    known: Data = {}  # the key's last value, as `_at` gives it
    try:
        for record, cursor in walk(history.records):
            causes.add(record.event)
            is_first, changes = not state, cursor.catch_up()
            state = cursor.state
            match record.event:
                case ev.PromptFrozen() if is_first and (known := _at(state, keys)):
                    edits.append(Edit("start", owner(keys, "host"), (), True, known["value"]))
                case ev.Undone(place) if diff(known, now := _at(state, keys)):
                    made = tuple(render_change(c) for c in changes if _is_near(c, keys))
                    edits.append(Edit(str(place), "undo", made, bool(now), now.get("value")))
                    known = now
                # A fold or a handoff restates the dict without changing it.
                case ev.MessageAdded(message) if message.kind != "gist":
                    near = [change for change in changes if _is_near(change, keys)]
                    if near and diff(known, now := _at(state, keys)):
                        edits.append(_edit(causes, keys, message, near, now))
                        known = now
    except (StateError, LookupError, TypeError) as error:
        raise JournalError(f"{history.path} is damaged: {error}; verify says where") from None
    if not edits:
        raise ConfigError(f"{render_path(keys)} never existed in this session{_hint(state, keys)}")
    return edits


def _edit(
    causes: Causes, keys: KeyPath, message: Message, changes: list[Change], after: Data
) -> Edit:
    cell, author, who = causes.cell, causes.author(message), causes.who(keys, message)
    calls = tuple(causes.calls) if who == "application" else ()
    return Edit(
        str(message.place),
        who,
        tuple(map(render_change, changes)),
        present=bool(after),
        value=after.get("value"),
        code=cell.code if cell and (who == "cell" or who == author == "user") else None,
        calls=calls,
        asked=causes.asked if who == "cell" or calls else None,
    )


def parse_path(text: str) -> KeyPath:
    if text.startswith("session["):
        with ignoring(ValueError):
            (change,) = read_changes(f"del {text}")
            return change.path
    elif re.fullmatch(rf"{_NAME}(?:\.{_NAME}|\[(?:\d{{1,9}}|{_QUOTED})\])*", text):
        with ignoring(ValueError, SyntaxError):
            parts = re.findall(rf"\[(\d+|{_QUOTED})\]|({_NAME})", text)
            return tuple(
                parse_literal(inner.lstrip("0") or "0") if inner else name for inner, name in parts
            )
    raise ConfigError(
        f'{text!r:.60} is not a path like cart.items[0] or session["cart"]["items"][0]'
    )


def _hint(state: Data, keys: KeyPath) -> str:
    """Suggest the path of a key with the same or a similar name, for a user who knows only that."""
    paths: dict[str, KeyPath] = {}
    level: list[tuple[KeyPath, Data]] = [((), state)]
    for parent, table in level:
        for key, value in table.items():
            paths.setdefault(key, (*parent, key))
            if isinstance(value, dict):
                level.append(((*parent, key), value))
    close = difflib.get_close_matches(str(keys[-1]), paths, n=1, cutoff=0.75)
    return f"; did you mean {render_path(paths[close[0]]):.200}?" if close else ""


def _at(state: Data, keys: KeyPath) -> Data:
    """The value at `keys` as `{"value": ...}`, or `{}` if it is absent, which differs from None."""
    try:
        return {"value": copy_plain(lookup(state, keys))}
    except (LookupError, TypeError):
        return {}


def _is_near(change: Change, keys: KeyPath) -> bool:
    """Whether a change may affect the value at `keys`.

    Any change in a list counts, since it may move the list's other items.
    """
    return any(
        all(a == b or not isinstance(a, str) for a, b in zip(path, keys, strict=False))
        for path in paths_of(change)
    )
