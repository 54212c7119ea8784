"""Finding what has changed in a workspace by looking at it, whoever changed it.

The host is not confined, and a job may be changing the folder meanwhile. So each part of a path is
opened in turn, and none may be a link. The kernel's hints of which paths have changed spare a large
workspace from being walked.
"""

import collections
import functools
import itertools
import os
import re
import stat
import threading
import time
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from addenda._util.files import opened_folder
from addenda._util.log import ignoring, note_ignored
from addenda.context._files import (
    IGNORED,
    NOT_READ,
    SECRET,
    FileChange,
    FileState,
    Tree,
    is_bytecode,
    is_same,
)
from addenda.errors import AddendaError
from addenda.sandbox._secrets._finding import is_named_as_secret
from addenda.sandbox._writes._guards import Guards
from addenda.workspace._confined._restoring import DRAFT_NAME
from addenda.workspace._confined._walking import IgnoreRules
from addenda.workspace._trees import MOST_SHOWN_BYTES, Packer, Source, Unkept, live_source, state_of

MOST_PATHS = 150_000
TOO_LARGE = f"larger than {MOST_SHOWN_BYTES >> 20} MB"
# These are always left out.
TOOLS_FOLDERS = frozenset({".git", ".venv", ".addenda-venv", "node_modules", "__pycache__"})

_SHARED_MOUNT = re.compile(
    r"\d+ \d+ (\d+):(\d+) .* - "
    r"(?:9p|drvfs|nfs|cifs|smb|fuse|virtiofs|vboxsf|fakeowner|ceph|lustre|afs|gpfs|beegfs|gfs2|ocfs2)"
)
_SMALL_BYTES = 256 << 10
_TICK_NANOSECONDS = 50_000_000  # a file that is written twice within it may keep its times
_MOST_KEPT_FOR_READS = 2000  # files, in one step
_DEEPEST = 100
_MOST_LOOKED_AT = 200_000  # in one folder that is left out


class ScanGivenUp(AddendaError):
    """The workspace has too many paths, or the session is closing."""


