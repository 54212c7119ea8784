"""Loading extensions, and the files by which a project configures addenda.

An extension is a function that is given the agent. A project's own settings, extension and MCP
servers count only once the user trusts them. Trust is by content, and the very bytes that were
hashed are used, since the model can write these files.
"""

import hashlib
import io
import json
import sys
import types
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from attrs import frozen

from addenda._util.files import bytes_beneath
from addenda._util.home import state_folder
from addenda._util.text import decode_settings, open_unicode, python_source, read_bytes
from addenda.errors import ConfigError
from addenda.loop._options import Extension

SETTINGS, EXTENSION, MCP_SERVERS = ".addenda/config.toml", ".addenda/init.py", ".mcp.json"
_MAX_BYTES = 4_000_000


@frozen
class Project:
    """A workspace, with the content of the files in it that would configure addenda."""

    root: Path
    files: dict[str, bytes]

    @classmethod
    def at(cls, folder: Path) -> "Project":
        root = folder.expanduser().resolve()
        names = SETTINGS, EXTENSION, MCP_SERVERS
        found = {name: bytes_beneath(root, name, _MAX_BYTES) for name in names}
        return cls(
            root,
            {name: data for name, data in found.items() if data and _hashed_text(data).strip()},
        )

    def trusted_settings(self, name: str) -> str | None:
        """The text of a file of settings, if the project has that file and is trusted."""
        data = self.files.get(name)
        return decode_settings(data, self.root / name) if data and self.trusted else None

    @property
    def trusted(self) -> bool:
        return self._mark.exists()

    def set_trusted(self, trusted: bool) -> None:
        try:
            self._mark.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._mark.touch() if trusted else self._mark.unlink(missing_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot write {self._mark.parent}: {error.strerror}") from None

    @property
    def _mark(self) -> Path:
        texts = {name: _hashed_text(data) for name, data in self.files.items()}
        content = json.dumps([str(self.root), texts], sort_keys=True)
        return state_folder().trusted_projects / hashlib.sha256(content.encode()).hexdigest()


def _hashed_text(data: bytes) -> str:
    """The text that is hashed for trust. Line ends and a byte order mark make no difference."""
    return open_unicode(io.BytesIO(data), data, "backslashreplace").read()


def from_file(path: Path, source: bytes | None = None) -> Extension:
    """Make an extension that runs a Python file and calls its `setup(agent)`.

    `source` is the file's content, where that has already been read and trusted.
    """

    def setup(agent: Any) -> object:
        module = types.ModuleType(
            f"addenda_extension_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
        )
        module.__file__ = str(path)
        sys.modules[module.__name__] = module  # dataclasses and type hints look for it there
        code = read_bytes(path, "extension") if source is None else source
        exec(compile(python_source(code), path, "exec", dont_inherit=True), vars(module))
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
