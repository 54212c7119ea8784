"""The host's handle on a worker process. All that comes from it is untrusted data."""

import contextlib
import os
import select
import shutil
import socket
import tempfile
from collections.abc import Sequence
from typing import Any

from addenda.errors import SandboxError
from addenda.sandbox._access import Access
from addenda.sandbox._bridge import MAX_CALLS_AT_ONCE, Bridge
from addenda.sandbox._channel import Garbage, ReportReader, pack_order, receive_report, spin
from addenda.sandbox._interpreter import boot_command, borrowed_packages
from addenda.sandbox._launch import Launch
from addenda.sandbox._output import Capture, drain
from addenda.sandbox._spawn import WardenHandle

# What a worker that has died, hung or gone wrong raises in the host.
LOST = (EOFError, OSError, Garbage)

_START_SECONDS = 60
_ANSWER_SECONDS = 10


class WorkerProcess:
    def __init__(self, access: Access, policy: str, slots: Sequence[int] = ()) -> None:
        self._slots = slots
        self._access = access
        self._policy = policy
        self._open = contextlib.ExitStack()
        self.temp = os.path.realpath(tempfile.mkdtemp(prefix="addenda-"))
        self._warden = WardenHandle(self.temp)
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def start(self) -> None:
        """Start a worker with no variables, in place of any other."""
        self._open.close()
        with contextlib.ExitStack() as handed_over:
            pipes = [os.pipe(), os.pipe()]
            pairs = [socket.socketpair() for _ in range(3)]
            for ours, theirs in pipes:
                self._open.callback(os.close, ours)
                handed_over.callback(os.close, theirs)
            self._outputs = [ours for ours, _ in pipes]
            self._channel, self._calls, self._revival = (
                self._open.enter_context(ours) for ours, _ in pairs
            )
            fds = [fd for _, fd in pipes] + [
                handed_over.enter_context(s).fileno() for _, s in pairs
            ]
            saving_with = borrowed_packages()["cloudpickle"] if self._slots else None
            folder = str(self._access.workspace or self.temp)
            self._channel.sendall(pack_order((self._policy, folder, saving_with)))
            started = self._warden.ask(self._launch(folder), [*fds, *self._slots])
        if "error" in started:
            raise SandboxError(f"the sandbox could not start: {started['error']}")
        self.brokered = bool(started["brokered"])
        try:
            self._meet(_START_SECONDS)
        except LOST:
            said = Capture(2000)
            self.drain((said, said))
            last_line = said.text().strip().rpartition("\n")[2]
            raise SandboxError(f"the sandbox's Python did not start: {last_line}") from None

    def revive(self) -> int | None:
        """Let the standby take over. Returns how many cells it has run, or None if it is gone."""
        ours, theirs = socket.socketpair()
        self._channel.close()
        self._channel = ours
        try:
            with theirs:
                socket.send_fds(self._revival, [b"r"], [theirs.fileno()])
            pid, cells = self._meet(_ANSWER_SECONDS)
        except LOST:
            return None
        self._warden.ask(("follow", pid))
        return cells

    def send(self, order: object) -> None:
        self._channel.sendall(pack_order(order))

    def receive(self) -> Any:
        return receive_report(self._channel)

    def poll(self, seconds: float, captures: tuple[Capture, Capture], bridge: Bridge) -> Any:
        """Serve a running cell for up to `seconds`. Returns its report once that has come."""
        busy = len(bridge.running) >= MAX_CALLS_AT_ONCE
        poll = (self._without_calls if busy else self._everything).poll
        # With an event loop in the process, spinning would take the interpreter from it.
        ready = dict((not bridge.loop and spin(poll)) or poll(1 if busy else seconds * 1000))
        for fd, capture in zip(self._outputs, captures, strict=True):
            if fd in ready:
                if data := os.read(fd, 1 << 16):
                    capture.add(data)
                else:  # the cell closed it
                    self._everything.unregister(fd)
                    self._without_calls.unregister(fd)
        if self._channel.fileno() in ready:
            report = self._reader.feed(self._channel.recv(1 << 16))
            if report is not None and len(ready) > 1:
                self.drain(captures)
            return report
        if self._calls.fileno() in ready:
            bridge.accept(self._calls)
        return None

    def drain(self, captures: tuple[Capture, Capture]) -> None:
        for fd, capture in zip(self._outputs, captures, strict=True):
            drain(fd, capture)

    def interrupt(self) -> None:
        self._warden.ask("interrupt")

    def kill(self) -> tuple[int | None, str | None]:
        """End all but the standby. Returns the worker's exit code, and the limit that it broke."""
        ended = self._warden.ask(("kill", True))
        return ended["exit_code"], ended["cause"]

    def close(self) -> None:
        self._warden.close()
        self._open.close()
        with contextlib.suppress(AttributeError):
            self._channel.close()
        with contextlib.suppress(RecursionError):
            shutil.rmtree(self.temp, ignore_errors=True)  # in case the warden was killed

    def _launch(self, folder: str) -> Launch:
        access = self._access
        role = "confined-worker" if access.level == "kernel" else "worker"
        env = {"HOME": self.temp, "TMPDIR": self.temp, "USER": "sandbox", "LANG": "C.UTF-8"}
        return Launch(
            role="worker",
            argv=boot_command(str(access.python), role) if access.python else None,
            cwd=folder,
            env=env | {"MPLBACKEND": "agg"},
            walls=access.walls(self.temp),
            limits=access.limits,
        )

    def _meet(self, seconds: float) -> tuple[int, int]:
        self._channel.settimeout(seconds)
        match receive_report(self._channel):
            case {"pid": int(pid), "cells": int(cells), "python": str(version)} as greeting:
                self.closed_files = bool(greeting.get("closed_files"))
                self.python_version = version[:20]
            case _:
                raise Garbage
        self._channel.settimeout(_ANSWER_SECONDS)
        self._reader = ReportReader()
        self._everything, self._without_calls = select.poll(), select.poll()
        # The channel is looked at first, so when its report is there, all earlier output is too.
        for fd in (self._channel.fileno(), *self._outputs):
            self._everything.register(fd, select.POLLIN)
            self._without_calls.register(fd, select.POLLIN)
        self._everything.register(self._calls, select.POLLIN)
        return pid, cells
