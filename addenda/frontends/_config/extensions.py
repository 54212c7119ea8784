"""Finding extensions: each is a function that is given the agent."""

import hashlib
import sys
import types
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from addenda._util.text import read_text
from addenda.loop._api import Extension


def from_file(path: Path, source: str | None = None) -> Extension:
    """The file's `setup(agent)`. `source` is its text, where that has been read and trusted."""

    def setup(agent: Any) -> object:
        module = types.ModuleType(
            f"addenda_extension_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
        )
        module.__file__ = str(path)
        sys.modules[module.__name__] = module  # dataclasses and type hints look for it there
        text = read_text(path, "extension") if source is None else source
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        if not hasattr(module, "setup"):
            raise AttributeError("it has no function setup(agent)")
        return module.setup(agent)

    setup.__qualname__ = str(path)
    return setup


def from_entry_points() -> list[Extension]:
    def late(point: Any) -> Extension:
        def setup(agent: Any) -> object:
            found = point.load()
            return getattr(found, "setup", found)(agent)

        setup.__qualname__ = point.name
        return setup

    return [late(point) for point in sorted(entry_points(group="addenda.extensions"))]
