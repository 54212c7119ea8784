"""What the host reads of a workspace's repository. It never runs git there."""

import itertools
import os
import re
import stat
from pathlib import Path

from addenda._util.log import ignoring


class GitWatch:
    """Notices a change to the files of a repository that make git run programs."""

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


def branch_of(root: Path) -> str | None:
    """The branch that is checked out. Git is not asked, since it would run the model's hooks."""
    for folder in (root, *root.parents):
        git = folder / ".git"
        if not os.path.lexists(git):
            continue
        if linked := re.fullmatch(r"gitdir: (.+)", _first_line(git)):  # a worktree or a submodule
            git = folder / linked[1]
        head = re.fullmatch(
            r"ref: refs/heads/(\S{1,200})|([0-9a-f]{7})[0-9a-f]{33,57}", _first_line(git / "HEAD")
        )
        return head and (head[1] or f"detached at {head[2]}")
    return None


def _first_line(path: Path) -> str:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (OSError, ValueError):
        return ""
    try:
        data = os.read(fd, 1024) if stat.S_ISREG(os.fstat(fd).st_mode) else b""
        return data.decode(errors="replace").partition("\n")[0].strip()
    finally:
        os.close(fd)
