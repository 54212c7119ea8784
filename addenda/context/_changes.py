"""The two statements that a delta is made of, as data.

The host's baseline, the worker's live dict and the lab all change through `apply`, so they
cannot disagree about what a statement means.
"""

from collections.abc import Iterable
from typing import Any

from attrs import frozen

from addenda.context._plain import Data, copy_plain

# A dict key, a list index, or (last only) a list slice.
Key = str | int | slice
KeyPath = tuple[Key, ...]


@frozen
class Assign:
    path: KeyPath
    value: Any


@frozen
class Delete:
    path: KeyPath


Change = Assign | Delete


def lookup(state: Any, path: KeyPath) -> Any:
    for key in path:
        state = state[key]
    return state


def apply(state: Data, changes: Iterable[Change]) -> None:
    for change in changes:
        parent = lookup(state, change.path[:-1])
        if isinstance(change, Assign):
            parent[change.path[-1]] = copy_plain(change.value)
        else:
            del parent[change.path[-1]]


def applied(state: Data, changes: Iterable[Change]) -> Data:
    result = copy_plain(state)
    apply(result, changes)
    return result
