"""Ledgers: files that say what a sandbox found at each path, and what it left there.

What was found is written just before the path changes, with the old bytes, so it outlasts a crash
of the host. What was left is written when the host asks, which ends that ledger. The host then
moves it into the session's store.

A ledger has a line of JSON for each entry, and a small file's bytes follow their line. A large
file's bytes are in a file beside the ledger. Its writer holds a lock on it until it has ended.
"""

import contextlib
import fcntl
import filecmp
import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import IO, Literal

from attrs import Factory, astuple, define, evolve, frozen

from addenda._util.git import recorded_name
from addenda._util.metadata import Metadata
from addenda.sandbox._protocol import Recording

_SUFFIX = ".ledger"
_SMALL_BYTES = 1 << 20

# What became of a file's old bytes. Those that are "the same" were not touched, as by `chmod`.
Keeping = Literal["kept", "not kept", "the same"]


@frozen
class Sighting:
    """What `lstat` showed at a path. Of a folder or a link, only its mode and its target."""

    mode: int
    size: int = 0
    modified: int = 0
    inode: int = 0
    target: str = ""

    @classmethod
    def of(cls, status: os.stat_result, path: str) -> "Sighting":
        if stat.S_ISREG(status.st_mode):
            return cls(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino)
        return cls(status.st_mode, target=os.readlink(path) if stat.S_ISLNK(status.st_mode) else "")


@define(eq=False)
class Trace:
    """What the sandbox left at a path. While it has the file open, that is not yet final."""

    sighting: Sighting | None
    is_open: bool = False
    is_in_doubt: bool = False  # someone else may have written to the file meanwhile

    @classmethod
    def at(cls, path: str) -> "Trace":
        status = status_at(path)
        return cls(status and Sighting.of(status, path))


