"""Opening a folder without following links. Confined helpers use it, so it imports no library."""

import contextlib
import errno
import os
from collections.abc import Iterator


@contextlib.contextmanager
def opened_folder(root: str | int, path: str) -> Iterator[int]:
    """A descriptor of the folder at `path` under `root`, which may be a descriptor itself.

    The model may have made links there. So each part is opened in turn, and none may be a link.
    """
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY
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
