"""The cell's end of the bridge to the host's tools."""

import functools
import re
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

from addenda.context._data._parcels import Parcel, pack
from addenda.errors import StateError
from addenda.renderers._values import tool_result_as_text
from addenda.sandbox._protocol import CALLS_FD, JOB_CALL, PICTURE_CALL, ask_host, rebuild_exception
from addenda.sandbox._worker._imports import working_folder
from addenda.sandbox._worker._showing import Pictures

_ARGUMENTS = re.compile(r'\(\)\["(?:kw)?args"\]')
_TEXT_TOOLS = ("read", "grep", "shell")


class TextResult(dict[str, Any]):
    """A tool's result that is mostly text. It is a dict, which `print` shows as that text."""

    def __str__(self) -> str:
        return tool_result_as_text(self) or repr(self)

    def __getitem__(self, key: str | slice) -> Any:
        """A slice is of that text, which is how a model gets at the part that was cut."""
        return str(self)[key] if isinstance(key, slice) else super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


TextResult.__name__ = TextResult.__qualname__ = "dict"  # as errors should call it


class Job:
    """A command that runs in the background. `session["workspace"]["jobs"]` has its status."""

    def __init__(self, number: int) -> None:
        self.id = number

    def __repr__(self) -> str:
        return f"<job {self.id}>"

    def output(self) -> Any:
        """All that it has printed so far."""
        return call_host(JOB_CALL, (self.id, "output", None), {})

    def wait(self, timeout: float | None = None) -> Any:
        """As `shell` returns. If the job outlasts `timeout` or the cell, its exit_code is None."""
        return TextResult(call_host(JOB_CALL, (self.id, "wait", timeout), {}))

    def stop(self) -> Any:
        """End it, with all that it started. Returns as `wait` does."""
        return TextResult(call_host(JOB_CALL, (self.id, "stop", None), {}))


@functools.cache
def _calls() -> socket.socket:
    return socket.socket(fileno=CALLS_FD)


def connect_to_host() -> None:
    """Make the socket for calls before any cell runs, since one could change how that is done."""
    _calls()


def call_host(name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
    try:
        parcel = pack({"args": args, "kwargs": kwargs}, f"{name}()", from_cell=True)
        failure, result = ask_host(_calls(), name, parcel, working_folder())
        if failure:
            raise rebuild_exception(*failure)
        return Parcel(*result).open(trusted=True)
    except StateError as error:
        raise TypeError(_ARGUMENTS.sub("(): argument", str(error), 1)) from None


PICTURES = Pictures(lambda data: call_host(PICTURE_CALL, (data,), {}))


def make_tool(name: str, doc: str) -> Callable[..., Any]:
    def tool(*args: Any, **kwargs: Any) -> Any:
        result = call_host(name, args, kwargs)
        if type(result) is dict and result.keys() == {JOB_CALL}:
            return Job(result[JOB_CALL])
        PICTURES.show_in_result(name, result)
        is_text = type(result) is dict and name in _TEXT_TOOLS and tool_result_as_text(result)
        for notice in _shortcomings(name, result, kwargs) if type(result) is dict else ():
            print(f"[{name} {notice}]", file=sys.stderr)
        return TextResult(result) if is_text else result

    tool.__name__ = tool.__qualname__ = name
    tool.__module__, tool.__doc__ = "builtins", doc
    return tool


def _shortcomings(name: str, result: dict[str, Any], kwargs: dict[str, Any]) -> Iterator[str]:
    """What a built-in tool's result lacks. A cell that takes only one of its keys would miss it."""
    match name, result:
        case "shell", {"exit_code": _, "killed": killed} if killed:
            yield f"ended, and killed what it left running: {killed}"
    match name, result:
        case "shell", {"exit_code": _, "dropped_bytes": int(dropped)}:
            yield f"left out {dropped:,} bytes of output; send it to a file to get it all"
        case "ls" | "find" | "grep", {"truncated": True} if "limit" not in kwargs:
            yield "stopped at its limit, and there is more; narrow the search"
        case "read" | "grep", {"warning": str(warning)}:
            yield f"warns: {warning}"
