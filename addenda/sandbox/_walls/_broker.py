"""The broker, which answers the system calls that the seccomp filter cannot judge alone.

`Broker`, at the end of this file, receives each call and hands it to the code for its kind.

Calls that change files go to `_writes`. Landlock does not cover watching a file, so for that call
the broker opens the file itself, checks where it really is, and acts through that descriptor. So
there is no moment in which the caller could swap the path.

When a cell starts a program, the broker asks the host, as `shell` would. This is about consent, not
confinement: the program has the cell's walls either way. So it does no harm that another thread
could change the command after it was read.
"""

import contextlib
import errno
import fcntl
import os
import re
import select
import shlex
import socket
import struct
import threading
import time
from collections.abc import Callable

from attrs import evolve, frozen

from addenda.context._data._parcels import Parcel
from addenda.sandbox._protocol import PROGRAM_CALL, Walls, ask_host
from addenda.sandbox._walls import _tree
from addenda.sandbox._walls._callers import (
    AT_FDCWD,
    Caller,
    MustWait,
    Wait,
    closing,
    path_of,
    signed,
)
from addenda.sandbox._walls._descriptors import Copies
from addenda.sandbox._walls._linux import SYSCALLS, syscall
from addenda.sandbox._walls._seccomp import EXEC_CALLS, FORK_CALLS, MAKING_CALLS, WRITE_CALLS
from addenda.sandbox._walls._sockets import Sockets
from addenda.sandbox._writes._guards import is_beneath
from addenda.sandbox._writes._writer import Writer

_IN_DONT_FOLLOW = 0x2000000

_MOST_ARGUMENTS, _LONGEST_ARGUMENT = 4096, 1 << 17
# How multiprocessing and loky start their own processes.
_POOL = re.compile(
    r"-c (?:import sys; )?from (?:multiprocessing|[\w.]*loky\.backend)"
    r"\.(?:spawn|forkserver|resource_tracker) import |-m [\w.]*loky\.backend\.popen_loky_posix "
)

_RECEIVE, _RESPOND, _SET_FLAGS, _WAKE_ON_SAME_CORE = 0xC0502100, 0xC0182101, 0x40082104, 1
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_CONTINUE = 1
_NAMES = {number: name for name, number in SYSCALLS.items()}
_MAY_WAIT = ("connect", *EXEC_CALLS)
_MOST_WAITING = 256
_BURST_SECONDS = 0.002


# Watching files


def watch(caller: Caller, readable: tuple[str, ...], copies: Copies) -> int:
    """Make the caller's `inotify_add_watch` call, if the file lies beneath `readable`.

    Development servers use this call.
    """
    watcher, address, events = caller.arguments[:3]
    follow = not events & _IN_DONT_FOLLOW
    with (
        closing(caller.open(caller.text(address), follow=follow)) as target,
        closing(copies.take(caller, watcher)) as copy,
    ):
        if not is_beneath(os.readlink(path_of(target)), readable):
            raise OSError(errno.EPERM, "outside the sandbox")
        path = path_of(target).encode()
        return syscall("inotify_add_watch", copy, path, events & ~_IN_DONT_FOLLOW & 0xFFFFFFFF)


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
    """Serves the processes behind one filter, which wait on `listener`, in the first warden."""

    listener: int
    walls: Walls
    deputy: int  # the pid of the warden that started them, or 0 for the first
    writer: Writer | None
    sockets: Sockets
    approvals: Approvals | None
    may_fork: Callable[[], bool]

    def __attrs_post_init__(self) -> None:
        with contextlib.suppress(OSError):  # it is quicker, from Linux 6.6 on
            fcntl.ioctl(self.listener, _SET_FLAGS, _WAKE_ON_SAME_CORE)

    def answer_all(self) -> None:
        """Answer the call that waits, and those that follow at once, for a short while."""
        poll, until = select.poll(), time.monotonic() + _BURST_SECONDS
        poll.register(self.listener, select.POLLIN)
        self._answer()
        while time.monotonic() < until and poll.poll(0) == [(self.listener, select.POLLIN)]:
            self._answer()

    def _answer(self) -> None:
        request = bytearray(_REQUEST.size)
        try:
            fcntl.ioctl(self.listener, _RECEIVE, request)
        except OSError:  # the caller died or was interrupted
            return
        fields = _REQUEST.unpack(request)
        call, memory = _NAMES[fields[3]], self.walls.shared_memory
        caller = Caller(self.listener, fields[0], fields[1], call, fields[6:], memory)
        if caller.call in _MAY_WAIT:
            self._respond_later(caller, lambda _: None)
        else:
            self._respond(caller)

    def close(self) -> None:
        os.close(self.listener)
        if self.approvals:
            self.approvals.calls.close()

    def _judge(self, caller: Caller) -> int | None:
        """The result of a call that was made for the caller, or None to let it make its own."""
        if caller.call in WRITE_CALLS:
            assert self.writer
            return self.writer.make(caller, self.walls, self.deputy)
        match caller.call:
            case "inotify_add_watch":
                return watch(caller, (*self.walls.read, *self.walls.write), self.sockets.copies)
            case "connect":
                return self.sockets.connect(caller)
            case "bind":
                return self.sockets.bind(caller)
            case "listen":
                return self.sockets.listen(caller)
            case call if call in MAKING_CALLS:
                return self.sockets.copies.make(caller)
        self._check(caller)
        return None

    def _check(self, caller: Caller) -> None:
        if caller.call in EXEC_CALLS:
            assert self.approvals
            self.approvals.check(caller)
        # The rest are judged by registers alone, which the caller cannot change while it waits.
        elif caller.call in FORK_CALLS:
            if not self.may_fork():
                _too_many(caller)
        elif (pid := abs(signed(caller.arguments[0]))) and not _tree.is_descendant(
            pid, self.deputy
        ):
            gone = not os.path.exists(f"/proc/{pid}")
            raise OSError(errno.ESRCH if gone else errno.EPERM, "outside the sandbox")

    def _respond(self, caller: Caller, wait: Wait | None = None) -> None:
        try:
            result = wait(caller) if wait else None
            result = self._judge(caller) if result is None else result
            response = (0, 0, _CONTINUE) if result is None else (result, 0, 0)
        except MustWait as slow:
            return self._respond_later(caller, slow.wait)
        except OSError as refusal:
            response = 0, -(refusal.errno or errno.EPERM), 0
        except (ValueError, OverflowError, IndexError, struct.error):
            response = 0, -errno.EINVAL, 0
        except Exception:  # one call must not end the warden, and with it the sandbox
            response = 0, -errno.EIO, 0
        with contextlib.suppress(OSError):  # it has gone, or was answered with a descriptor
            fcntl.ioctl(caller.listener, _RESPOND, _RESPONSE.pack(caller.ticket, *response))
        return None

    def _respond_later(self, caller: Caller, wait: Wait) -> None:
        def respond(listener: int) -> None:
            with closing(listener):
                self._respond(evolve(caller, listener=listener), wait)

        if threading.active_count() < _MOST_WAITING:
            with contextlib.suppress(OSError, RuntimeError), contextlib.ExitStack() as on_failure:
                # It has a descriptor of its own, since its answer may outlast this broker.
                on_failure.callback(os.close, listener := os.dup(caller.listener))
                threading.Thread(target=respond, args=(listener,), daemon=True).start()
                on_failure.pop_all()
                return None
        return self._respond(caller, _too_many)


def _too_many(_: Caller) -> None:
    raise OSError(errno.EAGAIN, "too many at once")
