"""The agent's tools, as cells call them: each call is journaled."""

import contextvars
import functools
import inspect
import itertools
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from attrs import Factory, frozen

from addenda.context._events import ToolEnded, ToolStarted
from addenda.context._messages import Place
from addenda.context._plain import to_plain
from addenda.loop._log import Log
from addenda.renderers._block import fenced
from addenda.renderers._literals import literal
from addenda.renderers._values import render_value
from addenda.sandbox._names import by_python_name, signature_of
from addenda.sandbox._repl import Repl
from addenda.sandbox._threads import in_thread

_JOURNALED_CHARS = 1_000_000


@frozen
class RunningCell:
    place: Place
    calls: Iterator[int] = Factory(lambda: itertools.count(1))


CURRENT_CELL: contextvars.ContextVar[RunningCell] = contextvars.ContextVar("cell")


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._functions = dict(sorted(by_python_name(functions).items()))

    def connect(self, repl: Repl, log: Log) -> None:
        calls = {name: functools.partial(self._call, log, name) for name in self._functions}
        repl.set_tools(calls, {name: self._stub(name) for name in self._functions})

    def render(self) -> str:
        stubs = "\n".join(map(self._stub, self._functions))
        return stubs and f"# Tools\n{fenced(stubs)}"

    def _stub(self, name: str) -> str:
        function = self._functions[name]
        doc = inspect.getdoc(function)
        body = "\n" + textwrap.indent(f'"""{doc}"""', "    ") if doc else " ..."
        return f"def {name}{signature_of(function)}:{body}"

    async def _call(self, log: Log, name: str, /, *args: Any, **kwargs: Any) -> Any:
        cell, function = CURRENT_CELL.get(), self._functions[name]
        number, started = next(cell.calls), time.monotonic()
        written = [*map(literal, args), *(f"{key}={literal(v)}" for key, v in kwargs.items())]
        log.record(ToolStarted(cell.place, number, name, ", ".join(written)))
        shown = error = None
        try:
            result = await in_thread(lambda: function(*args, **kwargs))
            result = await result if inspect.isawaitable(result) else result
            result = to_plain(result, f"the result of {name}()")
            shown = render_value([result], _JOURNALED_CHARS)[1:-1]
            return result
        except BaseException as failure:
            error = f"{type(failure).__name__}: {failure}"
            raise
        finally:
            seconds = round(time.monotonic() - started, 4)
            log.record(ToolEnded(cell.place, number, name, shown, error, seconds))
