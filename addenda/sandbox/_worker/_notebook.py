"""Habits from notebooks, which are not Python: `!command`, `%magic`, and `await` on a tool."""

import ast
import inspect
import re
from collections.abc import Container
from typing import Any

from addenda.sandbox._worker._policy import Refused

AWAITED = "_awaited_"  # the name under which cells find `awaited`

_LINE = re.compile(r"(\s*)(?:!(?P<command>.+)|(?P<magic>%%?\w+)\s*(?P<rest>.*))")
_INSTALL = re.compile(r"(?:pip3?|conda|uv pip|python3? -m pip) install\b")
_DISPLAY_ONLY = ("%matplotlib", "%config", "%load_ext", "%reload_ext", "%autoreload", "%%time")
_COMMANDS = ("%ls", "%pwd", "%cat", "%pip", "%conda")
_INSTEAD = {
    "%cd": "os.chdir(...)",
    "%run": "runpy.run_path(...)",
    "%time": "time.perf_counter()",
    "%timeit": "timeit.timeit(...)",
    "%%writefile": "write(path, text)",
    "%%bash": 'shell("...")',
    "%%sh": 'shell("...")',
}


def as_python(line: str, tools: Container[str]) -> str | None:
    """The Python that does what `line` means, or None if it is no notebook's line.

    `Refused` names what to write, where there is no such thing.
    """
    if not (match := _LINE.fullmatch(line.rstrip())):
        return None
    magic, command = match["magic"], match["command"]
    if magic in _DISPLAY_ONLY:
        return f"{match[1]}pass"
    if magic in _COMMANDS:
        command = f"{magic[1:]} {match['rest']}"
    if command is None:
        raise Refused(f"{magic} is for notebooks; write {_INSTEAD.get(magic, 'plain Python')}.")
    command = command.strip()
    if "shell" not in tools:
        raise Refused(f"`{line.strip()[:100]}` is for notebooks, and there is no shell here.")
    if _INSTALL.match(command):
        raise Refused(
            "Try the import first: the package may be there. To install one takes a network, "
            f"a writable environment and shell({command!r})."
        )
    return f"{match[1]}print(tools.shell({command!r}))"


def let_tools_be_awaited(tree: ast.Module, tools: Container[str]) -> None:
    """Make `await tool()` give the tool's result. An async function of that name works as ever."""
    for node in ast.walk(tree):
        match node:
            case ast.Await(
                ast.Call(ast.Name(name) | ast.Attribute(ast.Name("tools"), name)) as call
            ):
                if name in tools:
                    helper = ast.copy_location(ast.Name(AWAITED, ast.Load()), call)
                    node.value = ast.copy_location(ast.Call(helper, [call], []), call)


async def awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
