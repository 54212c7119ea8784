"""The broker, which answers the system calls that the seccomp filter cannot judge alone.

`Broker`, at the end of this file, receives each call and hands it to the code for its kind.

Landlock does not cover changing a file's metadata, or watching a file. For those calls the broker
opens the file itself, checks where it really is, and acts through that descriptor. So there is no
moment in which the caller could swap the path.

When a cell starts a program, the broker asks the host, as `shell` would. This is about consent, not
confinement: the program has the cell's walls either way. So it does no harm that another thread
could change the command after it was read.
"""

import contextlib
import errno
import fcntl
import os
import re
import shlex
import socket
import stat
import struct
import threading
from collections.abc import Callable, Container

from attrs import frozen

from addenda.context._data._parcels import Parcel
from addenda.sandbox._protocol import PROGRAM_CALL, Walls, ask_host
from addenda.sandbox._walls import _sockets, _tree
from addenda.sandbox._walls._callers import (
    AT_FDCWD,
    Caller,
    check_beneath,
    closing,
    path_of,
    signed,
)
from addenda.sandbox._walls._linux import SYSCALLS, checked, libc, syscall
from addenda.sandbox._walls._seccomp import EXEC_CALLS, FORK_CALLS, METADATA_CALLS

_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
_IN_DONT_FOLLOW = 0x2000000

_MOST_ARGUMENTS, _LONGEST_ARGUMENT = 4096, 1 << 17
# How multiprocessing and loky start their own processes.
_POOL = re.compile(
    r"-c (?:import sys; )?from (?:multiprocessing|[\w.]*loky\.backend)"
    r"\.(?:spawn|forkserver|resource_tracker) import |-m [\w.]*loky\.backend\.popen_loky_posix "
)

_RECEIVE, _RESPOND = 0xC0502100, 0xC0182101
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_CONTINUE = 1
_NAMES = {number: name for name, number in SYSCALLS.items()}
_MAY_WAIT = ("connect", *EXEC_CALLS)
_MOST_WAITING = 256


# Changing and watching files


def change_metadata(caller: Caller, writable: tuple[str, ...]) -> None:
    """Change a file's mode, owner or times for the caller, if it lies beneath `writable`."""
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
    """Make the caller's `inotify_add_watch` call, if the file lies beneath `readable`.

    Development servers use this call.
    """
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
    """Decode any metadata call as (folder descriptor, address of the path, new values, flags)."""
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


# Starting programs


class Approvals:
    """Decides which programs one worker may start, and remembers the host's answers.

    What an approved program starts in its turn needs no approval.
    """

    def __init__(self, walls: Walls, calls: socket.socket, *, starts_by_exec: bool) -> None:
        self.calls = calls
        self._walls = walls
        self._is_starting = starts_by_exec
        self._decided: dict[tuple[int, int], bool] = {}  # by pid and time of birth

    def check(self, caller: Caller) -> None:
        if self._is_starting:
            self._is_starting = False
            return
        lineage = [(each.pid, each.started) for each in _tree.lineage(caller.process())]
        if any(map(self._decided.get, lineage)):
            return
        folder, path, argv = AT_FDCWD, *caller.arguments[:2]
        if caller.call == "execveat":
            folder, path, argv = signed(caller.arguments[0]), *caller.arguments[1:3]
        name = caller.text(path)
        with closing(caller.open(name, folder)) as program:  # a search of PATH tries many
            real = os.readlink(path_of(program))
        words = _arguments(caller, argv)
        is_own = real == os.readlink(f"/proc/{caller.thread}/exe")
        if real in self._walls.free_programs or (is_own and _starts_a_pool(words)):
            return
        # A refused search of PATH goes on to the next folder, which must not ask again.
        if lineage and lineage[0] not in self._decided:
            command = self._command(os.fsdecode(name) or real, real, words)
            cwd = os.readlink(f"/proc/{caller.thread}/cwd")
            arguments = Parcel({"args": [command], "kwargs": {}})
            failure, _ = ask_host(self.calls, PROGRAM_CALL, arguments, cwd)
            if failure is None:
                self._decided[lineage[0]] = True
                return
            if "/" not in words[0]:
                self._decided[lineage[0]] = False
        raise OSError(errno.EPERM, "not approved")

    def _command(self, path: str, real: str, words: list[str]) -> str:
        """Write the command as it would be given to `shell`.

        The caller can put anything in the first word, so that is checked against the path.
        """
        is_installed = not real.startswith(self._walls.write)
        if is_installed and path in ("/bin/sh", "/bin/bash") and words[1:2] == ["-c"]:
            script = [word for word in words[2:] if word != "--"]
            if len(script) == 1:
                return script[0]
        is_true = is_installed and os.path.basename(path) == words[0]
        return shlex.join([words[0] if is_true else path, *words[1:]])


