"""The kernel's hints of which paths have changed, so that a large workspace need not be walked."""

import os
from typing import Any

from addenda._util.log import ignoring, note_ignored


class ChangeHints:
    """Linux's inotify. Where there is none, or it has no room, every path may have changed."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._folders: dict[int, str] = {}  # by the number of their watch
        self._kernel: Any = None
        self._inode = self._root_inode()
        try:
            from inotify_simple import INotify, flags

            self._kernel, self._flags = INotify(nonblocking=True), flags
        except (ImportError, OSError) as error:
            note_ignored(error)

    def watch(self, folder: str) -> None:
        """Call it before listing the folder, so that nothing falls between."""
        if not self._kernel:
            return
        flags = self._flags
        wanted = flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB | flags.CREATE | flags.DELETE
        wanted |= flags.MOVED_FROM | flags.MOVED_TO | flags.DONT_FOLLOW | flags.ONLYDIR
        try:
            self._folders[self._kernel.add_watch(os.path.join(self._root, folder), wanted)] = folder
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass  # its parent's watch tells when that is mended
        except OSError as error:
            note_ignored(error)
            self.close()

    def take(self) -> set[str] | None:
        """The paths that were touched since the last call. None if it may be any."""
        paths: set[str] = set()
        watched, self._inode = self._inode, self._root_inode()
        is_whole = bool(self._kernel) and watched == self._inode  # else the root was replaced
        for event in self._kernel.read(timeout=0) if self._kernel else ():
            if event.mask & self._flags.Q_OVERFLOW:
                is_whole = False
            elif event.mask & self._flags.IGNORED:
                is_whole &= self._folders.pop(event.wd, None) != ""
            elif event.name and event.wd in self._folders:
                paths.add(os.path.join(self._folders[event.wd], event.name))
        return paths if is_whole else None

    def close(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            kernel.close()

    def _root_inode(self) -> tuple[int, int] | None:
        with ignoring(OSError):
            return (status := os.stat(self._root)).st_dev, status.st_ino
        return None
