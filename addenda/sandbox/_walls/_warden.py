"""The warden: the unconfined parent of one confined process tree.

It runs none of the model's code. It starts the tree, brokers its system calls, holds it to its
limits, and ends it when told to or when the host is gone, however the host went.

A sandbox's first warden has the worker. For each command or job it forks a deputy: a warden in the
same namespaces, with a tree that can be ended by itself. The first brokers the calls
and keeps the limits for all.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import time
from collections.abc import Callable, Sequence

from attrs import asdict, evolve

from addenda.sandbox._protocol import (
    CALLS_FD,
    Capabilities,
    Launch,
    Recording,
    Walls,
    WardenSetup,
    own_loopback,
    pack_order,
    pack_report,
    receive_order,
    send_with,
)
from addenda.sandbox._walls import _confine, _linux, _namespaces, _tree
from addenda.sandbox._walls._broker import Approvals, Broker
from addenda.sandbox._walls._descriptors import Copies
from addenda.sandbox._walls._sockets import Sockets
from addenda.sandbox._walls._tree import Breach, Limits
from addenda.sandbox._writes._writer import Writer

_BETWEEN_LOOKS_AT_FILES = 0.01  # seconds, so that a stream of writes wakes the warden seldom


class Warden:
    """Starts, watches and ends one process tree, on the host's orders.

    `whole_proc` is the descriptor from `_namespaces.enter`, if that was called. A deputy gets
    `to_first`, on which it hands its broker's listener to the first warden.
    """

    def __init__(
        self,
        work: Callable[[str], None],
        capabilities: Capabilities,
        whole_proc: int | None,
        to_first: socket.socket | None = None,
    ) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        _linux.adopt_orphans()
        self._work, self._capabilities, self._whole_proc = work, capabilities, whole_proc
        self._sockets = Sockets(Copies(can_copy=capabilities.copies_descriptors))
        self._limits: Limits | None = None  # a deputy has none
        self._deputies: set[int] = set()
        self._unborn: tuple[int, socket.socket] | None = None
        self._brokers: dict[int, Broker] = {}  # by their listeners
        self._writer: Writer | None = None
        self._from_deputies, self._for_deputies = socket.socketpair()
        self._to_first = to_first
        self._folders: list[str] = []  # to be removed at the end
        self._held: list[int] = []
        self._sent: socket.socket | None = None  # stays open until the host is sure to have it
        self._leader = 0  # the process that the host talks to
        self._is_worker = self._forks_are_seen = False
        self._exit_code: int | None = None
        self._cause: str | None = None
        self._next_look = float("inf")
        self._files_rest_until = 0.0

    def prepare(self) -> None:
        """Fork the first child and warm up while nobody waits, so that a start is quick."""
        self._unborn = _confine.fork_waiting(self._work)
        _confine.rehearse()

    def serve(self, control: socket.socket) -> None:
        socket.recv_fds(control, 1, 1)  # a lifeline, to be held open for as long as we live
        opening: WardenSetup = receive_order(control)
        self._resources = opening.resources
        if not self._to_first:
            self._open(opening)
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            _reply(control, asdict(self._capabilities))
            while True:
                self._attend(control, woken)
        except (EOFError, ConnectionError, KeyboardInterrupt):
            pass
        finally:
            self._kill_everything()
            if self._writer:
                self._writer.end_ledger(0, set(), is_last=True)
            for folder in self._folders:
                _remove(folder)
            control.close()  # now, since taking the namespaces down is slow

    def _open(self, opening: WardenSetup) -> None:
        _confine.prepare_to_broker()
        self._folders += filter(None, [opening.temp])
        self._sockets.for_ipv4, self._sockets.for_ipv6 = own_loopback(opening.temp or "")
        # /dev/shm gets half the memory, so its files alone never keep the sandbox past its limit.
        wanted = self._capabilities.namespaces and opening.own_shared_memory
        mounted = wanted and _namespaces.mount_shared_memory(opening.resources.memory_mb // 2)
        self._capabilities = evolve(self._capabilities, shared_memory=mounted)
        self._limits = Limits(opening.resources, has_shared_memory=mounted)

    def _attend(self, control: socket.socket, woken: int) -> None:
        poll, now, until = select.poll(), time.monotonic(), self._next_look
        watched = [control.fileno(), woken, self._from_deputies.fileno(), *self._brokers]
        if (file_events := self._writer.open_files.events if self._writer else -1) >= 0:
            if now < self._files_rest_until:
                until = min(until, self._files_rest_until)
            else:
                watched.append(file_events)
        for fd in watched:
            poll.register(fd, select.POLLIN)
        ready = dict(poll.poll(min(max(until - now, 0), 60) * 1000))
        for listener in ready.keys() & self._brokers.keys():
            if ready[listener] & select.POLLIN:
                self._brokers[listener].answer_all()
            else:  # all its processes have ended
                self._brokers.pop(listener).close()
        if self._from_deputies.fileno() in ready:
            listener, line = socket.recv_fds(self._from_deputies, 1, 2)[1]
            with socket.socket(fileno=line) as deputy, contextlib.suppress(EOFError):
                self._add_broker(listener, *receive_order(deputy))
        if file_events in ready:
            self._files_rest_until = time.monotonic() + _BETWEEN_LOOKS_AT_FILES
            self._look_at_files()
        if woken in ready:
            signals = os.read(woken, 4096)
            for cause in (
                cause for cause, number in _confine.SIGNAL_FOR.items() if number in signals
            ):
                self._kill_tree(cause)
            self._reap()
        if control.fileno() in ready:
            _, fds, _, _ = socket.recv_fds(control, 1, 8)
            self._obey(control, receive_order(control), fds)
        if self._limits and time.monotonic() >= self._next_look:
            self._look(self._limits)

    def _obey(self, control: socket.socket, order: object, fds: list[int]) -> None:
        if self._sent:
            self._sent.close()
        match order:
            case Launch() as launch:
                return _reply(control, self._start(launch, fds))
            case ("listen", str(host), int(port)):
                return self._listen(control, host, port)
            case ("socket", int(family)):
                with contextlib.suppress(OSError), socket.socket(family) as made:
                    return _reply(control, {}, [made.fileno()])
            case "addresses":
                return _reply(control, {"addresses": self._sockets.listening()[:200]})
            case "deputy":
                self._fork_deputy(*fds)
            case ("make writes", Recording() | None as recording):
                self._writer = Writer(recording, self._resources, *fds)
            case ("end ledger", int(room)) if self._writer:
                running = {broker.deputy for broker in self._brokers.values() if broker.deputy}
                self._writer.end_ledger(room, running)
            case ("remove at the end", str(folder)):
                self._folders.append(folder)
            case "interrupt":
                self._signal_leader(signal.SIGINT)
            case ("follow", int(pid)) if _tree.is_descendant(pid):
                self._leader, self._exit_code, self._cause = pid, None, None
            case "kill" if self._exit_code is not None and self._to_first:
                # A command has ended. What it told to end gets a moment, and the rest is named.
                deadline = time.monotonic() + 0.5
                while (left := _tree.descendants()) and time.monotonic() < deadline:
                    time.sleep(0.01)
                self._kill_tree()
                ended = {"exit_code": self._exit_code, "cause": self._cause}
                return _reply(control, ended | {"killed": sorted({p.name for p in left})[:10]})
            case "kill":
                self._kill_tree()
        self._reap()
        return _reply(control, {"exit_code": self._exit_code, "cause": self._cause})

    def _start(self, launch: Launch, fds: list[int]) -> dict[str, object]:
        if self._leader:
            self._is_worker = False  # so its standby goes too
            self._kill_tree()
        pid, child = self._unborn or _confine.fork_waiting(self._work)
        self._unborn, self._leader = None, pid
        self._is_worker, self._exit_code, self._cause = launch.is_worker, None, None
        has_network = self._capabilities.namespaces or (launch.walls and launch.walls.network)
        self._sockets.is_on_hosts_loopback = not has_network
        if launch.walls:
            self._hold([f"/proc/{pid}", *launch.walls.read, *launch.walls.write])
        with child, contextlib.ExitStack() as handed_over:
            for fd in fds:
                handed_over.callback(os.close, fd)
            socket.send_fds(child, [b"l"], fds)
            child.sendall(pack_order((launch, self._resources, self._capabilities)))
            if launch.walls:
                _linux.drop_capabilities()
            said, listeners, _, _ = socket.recv_fds(child, 1024, 1)
            if said != _confine.READY:
                return {"error": said.decode(errors="replace") or "it died while being confined"}
            if listeners:
                self._broker_for(launch, listeners[0], fds)
        self._forks_are_seen = bool(listeners and launch.walls and launch.walls.brokers_forks)
        self._look_soon()
        return {"brokered": bool(listeners), "group": pid}

    def _broker_for(self, launch: Launch, listener: int, fds: list[int]) -> None:
        """Have the first warden answer the calls of the process that was just started."""
        assert launch.walls
        approvals = None
        if launch.is_worker:
            calls = socket.socket(fileno=os.dup(fds[CALLS_FD - 1]))
            approvals = Approvals(launch.walls, calls, starts_by_exec=launch.argv is not None)
        if not self._to_first:
            return self._add_broker(listener, launch.walls, 0, approvals)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._to_first, [b"b"], [listener, theirs.fileno()])
            ours.sendall(pack_order((launch.walls, os.getpid())))
        return os.close(listener)

    def _add_broker(
        self, listener: int, walls: Walls, deputy: int, approvals: Approvals | None = None
    ) -> None:
        self._brokers[listener] = Broker(
            listener, walls, deputy, self._writer, self._sockets, approvals, self._may_fork
        )

    def _hold(self, paths: list[str]) -> None:
        """Keep these paths open, in place of those that were held before.

        In /proc, and on the drives that WSL shares, Landlock's rule for a path lapses otherwise.
        """
        while self._held:
            os.close(self._held.pop())
        for path in paths:
            with contextlib.suppress(OSError):
                self._held.append(os.open(path, os.O_PATH))

    def _listen(self, control: socket.socket, host: str, port: int) -> None:
        """Make this address of the loopback a way out. Replies with a socket, if one is needed."""
        if port and not self._capabilities.namespaces:  # it is the host's own loopback
            self._sockets.open_addresses.add((host, port))
            return _reply(control, {})
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            server = socket.create_server((host, port), family=family, backlog=512)
        except OSError:
            return _reply(control, {})
        self._sent = server
        self._sockets.open_addresses.add(server.getsockname()[:2])
        return _reply(control, {}, [server.fileno()])

    def _fork_deputy(self, control: int) -> None:
        if pid := os.fork():
            os.close(control)
            self._deputies.add(pid)
            self._look_soon()
            return
        try:
            signal.set_wakeup_fd(-1)
            for number in _confine.SIGNAL_FOR.values():
                signal.signal(number, lambda *_: None)
            line = self._for_deputies
            _confine.close_all_but({0, 1, 2, control, self._whole_proc or 0, line.fileno()})
            deputy = Warden(self._work, self._capabilities, self._whole_proc, line)
            deputy.serve(socket.socket(fileno=control))
        finally:
            os._exit(0)

    def _may_fork(self) -> bool:
        self._look_soon()
        return self._limits is None or self._limits.may_fork(self._deputies)

    def _look_soon(self) -> None:
        if self._limits:
            self._next_look = min(self._next_look, time.monotonic() + 0.05)

    def _look(self, limits: Limits) -> None:
        forks_are_seen = self._forks_are_seen and not self._deputies
        breach, pause = limits.look(self._deputies, forks_are_seen=forks_are_seen)
        self._next_look = time.monotonic() + pause
        if breach:
            self._end_tree_of(breach)
        self._sockets.copies.sweep()
        self._look_at_files()  # a write through a mapping brings no event

    def _look_at_files(self) -> None:
        if self._writer and (owner := self._writer.look()) is not None:
            self._end_tree_of(Breach("disk", owner))

    def _end_tree_of(self, breach: Breach) -> None:
        """End the tree that has passed a limit."""
        if not breach.owner:
            self._kill_tree(breach.cause)
        elif breach.owner in self._deputies:
            os.kill(breach.owner, _confine.SIGNAL_FOR[breach.cause])

    def _signal_leader(self, number: int) -> None:
        if self._leader and self._exit_code is None:  # not yet reaped, so the pid is still its own
            with contextlib.suppress(OSError):
                os.kill(self._leader, number)

    def _kill_tree(self, cause: str | None = None) -> None:
        """End our own processes, except a worker's standby. The deputies' go on."""

        def doomed(processes: list[_tree.Process]) -> list[_tree.Process]:
            own = _tree.by_deputy(processes, self._deputies)[0]
            return _tree.without_standby(own) if self._is_worker else own

        self._cause = cause or self._cause
        if self._leader and not _linux.LINUX:  # where orphans are no longer its descendants
            with contextlib.suppress(OSError):
                os.killpg(self._leader, signal.SIGKILL)
        elif self._leader and self._exit_code is None and not self._is_worker:
            with contextlib.suppress(OSError):  # the whole group at once outruns a fork bomb
                if (group := os.getpgid(self._leader)) != os.getpgrp():
                    os.killpg(group, signal.SIGKILL)
        self._signal_leader(signal.SIGKILL)
        _tree.kill_all(doomed)
        self._reap()

    def _kill_everything(self) -> None:
        self._is_worker, self._deputies = False, set()
        if self._capabilities.namespaces and os.getpid() == 1:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(-1, signal.SIGKILL)  # all others in the namespace, and no more
                while os.wait():
                    pass
        else:
            self._kill_tree()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                self._deputies.discard(child[0])
                if child[0] == self._leader:
                    self._exit_code = os.waitstatus_to_exitcode(child[1])


def _reply(control: socket.socket, report: dict[str, object], fds: Sequence[int] = ()) -> None:
    send_with(control, pack_report(report), fds)


def _remove(folder: str) -> None:
    with contextlib.suppress(OSError, RecursionError):
        os.chmod(folder, 0o700)
        for parent, folders, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)
