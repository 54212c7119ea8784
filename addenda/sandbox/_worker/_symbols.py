"""`session["symbols"]`: the names that cells have defined, each with a short, stable description.

A description is a type or a signature, never a size or a value, so ordinary work causes no delta.
"""

import inspect
import types
from collections.abc import Iterable
from typing import Any

from addenda.sandbox._worker._live import ReadOnlyDict, ReadOnlyList, Session

MAX_CHARS = 80
MORE = "..."
_AS_PLAIN: dict[type, type] = {ReadOnlyDict: dict, Session: dict, ReadOnlyList: list}
_DESCRIBED = (types.FunctionType, type, types.ModuleType)


class Symbols:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._names: list[str] = []
        self._types: list[type] = []
        self._shown: dict[str, str] = {}
        self._definitions: dict[str, tuple[int, str]] = {}

    def refresh(self, touched: Iterable[str], limit: int) -> dict[str, str] | None:
        """The newest `limit` names, or None if they are as they were."""
        # This runs after every cell, so the usual case stays in C. Values are not kept for
        # comparison, since that would keep them alive.
        namespace = self._namespace
        names, kinds = list(namespace), list(map(type, list(namespace.values())))
        redefined = [name for name in touched if self._definitions.pop(name, None)]
        if kinds == self._types and names == self._names and not redefined:
            return None
        self._names, self._types = names, kinds
        public = [name for name in names if type(name) is str and not name.startswith("_")]
        newest = public[-limit:]
        shown = {name[:MAX_CHARS]: self._describe(name, namespace.get(name)) for name in newest}
        if len(public) > limit:
            shown[MORE] = "older names; see dir()"
        if shown == self._shown:
            return None
        self._shown = shown
        return shown

    def _describe(self, name: str, value: object) -> str:
        if not issubclass(type(value), _DESCRIBED):
            return _AS_PLAIN.get(type(value), type(value)).__name__[:MAX_CHARS]
        if self._definitions.get(name, (0, ""))[0] != id(value):
            text = _definition(value)
            text = text if len(text) <= MAX_CHARS else text[: MAX_CHARS - 3] + "..."
            self._definitions[name] = id(value), text
        return self._definitions[name][1]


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
    return f"{'async ' * inspect.iscoroutinefunction(value)}{kind}({', '.join(listed)})"
