"""Landlock: which files a process, and all that it starts, may open."""

import contextlib
import functools
import os
import stat
import struct

from addenda.sandbox._protocol import Capabilities, Walls
from addenda.sandbox._walls._linux import SUPPORTED, syscall

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_SOCKET, _MAKE_BLOCK = 1 << 6, 1 << 9, 1 << 11
_REFER, _TRUNCATE, _IOCTL_DEV = 1 << 13, 1 << 14, 1 << 15
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_WRITE = ~(_MAKE_CHAR | _MAKE_BLOCK)
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2  # the scopes, which keep each within the walls

# The first version of Landlock's interface that has each of these features.
ABI_REFER, ABI_TRUNCATE, ABI_IOCTL, ABI_SCOPES = 2, 3, 5, 6


@functools.cache
def abi() -> int:
    """The newest Landlock version that really works here, or 0.

    Each is tried with a real ruleset, since RHEL 9.7 reports 6 and refuses a part of it.
    """
    with contextlib.suppress(OSError):
        reported = syscall("landlock_create_ruleset", None, 0, 1) if SUPPORTED else 0
        for version in range(reported, 0, -1):
            with contextlib.suppress(OSError):
                os.close(_new_ruleset(version, _SIGNALS | _ABSTRACT_SOCKETS))
                return version
    return 0


def restrict(walls: Walls, capabilities: Capabilities, *, has_broker: bool) -> None:
    """Confine this process. Where the broker makes the changes, it may itself only read."""
    # Within its own network, a cell and a job may share abstract sockets.
    own_network = capabilities.namespaces and not walls.network
    scopes = _SIGNALS if own_network else _SIGNALS | _ABSTRACT_SOCKETS
    ruleset = _new_ruleset(walls.landlock_abi, scopes)
    proc = "/proc" if capabilities.namespaces else f"/proc/{os.getpid()}"
    for path in (*walls.read, proc, "/dev/zero", "/dev/random", "/dev/urandom"):
        _allow(ruleset, path, _READ)
    for path in walls.listed:
        _allow(ruleset, path, _READ_DIR)
    # In a new session, /dev/tty is no terminal of ours.
    devices = ["/dev/null", "/dev/full", "/dev/tty"]
    devices += ["/dev/pts", "/dev/ptmx"] if capabilities.namespaces else []
    only_read = walls.brokered if has_broker else walls.only_with_broker
    for path in (*walls.write, *devices):
        rights = _READ | _MAKE_SOCKET if path in only_read else _WRITE
        _allow(ruleset, path, rights & _handled(walls.landlock_abi))
    syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)


def _handled(version: int) -> int:
    rights = _REFER - 1
    for since, right in ((ABI_REFER, _REFER), (ABI_TRUNCATE, _TRUNCATE), (ABI_IOCTL, _IOCTL_DEV)):
        rights |= right if version >= since else 0
    return rights


def _new_ruleset(version: int, scopes: int) -> int:
    attributes = struct.pack("QQQ", _handled(version), 0, scopes if version >= ABI_SCOPES else 0)
    return syscall("landlock_create_ruleset", attributes, len(attributes), 0)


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
