"""The broker's own copies of the sandbox's sockets and watchers, and its way to open terminals.

To act on a caller's socket, the broker needs a copy of it, and Docker refuses the call that takes
one. There the broker makes each socket in the caller's place, and keeps a copy from the start.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import struct
import threading

from attrs import define

from addenda.sandbox._walls import _tree
from addenda.sandbox._walls._callers import Caller, closing, path_of, signed
from addenda.sandbox._walls._linux import syscall

TERMINAL = re.compile(rb"/dev/(?:(?:pts/)?ptmx|pts/([0-9]+))")


def can_be_copied() -> bool:
    """Whether the kernel lets a broker copy its callers' descriptors."""
    try:
        with closing(syscall("pidfd_open", os.getpid(), 0)) as process:
            os.close(syscall("pidfd_getfd", process, process, 0))
    except OSError:
        return False
    return True


@define
class _Copy:
    fd: int
    seen_at: str  # a link in /proc, where the sandbox last had it


class Copies:
    """Descriptors that the warden keeps open while the sandbox has them. Any thread may use it."""

    def __init__(self, *, can_copy: bool) -> None:
        self.can_copy = can_copy
        self._kept: dict[str, _Copy] = {}  # by `_tree.name_of`
        self._lock = threading.Lock()
        self._marks = itertools.count(1)

    def make(self, caller: Caller) -> int:
        """Make the caller's socket or watcher, and keep a copy. Returns its number there."""
        made = syscall(caller.call, *caller.arguments[:3])
        flags = os.O_CLOEXEC * (not os.get_inheritable(made))
        with closing(made), self._lock:
            if caller.call != "socket":  # watchers all look alike, but /proc shows their locks
                lock = struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, next(self._marks), 1, 0)
                fcntl.fcntl(made, fcntl.F_OFD_SETLK, lock)
            number = caller.give(os.dup(made), flags)
            self._kept[_tree.name_of(path_of(made))] = _Copy(os.dup(made), caller.link_to(number))
        return number

    def take(self, caller: Caller, register: int) -> int:
        """A copy of the caller's descriptor, to be closed after use.

        A socket that the broker made and has let go of is in use already, which raises `EISCONN`.
        """
        if self.can_copy:
            with closing(syscall("pidfd_open", caller.process(), 0)) as process:
                caller.check_still_waiting()
                return syscall("pidfd_getfd", process, signed(register), 0)
        try:
            name = _tree.name_of(caller.link_to(signed(register)))
        except FileNotFoundError:
            raise OSError(errno.EBADF, "it is not open") from None
        with self._lock:
            if copy := self._kept.get(name):
                return os.dup(copy.fd)
        raise OSError(errno.EISCONN if name.startswith("socket:") else errno.ENOTSOCK, "not kept")

    def keep(self, fd: int, seen_at: str) -> None:
        with self._lock:
            if (name := _tree.name_of(path_of(fd))) not in self._kept:
                self._kept[name] = _Copy(os.dup(fd), seen_at)

    def let_go(self, fd: int) -> None:
        with self._lock:
            if copy := self._kept.pop(_tree.name_of(path_of(fd)), None):
                os.close(copy.fd)

    def sockets(self, stack: contextlib.ExitStack) -> list[int]:
        """The sockets that are kept, each held open until `stack` closes."""
        self.sweep()
        with self._lock:
            kept = (copy.fd for name, copy in self._kept.items() if name.startswith("socket:"))
            return [stack.enter_context(closing(os.dup(fd))) for fd in kept]

    def sweep(self) -> None:
        """Close the copies of what the sandbox has closed."""
        with self._lock:
            moved = {name for name, copy in self._kept.items() if _name_at(copy.seen_at) != name}
            for _ in range(2):  # one look misses a descriptor that passes to a new process
                found = _tree.files_beneath(os.getpid()) if moved else {}
                for name in moved & found.keys():
                    self._kept[name].seen_at = found[name]
                moved -= found.keys()
            for name in moved:
                os.close(self._kept.pop(name).fd)


def open_terminal(path: bytes, flags: int) -> int:
    """Open a new terminal, or the far end of one that the sandbox holds, and of no other."""
    found = TERMINAL.fullmatch(path)
    assert found
    fd = os.open(path, flags & os.O_ACCMODE | os.O_NOCTTY | os.O_NONBLOCK)
    # It is checked while it is open, since its number cannot then go to another terminal.
    if found[1] and f"terminal {int(found[1])}" not in _tree.files_beneath(os.getpid()):
        os.close(fd)
        raise PermissionError(errno.EACCES, "it is not the sandbox's")
    os.set_blocking(fd, not flags & os.O_NONBLOCK)
    return fd


def _name_at(link: str) -> str | None:
    with contextlib.suppress(OSError):
        return _tree.name_of(link)
    return None
