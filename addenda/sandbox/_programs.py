"""A program that runs in a sandbox, beneath a deputy warden of its own."""

import contextlib
import os
import select
import threading
import time

from attrs import frozen

from addenda.context._api import Data
from addenda.errors import SandboxError
from addenda.sandbox._launch import Launch
from addenda.sandbox._output import Capture, drain, output_pipe
from addenda.sandbox._site import Site

_MAX_OUTPUT_BYTES = 2 << 20
_SHORTEST_TICK, _LONGEST_TICK = 0.02, 0.2


@frozen
class Finished:
    """How a program ended, and what it printed."""

    exit_code: int | None  # None if it was stopped
    stdout: str
    stderr: str
    stopped: str | None  # "timeout", "interrupted", or the limit that it broke
    dropped_bytes: int  # from the middle of its output

    def as_result(self) -> Data:
        """As a cell gets it."""
        result = {"exit_code": self.exit_code, "stdout": self.stdout, "stderr": self.stderr}
        unusual = {"stopped": self.stopped, "dropped_bytes": self.dropped_bytes}
        return result | {key: value for key, value in unusual.items() if value}


class Program:
    """It starts at once. Call `finish` exactly once; `output` may be asked from any thread."""

    def __init__(self, site: Site, launch: Launch) -> None:
        with contextlib.ExitStack() as kept, contextlib.ExitStack() as handed_over:
            pipes = [output_pipe(), output_pipe()]
            for ours, theirs in pipes:
                kept.callback(os.close, ours)
                handed_over.callback(os.close, theirs)
            self._captures = {ours: Capture(_MAX_OUTPUT_BYTES) for ours, _ in pipes}
            self._warden = site.warden.new_deputy()
            kept.callback(self._warden.close)
            self._warden.launch(launch, [theirs for _, theirs in pipes])
            self._kept = kept.pop_all()

    def output(self, exit_code: int | None = None, stopped: str | None = None) -> Finished:
        stdout, stderr = (capture.text() for capture in self._captures.values())
        dropped = sum(capture.dropped for capture in self._captures.values())
        return Finished(exit_code, stdout, stderr, stopped, dropped)

    def finish(self, seconds: float, stop: threading.Event) -> Finished:
        """When it ends or is stopped, so does all that it started. Its output so far is kept."""
        with self._kept:
            try:
                stopped = self._wait(seconds, stop)
                ended = self._warden.ask("kill")
                stopped, exit_code = stopped or ended["cause"], ended["exit_code"]
            except SandboxError:
                stopped = "the sandbox ended"
            for fd, capture in self._captures.items():
                drain(fd, capture)
        return self.output(None if stopped else exit_code, stopped)

    def _wait(self, seconds: float, stop: threading.Event) -> str | None:
        poll, still_open = select.poll(), len(self._captures)
        started = next_ask = time.monotonic()
        for fd in self._captures:
            poll.register(fd, select.POLLIN)
        while not stop.is_set():
            if (now := time.monotonic()) >= started + seconds:
                return "timeout"
            tick = min(max((now - started) / 100, _SHORTEST_TICK), _LONGEST_TICK)
            # The pipes cannot tell: a child left in the background holds them open.
            if now >= next_ask or not still_open:
                next_ask = now + tick
                if self._warden.ask("status")["exit_code"] is not None:
                    return None
            for fd, _ in poll.poll(tick * (1000 if still_open else 100)):
                if data := os.read(fd, 1 << 16):
                    self._captures[fd].add(data)
                else:
                    poll.unregister(fd)
                    still_open -= 1
        return "interrupted"
