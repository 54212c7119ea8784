"""The broker: it answers the system calls that the filter cannot judge alone."""

import contextlib
import errno
import fcntl
import os
import struct
import threading
from collections.abc import Callable, Container

from attrs import frozen

from addenda.sandbox._launch import Walls
from addenda.sandbox._walls import _metadata, _sockets, _tree
from addenda.sandbox._walls._approval import Approvals
from addenda.sandbox._walls._callers import Caller, signed
from addenda.sandbox._walls._linux import SYSCALLS
from addenda.sandbox._walls._seccomp import EXEC_CALLS, FORK_CALLS, METADATA_CALLS

_RECEIVE, _RESPOND = 0xC0502100, 0xC0182101
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_CONTINUE = 1
_NAMES = {number: name for name, number in SYSCALLS.items()}
_MAY_WAIT = ("connect", *EXEC_CALLS)
_MOST_WAITING = 256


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
            _metadata.change_metadata(caller, self.walls.write)
        elif caller.call == "inotify_add_watch":
            return _metadata.watch(caller, (*self.walls.read, *self.walls.write))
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
