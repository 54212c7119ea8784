"""A timeline as one HTML page.

All that the session said is embedded as JSON, and is only ever shown as text, never as markup.
"""

import base64
import hashlib
import sys
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import attrs
import jinja2

from addenda import events as ev
from addenda._util.wording import clipped
from addenda.context._data._plain import Data, copy_plain
from addenda.context._files import FileState, is_same, without_ignored
from addenda.context._state import Assign, Change, Extend, Key, Move, Replace, apply, lookup
from addenda.lab._inspector._timeline import row_of
from addenda.renderers._dialects._align import common_length
from addenda.renderers._literals import literal

if TYPE_CHECKING:
    from addenda.lab._sessions import History
    from addenda.lab._sessions._account import Entry, Update

SIGNATURE = '<meta name="generator" content="addenda inspect">'
_SCRIPTS = ("text.js", "state.js", "tree.js", "chart.js", "entry.js", "history.js", "page.js")
_CAUSE_CHARS = 200
_END = [sys.maxsize, sys.maxsize]  # the slice after the last item of any list


@attrs.frozen
class Summary:
    """What heads the page."""

    sessions: list[str]  # the ids of a chain of handoffs
    models: list[str]
    steps: int
    cost: float | None


def summary_of(history: "History") -> Summary:
    events = history.events
    routes = (event.route for event in events if isinstance(event, ev.Routed))
    return Summary(
        [event.id for event in events if isinstance(event, ev.SessionStarted)],
        list(dict.fromkeys(f"{route.provider}:{route.model}" for route in routes)),
        sum(entry.kind == "step" for entry in history._account),
        history._transcript("end").usage.cost,
    )


def inspector_page(history: "History") -> str:
    """Render a session, across its handoffs, as HTML that needs no other file and no network."""
    script = "\n".join(map(_asset, _SCRIPTS))
    page = jinja2.Template(_asset("page.html"), autoescape=True).render(
        signature=SIGNATURE,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data={**attrs.asdict(summary_of(history)), "entries": _entries(history)},
    )
    return f"{page}\n"


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _entries(history: "History") -> list[Data]:
    """The page's entries. Each holds its changes to the dict, and never the dict itself."""
    state: Data = {}
    versions: dict[str, list[FileState | None]] = {}
    entries: list[Data] = [
        attrs.asdict(row_of(history, entry), filter=_is_not_default)
        | {"updates": [], "files": _files(entry, versions)}
        for entry in history._account
    ]
    for update in history._updates:
        entries[update.entry]["updates"].append(_update(update, state))
    return entries


def _is_not_default(field: "attrs.Attribute[Any]", value: object) -> bool:
    return bool(value != field.default)


def _files(entry: "Entry", versions: dict[str, list[FileState | None]]) -> list[list[Any]]:
    """An entry's changes to files, as a path with its versions before and after. 0 is no file."""

    def number(path: str, state: FileState | None) -> int:
        known = versions.setdefault(path, [None])
        if not any(is_same(state, other) for other in known):
            known.append(state)
        return next(n for n, other in enumerate(known) if is_same(state, other))

    changes = (c for e in entry.events if isinstance(e, ev.FilesChanged) for c in e.changes)
    return [
        [c.path, number(c.path, c.before), number(c.path, c.after)]
        for c in without_ignored(changes)
    ]


def _update(update: "Update", state: Data) -> Data:
    """Convert an update to the page's JSON, and apply it to `state`, the dict so far."""
    causes = {}
    for key, cause in update.causes.items():
        calls = f"after {'; '.join(cause.calls)}" if cause.calls else ""
        causes[literal(key)] = cause.who, clipped(cause.code or calls, _CAUSE_CHARS)
    changes = [step for change in update.changes for step in _steps(change, state)]
    return {"place": update.place, "changes": changes, "causes": causes}


def _steps(change: Change, state: Data) -> list[list[Any]]:
    """Apply `change` to `state`, and translate it into the page's operations.

    `[path]` deletes, and `[path, value]` assigns. A string is edited by `[path, {splice}]`, so that
    a page does not hold each version whole.
    """
    old = lookup(state, change.path) if isinstance(change, Extend | Replace) else None
    moved = copy_plain(lookup(state, change.source)) if isinstance(change, Move) else None
    apply(state, [change])
    path = [*map(_key, change.path)]
    match change:
        case Assign(value=value):
            return [[path, _value(value)]]
        case Extend(value=list(items)):
            return [[[*path, _END], _value(items)]]
        case Extend() | Replace():
            return [[path, {"splice": _splice(literal(old), literal(lookup(state, change.path)))}]]
        case Move(source=source, appends=appends):
            is_in_list = appends or isinstance(change.path[-1], slice)
            put = [[*path, _END] if appends else path, _value([moved] if is_in_list else moved)]
            return [[[*map(_key, source)]], put]
    return [[path]]


def _splice(old: str, new: str) -> tuple[int, int, str]:
    """How many characters stay at the start and at the end, and what goes between."""
    start = common_length(old, new)
    end = common_length(old[start:][::-1], new[start:][::-1])
    return start, end, new[start : len(new) - end]


def _key(key: Key) -> Any:
    if isinstance(key, slice):
        return [key.start, key.stop]
    return literal(key) if isinstance(key, str) else key


def _value(value: Any) -> Any:
    """Encode a value for the page, with scalars as Python literals and dicts as pairs.

    JavaScript would take 1.0 for 1, round big ints, and move keys that look like numbers to the
    front.
    """
    if isinstance(value, dict):
        return {"pairs": [[literal(key), _value(item)] for key, item in value.items()]}
    return [*map(_value, value)] if isinstance(value, list) else literal(value)
