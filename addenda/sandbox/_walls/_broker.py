"""Answers the system calls that the filter cannot judge alone.

Landlock lets a process change the mode, owner and times of any file that it can name. So the
broker opens the file itself, checks where it really is, and makes the change through that
descriptor: there is no moment in which the caller could swap the path.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import struct
from collections.abc import Callable, Iterator

from addenda.sandbox._walls._linux import SYSCALLS, checked, libc
from addenda.sandbox._walls._seccomp import FORK_CALLS, METADATA_CALLS
from addenda.sandbox._walls._tree import is_descendant

_RECEIVE, _RESPOND, _STILL_WAITING = 0xC0502100, 0xC0182101, 0x40082102
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_CONTINUE = 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_NAMES = {number: name for name, number in SYSCALLS.items()}
_OWN_PROC = re.compile(rb"^/proc/(self|thread-self)/|^/dev/(?=fd/)")


class Broker:
    def __init__(self, listener: int, writable: tuple[str, ...], may_fork: Callable[[], bool]):
        self.listener = listener
        self._writable = writable
        self._may_fork = may_fork

    def answer(self) -> None:
        request = bytearray(_REQUEST.size)
        with contextlib.suppress(OSError):  # the caller died or was interrupted
            fcntl.ioctl(self.listener, _RECEIVE, request)
            ticket, pid, _, number, _, _, *arguments = _REQUEST.unpack(request)
            try:
                error, flags = 0, self._judge(ticket, pid, _NAMES[number], arguments)
            except OSError as refusal:
                error, flags = -(refusal.errno or errno.EPERM), 0
            except (ValueError, OverflowError, struct.error):
                error, flags = -errno.EINVAL, 0
            fcntl.ioctl(self.listener, _RESPOND, _RESPONSE.pack(ticket, 0, error, flags))

    def _judge(self, ticket: int, pid: int, name: str, arguments: list[int]) -> int:
        if name in METADATA_CALLS:
            self._change_metadata(ticket, pid, name, arguments)
            return 0
        # The rest are judged by registers alone, which the caller cannot change while it waits.
        if name in FORK_CALLS:
            if not self._may_fork():
                raise OSError(errno.EAGAIN, "too many processes")
        elif (target := _signed(arguments[0])) and not is_descendant(abs(target)):
            gone = not os.path.exists(f"/proc/{abs(target)}")
            raise OSError(errno.ESRCH if gone else errno.EPERM, "outside the sandbox")
        return _CONTINUE

    def _change_metadata(self, ticket: int, pid: int, name: str, arguments: list[int]) -> None:
        folder, address, values, flags = _decode(name, arguments)
        with _closing(os.open(f"/proc/{pid}/mem", os.O_RDONLY)) as memory:
            path = os.pread(memory, 4096, address).partition(b"\0")[0] if address else b""
            times = _times(name, memory, values[0]) if "utime" in name else None
        if address and not path and not flags & _AT_EMPTY_PATH:
            raise OSError(errno.ENOENT, "empty path")
        with _closing(_open_as(pid, folder, path, flags)) as target:
            fcntl.ioctl(self.listener, _STILL_WAITING, struct.pack("Q", ticket))  # pid not reused
            handle, mode = f"/proc/self/fd/{target}", os.fstat(target).st_mode
            real = os.readlink(handle)
            if not any(f"{real}/".startswith(root.rstrip("/") + "/") for root in self._writable):
                raise OSError(errno.EPERM, "outside the sandbox")
            if "utime" in name:
                checked(libc.utimensat(_AT_FDCWD, handle.encode(), times, 0))
            elif "chown" in name:
                os.chown(handle, _signed(values[0]), _signed(values[1]))
            elif stat.S_ISLNK(mode):
                raise OSError(errno.ENOTSUP, "links have no mode")
            else:
                os.chmod(handle, values[0] & (0o7777 if stat.S_ISDIR(mode) else 0o1777))


def _decode(name: str, arguments: list[int]) -> tuple[int, int, list[int], int]:
    """Any of the calls as (folder descriptor, address of the path, new values, flags)."""
    first, second = arguments[:2]
    if name in ("fchmod", "fchown"):
        return _signed(first), 0, arguments[1:], 0
    if name in ("chmod", "chown", "lchown", "utime", "utimes"):
        if not first:
            raise OSError(errno.EFAULT, "no path")
        return _AT_FDCWD, first, arguments[1:], _AT_SYMLINK_NOFOLLOW if name == "lchown" else 0
    flags_at = {"fchmodat2": 3, "utimensat": 3, "fchownat": 4}.get(name)
    return _signed(first), second, arguments[2:], arguments[flags_at] if flags_at else 0


def _open_as(pid: int, folder: int, path: bytes, flags: int) -> int:
    """Open what `path` means to process `pid`."""
    path = _OWN_PROC.sub(b"/proc/%d/" % pid, path)
    mode = os.O_PATH | (os.O_NOFOLLOW if flags & _AT_SYMLINK_NOFOLLOW else 0)
    if path.startswith(b"/"):
        return os.open(path, mode)
    start = os.open(f"/proc/{pid}/" + ("cwd" if folder == _AT_FDCWD else f"fd/{folder}"), os.O_PATH)
    if not path:
        return start
    with _closing(start):
        return os.open(path, mode, dir_fd=start)


def _times(name: str, memory: int, address: int) -> bytes | None:
    """The caller's two times as `utimensat` takes them. None means now."""
    if not address:
        return None
    if name == "utime":
        accessed, modified = struct.unpack("2q", os.pread(memory, 16, address))
        return struct.pack("4q", accessed, 0, modified, 0)
    a, a_part, m, m_part = struct.unpack("4q", os.pread(memory, 32, address))
    to_nanoseconds = 1 if name == "utimensat" else 1000
    return struct.pack("4q", a, a_part * to_nanoseconds, m, m_part * to_nanoseconds)


def _signed(register: int) -> int:
    return ((register & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000


@contextlib.contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
