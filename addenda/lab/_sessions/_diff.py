"""The differences between two dicts, each with what stood there before."""

import html
from typing import Any, Literal

from attrs import frozen

from addenda._util.log import ignoring
from addenda.context._api import Assign, Data, apply, copy_plain, lookup
from addenda.renderers._api import (
    cut_text,
    diff,
    render_change,
    render_joined,
    render_path,
    render_value,
    text_edits,
)

_SHOWN_CHARS = 1000
_CELL_STYLE = "white-space: pre-wrap; text-align: left"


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
    """What turns `before` into `after`, in the order of a delta."""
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
