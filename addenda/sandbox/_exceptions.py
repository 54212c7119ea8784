"""Exceptions across a process boundary: as data, and raised again as the like."""

import builtins
import contextlib
import functools
from typing import Any

from addenda.context._plain import to_plain
from addenda.errors import StateError


class EndCell(Exception):
    """Raised by a tool to end the cell that called it, without an error."""


def describe_exception(error: BaseException) -> tuple[str, list[str], list[Any]]:
    """Its name, its built-in bases and its arguments."""
    if isinstance(error, EndCell):
        return "SystemExit", ["SystemExit"], []
    kind = TypeError if isinstance(error, StateError) else type(error)
    bases = [
        base.__name__
        for base in kind.__mro__
        if vars(builtins).get(base.__name__) is base and issubclass(base, Exception)
    ]
    args: list[Any] = [str(error)]
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.strerror:
        args = [error.errno, str(error.strerror), error.filename and str(error.filename)]
    elif isinstance(error, KeyError):
        with contextlib.suppress(StateError):
            args = to_plain(error.args)
    return kind.__name__, bases or ["Exception"], args


def rebuild_exception(name: str, bases: list[str], args: list[Any]) -> BaseException:
    """An exception of the same name, which the same built-in classes catch."""
    for base in (vars(builtins).get(base_name) for base_name in bases):
        if isinstance(base, type) and issubclass(base, BaseException):
            with contextlib.suppress(TypeError):  # it needs other arguments
                return _exception_class(name, base.__name__)(*args)
    return Exception(*args)


@functools.lru_cache(256)
def _exception_class(name: str, base_name: str) -> type[BaseException]:
    base: type[BaseException] = vars(builtins)[base_name]
    return base if name == base.__name__ else type(name, (base,), {"__module__": "builtins"})
