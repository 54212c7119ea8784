"""The files that a sandbox has open for writing: who else writes them, and how they grow.

The warden sees each of the sandbox's opens, and inotify tells it of every close, whoever made it.
A close too many, or a write while the sandbox has the file closed, is somebody else's.

inotify merges an event with the one before it if they are alike. So a file's folder is watched
too, only because its events then stand between two closes.
"""

import contextlib
import fcntl
import os
import signal
import struct
import time

from attrs import define

from addenda.sandbox._walls import _tree
from addenda.sandbox._walls._callers import closing, path_of
from addenda.sandbox._walls._linux import libc
from addenda.sandbox._writes._ledger import Sighting, Trace

_EVENT = struct.Struct("iIII")
_WRITTEN, _CLOSED, _OVERFLOW, _WATCH_ENDED = 0x2, 0x8, 0x4000, 0x8000
_BLOCK_BYTES = 512


@define(eq=False)
class _OpenFile:
    handle: int
    watch: int  # negative if the kernel had none to give
    folders_watch: int
    owner: int  # the deputy whose process opened it last, or 0
    blocks: int
    trace: Trace
    is_shared: bool  # someone else had it open for writing first
    opens: int = 0


class OpenFiles:
    """Follows each file from the sandbox's first open for writing to its last close."""

    def __init__(self) -> None:
        self.bytes_used = 0  # what the sandbox has added to the disk
        self.bytes_promised = 0  # to calls that reserve room, since every file was last measured
        self.events = -1  # a descriptor that is readable when `take_events` has work
        self._by_inode: dict[tuple[int, int], _OpenFile] = {}
        self._by_watch: dict[int, _OpenFile] = {}
        self._folders_watches: set[int] = set()
        self._maybe_closed: set[_OpenFile] = set()
        self._written: set[_OpenFile] = set()  # since they were last measured

    def add(self, fd: int, folder: int, blocks: int, owner: int, *, had_writers: bool) -> None:
        """Count an open, before the sandbox gets `fd`. The other facts are from before it."""
        status = os.fstat(fd)
        if not (file := self._by_inode.get(key := (status.st_dev, status.st_ino))):
            if self.events < 0:
                self.events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            handle, trace = os.open(path_of(fd), os.O_PATH), Trace(Sighting.of(status, ""), True)
            watch = libc.inotify_add_watch(self.events, path_of(fd).encode(), _WRITTEN | _CLOSED)
            outer = libc.inotify_add_watch(self.events, path_of(folder).encode(), _CLOSED)
            file = self._by_inode[key] = _OpenFile(
                handle, watch, outer, owner, blocks, trace, had_writers
            )
            self._folders_watches.add(outer)
            if watch >= 0:
                self._by_watch[watch] = file
        file.owner, file.opens = owner, file.opens + 1
        if file.watch < 0:
            self._lose_count(file)

    def trace_of(self, status: os.stat_result) -> Trace | None:
        """The trace of a file, if it was open when events were last taken."""
        file = self._by_inode.get((status.st_dev, status.st_ino))
        return file.trace if file else None

    def take_events(self, *, decide: bool = False) -> None:
        """Follow the closes so far. With `decide`, also those after which a writer remains."""
        self._read_events()
        if files := list(self._maybe_closed):
            self._maybe_closed = {file for file in files if not self._end_if_closed(file, decide)}
            self._read_events()

    def measure(self, *, every: bool) -> int | None:
        """Bring sizes and traces up to date. Returns the owner of the file that grew the most.

        Only `every` finds a write through a mapping, which brings no event.
        """
        files, self._written = self._by_inode.values() if every else self._written, set()
        if every:
            self.bytes_promised = 0
            needed = {file.folders_watch for file in files}
            for watch in self._folders_watches - needed:
                libc.inotify_rm_watch(self.events, watch)
            self._folders_watches = needed
        growth = {self._measure(file)[0]: file.owner for file in files if file.trace.is_open}
        return growth[most] if (most := max(growth, default=0)) > 0 else None

    def count(self, blocks: int) -> None:
        self.bytes_used = max(self.bytes_used + blocks * _BLOCK_BYTES, 0)

    def _read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.events >= 0:
                events, start = os.read(self.events, 1 << 16), 0
                while start < len(events):
                    watch, mask, _, name_bytes = _EVENT.unpack_from(events, start)
                    self._follow(watch, mask)
                    start += _EVENT.size + name_bytes

    def _follow(self, watch: int, mask: int) -> None:
        if mask & _OVERFLOW:
            for each in self._by_watch.values():
                self._lose_count(each)
        elif mask & _WATCH_ENDED:
            self._by_watch.pop(watch, None)
        elif file := self._by_watch.get(watch):
            self._written.add(file)
            if not file.opens:
                self._lose_count(file)
            elif mask & _CLOSED:
                file.opens -= 1
                if file.trace.is_open:
                    self._maybe_closed.add(file)

    def _lose_count(self, file: _OpenFile) -> None:
        file.opens, file.trace.is_in_doubt = 0, True
        if file.trace.is_open:
            self._maybe_closed.add(file)

    def _end_if_closed(self, file: _OpenFile, decide: bool) -> bool:
        """Stop following a file if the sandbox has closed it. Returns False to be asked again."""
        is_written = has_writers(file.handle)
        if file.opens and is_written is not False:
            return True
        if is_written and not decide:
            return False
        if is_written:
            time.sleep(0.002)  # the kernel tells of a close just before it counts it
            file.trace.is_in_doubt |= bool(has_writers(file.handle))
        if is_written is not False and file.trace.is_in_doubt and _is_held(file.handle):
            file.opens = 1
            return file.watch >= 0
        _, status = self._measure(file)
        self.count(0 if status.st_nlink else -file.blocks)
        file.trace.is_open = False
        del self._by_inode[status.st_dev, status.st_ino]
        libc.inotify_rm_watch(self.events, file.watch)
        os.close(file.handle)
        return True

    def _measure(self, file: _OpenFile) -> tuple[int, os.stat_result]:
        status = os.fstat(file.handle)
        self.count(growth := status.st_blocks - file.blocks)
        file.blocks, file.trace.sighting = status.st_blocks, Sighting.of(status, "")
        file.trace.is_in_doubt |= file.is_shared
        return growth, status


def has_writers(handle: int) -> bool | None:
    """Whether any process has the file open or mapped for writing. None if that cannot be told.

    The kernel grants a read lease only on a file that has no writer.
    """
    try:
        with closing(os.open(path_of(handle), os.O_RDONLY)) as fd:
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # for an open meanwhile; it is ignored
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except (OSError, AttributeError):  # only Linux has leases
        return None
    return False


def _is_held(handle: int) -> bool:
    return os.readlink(path_of(handle)) in _tree.files_beneath(os.getpid())
