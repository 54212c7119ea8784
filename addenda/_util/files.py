"""Opening files safely: our own in private, and those of others without following links.

Confined helpers use this module, so it imports no third-party library.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from addenda._util.text import decode_text

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def opened_folder(root: str | int, path: str, access: int = os.O_RDONLY) -> Iterator[int]:
    """A descriptor of the folder at `path` under `root`, which may be a descriptor itself.

    The model may have made links there. So each part is opened in turn, and none may be a link.
    """
    flags = access | os.O_NOFOLLOW | os.O_DIRECTORY
    fd = os.open(root, flags) if isinstance(root, str) else os.dup(root)
    try:
        for part in filter(None, path.split("/")):
            if part == "..":
                raise PermissionError(errno.EACCES, "the path leads out of its folder", path)
            outer, fd = fd, os.open(part, flags, dir_fd=fd)
            os.close(outer)
        yield fd
    finally:
        os.close(fd)


def several(paths: Iterable[PathLike] | PathLike) -> Iterable[PathLike]:
    """Wrap a lone path in a list, and leave a collection of paths as it is.

    A lone string would otherwise be taken letter by letter, and its "/" would grant everything.
    """
    return [paths] if isinstance(paths, str | os.PathLike) else paths or ()


def private(path: str, flags: int) -> int:
    """An `opener` for `open` that creates the file, readable by its user alone."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def read_beneath(root: Path, name: str, limit: int) -> str | None:
    """Up to `limit` characters of a file under `root`, or None if there is no such regular file."""
    data = bytes_beneath(root, name, 4 * limit + 4)
    return None if data is None else decode_text(data)[:limit]


def bytes_beneath(root: Path, name: str, limit: int) -> bytes | None:
    """Up to `limit` bytes of a regular file under `root`, or None. No link leads outside it."""
    try:
        path = (root / name).resolve(strict=True).relative_to(root)
        with opened_folder(str(root), str(path.parent)) as folder:
            fd = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            is_regular = stat.S_ISREG(os.fstat(fd).st_mode)
            return os.read(fd, limit) if is_regular else None
        finally:
            os.close(fd)
    except (OSError, ValueError, RuntimeError):
        return None
