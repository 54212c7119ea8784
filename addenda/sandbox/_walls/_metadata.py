"""The broker's calls on files that Landlock does not cover: changing their metadata, and watching.

The broker opens the file itself, checks where it really is, and acts through that descriptor.
So there is no moment in which the caller could swap the path.
"""

import errno
import os
import stat
import struct

from addenda.sandbox._walls._callers import (
    AT_FDCWD,
    Caller,
    check_beneath,
    closing,
    path_of,
    signed,
)
from addenda.sandbox._walls._linux import checked, libc, syscall

_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
_IN_DONT_FOLLOW = 0x2000000


def change_metadata(caller: Caller, writable: tuple[str, ...]) -> None:
    """Its mode, owner or times."""
    name = caller.call
    folder, address, values, flags = _decode(name, list(caller.arguments))
    path = caller.text(address)
    times = _times(caller, values[0]) if "utime" in name else None
    if address and not path and not flags & _AT_EMPTY_PATH:
        raise OSError(errno.ENOENT, "empty path")
    with closing(caller.open(path, folder, follow=not flags & _AT_SYMLINK_NOFOLLOW)) as target:
        caller.check_still_waiting()
        check_beneath(target, writable)
        handle, mode = path_of(target), os.fstat(target).st_mode
        if "utime" in name:
            checked(libc.utimensat(AT_FDCWD, handle.encode(), times, 0))
        elif "chown" in name:
            os.chown(handle, signed(values[0]), signed(values[1]))
        elif stat.S_ISLNK(mode):
            raise OSError(errno.ENOTSUP, "links have no mode")
        else:
            os.chmod(handle, values[0] & (0o7777 if stat.S_ISDIR(mode) else 0o1777))


def watch(caller: Caller, readable: tuple[str, ...]) -> int:
    """`inotify_add_watch`, as a development server uses it."""
    watcher, address, events = caller.arguments[:3]
    follow = not events & _IN_DONT_FOLLOW
    with (
        closing(caller.open(caller.text(address), follow=follow)) as target,
        closing(caller.descriptor(watcher)) as copy,
    ):
        check_beneath(target, readable)
        path = path_of(target).encode()
        return syscall("inotify_add_watch", copy, path, events & ~_IN_DONT_FOLLOW & 0xFFFFFFFF)


def _decode(name: str, arguments: list[int]) -> tuple[int, int, list[int], int]:
    """Any of the calls as (folder descriptor, address of the path, new values, flags)."""
    first, second = arguments[:2]
    if name in ("fchmod", "fchown"):
        return signed(first), 0, arguments[1:], 0
    if name in ("chmod", "chown", "lchown", "utime", "utimes"):
        if not first:
            raise OSError(errno.EFAULT, "no path")
        return AT_FDCWD, first, arguments[1:], _AT_SYMLINK_NOFOLLOW if name == "lchown" else 0
    flags_at = {"fchmodat2": 3, "utimensat": 3, "fchownat": 4}.get(name)
    return signed(first), second, arguments[2:], arguments[flags_at] if flags_at else 0


def _times(caller: Caller, address: int) -> bytes | None:
    """The caller's two times as `utimensat` takes them. None means now."""
    if not address:
        return None
    if caller.call == "utime":
        accessed, modified = struct.unpack("2q", caller.memory(address, 16))
        return struct.pack("4q", accessed, 0, modified, 0)
    a, a_part, m, m_part = struct.unpack("4q", caller.memory(address, 32))
    to_nanoseconds = 1 if caller.call == "utimensat" else 1000
    return struct.pack("4q", a, a_part * to_nanoseconds, m, m_part * to_nanoseconds)
