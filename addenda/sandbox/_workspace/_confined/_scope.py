"""Which paths a file tool may use.

Under kernel isolation this only makes the error clear. At the language level it is the wall.
"""

import errno
import os
import stat

from attrs import frozen


@frozen
class Scope:
    """The folders that one call of a file tool may read and write."""

    root: str
    read: tuple[str, ...]
    write: tuple[str, ...]
    ripgrep: str | None
    folder: str  # where relative paths start: the cell's working folder

    def resolve(self, path: str, *, writing: bool = False) -> str:
        real = os.path.realpath(os.path.join(self.folder, path))
        if not any(_within(real, root) for root in self.write + (() if writing else self.read)):
            doing = "written" if writing else "read"
            raise PermissionError(errno.EACCES, f"Permission denied: it may not be {doing}", path)
        return real

    def shown(self, real: str) -> str:
        """As a cell would write it, so that it can be given to `open` or to another tool."""
        if _within(real, self.folder):
            return real[len(self.folder) :].lstrip("/") or "."
        both_inside = _within(real, self.root) and _within(self.folder, self.root)
        return os.path.relpath(real, self.folder) if both_inside else real


def check_regular(real: str, path: str) -> os.stat_result:
    """Opening a pipe or a device could hang for ever."""
    try:
        status = os.stat(real)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "it is a folder; use ls", path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", path)
    return status


def _within(path: str, root: str) -> bool:
    return f"{path}/".startswith(root.rstrip("/") + "/")
