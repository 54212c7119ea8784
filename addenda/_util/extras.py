"""Optional dependencies: a missing one names the command that installs it."""

import importlib
import importlib.util
import shlex
import sys

from addenda.errors import ConfigError

_MODULES = {
    "acp": ["acp"],
    "ag-ui": ["ag_ui.core", "starlette"],
    "dask": ["distributed"],
    "langchain": ["langchain.agents"],
    "local": ["xllamacpp", "gguf", "psutil"],
    "mcp": ["mcp"],
    "openai-agents": ["agents.run_config"],
    "otel": ["opentelemetry.trace"],
    "postgres": ["psycopg"],
    "pydantic-ai": ["pydantic_ai"],
}


def require(extra: str, needed_by: str) -> None:
    try:
        for module in _MODULES[extra]:
            importlib.import_module(module)
    except ImportError:
        # The installer sees that addenda is installed, and so fetches only the extra.
        install = [sys.executable, "-m", "pip", "install"]
        if not importlib.util.find_spec("pip"):  # as in an environment that uv made
            install = ["uv", "pip", "install", "--python", sys.executable]
        command = shlex.join([*install, f"addenda[{extra}]"])
        raise ConfigError(f"{needed_by} needs the {extra} extra: {command}") from None
