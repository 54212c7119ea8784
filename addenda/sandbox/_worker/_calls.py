"""The cell's end of the bridge to the host's tools.

Each call gets a socket of its own. So threads and forked children can call at once with no
lock, and an interrupt in the middle of one call cannot garble another.
"""

import socket
from collections.abc import Callable
from typing import Any

from addenda.context._plain import to_plain
from addenda.errors import StateError
from addenda.renderers._texts import tool_result_as_text
from addenda.sandbox._channel import pack_report, receive_order
from addenda.sandbox._exceptions import rebuild_exception
from addenda.sandbox._worker._surroundings import working_folder

_TEXT_TOOLS = ("read", "grep", "shell")


class TextResult(dict[str, Any]):
    """A tool's result that is mostly text. It is a dict, which `print` shows as that text."""

    def __str__(self) -> str:
        return tool_result_as_text(self) or repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


TextResult.__name__ = TextResult.__qualname__ = "dict"  # as errors should call it


def call_host(calls: socket.socket, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
    try:
        request = {
            "name": name,
            "folder": working_folder(),
            "args": to_plain(args, f"{name}(): argument"),
            "kwargs": to_plain(kwargs, f"{name}(): argument"),
        }
    except StateError as error:
        raise TypeError(str(error)) from None
    message = pack_report(request)
    ours, theirs = socket.socketpair()
    with ours:
        ours.settimeout(None)  # whatever default a cell has set
        with theirs:
            socket.send_fds(calls, [b"c"], [theirs.fileno()])
        try:
            ours.sendall(message)
            failure, result = receive_order(ours)
        except (EOFError, OSError):
            failure, result = ("ConnectionError", ["ConnectionError"], ["the host hung up"]), None
    if failure:
        raise rebuild_exception(*failure)
    return result


def make_tool(calls: socket.socket, name: str, doc: str) -> Callable[..., Any]:
    def tool(*args: Any, **kwargs: Any) -> Any:
        result = call_host(calls, name, args, kwargs)
        is_text = type(result) is dict and name in _TEXT_TOOLS and tool_result_as_text(result)
        return TextResult(result) if is_text else result

    tool.__name__ = tool.__qualname__ = name
    tool.__module__, tool.__doc__ = "builtins", doc
    return tool
