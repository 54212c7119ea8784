"""seccomp: the walls that Landlock lacks, as a filter on system calls.

A call is allowed, refused, or put to the warden's broker, which can tell inside from outside.
"""

import ctypes
import errno
import functools
import os
import socket
import struct

from addenda.sandbox._launch import Walls
from addenda.sandbox._walls import _landlock
from addenda.sandbox._walls._linux import AUDIT_ARCH, NEWEST_KNOWN_SYSCALL, SYSCALLS, syscall

Program = list[bytes]

METADATA_CALLS = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
)
FORK_CALLS = ("clone", "fork", "vfork")
_SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
# These act on the process in their first argument, where 0 is the caller.
_PROCESS_CALLS = (
    *("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"),
    *("migrate_pages", "move_pages"),
)
_REFUSED = (
    # other processes, and what they share
    *("ptrace", "process_vm_readv", "process_vm_writev", "process_madvise", "process_mrelease"),
    *("kcmp", "pidfd_getfd", "add_key", "request_key", "keyctl", "mq_open", "mq_unlink"),
    *("shmget", "shmat", "shmctl", "semget", "semop", "semctl", "semtimedop"),
    *("msgget", "msgsnd", "msgrcv", "msgctl"),
    # ways to files that Landlock does not see
    *("inotify_add_watch", "fanotify_init", "open_by_handle_at", "quotactl", "acct"),
    *("mount", "umount2", "pivot_root", "chroot", "unshare", "setns"),
    *("open_tree", "move_mount", "fsopen", "fspick", "mount_setattr"),
    # the kernel's larger attack surfaces; io_uring would also bypass this filter
    *("io_uring_setup", "bpf", "perf_event_open", "userfaultfd", "syslog"),
)
_XATTR_CALLS = (
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
    *("getxattr", "lgetxattr", "listxattr", "llistxattr"),
)
# TCGETS, TCGETS2, TIOCGPGRP, TIOCGWINSZ, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX. File systems have
# many more, which change a file's flags through a descriptor that is only open for reading.
_HARMLESS_IOCTLS = (0x5401, 0x802C542A, 0x540F, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)
_CLONE_THREAD, _CLONE_NAMESPACES = 0x10000, 0x7E020000
_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE, _F_NOTIFY = 8, 15, 1024, 1026
_NEW_LISTENER, _WAIT_KILLABLE_RECV = 8, 32


def _op(code: int, constant: int, if_true: int = 0, if_false: int = 0) -> Program:
    return [struct.pack("HBBI", code, if_true, if_false, constant)]


def _load(offset: int) -> Program:
    return _op(0x20, offset)


def _argument(index: int, mask: int = 0xFFFFFFFF) -> Program:
    return _load(16 + 8 * index) + _op(0x54, mask)


def _if_equal(value: int, then: Program) -> Program:
    return _op(0x15, value, 0, len(then)) + then


def _unless_equal(value: int, then: Program) -> Program:
    return _op(0x15, value, len(then), 0) + then


def _if_any(values: tuple[int, ...], then: Program) -> Program:
    return [instruction for value in values for instruction in _if_equal(value, then)]


def _fail(code: int) -> Program:
    return _op(0x06, 0x50000 | code)


_ALLOW, _ASK, _DENY = _op(0x06, 0x7FFF0000), _op(0x06, 0x7FC00000), _fail(errno.EPERM)


def install(walls: Walls, *, may_exec: bool, count_forks: bool) -> int | None:
    """Filter this process for good. Returns the broker's descriptor, if the kernel gives one."""
    choices = walls.landlock_abi, walls.network, may_exec, count_forks
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE_RECV, _NEW_LISTENER):
        try:
            return _attach(program(*choices, brokered=True), flags)
        except OSError:
            continue  # an older kernel, or an outer sandbox that has the one broker allowed
    _attach(program(*choices, brokered=False), 0)
    return None


def forbid_exec() -> None:
    """For a worker that had to be started by exec. It adds to the filter that is in force."""
    _attach(_assemble(dict.fromkeys(("execve", "execveat"), _DENY)), 0)


