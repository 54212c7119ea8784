"""What a notebook's lines call, once `_notebook` has turned them into Python."""

import inspect
import re
import shlex
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any

_INSTALL = re.compile(r"(?:pip3?|conda|uv pip|python3? -m pip) install\b")
_VARIABLE = re.compile(r"(?<!\$)\{(\w+)\}|\$(\w+)")


class Magics:
    """Each method does the work of one kind of line."""

    def __init__(self, variables: Mapping[str, object], session: Any, tools: object) -> None:
        self._variables, self._session, self._tools = variables, session, tools
        self._clocks: list[float] = []

    def tool(self, name: str) -> Any:
        if not hasattr(self._tools, name):
            raise NameError(f"this line needs the tool {name}, and there is no {name} here")
        return getattr(self._tools, name)

    def shell(self, command: str) -> object:
        """`{name}` and `$name` stand for a variable, if there is one of that name."""
        access = self._session.get("access", {})
        if _INSTALL.match(command) and not (access.get("network") or access.get("hosts")):
            raise PermissionError(
                "Try the import first: the package may be there. To install one, "
                "the user must allow its index with --allow-host."
            )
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
