"""The names that a cell finds: a real `__main__`, with `session`, `recall` and the tools."""

import builtins
import functools
import sys
import types
from collections.abc import Container, Iterable
from typing import Any

from addenda.sandbox._worker import _calls, _definitions, _guards, _notebook
from addenda.sandbox._worker._magics import Magics

_RECALLED_VALUES = 64
_PYTHONS_OWN = frozenset(vars(builtins))


class Namespace:
    """The cells' globals, and the built-in names that we add for them."""

    def __init__(self, session: object, guarded: bool) -> None:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.globals = vars(main)
        # The real builtins where possible, so that patching them works as it does anywhere.
        self._builtins = _guards.guarded_builtins() if guarded else vars(builtins)
        self.globals["__builtins__"] = self._builtins if guarded else builtins
        _calls.connect_to_host()
        self._tools = types.SimpleNamespace()
        self._values: dict[str, object] = {}
        self._hidden = {"start"}  # too common a name for a variable to be worth a notice
        self._builtins.update(
            session=session, tools=self._tools, recall=self.recall, display=_calls.PICTURES.display
        )
        self._builtins[_notebook.MAGICS] = Magics(self.globals, session, self._tools)

    @property
    def tool_names(self) -> Container[str]:
        """A view, which follows `set_tools`."""
        return vars(self._tools).keys()

    def recall(self, step: str, part: str | None = None) -> Any:
        """The whole of a step's result: its value if it had one, or "stdout" or "stderr".

        Shown whole it would be cut again, so slice it, as in `print(recall("t1/i2")[4000:9000])`.
        """
        if part in (None, "value") and step in self._values:
            return self._values[step]
        return _calls.call_host("recall", (step, part or "stdout"), {})

    def remember(self, step: str, value: object) -> None:
        self._values[step] = value
        if len(self._values) > _RECALLED_VALUES:
            del self._values[next(iter(self._values))]

    def set_tools(self, docs: dict[str, str]) -> None:
        for name in vars(self._tools).keys() - _PYTHONS_OWN:
            self._builtins.pop(name, None)
        vars(self._tools).clear()
        if {"read", "edit"} <= docs.keys():  # a tool of this name takes its place
            self._builtins["save_function"] = functools.partial(
                _definitions.save_function, self._tools
            )
        for name, doc in docs.items():
            setattr(self._tools, name, tool := _calls.make_tool(name, doc))
            if name not in _PYTHONS_OWN:  # libraries rely on those
                self._builtins[name] = tool

    def newly_hidden(self, touched: Iterable[str]) -> list[str]:
        """Notices, once each, for the tools that a cell's own names now hide."""
        notices = []
        if "session" in self.globals:
            del self.globals["session"]  # put there by a way that the policy cannot see
            notices.append("`session` cannot be rebound; it is the live dict again")
        for name in touched:
            ours = name in vars(self._tools) or name in ("tools", "recall")
            if ours and name in self.globals and name not in self._hidden | _PYTHONS_OWN:
                self._hidden.add(name)
                way = f"tools.{name}" if name in vars(self._tools) else f"`del {name}`"
                notices.append(f"your `{name}` hides the built-in one, which {way} still gives")
        return notices
