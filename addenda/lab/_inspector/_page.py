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

from addenda.context._data._plain import Data, copy_plain
from addenda.context._state import Assign, Change, Extend, Key, Move, Replace, apply, lookup
from addenda.lab._inspector._timeline import Entry, Timeline, timeline
from addenda.renderers._dialects._align import common_length
from addenda.renderers._literals import literal

if TYPE_CHECKING:
    from addenda.lab._sessions import History

SIGNATURE = '<meta name="generator" content="addenda inspect">'
_SCRIPTS = ("text.js", "state.js", "tree.js", "chart.js", "entry.js", "history.js", "page.js")
_END = [sys.maxsize, sys.maxsize]  # the slice after the last item of any list


def inspector_page(history: "History") -> str:
    """Render a session, across its handoffs, as HTML that needs no other file and no network."""
    return render_page(timeline(history))


def render_page(session: Timeline) -> str:
    script = "\n".join(map(_asset, _SCRIPTS))
    state: Data = {}
    entries = [_entry(entry, state) for entry in session.entries]
    page = jinja2.Template(_asset("page.html"), autoescape=True).render(
        signature=SIGNATURE,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data={**attrs.asdict(session, recurse=False), "entries": entries},
    )
    return f"{page}\n"


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _entry(entry: Entry, state: Data) -> dict[str, Any]:
    """Convert an entry to the page's JSON, and apply its changes to `state`, the dict so far."""
    fields = attrs.asdict(entry, filter=lambda field, _: field.name != "changes")
    return {
        **fields,
        "changes": [step for change in entry.changes for step in _steps(change, state)],
    }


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
