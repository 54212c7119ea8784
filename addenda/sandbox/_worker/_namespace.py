"""The names that a cell finds: `session`, the tools, and the variables that the host gives.

Cells run in a real `__main__`. `session`, `recall`, `display` and the tools are built-in names.

`save_function` puts a function that a cell defined in place of a file's own. Code inside a string
is where models make most of their slips with quotes and indentation. This way they write it as
code, and can try it first. The host sees an ordinary edit.
"""

import ast
import builtins
import functools
import inspect
import io
import sys
import textwrap
import types
from collections.abc import Container, Iterable
from typing import Any

from addenda.context._data._parcels import Parcel
from addenda.errors import StateError
from addenda.sandbox._protocol import VALUE_CALL
from addenda.sandbox._worker import _calls, _notebook, _policy
from addenda.sandbox._worker._calls import call_host
from addenda.sandbox._worker._notebook import Magics
from addenda.sandbox._worker._saving._pickling import Unpickler

_RECALLED_VALUES = 64
_PYTHONS_OWN = frozenset(vars(builtins))
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Namespace:
    """The cells' globals, and the built-in names that we add for them."""

    def __init__(self, session: object, guarded: bool) -> None:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.globals = vars(main)
        # The real builtins where possible, so that patching them works as it does anywhere.
        self._builtins = _policy.guarded_builtins() if guarded else vars(builtins)
        self.globals["__builtins__"] = self._builtins if guarded else builtins
        _calls.connect_to_host()
        self._tools = types.SimpleNamespace()
        self._values: dict[str, object] = {}
        self._hidden = {"start"}  # too common a name for a variable to be worth a notice
        self._builtins.update(
            session=session, tools=self._tools, recall=self.recall, display=_calls.PICTURES.display
        )
        self._builtins[_notebook.MAGICS] = Magics(self.globals, self._tools)

    @property
    def tool_names(self) -> Container[str]:
        """A live view of the tools' names, which follows `set_tools`."""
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
            self._builtins["save_function"] = functools.partial(save_function, self._tools)
        for name, doc in docs.items():
            setattr(self._tools, name, tool := _calls.make_tool(name, doc))
            if name not in _PYTHONS_OWN:  # libraries rely on those
                self._builtins[name] = tool

    def remove_builtins(self) -> None:
        """Remove the built-in names that refer to the cells' variables."""
        for name in ("recall", _notebook.MAGICS):
            self._builtins.pop(name, None)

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


# Saving a function to a file


def save_function(tools: Any, path: str, function: object) -> Any:
    """`function` is one that a cell defined, or its name."""
    if isinstance(function, str):
        function = vars(sys.modules["__main__"]).get(function)
    if not isinstance(function, types.FunctionType) or function.__module__ != "__main__":
        raise TypeError("save_function takes a path, and a function that a cell has defined")
    return tools.edit(path, *_replacement(function, path, tools.read(path)["text"]))


def _replacement(function: types.FunctionType, path: str, text: str) -> tuple[str, str]:
    """The old and the new text of `function`, in the file `path` that holds `text`."""
    name, lines = function.__name__, text.split("\n")
    found = [n for n in ast.walk(ast.parse(text)) if isinstance(n, _FUNCTIONS) and n.name == name]
    if len(found) != 1:
        raise ValueError(
            f"{path} defines {name} {len(found)} times, not once; give edit the old and new text"
        )
    old, source = found[0], textwrap.dedent(inspect.getsource(function))
    # The file's decorators stay, unless the new function brings its own.
    replaced = [old, *old.decorator_list] if source.startswith("@") else [old]
    first = min(node.lineno for node in replaced) - 1
    margin = lines[old.lineno - 1][: old.col_offset]
    return "\n".join(lines[first : old.end_lineno]), _indented(source, margin).rstrip("\n")


def _indented(source: str, margin: str) -> str:
    """Indent `source` by `margin`.

    The lines inside a string are part of its value, so of those only a docstring's are moved.
    """
    tree = ast.parse(source)
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    inside_strings = {
        number
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant | ast.JoinedStr) and id(node) not in docstrings
        for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }
    return "\n".join(
        line if number in inside_strings or not line else margin + line
        for number, line in enumerate(source.split("\n"), start=1)
    )


# The worker's end of `variables=` and `get`


def opened(variables: dict[str, Any]) -> dict[str, Any]:
    """Load the variables that the host sent, each as a pickle or as a parcel's fields."""
    values = {}
    for name, (form, content, buffers) in variables.items():
        try:
            if form == "pickle":
                values[name] = Unpickler(io.BytesIO(content), buffers=buffers).load()
            else:
                values[name] = Parcel(content, buffers).open(trusted=True)
        except Exception as error:
            raise StateError(
                f"the variable {name} cannot be made in the sandbox: {error}"
            ) from None
    return values


def give(namespace: dict[str, Any], name: str) -> None:
    if name not in namespace:
        raise StateError(f"the sandbox has no variable named {name}")
    try:
        call_host(VALUE_CALL, (namespace[name],), {})
    except TypeError as error:
        why = str(error).replace(f"{VALUE_CALL}(): argument[0]", name)
        raise StateError(why.replace(f"{VALUE_CALL}()", name)) from None
