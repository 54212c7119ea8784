"""The processes beneath a warden. It is their subreaper, so none can slip away by orphaning."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Container, Iterator

from attrs import frozen

from addenda.sandbox._launch import SAVER_NAME, STANDBY_NAME

_PAGE = os.sysconf("SC_PAGE_SIZE")
_proc = "/proc"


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
    """Of `root`, or of this process. Parents come first. Empty where there is no /proc."""
    children: dict[int, list[Process]] = {}
    with contextlib.suppress(OSError):
        for entry in os.listdir(_proc):
            if entry.isdigit() and (process := read_process(int(entry))):
                children.setdefault(process.parent, []).append(process)
    found = list(children.get(root or os.getpid(), ()))
    for process in found:
        found += children.pop(process.pid, ())
    return [process for process in found if not process.zombie]


def by_deputy(processes: list[Process], deputies: Container[int]) -> dict[int, list[Process]]:
    """Under the deputy that each descends from, or else under 0. Deputies themselves are not in."""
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


def is_descendant(pid: int) -> bool:
    return any(process.parent == os.getpid() for process in lineage(pid))


def newest_pid() -> bytes:
    """While this stays the same, nothing has forked."""
    try:
        return _read(f"{_proc}/loadavg").split()[-1]
    except (OSError, IndexError):
        return b""


def sockets_beneath(root: int) -> set[int]:
    """The inodes of the sockets that the descendants of `root` hold."""
    inodes = set()
    for folder in (f"{_proc}/{process.pid}/fd" for process in descendants(root)):
        with contextlib.suppress(OSError):
            for fd in os.listdir(folder):
                with contextlib.suppress(OSError):
                    if (target := os.readlink(f"{folder}/{fd}")).startswith("socket:["):
                        inodes.add(int(target.removeprefix("socket:[")[:-1]))
    return inodes


def without_standby(processes: list[Process]) -> list[Process]:
    return _without_one(STANDBY_NAME, processes)


def held_to_limits(processes: list[Process]) -> list[Process]:
    """All but the standby and the saver, whose memory is the worker's own."""
    return _without_one(SAVER_NAME, without_standby(processes))


def _without_one(name: str, processes: list[Process]) -> list[Process]:
    """Only the oldest is believed, however many claim the name."""
    named = [process for process in processes if process.name == name]
    oldest = min(named, key=lambda process: process.started, default=None)
    return [process for process in processes if process is not oldest]


def memory_in_use(processes: list[Process], cap: int) -> int:
    """Bytes. Shared pages are slow to apportion, so that is done only where it could matter."""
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
        return process.resident


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)
