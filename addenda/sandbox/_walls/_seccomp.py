"""seccomp: the walls that Landlock lacks, as a filter on system calls.

A call is allowed, refused, or put to the warden's broker, which can tell inside from outside.
"""

import ctypes
import errno
import functools
import os
import socket
import struct
from typing import Literal

from attrs import evolve, frozen

from addenda.sandbox._protocol import Capabilities
from addenda.sandbox._walls import _landlock
from addenda.sandbox._walls._linux import AUDIT_ARCH, NEWEST_KNOWN_SYSCALL, SYSCALLS, syscall

Program = list[bytes]

_METADATA_CALLS = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
)
_OPEN_CALLS = {"open": 1, "openat": 2}  # with the index of their flags
_NAME_CALLS = (
    *("creat", "truncate", "mkdir", "mkdirat", "mknod", "mknodat", "symlink", "symlinkat"),
    *("link", "linkat", "unlink", "unlinkat", "rmdir", "rename", "renameat", "renameat2"),
)
WRITE_CALLS = frozenset((*_OPEN_CALLS, *_NAME_CALLS, *_METADATA_CALLS, "fallocate"))
MAKING_CALLS = ("socket", "inotify_init", "inotify_init1")
FORK_CALLS = ("clone", "fork", "vfork")
EXEC_CALLS = ("execve", "execveat")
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
    *("fanotify_init", "open_by_handle_at", "quotactl", "acct"),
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
# For a sandbox's own terminals: their settings, sizes and owners, and making a pair. Never TIOCSTI.
_TERMINAL_IOCTLS = (
    *(0x5402, 0x5403, 0x5404, 0x5409, 0x540A, 0x540B, 0x540E, 0x5410, 0x5411, 0x5414, 0x5422),
    *(0x5429, 0x5441, 0x402C542B, 0x402C542C, 0x402C542D, 0x40045431, 0x80045430),
)
# Reading the names, flags and addresses of the network's interfaces, as Java does.
_INTERFACE_IOCTLS = (0x8910, 0x8912, 0x8913, 0x8915, 0x8919, 0x891B, 0x8921, 0x8927, 0x8933)
_FICLONE = 0x40049409  # `Path.copy` tries it, and goes on only if it is said to be unsupported
_AF_NETLINK, _NETLINK_ROUTE, _MSG_FASTOPEN = 16, 0, 0x20000000
_CLONE_THREAD, _CLONE_NAMESPACES = 0x10000, 0x7E020000
_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE, _F_NOTIFY = 8, 15, 1024, 1026
_PR_SET_DUMPABLE = 4
_HIGH_HALF = 20  # where the upper 32 bits of the first argument are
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
# By level. SO_REUSEPORT would share a port with the host's servers, so it does nothing. The others
# name a route, which could lead off the machine.
_SOCKET_OPTIONS = {1: ((15,), _fail(0)), 0: ((4,), _DENY), 41: ((5, 6, 57), _DENY)}


@frozen
class Filter:
    """The facts from which a filter is built."""

    abi: int  # Landlock's, whose gaps it fills
    network: bool
    capabilities: Capabilities
    on_exec: Literal["allow", "ask", "refuse"]
    brokers_forks: bool
    brokered: bool = True

    @property
    def has_own_network(self) -> bool:
        return self.capabilities.namespaces and not self.network

    @property
    def broker_makes_sockets(self) -> bool:
        return self.brokered and not self.capabilities.copies_descriptors


def install(wanted: Filter, *, must_exec: bool) -> int | None:
    """Filter this process for good. Returns the broker's descriptor, if the kernel gives one.

    Without a broker nobody can be asked about a program. A process that `must_exec` to start then
    has to call `forbid_exec` afterwards.
    """
    tries = (_NEW_LISTENER | _WAIT_KILLABLE_RECV, _NEW_LISTENER)
    for flags in tries if wanted.capabilities.sees_memory else ():
        try:
            return _attach(program(wanted), flags)
        except OSError:
            continue  # an older kernel, or an outer sandbox that has the one broker allowed
    on_exec: Literal["allow", "refuse"] = "allow" if must_exec else "refuse"
    _attach(program(evolve(wanted, brokered=False, on_exec=on_exec)), 0)
    return None


def forbid_exec() -> None:
    """Add a filter that refuses every exec to the one that is in force."""
    _attach(_assemble(dict.fromkeys(EXEC_CALLS, _DENY)), 0)


