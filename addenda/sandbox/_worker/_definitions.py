"""`save_function`: putting a function that a cell defined in place of a file's own.

Code inside a string is where models make most of their slips with quotes and indentation. This
way they write it as code, and can try it first. The host sees an ordinary edit.
"""

import ast
import inspect
import sys
import textwrap
import types
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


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
    """The lines inside a string are its value, so only a docstring's are moved."""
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