@functools.cache
def program(abi: int, network: bool, may_exec: bool, count_forks: bool, *, brokered: bool) -> bytes:
    ask = _ASK if brokered else _DENY
    fork = _ASK if brokered and count_forks else _ALLOW
    rules = {
        **dict.fromkeys(_REFUSED, _DENY),
        **dict.fromkeys(_XATTR_CALLS, _fail(errno.ENOTSUP)),
        **dict.fromkeys(METADATA_CALLS, ask),
        **dict.fromkeys(_PROCESS_CALLS, _argument(0) + _if_equal(0, _ALLOW) + ask),
        **dict.fromkeys(FORK_CALLS, fork),
        # Its flags are out of a filter's reach; libc falls back to clone.
        "clone3": _fail(errno.ENOSYS),
        "clone": _argument(0, _CLONE_NAMESPACES)
        + _unless_equal(0, _DENY)
        + _argument(0, _CLONE_THREAD)
        + _unless_equal(0, _ALLOW)
        + fork,
        # It would hold memory that belongs to no process.
        "memfd_create": _fail(errno.ENOSYS),
        "setpriority": _only_on_itself(which=0),
        "ioprio_set": _only_on_itself(which=1),
        "ioctl": _argument(1) + _if_any(_HARMLESS_IOCTLS, _ALLOW) + _fail(errno.ENOTTY),
        "fcntl": _argument(1)
        + _if_any((_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE, _F_NOTIFY), _DENY)
        + _ALLOW,
        **_network_rules(network),
    }
    if not may_exec:
        rules |= dict.fromkeys(("execve", "execveat"), _DENY)
    if abi < _landlock.ABI_SCOPES:
        rules |= dict.fromkeys(_SIGNAL_CALLS, ask) | {"pidfd_send_signal": _fail(errno.ENOSYS)}
    if abi < _landlock.ABI_TRUNCATE:
        rules |= _truncation_rules()
    return _assemble(rules)


def _only_on_itself(which: int) -> Program:
    return _argument(0) + _unless_equal(which, _DENY) + _argument(1) + _if_equal(0, _ALLOW) + _DENY


def _network_rules(network: bool) -> dict[str, Program]:
    # asyncio needs a pair, but a datagram pair could send to any Unix socket outside.
    pair = _argument(0) + _unless_equal(socket.AF_UNIX, _DENY)
    pair += _argument(1, 0xF) + _if_equal(socket.SOCK_STREAM, _ALLOW) + _DENY
    if not network:
        return {"socketpair": pair, **dict.fromkeys(("socket", "connect", "bind"), _DENY)}
    internet = _argument(0) + _if_any((socket.AF_INET, socket.AF_INET6), _ALLOW) + _DENY
    return {"socketpair": pair, "socket": internet}


def _truncation_rules() -> dict[str, Program]:
    """Early Landlock lets any file be emptied that can be named, or opened without writing."""

    def opening(flags_at: int) -> Program:
        flags = _argument(flags_at, os.O_ACCMODE | os.O_TRUNC)
        return flags + _if_any((os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE), _DENY) + _ALLOW

    return {
        "truncate": _DENY,
        "open": opening(1),
        "openat": opening(2),
        "openat2": _fail(errno.ENOSYS),
    }


def _assemble(rules: dict[str, Program]) -> bytes:
    unknown = _fail(errno.ENOSYS)
    code = _load(4) + _unless_equal(AUDIT_ARCH, unknown)
    # Calls newer than these rules, and the x32 aliases, look unimplemented.
    code += _load(0) + _op(0x25, NEWEST_KNOWN_SYSCALL, 0, 1) + unknown
    for name, rule in rules.items():
        if name in SYSCALLS:
            code += _if_equal(SYSCALLS[name], rule)
    return b"".join(code + _ALLOW)


def _attach(code: bytes, flags: int) -> int:
    buffer = ctypes.create_string_buffer(code)
    return syscall("seccomp", 1, flags, struct.pack("HP", len(code) // 8, ctypes.addressof(buffer)))
