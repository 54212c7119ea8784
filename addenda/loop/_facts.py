"""What the host says of its surroundings: the workspace and the environment."""

import contextlib
import datetime
import os
import re
import stat
import sys
from pathlib import Path

from addenda.context._plain import Data
from addenda.context._text import decode_text


def workspace_facts(root: Path | None) -> Data | None:
    if root is None:
        return None
    branch = _branch(root)
    return {"root": str(root)} | ({"branch": branch} if branch else {})


def env_facts(python_version: str) -> Data:
    return {"platform": sys.platform, "python": python_version, "date": datetime.date.today()}


def _branch(root: Path) -> str | None:
    """Read, not asked of git: the repository is the model's to write, and could run its code."""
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


def read_beneath(root: Path, name: str, limit: int) -> str | None:
    """The host reads this unconfined, so each step of the resolved path is opened as no link."""
    try:
        parts = (root / name).resolve(strict=True).relative_to(root).parts
        with contextlib.ExitStack() as opened:
            fd = None
            for part in (str(root), *parts):
                fd = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd)
                opened.callback(os.close, fd)
            if fd is None or not stat.S_ISREG(os.fstat(fd).st_mode):
                return None
            data = os.read(fd, 4 * limit + 4)
            return decode_text(data, whole=len(data) < 4 * limit + 4)[:limit]
    except (OSError, ValueError, RuntimeError):
        return None