@functools.cache
def program(wanted: Filter) -> bytes:
    ask = _ASK if wanted.brokered else _DENY
    fork = _ASK if wanted.brokered and wanted.brokers_forks else _ALLOW
    ioctls: tuple[int, ...] = _HARMLESS_IOCTLS + _TERMINAL_IOCTLS
    ioctls += _INTERFACE_IOCTLS if wanted.has_own_network or wanted.network else ()
    rules = {
        **_file_rules(wanted),  # first, since a filter is read from the top at each `open`
        **dict.fromkeys(_REFUSED, _DENY),
        **dict.fromkeys(_XATTR_CALLS, _fail(errno.ENOTSUP)),
        **dict.fromkeys(_METADATA_CALLS, ask),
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
        "ioctl": _argument(1)
        + _if_any(ioctls, _ALLOW)
        + _if_any((_FICLONE,), _fail(errno.ENOTSUP))
        + _fail(errno.ENOTTY),
        "fcntl": _argument(1)
        + _if_any((_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE, _F_NOTIFY), _DENY)
        + _ALLOW,
        "inotify_add_watch": ask,
        **dict.fromkeys(MAKING_CALLS, _ASK if wanted.broker_makes_sockets else _ALLOW),
        **dict.fromkeys(EXEC_CALLS, {"allow": _ALLOW, "ask": ask, "refuse": _DENY}[wanted.on_exec]),
        **_network_rules(wanted),
    }
    # With ids of its own and no broker, a signal can at least reach nothing outside the sandbox.
    if wanted.abi < _landlock.ABI_SCOPES and (
        wanted.brokered or not wanted.capabilities.namespaces
    ):
        rules |= dict.fromkeys(_SIGNAL_CALLS, ask) | {"pidfd_send_signal": _fail(errno.ENOSYS)}
    return _assemble(rules)


def _only_on_itself(which: int) -> Program:
    return _argument(0) + _unless_equal(which, _DENY) + _argument(1) + _if_equal(0, _ALLOW) + _DENY


def _network_rules(wanted: Filter) -> dict[str, Program]:
    """The rules for the calls on sockets.

    Unix datagram sockets are refused, since one can send to a socket outside with no `connect`.
    """
    any_internet = wanted.network or wanted.has_own_network
    make = _ASK if wanted.broker_makes_sockets else _ALLOW

    def unix(then: Program) -> Program:
        connected = (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
        return _argument(1, 0xF) + _if_any(connected, then) + _DENY

    tcp = _argument(1, 0xF) + _unless_equal(socket.SOCK_STREAM, _DENY)
    tcp += _argument(2) + _if_any((0, socket.IPPROTO_TCP), make) + _DENY
    families = _argument(0)
    if wanted.brokered:
        families += _if_equal(socket.AF_UNIX, unix(make))
    if any_internet or wanted.brokered:
        families += _if_any((socket.AF_INET, socket.AF_INET6), make if any_internet else tcp)
    if any_internet:  # to list the interfaces; changing one needs a capability
        families += _if_equal(_AF_NETLINK, _argument(2) + _if_equal(_NETLINK_ROUTE, _ALLOW) + _DENY)
    rules = {
        "socket": families + _DENY,
        "socketpair": _argument(0) + _unless_equal(socket.AF_UNIX, _DENY) + unix(_ALLOW),
        "connect": _ASK if wanted.brokered else _ALLOW if any_internet else _DENY,
    }
    if wanted.broker_makes_sockets or not any_internet:
        rules |= dict.fromkeys(("bind", "listen"), _ASK if wanted.brokered else _DENY)
    if not any_internet:  # its TCP sockets are on the host's network
        for call, flags_at in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
            rules[call] = _argument(flags_at, _MSG_FASTOPEN) + _if_equal(0, _ALLOW) + _DENY
        rules["setsockopt"] = _argument(1)
        for level, (options, answer) in _SOCKET_OPTIONS.items():
            rules["setsockopt"] += _if_equal(
                level, _argument(2) + _if_any(options, answer) + _ALLOW
            )
        rules["setsockopt"] += _ALLOW
    return rules


def _file_rules(wanted: Filter) -> dict[str, Program]:
    """The rules that send each change of a file to the broker, and let reading pass.

    Early Landlock lets any file be emptied that can be named, or opened without writing. There
    such calls are refused, since the broker leaves some calls to the kernel.
    """
    is_early = wanted.abi < _landlock.ABI_TRUNCATE
    ask = _ASK if wanted.brokered else _ALLOW
    rules = {}
    for call, flags in _OPEN_CALLS.items():
        emptying = _if_any((os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE), _DENY)
        rules[call] = _argument(flags, os.O_ACCMODE | os.O_TRUNC) + emptying if is_early else []
        if not wanted.capabilities.namespaces:  # how `shm_open` opens memory to read it
            rules[call] += _argument(flags) + _if_equal(os.O_NOFOLLOW | os.O_CLOEXEC, ask)
        rules[call] += _argument(flags, os.O_ACCMODE | os.O_TRUNC | os.O_CREAT)
        rules[call] += _if_equal(0, _ALLOW) + ask
    rules |= dict.fromkeys(_NAME_CALLS, ask) | ({"truncate": _DENY} if is_early else {})
    rules["openat2"] = _fail(errno.ENOSYS)  # its flags are out of a filter's reach
    rules["fallocate"] = _load(_HIGH_HALF + 8 * 3) + _unless_equal(0, ask)  # from 16 MB on
    rules["fallocate"] += _argument(3, 0xFF000000) + _unless_equal(0, ask) + _ALLOW
    if wanted.brokered:  # it cannot read the calls of a process that hides, as ssh-agent does
        rules["prctl"] = _argument(0) + _if_equal(_PR_SET_DUMPABLE, _fail(0)) + _ALLOW
    return rules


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