class Scanner:
    """Holds the workspace as it was last seen.

    With `copies_all` it keeps every file's bytes, and else only those of the files that cells have
    read or written. It keeps `room` bytes: in each scan if it copies all, and else altogether.

    Whether a path is ignored is settled when it first appears. Otherwise deleting `.gitignore`
    would make a build look newly written.
    """

    def __init__(
        self, root: str, tree: Tree, packer: Packer, room: int, *, copies_all: bool
    ) -> None:
        self.tree: Tree = {}
        self.stop = threading.Event()
        self._root, self._packer, self._room, self._copies_all = root, packer, room, copies_all
        self._names: dict[str, set[str]] = collections.defaultdict(set)  # in each folder
        self._hints: ChangeHints | None = None
        self._privacy = Privacy(root, {})
        self._seen: dict[str, FileState | None] = {}  # by the scan that is under way
        self._unread: Tree = {}
        for path, state in tree.items():
            self._set(path, state)

    def scan(self, *, thorough: bool = False) -> list[FileChange]:
        """Find the changes since the last scan.

        A `thorough` scan ignores the hints, which miss writes through a hard link or a mapping.
        """
        paths = self._hints.take() if self._hints else None
        self._seen, self._unread, self._privacy = {}, {}, Privacy(self._root, {})
        if paths is None or thorough:
            self._hints = self._hints or ChangeHints(self._root, sees_reads=not self._copies_all)
            with ignoring(OSError), opened_folder(self._root, "") as fd:
                self._list(fd, "")
        else:
            for path in sorted(paths):
                self._visit_hinted(path)
        self._seen |= self._keep(self._unread)
        changes = []
        for path in sorted(self._seen):
            old, new = self.tree.get(path), self._seen[path]
            if not is_same(old, new):
                changes.append(FileChange(path, old, new))
            elif old and new and new.left_out and not old.left_out:
                new = evolve(old, stamp=new.stamp)
            self._set(path, new)
        return changes

    def follow(self, change: FileChange) -> FileChange | None:
        """Take in a change that is known already. Returns someone else's that came before it."""
        folder = self.tree.get(above := os.path.dirname(change.path))
        if change.path not in self.tree and above and (not folder or folder.left_out):
            return None
        if change.path == ".":
            return None
        seen = self.tree.get(change.path)
        if change.after or seen:
            self._set(change.path, change.after and evolve(change.after, stamp=""))
        return (
            None if is_same(seen, change.before) else FileChange(change.path, seen, change.before)
        )

    def keep_read(self, *, by_cells: bool) -> Tree:
        """Keep the files that were opened up to the last scan, if `by_cells`. Returns those."""
        opened = self._hints.take_opened() if self._hints else None
        if not by_cells or self._copies_all or self._room <= 0:
            return {}
        paths = self.tree if opened is None else sorted(opened & self.tree.keys())
        unread = ((p, self.tree[p]) for p in paths if self.tree[p].left_out == NOT_READ)
        kept = self._keep(dict(itertools.islice(unread, _MOST_KEPT_FOR_READS)))
        self.tree |= kept
        return kept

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
        if not old and self._packer.holds_secret(os.fsencode(name)):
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
        if old and old.left_out != SECRET:
            left_out = old.left_out if old.left_out == IGNORED else ""
        else:
            left_out = self._privacy.why(path, is_folder=stat.S_ISDIR(status.st_mode))
        if stat.S_ISDIR(status.st_mode):
            return self._visit_folder(folder_fd, path, status.st_mode & 0o777, left_out)
        self._gone_within(path)
        is_fresh = time.time_ns() - status.st_ctime_ns < _TICK_NANOSECONDS
        with ignoring(OSError):
            target = os.readlink(name, dir_fd=folder_fd) if stat.S_ISLNK(status.st_mode) else ""
            if target and self._packer.holds_secret(os.fsencode(target)):
                return None
            state = state_of(status.st_mode, status.st_size, status.st_mtime_ns, target, NOT_READ)
            self._visit_file(path, evolve(state, stamp="" if is_fresh else stamp), left_out)
        return None

    def _visit_file(self, path: str, state: FileState, left_out: str) -> None:
        old = self.tree.get(path)
        if left_out:
            self._seen[path] = state.without_bytes(left_out)
        elif state.left_out != NOT_READ:
            self._seen[path] = state
        elif state.size > MOST_SHOWN_BYTES:
            self._seen[path] = state.without_bytes(TOO_LARGE)
        elif self._copies_all or (old and not old.left_out and not is_same(old, state)):
            self._unread[path] = state
        else:
            self._seen[path] = state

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

    def _keep(self, unread: Tree) -> Tree:
        """Keep these files, the large ones last, so that only they can lack room."""
        room, wanted, states = self._room, {}, {}
        for path in sorted(unread, key=lambda p: (max(unread[p].size, _SMALL_BYTES), p)):
            if (state := unread[path]).size > room:
                states[path] = state.without_bytes("there was no more room for copies")
            else:
                room -= state.size
                wanted[path] = Unkept(path, state, self._source(path, state))
        self._room = self._room if self._copies_all else room
        return states | self._packer.keep(wanted, keeps_secrets=self._copies_all)

    def _source(self, path: str, state: FileState) -> Source:
        def read() -> Iterator[bytes]:
            if self.stop.is_set():
                raise ScanGivenUp("the session is closing")
            return live_source(self._root, path, state)()

        return read

    def _set(self, path: str, state: FileState | None) -> None:
        folder, _, name = path.rpartition("/")
        if state:
            self.tree[path] = state
            self._names[folder].add(name)
        else:
            del self.tree[path]
            self._names[folder].discard(name)


