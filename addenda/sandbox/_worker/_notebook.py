"""A notebook's syntax in cells: `!command`, `%magic`, `name?` and `await` on a tool.

Such syntax is turned into Python, which calls the methods of `Magics`. The outcome is ordinary
source, not text for `exec`, so that the policy checks it and saving sees which names it uses.
"""

import ast
import inspect
import re
import shlex
import textwrap
import time
import timeit
from collections.abc import Callable, Container, Mapping
from typing import Any

from addenda.sandbox._worker._policy import Refused

MAGICS = "_magics_"  # the name under which cells find their `Magics`

_MOST_LINES = 100
_CELL_MAGIC = re.compile(r"\s*%%(?P<name>\w+)(?P<rest>.*)\n?(?P<body>(?s:.*))")
_LINE_MAGIC = re.compile(r"%(?P<name>\w+)\s*(?P<rest>.*)")
_COMMAND = re.compile(r"(?:(?P<target>\w+)\s*=\s*)?!(?P<command>.+)")
_QUESTION = re.compile(r"\?{1,2}([\w.]+)|([\w.]+)\?{1,2}")
_TIMEIT_OPTIONS = re.compile(r"^(?:\s*-[nrp]\s*\d+|\s*-q\b)*\s*")
_ABOUT_THE_SCREEN = ("matplotlib", "config", "load_ext", "reload_ext", "autoreload", "xmode", "pdb")
_PROGRAMS = ("ls", "pwd", "cat", "mkdir", "rm", "cp", "mv", "pip", "conda")
_INSTEAD = {
    "cd": "os.chdir(...)",
    "env": "os.environ[...]",
    "run": "runpy.run_path(...)",
    "prun": "cProfile.run(...)",
}

_VARIABLE = re.compile(r"(?<!\$)\{(\w+)\}|\$(\w+)")


def as_python(source: str) -> str:
    """Replace a notebook's lines in `source` by Python.

    Where a line has no translation, `Refused` names what to write instead. Only a line that Python
    refuses is taken for a notebook's, so a line in a string never is.
    """
    if magic := _CELL_MAGIC.fullmatch(source):
        return _cell_magic(magic["name"], magic["rest"].strip(), magic["body"])
    lines = source.split("\n")
    for _ in range(_MOST_LINES):
        index = _first_bad_line(lines)
        if index is None or (python := _line(lines[index].strip())) is None:
            return "\n".join(lines)
        indentation = lines[index].removesuffix(lines[index].lstrip())
        lines[index : index + 1] = textwrap.indent(python, indentation).split("\n")
    raise SyntaxError("too many lines start with ! or %; write Python")


def let_tools_be_awaited(tree: ast.Module, tools: Container[str]) -> None:
    """Make `await tool()` give the tool's result. An async function of that name works as ever."""
    for node in ast.walk(tree):
        match node:
            case ast.Await(
                ast.Call(ast.Name(name) | ast.Attribute(ast.Name("tools"), name)) as call
            ):
                if name in tools:
                    node.value = _passed_through("awaited", call)


def show_dropped_failures(tree: ast.Module) -> None:
    """Have a `shell(...)` that stands alone as a statement print its result, if it failed.

    Otherwise a cell that installs and then tests would hide why the install went wrong.
    """
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Call(ast.Name("shell")) as call):
                node.value = _passed_through("shown_if_failed", call)


def _passed_through(magic: str, call: ast.Call) -> ast.Call:
    helper = ast.Attribute(ast.Name(MAGICS, ast.Load()), magic, ast.Load())
    return ast.fix_missing_locations(ast.copy_location(ast.Call(helper, [call], []), call))


def _first_bad_line(lines: list[str]) -> int | None:
    try:
        ast.parse("\n".join(lines))
    except SyntaxError as error:
        if error.lineno and error.lineno <= len(lines):
            return error.lineno - 1
    return None


