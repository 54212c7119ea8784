"""Namespaces: a sandbox's own process ids, /proc, loopback, /dev/shm and terminals.

Landlock and the filter keep cells in without them. These give cells private versions of what they
would otherwise have to be refused. Many containers allow none, and then the sandbox goes without.
"""

import contextlib
import fcntl
import os
import socket
import struct

from addenda.sandbox._walls._linux import checked, libc, syscall

_MOUNTS, _IPC, _USERS, _PIDS, _NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_INERT, _NO_EXEC, _NO_SUID = 2 | 4 | 8, 8, 2  # _INERT: no setuid, devices or programs
_BIND, _ONLY_FOLLOW_THE_HOST = 0x1000, 0x4000 | 0x80000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
# The rest of /proc tells of the kernel or of other users, and is covered.
_SHOWN_IN_PROC = frozenset(
    {"self", "thread-self", "mounts", "net", "sys", "cgroups", "cpuinfo", "diskstats"}
    | {"filesystems", "loadavg", "meminfo", "stat", "swaps", "uptime", "version", "vmstat"}
)


def enter(*, own_network: bool) -> int:
    """Go on as the first process of new namespaces. The caller's process ends.

    Returns a descriptor of a /proc that shows the whole sandbox. In the one at /proc, a confined
    process sees only those within its own walls. When this process ends, the kernel ends them all.
    """
    user, group = os.geteuid(), os.getegid()
    # Root goes without a user namespace, in which it could not use other users' files.
    wanted = _MOUNTS | _IPC | _PIDS | (_NETWORK if own_network else 0) | (_USERS if user else 0)
    checked(libc.unshare(wanted))
    if user:
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{user} {user} 1")
        _write("/proc/self/gid_map", f"{group} {group} 1")
    if os.fork():
        os._exit(0)
    _mount("none", "/", flags=_ONLY_FOLLOW_THE_HOST)
    _mount("proc", "/proc", _INERT)
    whole = os.open("/proc", os.O_RDONLY | os.O_DIRECTORY)
    _mount("proc", "/proc", _INERT, "hidepid=ptraceable")
    _mount("devpts", "/dev/pts", _NO_SUID | _NO_EXEC, "newinstance,ptmxmode=0666,max=64")
    _cover_proc()
    if own_network:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        with contextlib.suppress(OSError):
            _write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    return whole


def are_allowed() -> bool:
    """Whether this system allows the namespaces.

    That is found by trying, since a security module may refuse any step of entering them.
    """
    succeeded, tell = os.pipe()
    if not os.fork():
        try:
            enter(own_network=True)
            os.write(tell, b"y")
        finally:
            os._exit(0)
    os.close(tell)
    with open(succeeded, "rb", 0) as answer:
        return bool(answer.read(1))


def mount_shared_memory(megabytes: int) -> bool:
    try:
        _mount("tmpfs", "/dev/shm", _INERT & ~_NO_EXEC, f"size={megabytes}m,nr_inodes=10000")
    except OSError:
        return False
    return True


def _cover_proc() -> None:
    for entry in os.scandir("/proc"):
        if not (entry.name in _SHOWN_IN_PROC or entry.name.isdigit() or entry.is_symlink()):
            cover = "/dev/pts" if entry.is_dir() else os.devnull  # each is the sandbox's anyway
            _mount(cover, entry.path, _BIND)


def _mount(source: str, target: str, flags: int, options: str = "") -> None:
    """Mount `source` on `target`. For a new file system, `source` also names its type."""
    syscall("mount", source.encode(), target.encode(), source.encode(), flags, options.encode())


def _write(path: str, text: str) -> None:
    with open(path, "wb", 0) as file:
        file.write(text.encode())