def _starts_a_pool(words: list[str]) -> bool:
    start = next((n for n, word in enumerate(words) if word in ("-c", "-m")), len(words))
    return bool(_POOL.match(" ".join(words[start:])))


def _arguments(caller: Caller, address: int) -> list[str]:
    words: list[str] = []
    while pointer := struct.unpack("P", caller.memory(address + 8 * len(words), 8))[0]:
        if len(words) == _MOST_ARGUMENTS:
            raise OSError(errno.E2BIG, "too many to show")
        words.append(caller.text(pointer, _LONGEST_ARGUMENT).decode(errors="replace"))
    return words or [""]


# Receiving and answering calls


@frozen
class Broker:
    """Serves the processes behind one filter, which wait on `listener`."""

    listener: int
    walls: Walls
    sandbox: int  # the pid of its first warden
    open_addresses: Container[_sockets.Address] | None  # None: the kernel alone decides
    approvals: Approvals | None
    may_fork: Callable[[], bool]

    def answer(self) -> None:
        request = bytearray(_REQUEST.size)
        with contextlib.suppress(OSError):  # the caller died or was interrupted
            fcntl.ioctl(self.listener, _RECEIVE, request)
            ticket, thread, _, number, _, _, *arguments = _REQUEST.unpack(request)
            # It has a descriptor of its own, since its answer may outlast this broker.
            caller = Caller(os.dup(self.listener), ticket, thread, _NAMES[number], (*arguments,))
            if caller.call not in _MAY_WAIT:
                _respond(caller, self._judge)
            elif threading.active_count() < _MOST_WAITING:
                threading.Thread(target=_respond, args=(caller, self._judge), daemon=True).start()
            else:
                _respond(caller, _too_many)

    def close(self) -> None:
        os.close(self.listener)
        if self.approvals:
            self.approvals.calls.close()

    def _judge(self, caller: Caller) -> int | None:
        """The result of a call that was made for the caller, or None to let it make its own."""
        if caller.call in METADATA_CALLS:
            change_metadata(caller, self.walls.write)
        elif caller.call == "inotify_add_watch":
            return watch(caller, (*self.walls.read, *self.walls.write))
        elif caller.call == "connect":
            _sockets.connect(caller, self.open_addresses, self.sandbox)
        elif caller.call == "listen":
            _sockets.listen(caller)
        else:
            self._check(caller)
            return None
        return 0

    def _check(self, caller: Caller) -> None:
        if caller.call in EXEC_CALLS:
            assert self.approvals
            self.approvals.check(caller)
        # The rest are judged by registers alone, which the caller cannot change while it waits.
        elif caller.call in FORK_CALLS:
            if not self.may_fork():
                _too_many(caller)
        elif (target := signed(caller.arguments[0])) and not _tree.is_descendant(abs(target)):
            gone = not os.path.exists(f"/proc/{abs(target)}")
            raise OSError(errno.ESRCH if gone else errno.EPERM, "outside the sandbox")


def _too_many(_: Caller) -> None:
    raise OSError(errno.EAGAIN, "too many at once")


def _respond(caller: Caller, judge: Callable[[Caller], int | None]) -> None:
    try:
        result = judge(caller)
        response = (0, 0, _CONTINUE) if result is None else (result, 0, 0)
    except OSError as refusal:
        response = 0, -(refusal.errno or errno.EPERM), 0
    except (ValueError, OverflowError, IndexError, struct.error):
        response = 0, -errno.EINVAL, 0
    with contextlib.suppress(OSError):
        fcntl.ioctl(caller.listener, _RESPOND, _RESPONSE.pack(caller.ticket, *response))
    os.close(caller.listener)
