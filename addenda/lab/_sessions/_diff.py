"""The differences between two dicts, each with what stood there before."""

from typing import Any, Literal

from attrs import frozen

from addenda._util.log import ignoring
from addenda.context._api import Assign, Data, apply, copy_plain, lookup
from addenda.renderers._api import diff, render_change, render_joined, render_path, text_edits


@frozen
class Difference:
    """One key that differs, with the statement that would change it."""

    kind: Literal["added", "changed", "removed"]
    path: str
    statement: str
    old: Any = None
    new: Any = None


def differences(before: Data, after: Data) -> list[Difference]:
    """What turns `before` into `after`, in the order of a delta."""
    found, state = [], copy_plain(before)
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
