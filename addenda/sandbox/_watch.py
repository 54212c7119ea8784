"""Waiting for one cell: first an interrupt, and if that is not enough, giving it up for lost."""

import signal
import time
from collections.abc import Callable

from attrs import evolve

from addenda._util.log import ignoring
from addenda.context._api import Bounds, CellStatus
from addenda.errors import SandboxError
from addenda.sandbox._bridge import Bridge
from addenda.sandbox._channel import Garbage
from addenda.sandbox._launch import Resources
from addenda.sandbox._output import Capture
from addenda.sandbox._process import LOST, WorkerProcess
from addenda.sandbox._reports import Report, read_report

GRACE_SECONDS = 1.0
_TICK_SECONDS = 0.05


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
        """The cell's report, or None if the worker must be killed."""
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
