"""A timeline as one page. All that the session said travels as JSON, and is only ever text."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import attrs
import jinja2

from addenda.context._api import Assign, Change, Key
from addenda.lab._inspector._timeline import Entry, Timeline, timeline
from addenda.lab._sessions._history import History
from addenda.renderers._api import literal

SIGNATURE = '<meta name="generator" content="addenda inspect">'
_SCRIPTS = ("text.js", "state.js", "tree.js", "chart.js", "entry.js", "page.js")


def inspector_page(history: History) -> str:
    """The session, across its handoffs, as HTML that needs no other file and no network."""
    return render_page(timeline(history))


def render_page(session: Timeline) -> str:
    script = "\n".join(map(_asset, _SCRIPTS))
    page = jinja2.Template(_asset("page.html"), autoescape=True).render(
        signature=SIGNATURE,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data={**attrs.asdict(session, recurse=False), "entries": [*map(_entry, session.entries)]},
    )
    return f"{page}\n"


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _entry(entry: Entry) -> dict[str, Any]:
    fields = attrs.asdict(entry, filter=lambda field, _: field.name != "changes")
    return {**fields, "changes": [*map(_change, entry.changes)]}


def _change(change: Change) -> list[Any]:
    path = [*map(_key, change.path)]
    return [path, _value(change.value)] if isinstance(change, Assign) else [path]


def _key(key: Key) -> Any:
    if isinstance(key, slice):
        return [key.start, key.stop]
    return literal(key) if isinstance(key, str) else key


def _value(value: Any) -> Any:
    """Scalars go as Python literals and dicts as pairs: JavaScript would take 1.0 for 1, round
    big ints, and move keys that look like numbers to the front."""
    if isinstance(value, dict):
        return {"pairs": [[literal(key), _value(item)] for key, item in value.items()]}
    return [*map(_value, value)] if isinstance(value, list) else literal(value)
