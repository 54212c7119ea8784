"""What the worker's two kinds of fork have in common: the standby, and the saver.

A fork shares the worker's open files, with their offsets and locks, and keeps its pipes and sockets
from ending. So each first takes files of its own, and lets go of the rest.
"""

import contextlib
import fcntl
import os
import stat
import warnings
from collections.abc import Iterable, Iterator

from attrs import frozen

from addenda.sandbox._launch import CHANNEL_FD, REVIVAL_FD, STANDBY_NAME, WORKER_NAME
from addenda.sandbox._walls._linux import PR_SET_NAME, prctl

_MOST_TRIED = 1024  # descriptors, where they cannot be listed
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC
_name_of_next_fork: list[str] = []


def watch_forks() -> None:
    """Only the worker may hold its channel open, so that the host sees it die."""

    def after_fork() -> None:
        disconnect(CHANNEL_FD)
        if _name_of_next_fork != [STANDBY_NAME]:
            disconnect(REVIVAL_FD)

    prctl(PR_SET_NAME, WORKER_NAME.encode())
    os.register_at_fork(after_in_child=after_fork)


def fork_as(name: str) -> int | None:
    """Fork a child that has `name` from birth, by which the warden knows it. None if that fails."""
    pid = None
    prctl(PR_SET_NAME, name.encode())
    _name_of_next_fork.append(name)
    with contextlib.suppress(OSError), warnings.catch_warnings(action="ignore"):  # about threads
        pid = os.fork()
    _name_of_next_fork.clear()
    if pid != 0:
        prctl(PR_SET_NAME, WORKER_NAME.encode())
    return pid


def reap(pid: int | None) -> None:
    with contextlib.suppress(OSError):  # a cell may have done it
        if pid:
            os.waitpid(pid, 0)


def disconnect(fd: int) -> None:
    """Its number stays taken, since some object may still close it."""
    with contextlib.suppress(OSError):
        _replace(fd, os.open(os.devnull, os.O_RDONLY))  # so that writing fails, and does not vanish


@frozen
class _Descriptor:
    fd: int
    status: os.stat_result
    flags: int
    offset: int

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_connection(self) -> bool:
        return stat.S_ISFIFO(self.status.st_mode) or stat.S_ISSOCK(self.status.st_mode)


class OpenFiles:
    """What cells have open. Make it just before a fork; its methods are for the child."""

    def __init__(self, except_for: Iterable[int] = ()) -> None:
        self._held = []
        for fd in {fd for fd in _descriptors() if fd > REVIVAL_FD} - set(except_for):
            with contextlib.suppress(OSError):
                status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
                offset = os.lseek(fd, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else 0
                self._held.append(_Descriptor(fd, status, flags, offset))

    def __bool__(self) -> bool:
        return bool(self._held)

    def make_private(self, *, for_reading: bool) -> None:
        """Share nothing with the worker. Without `for_reading`, files are only held on to."""
        for held in self._still_open():
            if held.is_connection:
                disconnect(held.fd)
            elif held.is_file:
                flags = os.O_RDONLY if for_reading else getattr(os, "O_PATH", os.O_RDONLY)
                if not _reopen(held, flags) and for_reading:
                    disconnect(held.fd)

    def take_over(self) -> bool:
        """Open the files as they were. If any has been written since, cut off all that can be.

        Their buffers and transactions are from before those writes, and would damage them. All go,
        since a database is several files. Returns whether that happened.
        """
        files = [held for held in self._still_open() if held.is_file]
        writable = [file for file in files if file.flags & os.O_ACCMODE]
        now = [(os.fstat(file.fd), file.status) for file in writable]
        stale = any((a.st_size, a.st_ctime_ns) != (b.st_size, b.st_ctime_ns) for a, b in now)
        for file in files:
            if stale and file in writable:
                disconnect(file.fd)
            elif not _reopen(file, file.flags & _KEPT_FLAGS):
                with contextlib.suppress(OSError):  # with no /proc, it is still the worker's
                    os.lseek(file.fd, file.offset, os.SEEK_SET)
        return stale

    def _still_open(self) -> Iterator[_Descriptor]:
        """A library may close its own at a fork, as matplotlib does its fonts."""
        for held in self._held:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(held.fd), held.status):
                    yield held


def _descriptors() -> Iterable[int]:
    try:
        return map(int, os.listdir("/proc/self/fd"))
    except OSError:
        return range(_MOST_TRIED)


def _reopen(file: _Descriptor, flags: int) -> bool:
    try:
        _replace(file.fd, os.open(f"/proc/self/fd/{file.fd}", flags))
    except OSError:
        return False
    with contextlib.suppress(OSError):  # one that is only held has no offset
        os.lseek(file.fd, file.offset, os.SEEK_SET)
    return True


def _replace(fd: int, new: int) -> None:
    if new != fd:
        os.dup2(new, fd, inheritable=False)
        os.close(new)
