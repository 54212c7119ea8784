"""Landlock: which files a process, and all that it starts, may open."""

import os
import stat
import struct

from addenda.sandbox._launch import Walls
from addenda.sandbox._walls._linux import SUPPORTED, syscall

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_BLOCK, _REFER, _TRUNCATE, _IOCTL_DEV = 1 << 6, 1 << 11, 1 << 13, 1 << 14, 1 << 15
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_WRITE = ~(_MAKE_CHAR | _MAKE_BLOCK)
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 3

# The first version of the kernel's interface that has each.
ABI_REFER, ABI_TRUNCATE, ABI_IOCTL, ABI_SCOPES = 2, 3, 5, 6


def abi() -> int:
    """This kernel's Landlock version, or 0 without it."""
    try:
        return syscall("landlock_create_ruleset", None, 0, 1) if SUPPORTED else 0
    except OSError:
        return 0


def restrict(walls: Walls) -> None:
    version = walls.landlock_abi
    handled = _REFER - 1
    for since, right in ((ABI_REFER, _REFER), (ABI_TRUNCATE, _TRUNCATE), (ABI_IOCTL, _IOCTL_DEV)):
        handled |= right if version >= since else 0
    scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if version >= ABI_SCOPES else 0
    attributes = struct.pack("QQQ", handled, 0, scopes)
    ruleset = syscall("landlock_create_ruleset", attributes, len(attributes), 0)
    for path in (*walls.read, "/dev/zero", "/dev/random", "/dev/urandom"):
        _allow(ruleset, path, _READ)
    for path in (*walls.write, "/dev/null"):
        _allow(ruleset, path, _WRITE & handled)
    syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        # The host resolved the path. A link here is newer than that, so a cell may have made it.
        fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return
    try:
        if os.readlink(f"/proc/self/fd/{fd}") == path:
            rights &= -1 if stat.S_ISDIR(os.fstat(fd).st_mode) else _FOR_FILES
            syscall("landlock_add_rule", ruleset, 1, struct.pack("=Qi", rights, fd), 0)
    finally:
        os.close(fd)
