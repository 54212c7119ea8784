"""Paths and files: where addenda keeps its own, and how it opens those of others."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from addenda._util.folders import opened_folder
from addenda._util.text import decode_text

PathLike = str | os.PathLike[str]
Home = PathLike | None  # in place of ADDENDA_HOME


def state_folder(home: Home = None) -> Path:
    """The folder of stored sessions, runs and blobs."""
    chosen = home or os.environ.get("ADDENDA_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_state_path("addenda")


def config_folder(home: Home = None) -> Path:
    """The folder of the user's settings."""
    chosen = home or os.environ.get("ADDENDA_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_config_path("addenda")


def several(paths: Iterable[PathLike] | PathLike) -> Iterable[PathLike]:
    """A lone string would be taken letter by letter, and its "/" would grant everything."""
    return [paths] if isinstance(paths, str | os.PathLike) else paths or ()


def private(path: str, flags: int) -> int:
    """An `opener` for `open` that creates the file, readable by its user alone."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def read_beneath(root: Path, name: str, limit: int) -> str | None:
    """Up to `limit` characters of a file under `root`, or None if there is no such regular file."""
    try:
        path = (root / name).resolve(strict=True).relative_to(root)
        with opened_folder(str(root), str(path.parent)) as folder:
            fd = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            is_regular = stat.S_ISREG(os.fstat(fd).st_mode)
            return decode_text(os.read(fd, 4 * limit + 4))[:limit] if is_regular else None
        finally:
            os.close(fd)
    except (OSError, ValueError, RuntimeError):
        return None
