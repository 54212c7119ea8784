"""The live `session` dict: changed in place by the prompt's own statements, so aliases hold."""

import marshal
from collections.abc import Iterable
from typing import Any, NoReturn

from addenda.context._data._plain import Data, copy_plain
from addenda.context._state import Assign, Delete, Extend, Move, Replace, apply
from addenda.renderers._literals import digest
from addenda.sandbox._reports import settle

_CHANGES = {kind.__name__: kind for kind in (Assign, Delete, Extend, Move, Replace)}


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        'this part of `session` is read-only, like all but session["memory"]; assign to a '
        "variable of your own, as in import copy; data = copy.deepcopy(session[...])"
    )


class ReadOnlyDict(dict[str, Any]):
    """A dict in `session` that cells can read but not change. Its copies are ordinary."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = update = _refuse

    def setdefault(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else _refuse()

    def copy(self) -> Data:
        return copy_plain(self)

    __copy__ = copy

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (copy_plain(self),)


class ReadOnlyList(list[Any]):
    """A list in `session` that cells can read but not change. Its copies are ordinary."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = remove = pop = clear = sort = reverse = _refuse

    def copy(self) -> list[Any]:
        return copy_plain(self)

    __copy__ = copy

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (copy_plain(self),)


class Session(ReadOnlyDict):
    """`session` itself, of which only the key "memory" can be set."""

    __slots__ = ()

    def __setitem__(self, key: str, value: object) -> None:  # type: ignore[override]
        if key != "memory":
            _refuse()
        if not isinstance(value, dict):
            raise TypeError(f'session["memory"] must stay a dict, not a {type(value).__name__}')
        dict.__setitem__(self, key, value)


class Live:
    """Owns the `session` that cells see. Only the host's changes reach its read-only parts."""

    def __init__(self) -> None:
        self.session = Session(memory={})
        self._memory: Data = {}  # as last settled
        self._fingerprint: bytes | None = None

    def reset(self, state: Data) -> None:
        """Become `state`, keeping whichever containers can be kept."""
        before = dict(self.session)
        dict.clear(self.session)
        for key, value in state.items():
            kept = before.get(key)
            dict.__setitem__(self.session, key, kept if key == "memory" else _as_host(kept, value))
        self.set_memory(state["memory"])

    def apply(self, changes: Iterable[tuple[str, Data]]) -> None:
        """Apply the host's changes. Each comes as the name of its class, and its fields."""
        apply(self.session, [_CHANGES[kind](**fields) for kind, fields in changes], _as_host)

    def set_memory(self, memory: Data) -> None:
        live = _conform(self.session.get("memory"), memory, dict, list, set())
        dict.__setitem__(self.session, "memory", live)
        self._memory, self._fingerprint = memory, _fingerprint(live)

    def settle_memory(self, limit: int) -> tuple[Data | None, list[str]]:
        """What a cell left in `memory`, if it may have changed it, and what had to be undone."""
        live = self.session.get("memory")
        if self._fingerprint is not None and _fingerprint(live) == self._fingerprint:
            return None, []
        memory, problems = settle(self._memory, live, limit)
        self.set_memory(memory)
        return memory, problems

    def digest(self) -> dict[str, str]:
        return digest(self.session)


def _as_host(live: Any, target: Any) -> Any:
    return _conform(live, target, ReadOnlyDict, ReadOnlyList, set())


def _conform(live: Any, target: Any, dicts: type, lists: type, used: set[int]) -> Any:
    """Rebuild `target`'s value and order in `live`'s own containers, where their types are right.

    A container is used once: one that stood at two paths could not follow both.
    """
    if not isinstance(target, dict | list):
        return target
    kind = dicts if isinstance(target, dict) else lists
    if type(live) is not kind or id(live) in used:
        live = kind()
    used.add(id(live))
    if isinstance(target, dict):
        items = {k: _conform(live.get(k), v, dicts, lists, used) for k, v in target.items()}
        if list(live) != list(items):  # else a cell's iterator over it would break for nothing
            dict.clear(live)
        dict.update(live, items)
    else:
        olds = [*live, *[None] * (len(target) - len(live))]
        # An alias of an item must not turn into the different item that now has its position.
        pairs = zip(olds, target, strict=False)
        news = [
            _conform(o if lists is list or o == v else None, v, dicts, lists, used)
            for o, v in pairs
        ]
        list.__setitem__(live, slice(None), news)
    return live


def _fingerprint(memory: Any) -> bytes | None:
    """Bytes that show quickly, and exactly as to types, that `memory` has not changed.

    Returns None for a value that `marshal` cannot write.
    """
    try:
        return marshal.dumps(memory)
    except ValueError:
        return None
