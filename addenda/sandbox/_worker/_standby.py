"""The standby: a sleeping fork that takes over, with its variables, if the worker is killed."""

import contextlib
import gc
import os
import select
import signal
import socket
import stat
import sys
import warnings

from addenda.sandbox._launch import CHANNEL_FD, REVIVAL_FD, STANDBY_NAME
from addenda.sandbox._walls._linux import PR_SET_NAME, PR_SET_PDEATHSIG, prctl

_WORKER_NAME = b"addenda-worker"
_SCANNED_FDS = 1024


class Standby:
    def __init__(self) -> None:
        self._revival = socket.socket(fileno=REVIVAL_FD)
        self._pid = 0
        self._forking = False
        prctl(PR_SET_NAME, _WORKER_NAME)
        os.register_at_fork(after_in_child=self._after_fork)

    def renew(self) -> bool:
        """Replace the standby. In the standby this returns True, once it has taken over."""
        old, self._pid = self._pid, 0
        with contextlib.suppress(OSError):  # a cell may have reaped it
            if old and not os.waitpid(old, os.WNOHANG)[0]:
                os.kill(old, signal.SIGKILL)
        random = sys.modules.get("random")
        seed = random and hasattr(random, "getstate") and random.getstate()
        if self._fork() == 0:
            self._sleep()
            if random and seed:
                random.setstate(seed)  # a fork reseeds it
            _restart_thread_pools()
            return True
        with contextlib.suppress(OSError):
            if old:
                os.waitpid(old, 0)
        return False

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

    def _sleep(self) -> None:
        try:
            if not select.select([self._revival], [], [], 0.02)[0]:  # else soon replaced anyway
                _let_go_of_connections()
            (channel,) = socket.recv_fds(self._revival, 1, 1)[1]
        except BaseException:
            os._exit(0)
        os.dup2(channel, CHANNEL_FD)
        os.close(channel)
        prctl(PR_SET_NAME, _WORKER_NAME)
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _disconnect(fd: int) -> None:
    """Its number stays taken, since some object may still close it."""
    with contextlib.suppress(OSError):
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, fd)
        os.close(nothing)


def _let_go_of_connections() -> None:
    """While the standby holds a copy of a pipe or a socket, closing it would not end it."""
    for fd in range(REVIVAL_FD + 1, _SCANNED_FDS):
        try:
            mode = os.fstat(fd).st_mode
        except OSError:
            continue
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            _disconnect(fd)


def _restart_thread_pools() -> None:
    """No thread survives a fork, and a pool that believes in its idle threads would hang."""
    if pools := sys.modules.get("concurrent.futures.thread"):
        for pool in gc.get_objects():
            if issubclass(type(pool), pools.ThreadPoolExecutor):
                pool._threads.clear()
                pool._work_queue = pools.queue.SimpleQueue()
                pool._idle_semaphore = pools.threading.Semaphore(0)
