"""The session dict: which keys it has, and the changes that a delta makes to it.

`current_map` is the one projection from what the host knows to the dict. The prompt's text and the
sandbox's live dict are both made from its result.

A change is one of a delta's statements, as data. The host's baseline, the worker's live dict and
the lab all change through `apply`, so they cannot disagree about what a statement means. Dialect 1
has only `Assign` and `Delete`.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from attrs import field, frozen

from addenda.context._data._plain import Data, copy_plain, to_plain, to_plain_dict
from addenda.errors import ConfigError, StateError

# An application's keys stand between these two groups, in alphabetical order.
STATIC_KEYS = (
    "id",
    "workspace",
    "access",
    "env",
    "routing",
    "tools",
    "instructions",
    "warnings",
    "symbols",
    "memory",
)
TURN_KEYS = ("turn", "goal", "notes", "utilization")
RESERVED_KEYS = frozenset(STATIC_KEYS + TURN_KEYS)

_ABSENT_WHEN_EMPTY = frozenset(
    {"tools", "instructions", "warnings", "goal", "notes", "utilization"}
)
# Left out if a caller's state has them: the model has no use for them, and a clock would put a
# delta in every step.
_HIDDEN = (("env", "host", "clock"), ("goal", "id"))


def current_map(state: Mapping[str, object]) -> Data:
    """The whole dict: plain, ordered, and without what the model should not see."""
    plain = to_plain_dict(state)
    for path in _HIDDEN:
        _hide(plain, path)
    order = (*STATIC_KEYS, *sorted(plain.keys() - RESERVED_KEYS), *TURN_KEYS)
    return {
        key: plain[key]
        for key in order
        if key in plain and (plain[key] or key not in _ABSENT_WHEN_EMPTY)
    }


def static_map(state: Mapping[str, object]) -> Data:
    """The part of the dict that a block freezes."""
    return without_turn_keys(current_map(state))


def without_turn_keys(projected: Data) -> Data:
    return {key: value for key, value in projected.items() if key not in TURN_KEYS}


def _hide(node: Data, path: tuple[str, ...]) -> None:
    key, rest = path[0], path[1:]
    if not rest:
        node.pop(key, None)
    elif isinstance(child := node.get(key), dict) and child:
        _hide(child, rest)
        if not child:
            del node[key]


# The application's own keys, which it gives as `context=`


def check_context(context: object) -> None:
    if context is not None and not callable(context) and not isinstance(context, Mapping):
        kind = type(context).__name__
        raise ConfigError(f"context must be a mapping or a function that returns one, not {kind}")


@contextlib.contextmanager
def reading_context() -> Iterator[None]:
    """Turn whatever the application's context function raises into a one-line `StateError`."""
    try:
        yield
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise StateError(f"the application's context failed: {reason}") from error


def plain_context(given: object, reserved: Collection[str]) -> Data:
    state = to_plain(given, "session")
    if not isinstance(state, dict):
        raise StateError(f"the application's context is a {type(given).__name__}, not a mapping")
    if taken := sorted(key for key in state if key in reserved):
        raise StateError(f"the application's context may not set the reserved key {taken[0]!r}")
    return state


# Changes

# A dict key, a list index, or (last only) a list slice.
Key = str | int | slice
KeyPath = tuple[Key, ...]


@frozen
class _Statement:
    path: KeyPath
    about: str = field(default="", kw_only=True, eq=False)  # the record that it changes, in words


@frozen
class Assign(_Statement):
    """The statement `path = value`."""

    value: Any


@frozen
class Delete(_Statement):
    """The statement `del path`."""


@frozen
class Extend(_Statement):
    """The statement `path += value`, for a list or a string."""

    value: list[Any] | str


@frozen
class Replace(_Statement):
    """The statement `path = path.replace(old, new)`."""

    old: str
    new: str


@frozen
class Move(_Statement):
    """Takes the item at `source` out, and puts it at `path`: a key, or a place in a list.

    With `appends`, `path` is a list, and the item goes to its end.
    """

    source: KeyPath
    appends: bool = False


Change = Assign | Delete | Extend | Replace | Move
# Makes what is stored for a new value, given the value of the same key that it replaces, if any.
Store = Callable[[Any, Any], Any]


def lookup(state: Any, path: KeyPath) -> Any:
    for key in path:
        state = state[key]
    return state


def paths_of(change: Change) -> tuple[KeyPath, ...]:
    """Every path that `change` alters."""
    return (change.path, change.source) if isinstance(change, Move) else (change.path,)


def _copy(_: Any, value: Any) -> Any:
    return copy_plain(value)


def apply(state: Data, changes: Iterable[Change], store: Store = _copy) -> None:
    """Make the changes in place. One that does not fit raises `LookupError` or `TypeError`."""
    for change in changes:
        match change:
            case Assign(path, value):
                parent = lookup(state, path[:-1])
                replaced = parent.get(path[-1]) if isinstance(parent, dict) else None
                _put(state, path, store(replaced, value))
            case Delete(path):
                _take(state, path)
            case Extend(path, str(text)):
                _put(state, path, str.__add__(lookup(state, path), text))
            case Extend(path, items):
                list.extend(lookup(state, path), store(None, items))
            case Replace(path, old, new):
                _put(state, path, str.replace(lookup(state, path), old, new))
            case Move(path, source, appends=True):
                list.append(lookup(state, path), _take(state, source))
            case Move(path, source):
                item = _take(state, source)
                _put(state, path, [item] if isinstance(path[-1], slice) else item)


def applied(state: Data, changes: Iterable[Change]) -> Data:
    result = copy_plain(state)
    apply(result, changes)
    return result


def _put(state: Data, path: KeyPath, value: Any) -> None:
    parent = lookup(state, path[:-1])
    _base_of(parent).__setitem__(parent, path[-1], value)


def _take(state: Data, path: KeyPath) -> Any:
    parent = lookup(state, path[:-1])
    item = parent[path[-1]]
    _base_of(parent).__delitem__(parent, path[-1])
    return item


def _base_of(container: object) -> Any:
    """The built-in type whose methods can change `container`: `dict` or `list`.

    The worker's containers are subclasses, whose own methods refuse changes.
    """
    return dict if isinstance(container, dict) else list
