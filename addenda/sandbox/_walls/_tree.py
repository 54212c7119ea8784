"""The processes beneath a warden: finding them, ending them, and holding them to their limits.

The warden is their subreaper, so none can slip away by becoming an orphan. It keeps the limits on
memory, processes and threads by looking at /proc often. macOS has neither, so there it asks `ps`,
less often, and an orphan is found only by its process group.
"""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Container, Iterator

from attrs import frozen

from addenda.sandbox._protocol import SAVER_NAME, STANDBY_NAME, Resources
from addenda.sandbox._walls._linux import LINUX

_PAGE = os.sysconf("SC_PAGE_SIZE")
_proc = "/proc"
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")

MAX_THREADS = 4096
_FASTEST_GROWTH = 4 << 30  # bytes a second; looks are spaced so that this cannot far overshoot
_SOONEST, _WHILE_FORKS_ARE_UNSEEN, _LATEST = (0.02, 0.05, 1.0) if LINUX else (0.5, 0.5, 1.0)


def look_through(whole_proc: int) -> None:
    """Use this descriptor of a /proc from now on, where the usual one hides some processes."""
    global _proc
    _proc = f"/proc/self/fd/{whole_proc}"


@frozen
class Process:
    """One process, as /proc describes it."""

    pid: int
    name: str
    parent: int
    zombie: bool
    threads: int
    resident: int
    started: int


def read_process(pid: int) -> Process | None:
    try:
        before, _, after = _read(f"{_proc}/{pid}/stat").rpartition(b") ")
    except OSError:
        return None
    fields = after.split()
    if len(fields) < 22:
        return None
    threads = int(fields[17])
    return Process(
        pid=pid,
        name=before.partition(b"(")[2].decode(errors="replace"),
        parent=int(fields[1]),
        zombie=fields[0] == b"Z" and threads <= 1,
        threads=threads,
        resident=int(fields[21]) * _PAGE,
        started=int(fields[19]),
    )


def descendants(root: int | None = None) -> list[Process]:
    """The living descendants of `root`, or of this process, with parents first."""
    children: dict[int, list[Process]] = {}
    with contextlib.suppress(OSError):
        for process in _listed_in_proc() if LINUX else listed_by_ps():
            children.setdefault(process.parent, []).append(process)
    found = list(children.get(root or os.getpid(), ()))
    for process in found:
        found += children.pop(process.pid, ())
    return [process for process in found if not process.zombie]


def _descendants_quickly() -> list[Process]:
    """The same as `descendants`, but one may be missed while another process ends.

    It follows the kernel's lists of children. Without namespaces, /proc holds all the machine's
    processes, which are too many for each sandbox to read at each look.
    """
    if not _KERNEL_LISTS_CHILDREN:
        return descendants()
    found = _children_of(os.getpid())
    for process in found:
        found += _children_of(process.pid)
    return [process for process in found if not process.zombie]


def _children_of(pid: int) -> list[Process]:
    pids: set[int] = set()
    with contextlib.suppress(OSError):
        for thread in os.listdir(threads := f"{_proc}/{pid}/task"):
            with contextlib.suppress(OSError), open(f"{threads}/{thread}/children", "rb") as file:
                pids.update(map(int, file.read().split()))
    return [process for child in sorted(pids) if (process := read_process(child))]


def _listed_in_proc() -> Iterator[Process]:
    return filter(None, (read_process(int(name)) for name in os.listdir(_proc) if name.isdigit()))


def listed_by_ps() -> Iterator[Process]:
    columns = (f"-o{name}=" for name in ("pid", "ppid", "rss", "stat", "comm"))
    with subprocess.Popen(["/bin/ps", "-A", *columns], stdout=subprocess.PIPE) as ps:
        lines = ps.communicate()[0].decode(errors="replace").splitlines()
    for line in lines:
        match line.split(None, 4):
            case [pid, parent, kilobytes, state, name] if (pid + parent + kilobytes).isdigit():
                name, resident = os.path.basename(name), int(kilobytes) << 10
                if int(pid) != ps.pid:
                    yield Process(int(pid), name, int(parent), state[0] == "Z", 1, resident, 0)


def by_deputy(processes: list[Process], deputies: Container[int]) -> dict[int, list[Process]]:
    """Group processes by the deputy that each descends from, with the rest under 0.

    The deputies themselves are left out.
    """
    owners: dict[int, int] = {}
    trees: dict[int, list[Process]] = {0: []}
    for process in processes:
        if process.pid in deputies:
            owners[process.pid] = process.pid
        else:
            owner = owners[process.pid] = owners.get(process.parent, 0)
            trees.setdefault(owner, []).append(process)
    return trees


def lineage(pid: int) -> Iterator[Process]:
    """The process, its parent and so on, up to this one."""
    while pid != os.getpid() and (process := read_process(pid)):
        yield process
        pid = process.parent


def is_descendant(pid: int, root: int = 0) -> bool:
    """Whether a process lies beneath `root`, or else beneath this one."""
    return any(process.parent == (root or os.getpid()) for process in lineage(pid))


def newest_pid() -> bytes:
    """The pid that the kernel gave out last. While it stays the same, nothing has forked."""
    try:
        return _read(f"{_proc}/loadavg").split()[-1]
    except (OSError, IndexError):
        return b""


