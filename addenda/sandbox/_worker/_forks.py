"""The worker's forks: what they have in common, and the standby that replaces a lost worker.

There are two kinds. The standby sleeps, and takes over with its variables if the worker is killed.
The saver pickles the variables.

A fork has none of the worker's other threads, so those decide what a fork is good for. It does
share the worker's open files, with their offsets and locks, and keeps its pipes and sockets from
ending. So each fork first takes files of its own, and lets go of the rest.

A standby is a fork because that keeps whatever a variable is, and costs little until memory is
written.
"""

import contextlib
import fcntl
import gc
import os
import select
import signal
import socket
import stat
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator

from attrs import frozen

from addenda.sandbox._protocol import CHANNEL_FD, REVIVAL_FD, STANDBY_NAME, WORKER_NAME
from addenda.sandbox._walls._linux import PR_SET_NAME, PR_SET_PDEATHSIG, prctl

_TASKS = "/proc/self/task"
_HARMLESS = ("jemalloc_bg_thd",)  # an allocator's, which works without it
_HARMLESS_MODULES = ("tqdm._monitor",)  # it only redraws a progress bar

_MOST_TRIED = 1024  # descriptors, where they cannot be listed
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC
_PATIENCE_SECONDS = 5

_name_of_next_fork: list[str] = []


# The worker's other threads


def has_several() -> bool:
    """Whether the worker has several threads. With no /proc, it is assumed to have.

    This is quick enough to call after each cell.
    """
    try:
        return os.stat(_TASKS).st_nlink > 3  # 2, and one for each thread
    except OSError:
        return True


def has_python_threads() -> bool:
    """Whether any other thread runs Python code, which could change a variable at any time."""
    return bool(_python_threads())


def has_work_going_on() -> bool:
    """Whether a cell has left a thread or a process of `multiprocessing` running."""
    processes = sys.modules.get("multiprocessing.process")
    return has_python_threads() or bool(processes and processes._children)


def libraries_have_threads() -> bool:
    """Whether some library has threads that it would wait for in a fork, for ever.

    Call this just after a fork: OpenBLAS ends its own threads then, and restarts them later.
    """
    if any(map(_is_a_librarys, _python_threads())):
        return True
    if not _has_native_threads():
        return False
    time.sleep(0.002)  # one that was just joined is still listed
    return _has_native_threads()


def _python_threads() -> list[threading.Thread]:
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return [thread for thread in others if type(thread).__module__ not in _HARMLESS_MODULES]


