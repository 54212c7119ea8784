"""A code-action agent whose prompt only grows, and can be checked by running it.

The public surface is what the packages' `__all__` name. Modules that start with `_` are private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from addenda.errors import AddendaError
    from addenda.loop import Agent, Turn
    from addenda.sandbox import Sandbox

__version__ = "0.1.0"
__all__ = ["AddendaError", "Agent", "Sandbox", "Turn"]

# Loaded on first use, so that `--help` and the sandbox's worker start quickly.
_HOMES = {"AddendaError": "errors", "Agent": "loop", "Sandbox": "sandbox", "Turn": "loop"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'addenda' has no attribute {name!r}")
        return getattr(importlib.import_module(f"addenda.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