def _line(line: str) -> str | None:
    if magic := _LINE_MAGIC.fullmatch(line):
        return _line_magic(magic["name"], magic["rest"])
    if bang := _COMMAND.fullmatch(line):
        ran = f"{MAGICS}.shell({bang['command'].strip()!r})"
        if bang["target"]:
            return f"{bang['target']} = {ran}['stdout'].splitlines()"
        return f"print({ran})"
    if question := _QUESTION.fullmatch(line):
        return f"help({question[1] or question[2]})"
    return None


def _line_magic(name: str, rest: str) -> str | None:
    if name in _ABOUT_THE_SCREEN:
        return "pass"
    if name in _PROGRAMS:
        return _line(f"!{name} {rest}")
    if name == "time":
        return _timed_once(rest)
    if name == "timeit":
        return _timed_often(_TIMEIT_OPTIONS.sub("", rest))
    raise Refused(f"%{name} is for notebooks; write {_INSTEAD.get(name, 'plain Python')}.")


def _cell_magic(name: str, rest: str, body: str) -> str:
    if name == "time":
        return _timed_once(body)
    if name == "timeit":  # the rest of its first line is the setup
        return f"{_TIMEIT_OPTIONS.sub('', rest)}\n{_timed_often(body)}"
    if name in ("bash", "sh"):
        return f"print({MAGICS}.script({name!r}, {body!r}))"
    if name in ("writefile", "file") and not rest.startswith("-"):
        path, text = rest.strip("'\""), body.removesuffix("\n") + "\n"
        return f"{MAGICS}.tool('write')({path!r}, {text!r})"
    raise Refused(f"%%{name} {rest[:80]}".rstrip() + " is for notebooks; write plain Python.")


def _timed_once(code: str) -> str:
    """Translate `%time`. The value of a last expression is kept."""
    tree, value = ast.parse(as_python(code)), "None"
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        value = ast.unparse(tree.body.pop())
    return f"{MAGICS}.start_clock()\n{ast.unparse(tree)}\n{MAGICS}.stop_clock(({value}))"


def _timed_often(code: str) -> str:
    """Translate `%timeit`.

    The code runs in a function, as in IPython, so that what it assigns does not stay.
    """
    body = ast.unparse(ast.parse(as_python(code))) or "pass"
    return f"def __():\n{textwrap.indent(body, '    ')}\n{MAGICS}.timeit(__)\ndel __"


# What the translated lines call


class Magics:
    """Each method does the work of one kind of line."""

    def __init__(self, variables: Mapping[str, object], tools: object) -> None:
        self._variables, self._tools = variables, tools
        self._clocks: list[float] = []

    def tool(self, name: str) -> Any:
        if not hasattr(self._tools, name):
            raise NameError(f"this line needs the tool {name}, and there is no {name} here")
        return getattr(self._tools, name)

    def shell(self, command: str) -> object:
        """`{name}` and `$name` stand for a variable, if there is one of that name."""
        return self.tool("shell")(_VARIABLE.sub(self._value_of, command))

    def script(self, program: str, text: str) -> object:
        return self.tool("shell")(shlex.join([program, "-c", text]))

    def shown_if_failed(self, result: object) -> None:
        if isinstance(result, dict) and result.get("exit_code", 0) != 0:
            print(result)

    def start_clock(self) -> None:
        self._clocks.append(time.perf_counter())

    def stop_clock(self, value: object) -> object:
        print(f"Wall time: {_duration(time.perf_counter() - self._clocks.pop())}")
        return value

    def timeit(self, work: Callable[[], object]) -> None:
        loops, seconds = timeit.Timer(work).autorange()
        print(f"{_duration(seconds / loops)} per loop (mean of {loops:,})")

    async def awaited(self, result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    def _value_of(self, mention: re.Match[str]) -> str:
        return str(self._variables.get(mention[1] or mention[2], mention[0]))


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"
