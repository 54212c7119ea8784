"""The warden: the unconfined parent of one confined process tree.

It runs none of the model's code. It starts the tree, brokers its system calls, holds it to its
limits, and ends it when told to or when the host is gone, however the host went.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import time
from collections.abc import Callable

from addenda.sandbox._channel import pack_order, pack_report, receive_order
from addenda.sandbox._launch import Launch
from addenda.sandbox._walls import _confine, _linux, _tree
from addenda.sandbox._walls._broker import Broker

MAX_THREADS = 4096
_FASTEST_GROWTH = 4 << 30  # bytes a second; looks are spaced so that this cannot far overshoot


class Warden:
    def __init__(self, work: Callable[[str], None]) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        _linux.prctl(_linux.PR_SET_CHILD_SUBREAPER, 1)
        self._work = work
        self._unborn: tuple[int, socket.socket] | None = _confine.fork_waiting(work)
        _confine.rehearse()
        self._launch: Launch | None = None
        self._broker: Broker | None = None
        self._leader = 0  # the process that the host talks to
        self._session = 0
        self._exit_code: int | None = None
        self._cause: str | None = None
        self._known: list[_tree.Process] = []
        self._forks = 0  # allowed since a fork last had them counted; a look may miss the newest
        self._scans_due = 0
        self._next_look = 0.0

    def serve(self, control: socket.socket) -> None:
        self._control = control
        socket.recv_fds(control, 1, 1)  # a lifeline, to be held open for as long as we live
        self._host_pid, self._temp = receive_order(control)
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            while True:
                self._attend(woken)
        except (EOFError, ConnectionError, ProcessLookupError, KeyboardInterrupt):
            pass
        finally:
            self._kill(spare_standby=False)
            if self._temp:
                _remove(self._temp)

    def _attend(self, woken: int) -> None:
        poll = select.poll()
        for fd in (
            self._control.fileno(),
            woken,
            *([self._broker.listener] if self._broker else []),
        ):
            poll.register(fd, select.POLLIN)
        ready = dict(poll.poll(max(self._next_look - time.monotonic(), 0) * 1000))
        if self._broker and (events := ready.get(self._broker.listener)):
            self._broker.answer() if events & select.POLLIN else self._dismiss_broker()
        if woken in ready:
            os.read(woken, 4096)
            self._reap()
        if self._control.fileno() in ready:
            _, fds, _, _ = socket.recv_fds(self._control, 1, 8)
            self._control.sendall(pack_report(self._obey(receive_order(self._control), fds)))
        if time.monotonic() >= self._next_look:
            with contextlib.suppress(PermissionError):
                os.kill(self._host_pid, 0)  # a fork of the host may be holding the socket open
            self._next_look = time.monotonic() + self._look()

    def _obey(self, order: object, fds: list[int]) -> dict[str, object]:
        match order:
            case Launch() as launch:
                return self._start(launch, fds)
            case "interrupt":
                self._signal_leader(signal.SIGINT)
            case ("follow", int(pid)) if self._owns(pid):
                self._leader, self._exit_code, self._cause = pid, None, None
            case ("kill", bool(spare_standby)):
                self._kill(spare_standby)
        self._reap()
        return {"exit_code": self._exit_code, "cause": self._cause}

    def _start(self, launch: Launch, fds: list[int]) -> dict[str, object]:
        if self._launch:
            self._kill(spare_standby=False)
            self._dismiss_broker()
        pid, child = self._unborn or _confine.fork_waiting(self._work)
        self._unborn, self._leader, self._session = None, pid, pid
        self._launch, self._exit_code, self._cause = launch, None, None
        with child:
            socket.send_fds(child, [b"l"], fds)
            child.sendall(pack_order(launch))
            for fd in fds:
                os.close(fd)
            if launch.walls:
                _linux.drop_capabilities()
            said, listeners, _, _ = socket.recv_fds(child, 1024, 1)
        if said != _confine.READY:
            return {"error": said.decode(errors="replace") or "it died while being confined"}
        if listeners and launch.walls:
            self._broker = Broker(listeners[0], launch.walls.write, self._may_fork)
        self._known, self._forks, self._scans_due = [], 1, 1
        self._next_look = time.monotonic() + 0.05
        return {"brokered": bool(listeners), "group": pid}

    def _may_fork(self) -> bool:
        assert self._launch
        allowed = self._launch.resources.processes
        if len(self._known) + self._forks >= allowed:
            self._known, self._forks = _tree.descendants(), 0
            # A worker bears the standby's name while it forks one, so that fork always has room.
            if len(_tree.held_to_limits(self._known)) >= allowed:
                return False
        self._forks += 1
        self._scans_due = 2  # the first may come before the fork has finished
        self._next_look = min(self._next_look, time.monotonic() + 0.1)
        return True

    def _look(self) -> float:
        """Hold the tree to its limits. Returns the seconds until the next look."""
        if self._launch is None:
            return 1
        sees_forks = self._broker is not None and self._launch.is_worker
        if self._scans_due or not sees_forks:
            self._known = _tree.descendants()
            self._scans_due = max(self._scans_due - 1, 0)
        else:  # an idle sandbox should not cost a scan of every process on the machine
            self._known = [now for p in self._known if (now := _tree.read_process(p.pid))]
        working, limits = _tree.held_to_limits(self._known), self._launch.resources
        headroom = (cap := limits.memory_mb << 20) - _tree.memory_in_use(working, cap)
        crowded = len(working) > limits.processes * (2 if sees_forks else 1)
        if headroom < 0 or crowded or sum(p.threads for p in working) > MAX_THREADS:
            self._cause = "memory" if headroom < 0 else "processes"
            self._kill(spare_standby=self._launch.is_worker)
        return min(max(headroom / _FASTEST_GROWTH, 0.02), 1 if self._launch.is_worker else 0.05)

    def _owns(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            return _tree.is_descendant(pid) if _linux.LINUX else os.getsid(pid) == self._session
        return False

    def _signal_leader(self, number: int) -> None:
        if self._leader and self._exit_code is None:  # not yet reaped, so the pid is still its own
            with contextlib.suppress(OSError):
                os.kill(self._leader, number)

    def _kill(self, spare_standby: bool) -> None:
        if self._leader and self._exit_code is None and not spare_standby:
            with contextlib.suppress(OSError):  # the whole group at once outruns a fork bomb
                if (group := os.getpgid(self._leader)) != os.getpgrp():
                    os.killpg(group, signal.SIGKILL)
        self._signal_leader(signal.SIGKILL)
        _tree.kill_all(spare_standby=spare_standby)
        self._reap()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._leader:
                    self._exit_code = os.waitstatus_to_exitcode(child[1])

    def _dismiss_broker(self) -> None:
        if self._broker:
            os.close(self._broker.listener)
            self._broker = None


def _remove(folder: str) -> None:
    with contextlib.suppress(OSError, RecursionError):
        os.chmod(folder, 0o700)
        for parent, folders, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)
