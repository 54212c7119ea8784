"""The names and sizes at the top of a workspace, as the dict states them."""

import heapq
import itertools
import os
import stat
from pathlib import Path

from addenda._util.log import ignoring
from addenda.renderers._api import render_bytes

_MOST_SCANNED = 2000
_LONGEST_NAME = 100


def top_files(root: Path, most: int) -> dict[str, str]:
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
