"""What the host says of its surroundings: the workspace and the environment."""

import datetime
import heapq
import itertools
import os
import re
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from addenda._util.log import ignoring
from addenda.context._api import Data
from addenda.renderers._api import render_bytes
from addenda.sandbox._api import Access

_MOST_SCANNED = 2000
_LONGEST_NAME = 100


def workspace_facts(root: Path | None, folder: str, most_files: int) -> Data | None:
    """`folder` is the cells' working folder, which is stated only once they leave the root."""
    if root is None:
        return None
    facts = {
        "root": str(root),
        "cwd": folder if folder != str(root) else None,
        "branch": _branch(root),
        "files": _top_files(root, most_files),
    }
    return {key: fact for key, fact in facts.items() if fact is not None}


def env_facts(access: Access, python_version: str, packages: Sequence[str]) -> Data:
    return {
        "platform": sys.platform,
        "python": python_version,
        "interpreter": str(access.interpreter),
        "packages": list(packages) if access.level == "kernel" else [],  # else none is allowed
        "date": datetime.date.today(),
    }


def _top_files(root: Path, most: int) -> dict[str, str]:
    """Names and sizes, without hidden ones. No link is followed, since the host is unconfined."""
    try:
        with os.scandir(root) as scan:
            entries = list(itertools.islice(scan, _MOST_SCANNED))
    except OSError:
        return {}
    visible = [e for e in entries if not e.name.startswith((".", "__pycache__"))]
    nameable = (e for e in visible if len(e.name) <= _LONGEST_NAME)
    files = {}
    for entry in heapq.nsmallest(most, nameable, key=_folders_first):
        with ignoring(OSError):
            files[entry.name] = _size_or_kind(entry.stat(follow_symlinks=False))
    if len(entries) == _MOST_SCANNED:
        files["..."] = "thousands more"
    elif len(visible) > len(files):
        files["..."] = f"{len(visible) - len(files)} more"
    return files


def _folders_first(entry: os.DirEntry[str]) -> tuple[bool, str]:
    return not entry.is_dir(follow_symlinks=False), entry.name


def _size_or_kind(status: os.stat_result) -> str:
    if stat.S_ISREG(status.st_mode):
        return render_bytes(status.st_size)
    return {stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}.get(
        stat.S_IFMT(status.st_mode), "special"
    )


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
