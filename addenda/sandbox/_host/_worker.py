"""The host's handle on a worker, and waiting for its cell. All that a worker says is untrusted.

A cell that must stop is first interrupted. If it has not ended after `GRACE_SECONDS`, its worker is
given up for lost.
"""

import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from attrs import astuple, evolve

from addenda._util.log import ignoring
from addenda.context._events import CellStatus
from addenda.context._window import Bounds
from addenda.errors import SandboxError
from addenda.sandbox._cell import Capture, drain, output_pipe
from addenda.sandbox._host._bridge import MAX_CALLS_AT_ONCE, Bridge
from addenda.sandbox._host._wardens import Instance
from addenda.sandbox._protocol import (
    Garbage,
    Launch,
    ReportReader,
    Resources,
    WorkerSetup,
    receive_report,
    send_order,
    send_with,
    wait_until_taken,
)
from addenda.sandbox._reports import Report, read_report

# What a worker that has died, hung or gone wrong raises in the host.
LOST = (EOFError, OSError, Garbage)

GRACE_SECONDS = 1.0
_START_SECONDS = 60
_ANSWER_SECONDS = 10
_BURST_SECONDS = 0.001
_TICK_SECONDS = 0.05


class WorkerProcess:
    """The worker of one instance. `start` gives it a process, and another whenever that is lost."""

    def __init__(self, instance: Instance) -> None:
        self.instance, self._warden = instance, instance.warden
        self._open = contextlib.ExitStack()
        self._small_reads = 0
        self.lacks_the_dict = True  # as each new worker does, and each standby that takes over

    def close(self) -> None:
        """Close the connections to the worker, and its instance too."""
        with self._open, contextlib.closing(self.instance):
            self._close_channel()

    @property
    def brokered(self) -> bool:
        return self._warden.is_brokered

    def start(self, launch: Launch, setup: Callable[[], WorkerSetup]) -> None:
        """Start a worker with no variables, in place of any other."""
        self._open.close()
        self._close_channel()
        with contextlib.ExitStack() as handed_over:
            pipes = [output_pipe(), output_pipe()]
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
            self._warden.launch(launch, fds)
        try:
            self.send(astuple(setup()))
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

    def send(self, order: object, store: socket.socket | None = None) -> None:
        """Send an order. The socket `store` goes with an order to save or to restore."""
        self._small_reads = 0
        send_order(self._channel, order)
        if store:
            send_with(self._channel, b"s", [store.fileno()])

    def wait_until_taken(self, store: socket.socket) -> None:
        """Wait until the worker has the other end of `store`, where that must be waited for."""
        wait_until_taken(store, self._channel)

    def hang_up(self) -> None:
        """Make every later order fail, as if the worker had died."""
        with ignoring(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def receive(self) -> Any:
        return receive_report(self._channel)

    def poll(self, seconds: float, captures: tuple[Capture, Capture], bridge: Bridge) -> Any:
        """Serve a running cell for up to `seconds`. Returns its report once that has come."""
        busy = len(bridge.running) >= MAX_CALLS_AT_ONCE
        poll = (self._without_calls if busy else self._everything).poll
        ready = dict(poll(1 if busy else seconds * 1000))
        for fd, capture in zip(self._outputs, captures, strict=True):
            if fd in ready:
                if data := os.read(fd, 1 << 16):
                    capture.add(data)
                    self._let_output_gather(len(data))
                else:  # the cell closed it
                    self._everything.unregister(fd)
                    self._without_calls.unregister(fd)
        if self._channel.fileno() in ready:
            report = self._reader.feed(self._channel.recv(1 << 16))
            if report is not None and len(ready) > 1:
                self.drain(captures)
            return report
        if self._calls.fileno() in ready:
            self._small_reads = 0
            bridge.accept(self._calls)
        return None

    def drain(self, captures: tuple[Capture, Capture]) -> None:
        for fd, capture in zip(self._outputs, captures, strict=True):
            drain(fd, capture)

    def interrupt(self) -> None:
        self._warden.ask("interrupt")

    def kill(self) -> tuple[int | None, str | None]:
        """End all but the standby. Returns the worker's exit code, and the limit that it broke."""
        ended = self._warden.ask("kill")
        return ended["exit_code"], ended["cause"]

    def _close_channel(self) -> None:
        with ignoring(AttributeError):  # there has been none yet
            self._channel.close()

    def _let_output_gather(self, size: int) -> None:
        """Pause briefly after many small reads, so that output gathers in the pipe.

        A cell that prints many lines would lose most of its time if each one woke the host.
        """
        self._small_reads += size < 4096
        if self._small_reads > 20 and size < 1 << 15:
            time.sleep(_BURST_SECONDS)

    def _meet(self, seconds: float) -> tuple[int, int]:
        self.lacks_the_dict = True
        self._channel.settimeout(seconds)
        match receive_report(self._channel):
            case {"pid": int(pid), "cells": int(cells), "python": str(version)} as greeting:
                self.closed_files = bool(greeting.get("closed_files"))
                self.python_version = version[:20]
            case _:
                raise Garbage
        if not 0 < pid < 1 << 31:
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


class Watch:
    """Waits for one cell, serves its tool calls, and stops it at its time limit or when told."""

    def __init__(
        self,
        process: WorkerProcess,
        captures: tuple[Capture, Capture],
        bridge: Bridge,
        timeout: float | None,
        told_to_stop: Callable[[], bool],
    ) -> None:
        self.stopped: CellStatus | None = None
        self.lost = False
        self.raised: BaseException | None = None  # in the host, to be raised once the cell is over
        self._garbled = False
        self._process = process
        self._captures = captures
        self._bridge = bridge
        self._timeout = timeout
        self._told_to_stop = told_to_stop
        self._interrupt_at: list[float] = []
        self._give_up_at = float("inf")

    def wait(self, bounds: Bounds) -> Report | None:
        """Wait for the cell's report. Returns None if the worker must be killed."""
        while time.monotonic() < self._give_up_at:
            try:
                report = self._process.poll(_TICK_SECONDS, self._captures, self._bridge)
                if report is not None:
                    if self.stopped:
                        self._bridge.abandon()
                    return read_report(report, bounds)
                self._hurry()
            except (*LOST, SandboxError) as error:
                self._garbled = isinstance(error, Garbage)
                break
            except BaseException as error:  # such as a Ctrl-C
                if self.raised and isinstance(error, KeyboardInterrupt):
                    break
                self.raised = self.raised or error
                self._begin_stopping("interrupted")
        self.lost = True
        self._bridge.abandon()
        return None

    @property
    def why_stopped(self) -> str:
        if self.stopped == "timeout":
            return f"TimeoutError: the cell was stopped after {self._timeout:g} s"
        return "KeyboardInterrupt: the cell was stopped from outside"

    def outcome(self, report: Report) -> tuple[CellStatus, Report]:
        """How the cell that gave `report` ended, and the report with what the model must know."""
        if self.stopped:
            where = (report.error or "").removesuffix("KeyboardInterrupt").rstrip("\n")
            report = evolve(report, error=f"{where}\n{self.why_stopped}.".lstrip("\n"))
            return self.stopped, report.noting("all variables are kept, as the cell left them")
        if report.error is None:
            return "ok", report
        if report.kept:
            report = report.noting(f"assigned before the error, and kept: {', '.join(report.kept)}")
        return "refused" if report.refused else "error", report

    def kill(self, limits: Resources) -> tuple[CellStatus, str]:
        """End the worker that was given up for lost, and say what became of its cell."""
        code, broken_limit = None, None
        with ignoring(SandboxError):
            code, broken_limit = self._process.kill()
        if broken_limit == "memory":
            return "memory", f"MemoryError: the cell was killed for passing {limits.memory_mb} MB."
        if broken_limit == "disk":
            return "crashed", f"The cell was killed for filling over {limits.disk_mb:,} MB of disk."
        if broken_limit:
            return "crashed", "The cell was killed for starting too many processes or threads."
        if self.stopped:
            return self.stopped, f"{self.why_stopped}, and had to be killed."
        if self._garbled:
            return "crashed", "The cell garbled the worker's link to the host, and was killed."
        if code is None:
            return "crashed", "The sandbox was killed from outside."
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
        return "crashed", f"The cell crashed the interpreter ({how})."

    def _hurry(self) -> None:
        if self._told_to_stop():
            self._begin_stopping("interrupted")
        elif self._timeout is not None and self._bridge.clock.elapsed >= self._timeout:
            self._begin_stopping("timeout")
        if self._interrupt_at and time.monotonic() >= self._interrupt_at[0]:
            del self._interrupt_at[0]
            self._process.interrupt()

    def _begin_stopping(self, why: CellStatus) -> None:
        if not self.stopped:
            now = time.monotonic()
            self.stopped, self._give_up_at = why, now + GRACE_SECONDS
            # Twice, since the first may arrive before the cell has begun.
            self._interrupt_at = [now, now + GRACE_SECONDS / 2]
