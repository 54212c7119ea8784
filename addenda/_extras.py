"""Optional dependencies: a missing one names the command that installs it."""

import importlib
import shlex
import sys

from addenda.errors import ConfigError

_MODULES = {"acp": "acp", "dask": "distributed", "mcp": "mcp"}


def require(extra: str, needed_by: str) -> None:
    try:
        importlib.import_module(_MODULES[extra])
    except ImportError:
        # This interpreter's pip sees that addenda is installed, and so fetches only the extra.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"addenda[{extra}]"])
        raise ConfigError(f"{needed_by} needs the {extra} extra: {command}") from None
