"""Holding a sandbox to its limits on memory, processes and threads, by looking at it often."""

import os
from collections.abc import Container

from attrs import frozen

from addenda.sandbox._launch import Resources
from addenda.sandbox._walls import _tree

MAX_THREADS = 4096
_FASTEST_GROWTH = 4 << 30  # bytes a second; looks are spaced so that this cannot far overshoot
_SOONEST, _WHILE_FORKS_ARE_UNSEEN, _LATEST = 0.02, 0.05, 1.0


@frozen
class Breach:
    """A limit that was passed, and whose processes grew the most: a deputy's, or 0 for our own."""

    cause: str
    owner: int


class Limits:
    """The worker, commands and jobs all count toward the same limits."""

    def __init__(self, resources: Resources, *, has_shared_memory: bool) -> None:
        self._resources = resources
        self._has_shared_memory = has_shared_memory
        self._known: list[_tree.Process] = []
        self._newest_pid = b""
        self._resident: dict[int, int] = {}  # by owner, at the last look
        self._forks = 1  # since they were last counted, the warden's own included

    def may_fork(self, deputies: Container[int]) -> bool:
        allowed = self._resources.processes
        if len(self._known) + self._forks >= allowed:
            self._known, self._forks = _tree.descendants(), 0
            # A worker bears the name of its standby or saver while it forks one, so it has room.
            if sum(map(len, self._trees(deputies).values())) >= allowed:
                return False
        self._forks += 1
        return True

    def look(
        self, deputies: Container[int], *, forks_are_seen: bool
    ) -> tuple[Breach | None, float]:
        """Also gives the seconds until the next look."""
        # An idle sandbox should not cost a scan of every process. One that is being born may be
        # missed, so a scan is believed only once it has been made twice.
        newest = _tree.newest_pid()
        if self._newest_pid != newest * 2:
            self._newest_pid = newest * 2 if self._newest_pid == newest else newest
            self._known = _tree.descendants()
        else:
            self._known = [now for p in self._known if (now := _tree.read_process(p.pid))]
        trees = self._trees(deputies)
        everyone = [process for tree in trees.values() for process in tree]
        cap = self._resources.memory_mb << 20
        headroom = cap - self._shared_bytes() - _tree.memory_in_use(everyone, cap)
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

    def _trees(self, deputies: Container[int]) -> dict[int, list[_tree.Process]]:
        trees = _tree.by_deputy(self._known, deputies)
        return trees | {0: _tree.held_to_limits(trees[0])}

    def _shared_bytes(self) -> int:
        if not self._has_shared_memory:
            return 0
        usage = os.statvfs("/dev/shm")
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize
