"""`session["symbols"]`: the names that cells have defined, each with a short description.

A description says what would otherwise cost the model a look: a function's signature, a frame's
shape and columns, a list's length. It never holds a value, so most work causes no delta.
Loop variables and closed files are left out.
"""

import ast
import inspect
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

from addenda.sandbox._reports import MAX_SYMBOL_CHARS
from addenda.sandbox._worker._calls import TextResult
from addenda.sandbox._worker._live import ReadOnlyDict, ReadOnlyList, Session
from addenda.sandbox._worker._showing import describe_frame

MAX_CHARS = 80
MORE = "..."
_AS_PLAIN: dict[type, type] = {
    **dict.fromkeys((ReadOnlyDict, Session, TextResult), dict),
    ReadOnlyList: list,
}
_DEFINITIONS = (types.FunctionType, type, types.ModuleType)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_UNCHANGING = (*_DEFINITIONS, str, bytes, int, float, types.NoneType)
_MOST_KEYS = 8


class Symbols:
    """Keeps `session["symbols"]` up to date with the cells' namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._names: list[str] = []
        self._types: list[type] = []
        self._shown: dict[str, str] = {}
        self._resizable: list[str] = []  # those shown whose size can change under the same type
        self._passing: set[str] = set()  # loop variables and the like, which are not shown
        self._definitions: dict[str, tuple[int, str]] = {}

    def note_bindings(self, before: dict[str, int], passing: frozenset[str]) -> None:
        """Update which names are hidden as loop variables and the like, after a cell.

        `before` has the `id` that each name in the cell had, before it ran.
        """
        if passing or self._passing:
            scope = self._namespace
            rebound = {name for name in before if id(scope.get(name, scope)) != before[name]}
            hidden = (self._passing - rebound) | (passing - self._shown.keys())
            if hidden != self._passing:
                self._passing, self._names = hidden, []  # so that the table is made anew

    def refresh(self, touched: Iterable[str], limit: int) -> dict[str, str] | None:
        """The table of the newest `limit` names, or None if it has not changed."""
        # This runs after every cell, so the usual case stays in C. Values are not kept for
        # comparison, since that would keep them alive.
        namespace = self._namespace
        names, kinds = list(namespace), list(map(type, list(namespace.values())))
        redefined = [name for name in touched if self._definitions.pop(name, None)]
        if kinds == self._types and names == self._names and not redefined:
            shown = self._shown | self._described(self._resizable)
        else:
            self._names, self._types = names, kinds
            public = [name for name in names if type(name) is str and not name.startswith("_")]
            public = [name for name in public if name not in self._passing]
            newest = public[-limit:]
            self._resizable = [
                name for name in newest if not issubclass(type(namespace.get(name)), _UNCHANGING)
            ]
            shown = self._described(newest)
            if len(public) > limit:
                shown[MORE] = "older names; see dir()"
        if shown == self._shown:
            return None
        self._shown = shown
        return shown

    def _described(self, names: list[str]) -> dict[str, str]:
        return {name[:MAX_CHARS]: self._describe(name, self._namespace.get(name)) for name in names}

    def _describe(self, name: str, value: object) -> str:
        if not issubclass(type(value), _DEFINITIONS):
            try:
                return _data(value)[:MAX_SYMBOL_CHARS]
            except Exception:  # such as a dict that a thread is changing
                return type(value).__name__[:MAX_CHARS]
        if self._definitions.get(name, (0, ""))[0] != id(value):
            text = _definition(value)
            text = text if len(text) <= MAX_CHARS else text[: MAX_CHARS - 3] + "..."
            self._definitions[name] = id(value), text
        return self._definitions[name][1]


def passing_names(cell: ast.AST) -> frozenset[str]:
    """The names that a cell binds only as a loop's variable, or by `with open(...) as`."""
    targets: list[ast.expr] = []
    for node in ast.walk(cell):
        match node:
            case ast.For(target) | ast.withitem(ast.Call(ast.Name("open")), ast.Name() as target):
                targets.append(target)
    passing = {name for target in targets for name in ast.walk(target)}
    bound = [n for n in ast.walk(cell) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    otherwise = {name.id for name in bound if name not in passing}
    return frozenset(name.id for name in bound if name.id not in otherwise)


def _data(value: Any) -> str:
    """Describe a value by its type and its size, keys or shape.

    Only known types are looked into: another's `len` could be slow, or have effects.
    """
    kind = _AS_PLAIN.get(type(value), type(value))
    if issubclass(kind, dict):
        keys = _keys(value)
        return (
            f"{kind.__name__} with keys {keys}"
            if keys
            else f"{kind.__name__} of {dict.__len__(value)}"
        )
    if kind in _COLLECTIONS:
        first = value[0] if kind in (list, tuple) and value else None
        keys = _keys(first) if isinstance(first, dict) else None
        return f"{kind.__name__} of {len(value)}" + (f"; [0] has keys {keys}" if keys else "")
    for library, name in (("numpy", "ndarray"), ("pandas", "Series"), ("polars", "Series")):
        if kind is getattr(sys.modules.get(library), name, None):
            return f"{name} of {' x '.join(map(str, value.shape)) or 1} {value.dtype}"
    return describe_frame(value, MAX_SYMBOL_CHARS) or kind.__name__[:MAX_CHARS]


def _keys(record: dict[Any, Any]) -> str | None:
    """List the keys of a small dict that looks like a record, or else return None.

    A larger dict is a lookup table, whose keys are data.
    """
    keys = list(itertools.islice(dict.keys(record), _MOST_KEYS + 1))
    if len(keys) > _MOST_KEYS or not all(type(key) is str and len(key) <= 30 for key in keys):
        return None
    return ", ".join(map(repr, keys))


def _definition(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return "module"
    kind = "class" if isinstance(value, type) else "def"
    try:
        if value.__module__ != "__main__":
            return kind
        parameters = inspect.signature(value).parameters.values()
    except Exception:
        return kind
    # Defaults and annotations are left out: their reprs can be long, or hold an address.
    stars: dict[object, str] = {
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    listed = (
        stars.get(p.kind, "") + p.name + ("" if p.default is p.empty else "=") for p in parameters
    )
    prefix = "async " if inspect.iscoroutinefunction(value) else ""
    return f"{prefix}{kind}({', '.join(listed)})"
