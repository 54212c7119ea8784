"""Finding what has changed in a workspace, whoever changed it.

The host is not confined, and a job may be changing the folder meanwhile. So each part of a path is
opened in turn, and none may be a link. The kernel's hints of which paths have changed spare a large
workspace from being walked.
"""

import collections
import itertools
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from attrs import evolve

from addenda._util.files import opened_folder
from addenda._util.log import ignoring, note_ignored
from addenda.context._files import IGNORED, FileChange, FileState, Tree, is_bytecode
from addenda.errors import AddendaError
from addenda.workspace._confined._restoring import DRAFT_NAME
from addenda.workspace._confined._walking import IgnoreRules

Keep = Callable[[Iterable[tuple[str, FileState, bytes]]], Iterable[tuple[str, FileState]]]

MOST_PATHS = 150_000
_WORTH_HINTS = 100  # paths; fewer are quicker to walk
_SMALL_BYTES = 256 << 10
_TICK_NANOSECONDS = 50_000_000  # a file that is written twice within it may keep its times

MOST_FILE_BYTES = 32 << 20
TOO_LARGE = f"larger than {MOST_FILE_BYTES >> 20} MB"
ENV_FILE = re.compile(r"\.env(\..*)?|\.envrc|.*\.env")
# Names of files and folders in which keys tend to be.
_KEY_FILE = re.compile(
    rf"{ENV_FILE.pattern}|[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials|ssh|aws|gnupg)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*|.*\.(pem|key|p12|pfx|jks|keystore|tfvars)"
    r"|\.?(credentials|secrets?)(\.(json|toml|ya?ml|ini))?",
    re.IGNORECASE,
)
SECRET = "it may hold keys"
_ALWAYS_IGNORED = (".git", ".venv", "node_modules", "__pycache__")
_DEEPEST = 100
_MOST_LOOKED_AT = 200_000  # in one folder that is left out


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
        """Find the changes since the last scan.

        A `thorough` scan ignores the hints, which miss writes through a hard link or a mapping.
        """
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
        if self._unread:
            self._seen.update(self._keep(self._read()))
        changes = [FileChange(p, self.tree.get(p), self._seen[p]) for p in sorted(self._seen)]
        for change in changes:
            self._set(change.path, change.after)
        return [change for change in changes if change.before != change.after]

    def forget_contents(self, blobs: set[str]) -> None:
        """Have a thorough scan read again the files that were kept in these lost blobs."""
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
        """Read the changed files, the large ones last, so that only they can lack room."""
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


class ChangeHints:
    """Tells which paths have changed, by Linux's inotify.

    Where there is no inotify, or it has no room, every path may have changed.
    """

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
        """Start watching a folder. Do so before listing it, so that no change is missed."""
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


# What the record leaves out, and noticing that it was touched anyway


def why_left_out(path: str, status: os.stat_result, rules: IgnoreRules) -> str:
    """Why a new path is left out of the record, going by its name. Empty if it is to be kept."""
    name, is_folder = os.path.basename(path), stat.S_ISDIR(status.st_mode)
    if _KEY_FILE.fullmatch(name):
        return SECRET
    if name in _ALWAYS_IGNORED or (is_folder and path.count("/") >= _DEEPEST):
        return IGNORED
    return IGNORED if rules.ignore(path, is_folder=is_folder) else ""


def touched_folders(root: str, tree: Tree, since: float) -> dict[str, str]:
    """The folders that are left out, and in which something has changed since that time."""
    touched = {}
    for path, state in tree.items():
        if state.kind == "folder" and state.left_out and not is_bytecode(path):
            is_git = os.path.basename(path) == ".git"
            parts = ("HEAD", "refs", "index") if is_git else ("",)
            times = (t for part in parts for t in _change_times(os.path.join(root, path, part)))
            if any(time > since for time in itertools.islice(times, _MOST_LOOKED_AT)):
                touched[path] = (
                    "commits and the index stay as they are" if is_git else state.left_out
                )
    return touched


def _change_times(top: str) -> Iterator[float]:
    with ignoring(OSError):
        yield os.lstat(top).st_ctime
        for parent, folders, files in os.walk(top):
            folders[:] = [name for name in folders if name != "__pycache__"]
            yield from (os.lstat(os.path.join(parent, n)).st_ctime for n in (*folders, *files))
