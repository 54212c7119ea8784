"""How the dict changed: between two steps, and for one key through a whole session."""

import difflib
import html
import re
from collections.abc import Iterator
from typing import Any, Literal

from attrs import frozen

from addenda._util.log import ignoring
from addenda._util.syntax import parse_literal
from addenda.context._data._plain import Data, copy_plain
from addenda.context._state import Assign, Change, KeyPath, apply, lookup, paths_of
from addenda.errors import ConfigError
from addenda.lab._sessions._account import Update, Who
from addenda.lab._sessions._history import History
from addenda.renderers._dialects._assignments import diff
from addenda.renderers._dialects._edits import text_edits
from addenda.renderers._dialects._statements import render_change, render_joined, render_path
from addenda.renderers._values import cut_text, render_value

_SHOWN_CHARS = 1000
_CELL_STYLE = "white-space: pre-wrap; text-align: left"
_BRACKETED = re.compile(r"""\[(\d{1,9}|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\]""")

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
    text = path.removeprefix("session") if path.startswith("session[") else f".{path}"
    keys = next(filter(None, (_resolved(state, text) for _, state in _replayed(history))), None)
    if not keys:
        raise ConfigError(f"{path!r:.200} never existed in this session{_hint(history, path)}")
    edits: list[Edit] = []
    known: Data = {}  # the key's last value, as `_at` gives it
    for update, state in _replayed(history):
        near = [change for change in update.changes if _is_near(change, keys)]
        if near and diff(known, now := _at(state, keys)):
            made = () if update.place == "start" else tuple(map(render_change, near))
            cause, known = update.causes[str(keys[0])], now
            why = cause.code, cause.calls, cause.asked
            edits.append(Edit(update.place, cause.who, made, bool(now), now.get("value"), *why))
    return edits


def _replayed(history: History) -> Iterator[tuple[Update, Data]]:
    """Each update with the dict after it, which the next one changes in place."""
    state: Data = {}
    for update in history._updates:
        apply(state, update.changes)
        yield update, state


def _resolved(node: object, text: str) -> KeyPath | None:
    """The keys that a text like `.cart.items[0]` names in `node`, or None if they are not there.

    A name may hold dots itself, as that of a file does, so each way to divide the text is tried.
    """
    if not text:
        return ()
    for key, rest in _first_keys(text) if isinstance(node, dict | list) else ():
        with ignoring(LookupError, TypeError):
            if (keys := _resolved(lookup(node, (key,)), rest)) is not None:
                return key, *keys
    return None


def _first_keys(text: str) -> Iterator[tuple[str | int, str]]:
    """Each key that a path's text may begin with, and the text after it."""
    if bracketed := _BRACKETED.match(text):
        with ignoring(ValueError, SyntaxError):
            inner = bracketed[1]
            yield int(inner) if inner.isdigit() else parse_literal(inner), text[bracketed.end() :]
    elif text.startswith("."):
        ends = (found.start() for found in re.finditer(r"(?<=.)[.\[]|\Z", text))
        yield from ((text[1:end], text[end:]) for end in ends)


def _hint(history: History, path: str) -> str:
    """Suggest the path of a key with the same or a similar name, even one that has been deleted."""
    paths: dict[str, KeyPath] = {}
    for update, state in _replayed(history):
        level: list[tuple[KeyPath, Data]] = [
            ((), {k: state[k] for k in update.causes if k in state})
        ]
        for parent, table in level:
            for key, value in table.items():
                paths[key] = min(paths.get(key, (*parent, key)), (*parent, key), key=len)
                if isinstance(value, dict):
                    level.append(((*parent, key), value))
    name = path if path in paths else re.split(r"[.\[]", path)[-1].strip("]'\"")
    close = difflib.get_close_matches(name, paths, n=1, cutoff=0.75)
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
