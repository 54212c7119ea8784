"""A clone of each of the workspace's files, for a back end whose writes no warden sees.

Comparing the workspace with the clones finds what has changed, and the clones hold the old bytes.
That gives the same `Write`s as a ledger does, except that their author is unknown. A clone takes no
room on APFS, Btrfs or XFS until its file changes. On other disks it is a copy.
"""

import collections
import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from attrs import astuple, evolve, frozen

from addenda._util.files import opened_folder
from addenda._util.log import ignoring
from addenda.errors import ConfigError
from addenda.sandbox._writes._ledger import Sighting, Write

_FICLONE, _AT_FDCWD_OF_MACOS = 0x40049409, -2


@frozen
class _Entry:
    """A path as it was last seen, and the name of its clone, if it is a file that has one."""

    sighting: Sighting
    changed: int  # its ctime, which shows a write whose author has put the other time back
    clone: str = ""


class Clones:
    """Keeps the clones in `folder`, with a list of them that outlasts a crash of the host.

    Where files can only be copied, `room` bytes of them may be.
    """

    def __init__(self, root: str, folder: Path, room: int) -> None:
        self._root, self._folder, self._room = root, folder, room
        self._entries: dict[str, _Entry] = {}
        self._copied: dict[str, int] = {}  # the sizes of those that take room, by name
        self._lacking: set[str] = set()
        self._is_begun = False
        with ignoring(OSError, ValueError), (folder / "list").open("rb") as lines:
            for line in lines:
                for path, known in json.loads(line).items():
                    self._set(path, known and _Entry(Sighting(*known[0]), *known[1:]))
                self._is_begun = True

    def require_all(self) -> None:
        """Before the agent works: raise `ConfigError` unless every file has a clone."""
        if not self._is_begun or self._lacking:
            self.catch_up()
        if self._lacking:
            raise ConfigError(
                f"changes to {min(self._lacking)} could not be undone: its disk cannot clone it "
                f"into {self._folder}, and there is no room to copy it. Set ADDENDA_HOME to a "
                "folder on the workspace's APFS volume, raise ADDENDA_STORE_MB, or use "
                "--no-keep-workspace"
            )

    def complete(self, known: Sequence[Write], room: int) -> list[Write]:
        """All the writes since `catch_up`: those that are `known`, and whatever else has changed.

        The smallest old files are kept, up to `room` bytes.
        """
        if not self._is_begun:
            return list(known)
        by_path = collections.defaultdict(list)
        for write in sorted(known, key=lambda write: write.time):
            by_path[write.path].append(write)
        found = []
        for path, now in self._changes():
            old, own = self._entries.get(path), by_path.get(path)
            before, after = (entry.sighting if entry else None for entry in (old, now))
            if not own or (own[0].found, own[-1].left) != (before, after):
                by_path.pop(path, None)
                source = self._folder / (old.clone if old else ""), 0, before.size if before else 0
                found.append(Write(path, time.time_ns(), before, "kept", source, after, True))
        for write in sorted(found, key=lambda write: write.source[2]):
            holder, _, size = write.source
            is_kept = not size or (holder.is_file() and (room := room - size) >= 0)
            by_path[write.path] = [write if is_kept else evolve(write, keeping="not kept")]
        return [write for writes in by_path.values() for write in writes]

    def set_aside(self, writes: Sequence[Write]) -> Path | None:
        """Move the clones that the store did not take to a folder that stays, and return it."""
        aside = self._folder.with_name(f"old-{time.time_ns()}")
        for write in writes:
            if write.keeping == "not kept" and write.source[0].parent == self._folder:
                (aside / write.path).parent.mkdir(0o700, parents=True, exist_ok=True)
                write.source[0].rename(aside / write.path)
        return aside if aside.exists() else None

    def catch_up(self, paths: Sequence[str] | None = None) -> None:
        """Clone what has changed. With `paths`, which `complete` gave, leave all others alone."""
        if paths is not None and not self._is_begun:
            return
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        wanted, news = set(paths or ()), dict[str, _Entry | None]()
        for path, now in list(self._changes()) if paths is None or wanted else ():
            if paths is None or path in wanted:
                is_file = now and stat.S_ISREG(now.sighting.mode) and now.sighting.size
                news[path] = evolve(now, clone=self._clone(path)) if now and is_file else now
        outdated = [self._entries[path].clone for path in news if path in self._entries]
        if news or not self._is_begun:
            with (self._folder / "list").open("a") as file:
                print(json.dumps({p: e and astuple(e) for p, e in news.items()}), file=file)
        for path, entry in news.items():
            self._set(path, entry)
        for name in filter(None, outdated):
            (self._folder / name).unlink(missing_ok=True)
            self._room += self._copied.pop(name, 0)
        self._is_begun = True

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _set(self, path: str, entry: _Entry | None) -> None:
        if entry:
            self._entries[path] = entry
        else:
            self._entries.pop(path, None)
        if not entry or entry.clone:
            self._lacking.discard(path)

    def _changes(self) -> Iterator[tuple[str, _Entry | None]]:
        """Each path that is not as its entry says, as it is now. No link is followed."""
        gone = set(self._entries)
        for top, folders, files, fd in os.fwalk(self._root):
            above = f"{top}/".removeprefix(f"{self._root}/")
            for name in (*folders, *files):
                with contextlib.suppress(OSError):
                    now, path = _entry_at(fd, name), above + name
                    gone.discard(path)
                    old = self._entries.get(path)
                    is_same = old and (old.sighting, old.changed) == (now.sighting, now.changed)
                    if not is_same or path in self._lacking:
                        yield path, now
        yield from ((path, None) for path in gone)

    def _clone(self, path: str) -> str:
        """Clone a file, or copy it if there is room. Returns the new file's name, or nothing."""
        above, _, name = path.rpartition("/")
        target, flags = self._folder / os.urandom(12).hex(), os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            with (
                opened_folder(self._root, above) as folder,
                open(os.open(name, flags, dir_fd=folder), "rb") as source,
            ):
                if not _is_cloned(source.fileno(), target):
                    if (size := os.fstat(source.fileno()).st_size) > self._room:
                        raise OSError("no room")
                    with target.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
                    self._room, self._copied[target.name] = self._room - size, size
        except OSError as error:
            target.unlink(missing_ok=True)
            if not isinstance(error, FileNotFoundError):
                self._lacking.add(path)
            return ""
        return target.name


def _entry_at(folder: int, name: str) -> _Entry:
    status = os.lstat(name, dir_fd=folder)
    if stat.S_ISLNK(status.st_mode):
        return _Entry(Sighting(status.st_mode, target=os.readlink(name, dir_fd=folder)), 0)
    return _Entry(Sighting.of(status, ""), status.st_ctime_ns * stat.S_ISREG(status.st_mode))


def _is_cloned(source: int, target: Path) -> bool:
    if sys.platform == "darwin":
        return not ctypes.CDLL(None).fclonefileat(source, _AT_FDCWD_OF_MACOS, bytes(target), 0)
    with ignoring(OSError), target.open("wb") as clone:
        return not fcntl.ioctl(clone, _FICLONE, source)
    return False
