"""The processes beneath a warden. It is their subreaper, so none can slip away by orphaning."""

import contextlib
import os
import signal
import time

from attrs import frozen

from addenda.sandbox._launch import SAVER_NAME, STANDBY_NAME

_PAGE = os.sysconf("SC_PAGE_SIZE")


@frozen
class Process:
    pid: int
    name: str
    parent: int
    zombie: bool
    threads: int
    resident: int
    started: int


def read_process(pid: int) -> Process | None:
    try:
        before, _, after = _read(f"/proc/{pid}/stat").rpartition(b") ")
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


def descendants() -> list[Process]:
    """Empty where there is no /proc."""
    children: dict[int, list[Process]] = {}
    with contextlib.suppress(OSError):
        for entry in os.listdir("/proc"):
            if entry.isdigit() and (process := read_process(int(entry))):
                children.setdefault(process.parent, []).append(process)
    found = list(children.get(os.getpid(), ()))
    for process in found:
        found += children.pop(process.pid, ())
    return [process for process in found if not process.zombie]


def is_descendant(pid: int) -> bool:
    while process := read_process(pid):
        if process.parent == os.getpid():
            return True
        pid = process.parent
    return False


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


def kill_all(*, spare_standby: bool) -> None:
    deadline = time.monotonic() + 10  # a process stuck in the kernel must not hold us for ever
    while time.monotonic() < deadline:
        doomed = without_standby(descendants()) if spare_standby else descendants()
        if not doomed:
            return
        for process in doomed:
            with contextlib.suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)
        time.sleep(0.001)


def _share(process: Process) -> int:
    try:
        return int(_read(f"/proc/{process.pid}/smaps_rollup").split(b"Pss:")[1].split()[0]) << 10
    except (OSError, IndexError):
        return process.resident


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)
