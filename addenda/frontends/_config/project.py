"""A project's own settings, extension and MCP servers. They count only once the user trusts them.

Trust is by content, and what is used is the very text that was hashed: the model can write these.
"""

import hashlib
import json
from pathlib import Path

from attrs import frozen

from addenda._util.files import read_beneath, state_folder
from addenda.errors import ConfigError

SETTINGS, EXTENSION, MCP_SERVERS = ".addenda/config.toml", ".addenda/init.py", ".mcp.json"
_MAX_CHARS = 1_000_000


@frozen
class Project:
    """A workspace, with the text of the files in it that would configure addenda."""

    root: Path
    files: dict[str, str]

    @classmethod
    def at(cls, folder: Path) -> "Project":
        root = folder.expanduser().resolve()
        texts = {
            name: read_beneath(root, name, _MAX_CHARS)
            for name in (SETTINGS, EXTENSION, MCP_SERVERS)
        }
        return cls(root, {name: text for name, text in texts.items() if text and text.strip()})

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
        content = json.dumps([str(self.root), self.files], sort_keys=True)
        return state_folder() / "trusted.1" / hashlib.sha256(content.encode()).hexdigest()
