"""The standby: a sleeping fork that takes over, with its variables, if the worker is killed."""

import contextlib
import fcntl
import gc
import os
import select
import signal
import socket
import stat
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

from addenda.sandbox._launch import CHANNEL_FD, REVIVAL_FD, SLOT_FDS, STANDBY_NAME
from addenda.sandbox._walls._linux import PR_SET_NAME, PR_SET_PDEATHSIG, prctl

_WORKER_NAME = b"addenda-worker"
_LONGEST_GAP = 24  # between open descriptors; the kernel hands out the lowest free number


class _Descriptor(NamedTuple):
    fd: int
    status: os.stat_result
    offset: int


class Standby:
    def __init__(self, while_idle: Callable[[], None] | None) -> None:
        """`while_idle` runs in the standby, where it holds up no cell."""
        self._while_idle = while_idle
        self._revival = socket.socket(fileno=REVIVAL_FD)
        self.closed_files = False
        self._pid = 0
        self._forking = False
        prctl(PR_SET_NAME, _WORKER_NAME)
        os.register_at_fork(after_in_child=self._after_fork)

    def renew(self) -> bool:
        """Replace the standby. In the standby this returns True, once it has taken over."""
        old = self._kill()
        random = sys.modules.get("random")
        seed = random and hasattr(random, "getstate") and random.getstate()
        held = _open_descriptors(max(SLOT_FDS) if self._while_idle else REVIVAL_FD)
        if (pid := self._fork()) is None:  # at the limit on processes, the old one must be gone
            _reap(old)
            pid = self._fork()
        if pid == 0:
            self._sleep(held)
            self.closed_files = _settle_files(held)
            if random and seed:
                random.setstate(seed)  # a fork reseeds it
            _mend_pools()
            return True
        _reap(old)
        return False

    def dismiss(self) -> None:
        _reap(self._kill())

    def _kill(self) -> int:
        old, self._pid = self._pid, 0
        with contextlib.suppress(OSError):  # a cell may have reaped it
            if old and not os.waitpid(old, os.WNOHANG)[0]:
                os.kill(old, signal.SIGKILL)
        return old

    def _work_until_needed(self) -> None:
        def check(*_: object) -> None:
            if select.select([self._revival], [], [], 0)[0]:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt

        if self._while_idle:
            theirs = signal.signal(signal.SIGALRM, check)
            with contextlib.suppress(BaseException):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
                    self._while_idle()
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, theirs or signal.SIG_DFL)

    def _fork(self) -> int | None:
        # The child must have its name from birth, or the warden could miss that it is the standby.
        prctl(PR_SET_NAME, STANDBY_NAME.encode())
        self._forking = True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about forking with threads
                self._pid = os.fork()
        except OSError:
            prctl(PR_SET_NAME, _WORKER_NAME)
            return None
        finally:
            self._forking = False
        if self._pid:
            prctl(PR_SET_NAME, _WORKER_NAME)
        return self._pid

    def _after_fork(self) -> None:
        """Only the worker may hold its channel open, so that the host sees it die."""
        _disconnect(CHANNEL_FD)
        if not self._forking:
            _disconnect(REVIVAL_FD)

    def _sleep(self, held: list[_Descriptor]) -> None:
        try:
            if not select.select([self._revival], [], [], 0.02)[0]:  # else soon replaced anyway
                _let_go_of_connections(held)
                self._work_until_needed()
            (channel,) = socket.recv_fds(self._revival, 1, 1)[1]
        except BaseException:
            os._exit(0)
        _let_go_of_connections(held)
        os.dup2(channel, CHANNEL_FD)
        os.close(channel)
        prctl(PR_SET_NAME, _WORKER_NAME)
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _reap(pid: int) -> None:
    with contextlib.suppress(OSError):
        if pid:
            os.waitpid(pid, 0)


def _disconnect(fd: int) -> None:
    """Its number stays taken, since some object may still close it."""
    with contextlib.suppress(OSError):
        nothing = os.open(os.devnull, os.O_RDONLY)  # so that writing fails, and does not vanish
        os.dup2(nothing, fd)
        os.close(nothing)


def _open_descriptors(after: int) -> list[_Descriptor]:
    held, fd, last_open = [], after, after
    while (fd := fd + 1) - last_open <= _LONGEST_GAP:
        try:
            status, last_open = os.fstat(fd), fd
            offset = os.lseek(fd, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else 0
        except OSError:
            continue
        held.append(_Descriptor(fd, status, offset))
    return held


def _let_go_of_connections(held: list[_Descriptor]) -> None:
    """While the standby holds a copy of a pipe or a socket, closing it would not end it."""
    for fd, status, _ in held:
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            _disconnect(fd)


def _settle_files(held: list[_Descriptor]) -> bool:
    """Rewind open files. If the killed cell wrote to any, cut off all that can be written.

    Their buffers and transactions are from before those writes, and would damage them. All go,
    since a database is several files.
    """
    files = [file for file in held if stat.S_ISREG(file.status.st_mode)]
    writable = [file for file in files if fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE]
    for fd, _, offset in files:
        os.lseek(fd, offset, os.SEEK_SET)
    now = [(os.fstat(fd), then) for fd, then, _ in writable]
    stale = any((a.st_size, a.st_ctime_ns) != (b.st_size, b.st_ctime_ns) for a, b in now)
    for file in writable if stale else ():
        _disconnect(file.fd)
    return stale


def _mend_pools() -> None:
    """No thread or child survives the takeover, and a pool that believed in them would hang."""
    threads = sys.modules.get("concurrent.futures.thread")
    processes = sys.modules.get("concurrent.futures.process")
    classic = sys.modules.get("multiprocessing.pool")
    for pool in gc.get_objects() if threads or processes or classic else ():
        if threads and issubclass(type(pool), threads.ThreadPoolExecutor):
            pool._threads.clear()
            pool._work_queue = threads.queue.SimpleQueue()
            pool._idle_semaphore = threads.threading.Semaphore(0)
        elif processes and issubclass(type(pool), processes.ProcessPoolExecutor):
            pool._broken = "its processes ended with the cell that was killed"
        elif classic and issubclass(type(pool), classic.Pool):
            pool._state = classic.TERMINATE