def _is_a_librarys(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
    package = str(module).partition(".")[0]
    return package != "__main__" and package not in sys.stdlib_module_names


def _has_native_threads() -> bool:
    try:
        native = os.stat(_TASKS).st_nlink - 2 - threading.active_count()
    except OSError:  # there is no /proc, so any compiled package may have some
        modules = list(sys.modules.items())
        files = (str(vars(module).get("__file__")) for _, module in modules if module)
        return any("-packages/" in file and file.endswith(".so") for file in files)
    with contextlib.suppress(OSError):
        for task in os.listdir(_TASKS) if native > 0 else ():
            with open(f"{_TASKS}/{task}/comm") as name:
                native -= name.read().strip() in _HARMLESS
    return native > 0


# Forking, and the files that a fork inherits


def watch_forks() -> None:
    """Name this process as the worker, and have each of its forks drop the channel to the host.

    Only the worker may hold its channel open, so that the host sees it die.
    """

    def after_fork() -> None:
        disconnect(CHANNEL_FD)
        if _name_of_next_fork != [STANDBY_NAME]:
            disconnect(REVIVAL_FD)

    prctl(PR_SET_NAME, WORKER_NAME.encode())
    os.register_at_fork(after_in_child=after_fork)


def fork_as(name: str) -> int | None:
    """Fork a child that has `name` from birth, by which the warden knows it. None if that fails."""
    pid = None
    prctl(PR_SET_NAME, name.encode())
    _name_of_next_fork.append(name)
    with contextlib.suppress(OSError), warnings.catch_warnings(action="ignore"):  # about threads
        pid = os.fork()
    _name_of_next_fork.clear()
    if pid != 0:
        prctl(PR_SET_NAME, WORKER_NAME.encode())
    return pid


def reap(pid: int | None) -> None:
    with contextlib.suppress(OSError):  # a cell may have done it
        if pid:
            os.waitpid(pid, 0)


def disconnect(fd: int) -> None:
    """Point `fd` at /dev/null. Its number stays taken, since some object may still close it."""
    with contextlib.suppress(OSError):
        _replace(fd, os.open(os.devnull, os.O_RDONLY))  # so that writing fails, and does not vanish


@frozen
class _Descriptor:
    fd: int
    status: os.stat_result
    flags: int
    offset: int

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_connection(self) -> bool:
        return stat.S_ISFIFO(self.status.st_mode) or stat.S_ISSOCK(self.status.st_mode)


class OpenFiles:
    """The files that cells have open. Make it just before a fork; its methods are for the child."""

    def __init__(self, except_for: Iterable[int] = ()) -> None:
        self._held = []
        for fd in {fd for fd in _descriptors() if fd > REVIVAL_FD} - set(except_for):
            with contextlib.suppress(OSError):
                status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
                offset = os.lseek(fd, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else 0
                self._held.append(_Descriptor(fd, status, flags, offset))

    def __bool__(self) -> bool:
        return bool(self._held)

    def make_private(self, *, for_reading: bool) -> None:
        """Share nothing with the worker. Without `for_reading`, files are only held on to."""
        for held in self._still_open():
            if held.is_connection:
                disconnect(held.fd)
            elif held.is_file:
                flags = os.O_RDONLY if for_reading else getattr(os, "O_PATH", os.O_RDONLY)
                if not _reopen(held, flags) and for_reading:
                    disconnect(held.fd)

    def take_over(self) -> bool:
        """Reopen the files as they were. Returns whether the writable ones were cut off instead.

        That happens if any of them has been written since: their buffers and transactions are from
        before those writes, and would damage them. All go together, since a database is several
        files.
        """
        files = [held for held in self._still_open() if held.is_file]
        writable = [file for file in files if file.flags & os.O_ACCMODE]
        now = [(os.fstat(file.fd), file.status) for file in writable]
        stale = any((a.st_size, a.st_ctime_ns) != (b.st_size, b.st_ctime_ns) for a, b in now)
        for file in files:
            if stale and file in writable:
                disconnect(file.fd)
            elif not _reopen(file, file.flags & _KEPT_FLAGS):
                with contextlib.suppress(OSError):  # with no /proc, it is still the worker's
                    os.lseek(file.fd, file.offset, os.SEEK_SET)
        return stale

    def _still_open(self) -> Iterator[_Descriptor]:
        """The descriptors that still refer to the same files.

        A library may close its own at a fork, as matplotlib does its fonts.
        """
        for held in self._held:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(held.fd), held.status):
                    yield held


def writable_files() -> dict[int, int]:
    """The inode of each regular file that is open for writing, by its descriptor."""
    with contextlib.suppress(Exception):  # since Linux 6.2, the size counts the descriptors
        if os.stat("/proc/self/fd").st_size == REVIVAL_FD + 1:
            return {}
    found = {}
    with contextlib.suppress(Exception):  # a cell may have patched `os`
        for fd in _descriptors():
            try:
                is_writable = fd > REVIVAL_FD and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
                if is_writable and stat.S_ISREG((status := os.fstat(fd)).st_mode):
                    found[fd] = status.st_ino
            except OSError:  # it is closed, as that of the listing itself is
                continue
    return found


def _descriptors() -> Iterable[int]:
    try:
        return map(int, os.listdir("/proc/self/fd"))
    except OSError:
        return range(_MOST_TRIED)


def _reopen(file: _Descriptor, flags: int) -> bool:
    try:
        _replace(file.fd, os.open(f"/proc/self/fd/{file.fd}", flags))
    except OSError:
        return False
    with contextlib.suppress(OSError):  # one that is only held has no offset
        os.lseek(file.fd, file.offset, os.SEEK_SET)
    return True


def _replace(fd: int, new: int) -> None:
    if new != fd:
        os.dup2(new, fd, inheritable=False)
        os.close(new)


# The standby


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
    """Reset the thread pools after a takeover, and mark the process pools as ended.

    No thread or child survives the takeover, and a pool that counted on them would hang.
    """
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
