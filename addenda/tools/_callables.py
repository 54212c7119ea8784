"""Tools for a sandbox that has no agent, and so nobody to ask and no journal."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from addenda.errors import ConfigError
from addenda.tools._names import name_of, python_name, render_signature
from addenda.tools._op import Op, is_marked

Function = Callable[..., Any]


def callables_and_docs(
    tools: Iterable[Function] | Mapping[str, Function],
) -> tuple[dict[str, Function], dict[str, str]]:
    """What a cell calls for each tool, and what `help` shows of it, by its name in Python.

    A function that is marked with `@tool` becomes an op, so its name, ceilings and types are kept
    to. Any other is called as it is.
    """
    if not isinstance(tools, Iterable):
        raise ConfigError("tools must be a list of functions")
    callables: dict[str, Function] = {}
    docs: dict[str, str] = {}
    named = tools.items() if isinstance(tools, Mapping) else ((None, each) for each in tools)
    call: Function
    for given_name, function in named:
        if is_marked(function):
            op = Op.of(function, name=given_name) if given_name else Op.of(function)
            name, call, doc = op.python_name, functools.partial(_checked_call, op), op.stub()
        else:
            name, call = python_name(given_name or name_of(function)), function
            doc = f"{name}{_signature_of(function)}\n{inspect.getdoc(function) or ''}"
        if name in callables:
            raise ConfigError(f"two tools are both named {name}")
        callables[name], docs[name] = call, doc
    return callables, docs


def _checked_call(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return op.bind(args, kwargs)()


def _signature_of(function: Function) -> str:
    try:
        return render_signature(inspect.signature(function))
    except (TypeError, ValueError):
        return "(...)"
