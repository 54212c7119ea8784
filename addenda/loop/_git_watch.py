"""Noticing a change to the files of a repository that make git run programs."""

import itertools
import os
from pathlib import Path

from addenda._util.log import ignoring


class GitWatch:
    def __init__(self, workspace: Path | None) -> None:
        self._git = workspace and workspace / ".git"
        self._seen = self._look()

    def changed(self) -> list[str]:
        """Those that changed since the last call."""
        before, self._seen = self._seen, self._look()
        return sorted({name for name, _ in before.items() ^ self._seen.items()})

    def _look(self) -> dict[str, tuple[int, int, int]]:
        if not self._git:
            return {}
        seen, names = {}, ["config"]
        with ignoring(OSError), os.scandir(self._git / "hooks") as entries:
            hooks = (entry.name for entry in itertools.islice(entries, 1000))
            names += (f"hooks/{name}" for name in hooks if not name.endswith(".sample"))
        for name in names:
            with ignoring(OSError):
                status = os.stat(self._git / name)
                seen[f".git/{name}"] = (status.st_ino, status.st_size, status.st_ctime_ns)
        return seen