def status_at(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


@define
class _Entry:
    """A path that this ledger has found, and whose trace it has yet to write."""

    found: Sighting | None
    keeping: Keeping
    copy: Path | None  # of a large file
    trace: Trace
    owners: set[int] = Factory(set)  # the wardens whose processes have changed it


class CannotKeep(Exception):
    """A file's old bytes cannot be kept. The message says why."""


class Ledger:
    """Writes one ledger after another. Paths are real paths, and those outside are passed over.

    In a user namespace all other users and groups look alike, so `ask_host` reads their metadata.
    """

    def __init__(
        self, recording: Recording, ask_host: Callable[[str], Metadata | None] | None = None
    ) -> None:
        self._ask_host = ask_host
        self._root, self._folder = recording.root, Path(recording.folder)
        self._room, self._git = recording.room, recording.git
        self._entries: dict[str, _Entry] = {}
        self._file: tuple[int, Path] | None = None
        self._copies = 0

    def before(
        self,
        path: str,
        status: os.stat_result | None,
        *,
        keeps_bytes: bool = False,
        may_lose: bool = False,
    ) -> None:
        """Note that a path is about to change. Raises `CannotKeep` unless its bytes `may_lose`.

        Nothing is written if the path is still as the sandbox left it.
        """
        if not f"{path}/".startswith((f"{self._root}/", f"{self._git or self._root}/")):
            return
        found = Sighting.of(status, path) if status else None
        if entry := self._entries.get(path):
            if _is_as_left(found, entry.trace) and (keeps_bytes or entry.keeping != "the same"):
                return
            with contextlib.suppress(OSError):  # its author will count as unknown
                self._append(self._trace_line(path, entry))
            entry.trace.is_in_doubt = False
            del self._entries[path]
        is_file = found is not None and stat.S_ISREG(found.mode)
        try:
            self._start(path, found, "the same" if is_file and keeps_bytes else "kept")
        except (CannotKeep, OSError) as error:
            if not is_file:
                raise
            if not may_lose:
                raise CannotKeep(getattr(error, "strerror", None) or str(error)) from None
            with contextlib.suppress(OSError):
                self._start(path, found, "not kept")

    def after(self, path: str, trace: Trace, owner: int = 0) -> None:
        """Note what a change has left at a path. `owner` is the deputy of its process, if any."""
        if entry := self._entries.get(path):
            entry.trace = trace
            entry.owners.add(owner)

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def end(self, room: int, jobs: Set[int] = frozenset(), *, is_last: bool = False) -> None:
        """End this ledger. The next starts with the files that are still open, and has `room`.

        `jobs` are the deputies whose processes are still running.
        If the disk is full, this one goes on until it is next asked to end.
        """
        if not self._file:
            self._room = room
            return
        entries = self._entries
        still_open = {p: e for p, e in entries.items() if e.trace.is_open and not is_last}
        try:
            self._append(b"".join(self._trace_line(p, e, jobs) for p, e in entries.items()))
        except OSError:
            return
        (ended, _), self._file, self._entries, self._room = self._file, None, {}, room
        for path, entry in still_open.items():
            with contextlib.suppress(OSError):
                self._carry_over(path, entry)
        os.close(ended)

    def _carry_over(self, path: str, entry: _Entry) -> None:
        found, trace = entry.trace.sighting, entry.trace
        if not found or os.lstat(path).st_ino != found.inode:
            return
        # A write through a mapping need not change a file's times.
        is_idle = found == entry.found and entry.copy and filecmp.cmp(entry.copy, path, False)
        try:
            self._start(path, found, "kept", entry.copy if is_idle else None)
        except (CannotKeep, OSError):
            self._start(path, found, "not kept")
        trace.is_in_doubt = False
        self._entries[path].trace = trace
        self._entries[path].owners = entry.owners

    def _start(
        self, path: str, found: Sighting | None, keeping: Keeping, earlier: Path | None = None
    ) -> None:
        data, copy = b"", None
        if found and found.size and keeping == "kept":
            if found.size > self._room:
                raise CannotKeep(f"a turn can keep only {self._room >> 20:,} MB more of old files")
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                if found.size <= _SMALL_BYTES:
                    data = file.read(found.size)
                else:
                    copy = self._copy(file, earlier)
            self._room -= found.size
        fields = found and astuple(found, recurse=False), keeping, copy.name if copy else len(data)
        extras = self._metadata(path) if found else (None, False)
        self._append(_line("found", self._relative(path), time.time_ns(), *fields, *extras) + data)
        self._entries[path] = _Entry(found, keeping, copy, Trace(found))

    def _metadata(self, path: str) -> tuple[tuple[object, ...] | None, bool]:
        """A path's metadata, and whether a new file in its place might lack any of that."""
        seen = Metadata.at(path)
        true = (
            seen if seen.is_default or not self._ask_host else self._ask_host(self._relative(path))
        )
        is_needed = not (seen.is_default and Metadata.at(os.path.dirname(path)).is_default)
        return astuple(true, recurse=False) if true else None, is_needed

    def _copy(self, file: IO[bytes], earlier: Path | None) -> Path:
        self._copies += 1
        copy = self._open()[1].with_suffix(f".{self._copies}")
        try:
            if earlier:
                os.link(earlier, copy)
            else:
                with open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as target:
                    shutil.copyfileobj(file, target, _SMALL_BYTES)
        except OSError:
            copy.unlink(missing_ok=True)
            raise
        return copy

    def _trace_line(self, path: str, entry: _Entry, jobs: Set[int] = frozenset()) -> bytes:
        trace, is_by_a_job = entry.trace, not jobs.isdisjoint(entry.owners)
        left = trace.sighting and astuple(trace.sighting, recurse=False)
        return _line("left", self._relative(path), left, trace.is_in_doubt, is_by_a_job)

    def _relative(self, path: str) -> str:
        if self._git and not f"{path}/".startswith(f"{self._root}/"):
            return recorded_name(self._git) + path.removeprefix(self._git)
        return path[len(self._root) + 1 :] or "."

    def _append(self, data: bytes) -> None:
        """Append all of `data`, or nothing."""
        fd, written = self._open()[0], 0
        try:
            while written < len(data):
                written += os.write(fd, data[written:])
        except OSError:
            os.ftruncate(fd, os.fstat(fd).st_size - written)
            raise

    def _open(self) -> tuple[int, Path]:
        if not self._file:
            self._folder.mkdir(0o700, exist_ok=True)
            path = self._folder / f"{os.urandom(8).hex()}{_SUFFIX}"
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            fcntl.flock(fd, fcntl.LOCK_EX)
            self._file = fd, path
        return self._file


def _is_as_left(found: Sighting | None, trace: Trace) -> bool:
    if trace.is_open and found and trace.sighting:
        return found.inode == trace.sighting.inode and not trace.is_in_doubt
    return found == trace.sighting and not trace.is_in_doubt


def _line(*fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


# Reading, in the host


@frozen
class Write:
    """What a sandbox did to one path, without anyone else's change in between."""

    path: str  # from the workspace's root
    time: int
    found: Sighting | None
    keeping: Keeping
    source: tuple[Path, int, int]  # the file that holds the old bytes, their offset and their size
    left: Sighting | None = None
    has_ended: bool = False  # if not, its warden was killed, and `left` is unknown
    is_in_doubt: bool = True
    is_by_a_job: bool = False  # one that was still running when the ledger ended
    metadata: Metadata | None = None  # of what was found, if it is known
    needs_metadata: bool = False  # a new file in its place might lack it


def ended_ledgers(folder: Path, *, wait: bool = False) -> list[Path]:
    """The ledgers in `folder` that nobody is writing. With `wait`, all, once they have ended."""
    ended = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(BlockingIOError), path.open("rb") as file:
            if wait or file.read(1):  # else its writer has yet to lock it
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                ended.append(path)
    return ended


def read_ledger(ledger: Path) -> Iterator[Write]:
    """The writes in a ledger. A power cut may have torn off its end."""
    unended: dict[str, Write] = {}
    with ledger.open("rb") as file, contextlib.suppress(ValueError, KeyError, TypeError):
        while line := file.readline():
            match json.loads(line):
                case ["found", path, when, found, keeping, held, metadata, is_needed]:
                    sighting = found and Sighting(*found)
                    if isinstance(held, str):
                        source = ledger.with_name(held), 0, sighting.size
                    else:
                        source = ledger, file.seek(held, os.SEEK_CUR) - held, held
                    if not source[0].exists() or source[0].stat().st_size < source[1] + source[2]:
                        keeping = "not kept"
                    if path in unended:
                        yield unended[path]
                    known = metadata and Metadata(*metadata)
                    unended[path] = Write(
                        path,
                        when,
                        sighting,
                        keeping,
                        source,
                        metadata=known,
                        needs_metadata=is_needed,
                    )
                case ["left", path, left, is_in_doubt, is_by_a_job]:
                    yield evolve(
                        unended.pop(path),
                        left=left and Sighting(*left),
                        has_ended=True,
                        is_in_doubt=is_in_doubt,
                        is_by_a_job=is_by_a_job,
                    )
    yield from unended.values()


def remove_ledger(ledger: Path) -> None:
    ledger.unlink()
    for copy in ledger.parent.glob(f"{ledger.stem}.*"):
        copy.unlink()