def files_beneath(root: int) -> dict[str, str]:
    """What the descendants of `root` have open: by its `name_of`, a link in /proc to each."""
    links = {}
    for folder in (f"{_proc}/{process.pid}/fd" for process in descendants(root)):
        with contextlib.suppress(OSError):
            for link in (f"{folder}/{fd}" for fd in os.listdir(folder)):
                with contextlib.suppress(OSError):
                    links[name_of(link)] = link
    return links


def name_of(link: str) -> str:
    """What a descriptor's link in /proc leads to: a path, "socket:[INODE]" or "terminal 3"."""
    name = os.readlink(link)
    if name in ("/dev/ptmx", "/dev/pts/ptmx", "anon_inode:inotify"):
        facts = _read("/fdinfo/".join(link.rsplit("/fd/", 1))).decode()
        if found := re.search(r"(?m)^(tty-index|lock):.*\s(\d+)$", facts):
            return f"{'watcher' if found[1] == 'lock' else 'terminal'} {found[2]}"
    return name


def without_standby(processes: list[Process]) -> list[Process]:
    return _without_one(STANDBY_NAME, processes)


def held_to_limits(processes: list[Process]) -> list[Process]:
    """The processes that count toward the limits.

    The standby and the saver do not, since their memory is the worker's own.
    """
    return _without_one(SAVER_NAME, without_standby(processes))


def _without_one(name: str, processes: list[Process]) -> list[Process]:
    """Leave out the oldest process that has this name. Any others that claim it stay."""
    named = [process for process in processes if process.name == name]
    oldest = min(named, key=lambda process: process.started, default=None)
    return [process for process in processes if process is not oldest]


def memory_in_use(processes: list[Process], cap: int) -> int:
    """The bytes of memory that these processes use together.

    Shared pages are slow to apportion, so that is done only if the plain sum passes `cap`.
    """
    total = sum(process.resident for process in processes)
    if total <= cap or len(processes) == 1:
        return total
    return max(sum(map(_share, processes)), *(process.resident for process in processes))


def kill_all(choose: Callable[[list[Process]], list[Process]]) -> None:
    """End those of the descendants that `choose` gives, until it gives none."""
    deadline = time.monotonic() + 10  # a process stuck in the kernel must not hold us for ever
    while time.monotonic() < deadline:
        doomed = choose(descendants())
        if not doomed:
            return
        for process in doomed:
            with contextlib.suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)
        time.sleep(0.001)


def _share(process: Process) -> int:
    try:
        return int(_read(f"{_proc}/{process.pid}/smaps_rollup").split(b"Pss:")[1].split()[0]) << 10
    except (OSError, IndexError):
        return process.resident if LINUX else 0  # so there, the largest alone is held to the limit


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


# Limits


@frozen
class Breach:
    """A limit that was passed, and whose processes grew the most: a deputy's, or 0 for our own."""

    cause: str
    owner: int


class Limits:
    """Checks a sandbox against its limits, which the worker, commands and jobs all share."""

    def __init__(self, resources: Resources, *, has_shared_memory: bool) -> None:
        self._resources = resources
        self._has_shared_memory = has_shared_memory
        self._known: list[Process] = []
        self._newest_pid = b""
        self._resident: dict[int, int] = {}  # by owner, at the last look
        self._forks = 1  # since they were last counted, the warden's own included

    def may_fork(self, deputies: Container[int]) -> bool:
        allowed = self._resources.processes
        if len(self._known) + self._forks >= allowed:
            self._known, self._forks = descendants(), 0
            # A worker bears the name of its standby or saver while it forks one, so it has room.
            if sum(map(len, self._trees(deputies).values())) >= allowed:
                return False
        self._forks += 1
        return True

    def look(
        self, deputies: Container[int], *, forks_are_seen: bool
    ) -> tuple[Breach | None, float]:
        """Check the limits. Returns any breach, and the seconds until the next look."""
        # An idle sandbox should not cost a scan of its threads. A process may be missed while it is
        # born or another ends, so a scan is believed only once it has been made twice.
        newest = newest_pid()
        if not newest or self._newest_pid != newest * 2:
            self._newest_pid = newest * 2 if self._newest_pid == newest else newest
            self._known = _descendants_quickly()
        else:
            self._known = [now for p in self._known if (now := read_process(p.pid))]
        trees = self._trees(deputies)
        everyone = [process for tree in trees.values() for process in tree]
        cap = self._resources.memory_mb << 20
        headroom = cap - self._shared_bytes() - memory_in_use(everyone, cap)
        latest = _LATEST if forks_are_seen else _WHILE_FORKS_ARE_UNSEEN
        pause = min(max(headroom / _FASTEST_GROWTH, _SOONEST), latest)
        before = self._resident
        self._resident = {owner: sum(p.resident for p in tree) for owner, tree in trees.items()}
        if headroom < 0:
            blame = {
                owner: (max(now - before.get(owner, 0), 0) >> 20, now)
                for owner, now in self._resident.items()
            }
            return Breach("memory", max(blame, key=blame.__getitem__)), pause
        most = self._resources.processes * (2 if forks_are_seen else 1)
        if len(everyone) > most or sum(process.threads for process in everyone) > MAX_THREADS:
            owner = max(trees, key=lambda owner: sum(p.threads for p in trees[owner]))
            return Breach("processes", owner), pause
        return None, pause

    def _trees(self, deputies: Container[int]) -> dict[int, list[Process]]:
        trees = by_deputy(self._known, deputies)
        return trees | {0: held_to_limits(trees[0])}

    def _shared_bytes(self) -> int:
        if not self._has_shared_memory:
            return 0
        usage = os.statvfs("/dev/shm")
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize
