"""A code-action agent whose prompt only grows, and can be checked by running it.

The public surface is what the packages' `__all__` name. Modules that start with `_` are private.
"""

import importlib
import os
from typing import TYPE_CHECKING

from addenda._util.wording import NOT_ON_WINDOWS

if TYPE_CHECKING:
    from addenda.errors import AddendaError
    from addenda.lab import open_store
    from addenda.loop import Agent, Defer, PermissionRequest, Reject, ToolCall, Turn
    from addenda.renderers import Tracker
    from addenda.sandbox import Sandbox
    from addenda.tools import tool

__version__ = "0.3.0"
__all__ = [
    "AddendaError",
    "Agent",
    "Defer",
    "PermissionRequest",
    "Reject",
    "Sandbox",
    "ToolCall",
    "Tracker",
    "Turn",
    "open_store",
    "tool",
]

# Loaded on first use, so that `--help` and the sandbox's worker start quickly.
_HOMES = {"AddendaError": "errors", "Sandbox": "sandbox", "Tracker": "renderers", "tool": "tools"}
_HOMES["open_store"] = "lab"
_PACKAGES = (
    "context", "errors", "events", "lab", "loop", "models", "renderers", "sandbox", "supervision",
    "testing", "tools",
)  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:  # so that `addenda.events` works after `import addenda`
            return importlib.import_module(f"addenda.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'addenda' has no attribute {name!r}")
        if os.name == "nt" and name in ("Agent", "Sandbox"):
            raise ImportError(NOT_ON_WINDOWS)
        return getattr(importlib.import_module(f"addenda.{_HOMES.get(name, 'loop')}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
