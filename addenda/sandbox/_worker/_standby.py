"""The standby: a sleeping fork that takes over, with its variables, if the worker is killed."""

import contextlib
import gc
import os
import select
import signal
import socket
import sys

from addenda.sandbox._launch import CHANNEL_FD, REVIVAL_FD, STANDBY_NAME, WORKER_NAME
from addenda.sandbox._walls._linux import PR_SET_NAME, PR_SET_PDEATHSIG, prctl
from addenda.sandbox._worker._forks import OpenFiles, fork_as, reap

_PATIENCE_SECONDS = 5


class Standby:
    """The worker's handle on its standby, if it has one."""

    def __init__(self) -> None:
        self._revival = socket.socket(fileno=REVIVAL_FD)
        self.closed_files = False  # by the takeover that made this process the worker
        self._current: tuple[int, socket.socket] | None = None  # its pid, and a line to it

    def renew(self) -> bool:
        """Replace the standby. In the standby this returns True, once it has taken over."""
        old = self._end()
        random = sys.modules.get("random")
        seed = random and hasattr(random, "getstate") and random.getstate()
        files = OpenFiles()
        try:
            ours, theirs = socket.socketpair()
        except OSError:  # cells have used up the descriptors
            reap(old)
            return False
        if (pid := fork_as(STANDBY_NAME)) is None:  # at the limit on processes, the old one must go
            reap(old)
            pid = fork_as(STANDBY_NAME)
        if pid == 0:
            ours.close()
            self._sleep(files, theirs)
            self.closed_files = files.take_over()
            if random and seed:
                random.setstate(seed)  # a fork reseeds it
            _mend_pools()
            return True
        theirs.close()
        self._current = pid or 0, ours
        if files:  # the next cell may close one, and expect its lock to go
            _wait_for([ours], _PATIENCE_SECONDS)
        reap(old)
        return False

    def dismiss(self) -> None:
        reap(self._end())

    def _end(self) -> int | None:
        if not self._current:
            return None
        (pid, line), self._current = self._current, None
        with contextlib.suppress(OSError), line:
            line.send(b"x")  # for where no signal may be sent
        with contextlib.suppress(OSError):  # a cell may have reaped it
            if pid and not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
        return pid

    def _sleep(self, files: OpenFiles, worker: socket.socket) -> None:
        try:
            files.make_private(for_reading=False)
            with contextlib.suppress(ConnectionError):  # the worker has died, or has dismissed it
                worker.send(b"r")
            with worker, contextlib.suppress(ConnectionError):  # the worker has died
                if worker.fileno() in _wait_for([worker, self._revival]) and worker.recv(1):
                    os._exit(0)
            (channel,) = socket.recv_fds(self._revival, 1, 1)[1]
        except BaseException:
            os._exit(0)
        os.dup2(channel, CHANNEL_FD, inheritable=False)
        os.close(channel)
        prctl(PR_SET_NAME, WORKER_NAME.encode())
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait_for(sockets: list[socket.socket], seconds: float = -1) -> list[int]:
    poll = select.poll()
    for each in sockets:
        poll.register(each, select.POLLIN)
    return [fd for fd, _ in poll.poll(seconds * 1000)]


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
    for name, helper in (("forkserver", "_forkserver"), ("resource_tracker", "_resource_tracker")):
        if module := sys.modules.get(f"multiprocessing.{name}"):
            getattr(module, helper).__init__()  # so that its process is started anew