class ChangeHints:
    """Tells which paths have changed, and with `sees_reads` which were opened, by Linux's inotify.

    That may be every path: where there is no inotify, where it has no room, and on a disk that
    another machine can change, of which it would hear nothing.
    """

    def __init__(self, root: str, *, sees_reads: bool) -> None:
        self._root, self._sees_reads = root, sees_reads
        self._opened: set[str] | None = set()
        self._folders: dict[int, str] = {}  # by the number of their watch
        self._kernel: Any = None
        self._inode, self._shared_disks = self._root_inode(), _shared_disks()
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
        wanted |= flags.OPEN if self._sees_reads else 0
        try:
            path = os.path.join(self._root, folder)
            if self._shared_disks and os.lstat(path).st_dev in self._shared_disks:
                raise OSError("it can be changed from elsewhere")
            self._folders[self._kernel.add_watch(path, wanted)] = folder
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass  # its parent's watch tells when that is mended
        except OSError as error:
            note_ignored(error)
            self.close()

    def take(self) -> set[str] | None:
        """The paths that were touched since the last call. None if it may be any."""
        paths, opened = set[str](), set[str]()
        watched, self._inode = self._inode, self._root_inode()
        is_whole = bool(self._kernel) and watched == self._inode  # else the root was replaced
        for event in self._kernel.read(timeout=0) if self._kernel else ():
            if event.mask & self._flags.Q_OVERFLOW:
                is_whole = False
            elif event.mask & self._flags.IGNORED:
                is_whole &= self._folders.pop(event.wd, None) != ""
            elif event.name and event.wd in self._folders:
                kind = opened if event.mask & self._flags.OPEN else paths
                kind.add(os.path.join(self._folders[event.wd], event.name))
        self._opened = self._opened | opened if is_whole and self._opened is not None else None
        return paths if is_whole else None

    def take_opened(self) -> set[str] | None:
        """The paths that `take` has seen opened since the last call. None if it may be any."""
        opened, self._opened = self._opened, set()
        return opened

    def close(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:  # the kernel takes tens of milliseconds to drop its watches
            with ignoring(RuntimeError):  # the program is ending
                threading.Thread(target=kernel.close, name="addenda-hints", daemon=True).start()

    def _root_inode(self) -> tuple[int, int] | None:
        with ignoring(OSError):
            return (status := os.stat(self._root)).st_dev, status.st_ino
        return None


def _shared_disks() -> set[int]:
    """The devices of the file systems that are served by another machine or program."""
    with ignoring(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        found = filter(None, map(_SHARED_MOUNT.match, mounts))
        return {os.makedev(int(each[1]), int(each[2])) for each in found}
    return set()


# What the record leaves out, and noticing that it was touched anyway


class Privacy:
    """Says which paths are private, by their names and by git's rules as they are now.

    A path that `tree` knows stays as it is there.
    """

    def __init__(self, root: str, tree: Tree) -> None:
        self._root, self._tree, self._guards = root, tree, Guards([root])
        self._folders: dict[str, str] = {"": "", "..": IGNORED}

    def why(self, path: str, *, is_folder: bool) -> str:
        """`IGNORED` or `SECRET`, or else nothing."""
        above, _, name = path.rpartition("/")
        if why := self._why_folder(above):
            return why
        if is_named_as_secret(name):
            return SECRET
        if known := self._tree.get(path):
            return IGNORED if known.left_out == IGNORED else ""
        if name in TOOLS_FOLDERS or (is_folder and path.count("/") >= _DEEPEST):
            return IGNORED
        return IGNORED if self._rules.ignore(path, is_folder=is_folder) else ""

    def is_guarded(self, path: str) -> bool:
        return self._guards.objection(f"{self._root}/{path}") is not None

    def starts_at(self, path: str) -> bool:
        """Whether a private path lies in a folder that is not."""
        return not self._why_folder(path.rpartition("/")[0])

    def _why_folder(self, folder: str) -> str:
        if folder not in self._folders:
            above = "/".join(folder.split("/")[: _DEEPEST + 1])  # all beneath that is ignored
            self._folders[folder] = self.why(above, is_folder=True)
        return self._folders[folder]

    @functools.cached_property
    def _rules(self) -> IgnoreRules:
        return IgnoreRules(self._root)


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
