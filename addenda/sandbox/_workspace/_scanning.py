"""Finding what has changed in a workspace, whoever changed it.

The host is not confined, and a job may be changing the folder meanwhile. So each part of a path is
opened in turn, and none may be a link.
"""

import collections
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from attrs import evolve

from addenda._util.folders import opened_folder
from addenda._util.log import ignoring
from addenda.context._api import IGNORED, FileChange, FileState, Tree
from addenda.errors import AddendaError
from addenda.sandbox._workspace._confined._restoring import DRAFT_NAME
from addenda.sandbox._workspace._hints import ChangeHints
from addenda.sandbox._workspace._left_out import MOST_FILE_BYTES, SECRET, TOO_LARGE, why_left_out
from addenda.sandbox._workspace._walking import IgnoreRules

Keep = Callable[[Iterable[tuple[str, FileState, bytes]]], Iterable[tuple[str, FileState]]]

MOST_PATHS = 150_000
_WORTH_HINTS = 100  # paths; fewer are quicker to walk
_SMALL_BYTES = 256 << 10
_TICK_NANOSECONDS = 50_000_000  # a file that is written twice within it may keep its times


class ScanGivenUp(AddendaError):
    """The workspace has too many paths, or the session is closing."""


class Scanner:
    """Holds the workspace as it was last seen. `keep` stores up to `room` bytes in one scan.

    Whether a path is ignored is settled when it first appears. Otherwise deleting `.gitignore`
    would make a build look newly written, and an undo would remove it.
    """

    def __init__(self, root: str, tree: Tree, keep: Keep, room: int) -> None:
        self.tree: Tree = {}
        self.stop = threading.Event()
        self._root, self._keep, self._room = root, keep, room
        self._names: dict[str, set[str]] = collections.defaultdict(set)  # in each folder
        self._hints: ChangeHints | None = None
        self._rules: IgnoreRules | None = None
        self._seen: dict[str, FileState | None] = {}  # by the scan that is under way
        self._unread: Tree = {}
        for path, state in tree.items():
            self._set(path, state)

    def scan(self, *, thorough: bool = False) -> list[FileChange]:
        """The changes since the last scan. Hints miss writes through a hard link or a mapping."""
        paths = self._hints.take() if self._hints else None
        self._seen, self._unread, self._rules = {}, {}, None
        if paths is None or thorough:
            if not self._hints and len(self.tree) > _WORTH_HINTS:
                self._hints = ChangeHints(self._root)
            with ignoring(OSError), opened_folder(self._root, "") as fd:
                self._list(fd, "")
        else:
            for path in sorted(paths):
                self._visit_hinted(path)
        self._seen.update(self._keep(self._read()))
        changes = [FileChange(p, self.tree.get(p), self._seen[p]) for p in sorted(self._seen)]
        for change in changes:
            self._set(change.path, change.after)
        return [change for change in changes if change.before != change.after]

    def forget_contents(self, blobs: set[str]) -> None:
        """Have a thorough scan read again the files that were kept in these, which are gone."""
        self.tree |= {p: evolve(s, stamp="") for p, s in self.tree.items() if s.blob in blobs}

    def close(self) -> None:
        if self._hints:
            self._hints.close()

    def _visit_hinted(self, path: str) -> None:
        folder = os.path.dirname(path)
        above = self._seen.get(folder, self.tree.get(folder))
        if not folder or (above and above.kind == "folder" and not above.left_out):
            with ignoring(OSError), opened_folder(self._root, folder) as fd:
                self._visit(fd, path)

    def _list(self, fd: int, folder: str) -> None:
        if self.stop.is_set():
            raise ScanGivenUp("the session is closing")
        if self._hints:
            self._hints.watch(folder)
        prefix = f"{folder}/" if folder else ""
        for name in self._names.get(folder, set()).union(os.listdir(fd)):
            self._visit(fd, prefix + name)

    def _visit(self, folder_fd: int, path: str) -> None:
        name, old = path.rpartition("/")[2], self.tree.get(path)
        if name == DRAFT_NAME or path in self._seen or path in self._unread:
            return None
        try:
            status = os.lstat(name, dir_fd=folder_fd)
        except FileNotFoundError:
            return self._gone(path)
        except OSError:
            return None
        stamp = f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        if old and old.stamp == stamp and old.size == status.st_size:
            return None
        if max(len(self.tree), len(self._seen) + len(self._unread)) > MOST_PATHS:
            raise ScanGivenUp(f"it has more than {MOST_PATHS:,} files and folders")
        if old and (not old.left_out or old.left_out in (IGNORED, SECRET)):
            left_out = old.left_out
        else:
            self._rules = self._rules or IgnoreRules(self._root)
            left_out = why_left_out(path, status, self._rules)
        if stat.S_ISDIR(status.st_mode):
            return self._visit_folder(folder_fd, path, status.st_mode & 0o777, left_out)
        self._gone_within(path)
        is_fresh = time.time_ns() - status.st_ctime_ns < _TICK_NANOSECONDS
        state = FileState(
            "file",
            status.st_mode & 0o777,
            f"{status.st_size}-{status.st_mtime_ns}",
            left_out,
            size=status.st_size,
            stamp="" if is_fresh else stamp,
        )
        return self._visit_file(folder_fd, path, state, status)

    def _visit_file(self, fd: int, path: str, state: FileState, status: os.stat_result) -> None:
        if state.left_out:
            self._seen[path] = state
        elif stat.S_ISLNK(status.st_mode):
            with ignoring(OSError):
                target = os.readlink(os.path.basename(path), dir_fd=fd)
                self._seen[path] = evolve(state, kind="link", mode=0, content=target)
        elif not stat.S_ISREG(status.st_mode):
            self._seen[path] = evolve(state, content="", left_out="not a regular file")
        elif status.st_size > MOST_FILE_BYTES:
            self._seen[path] = evolve(state, left_out=TOO_LARGE)
        else:
            self._unread[path] = state

    def _visit_folder(self, parent_fd: int, path: str, mode: int, left_out: str) -> None:
        self._seen[path] = FileState("folder", mode, left_out=left_out)
        if not left_out:
            with ignoring(OSError), opened_folder(parent_fd, os.path.basename(path)) as fd:
                self._list(fd, path)

    def _gone(self, path: str) -> None:
        if path in self.tree:
            self._seen[path] = None
            self._gone_within(path)

    def _gone_within(self, folder: str) -> None:
        for name in self._names.get(folder, ()):
            self._gone(f"{folder}/{name}")

    def _read(self) -> Iterator[tuple[str, FileState, bytes]]:
        """The large files come last, so that they are the ones for which there is no room."""
        unread, room = self._unread, self._room
        for path in sorted(unread, key=lambda p: (max(unread[p].size, _SMALL_BYTES), p)):
            if self.stop.is_set():
                raise ScanGivenUp("the session is closing")
            if (state := unread[path]).size > room:
                self._seen[path] = evolve(state, left_out=f"past the first {self._room >> 20} MB")
            elif (data := self._bytes_of(path)) is None:
                self._seen[path] = evolve(state, left_out="unreadable")
            else:
                room -= len(data)
                yield path, state, data

    def _bytes_of(self, path: str) -> bytes | None:
        folder, name = os.path.split(path)
        with ignoring(OSError), opened_folder(self._root, folder) as folder_fd:
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder_fd)
            try:
                status = os.fstat(fd)
                if stat.S_ISREG(status.st_mode) and status.st_size <= MOST_FILE_BYTES:
                    return os.read(fd, status.st_size)
            finally:
                os.close(fd)
        return None

    def _set(self, path: str, state: FileState | None) -> None:
        folder, _, name = path.rpartition("/")
        if state:
            self.tree[path] = state
            self._names[folder].add(name)
        else:
            del self.tree[path]
            self._names[folder].discard(name)
