"""Processes other than the worker that the host starts inside the same walls."""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from attrs import frozen

from addenda._util.log import ignoring
from addenda.sandbox._channel import Garbage, ReportReader, pack_order
from addenda.sandbox._exceptions import rebuild_exception
from addenda.sandbox._launch import Launch
from addenda.sandbox._output import Capture, drain, output_pipe
from addenda.sandbox._spawn import WardenHandle, retried

_TICK_SECONDS = 0.02


class Helper:
    """Runs functions of addenda's, one at a time, in a confined process that stays."""

    def __init__(self, launch: Callable[[str], Launch], temp: Callable[[], str]) -> None:
        self._launch = launch
        self._temp = temp
        self._lock = threading.Lock()
        self._running: tuple[WardenHandle, socket.socket, str] | None = None

    def call(self, function: str, arguments: Sequence[object], stop: threading.Event) -> Any:
        """`function` is `module:name`. Setting `stop` kills the helper."""
        with self._lock:
            try:
                match self._exchange(pack_order((function, arguments)), stop):
                    case {"result": result}:
                        return result
                    case {"failure": [str(name), list(bases), list(args)]}:
                        failure = _failure(name, bases, args)
                    case _:
                        raise Garbage
            except (OSError, EOFError, Garbage) as error:
                self.close()
                raise RuntimeError("the tool was stopped, or ran out of memory") from error
        raise failure

    def close(self) -> None:
        if running := self._running:
            self._running = None
            running[0].close()
            running[1].close()

    def _exchange(self, order: bytes, stop: threading.Event) -> Any:
        if self._running and (self._running[2] != self._temp() or _is_gone(self._running[1])):
            self.close()
        _, channel, _ = self._running = self._running or retried(self._start)
        if not stop.is_set():
            channel.settimeout(None)
            channel.sendall(order)
        reader = ReportReader()
        channel.settimeout(_TICK_SECONDS)
        while not stop.is_set():
            with ignoring(TimeoutError):
                if (report := reader.feed(channel.recv(1 << 18))) is not None:
                    return report
        raise EOFError

    def _start(self) -> tuple[WardenHandle, socket.socket, str]:
        launch = self._launch(temp := self._temp())
        ours, theirs = socket.socketpair()
        with theirs, open(os.devnull, "wb") as nowhere, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            warden = _launch(launch, [nowhere.fileno(), nowhere.fileno(), theirs.fileno()])
            on_failure.pop_all()
        return warden, ours, temp


def _is_gone(idle: socket.socket) -> bool:
    poll = select.poll()
    poll.register(idle, select.POLLIN)
    return bool(poll.poll(0))


def _failure(name: str, bases: list[Any], args: list[Any]) -> Exception:
    """Never a `SystemExit` or a `KeyboardInterrupt`, which would be the host's own."""
    with ignoring(TypeError, ValueError):
        if isinstance(error := rebuild_exception(name, bases, args), Exception):
            return error
    raise Garbage


@frozen
class Finished:
    """How a program ended, and what it printed."""

    exit_code: int | None  # None if it was stopped
    stdout: str
    stderr: str
    stopped: str | None  # "timeout", "interrupted", or the limit that it broke
    dropped_bytes: int  # from the middle of its output


def run_program(launch: Launch, timeout: float, max_output: int, stop: threading.Event) -> Finished:
    """When it ends or is stopped, so does all that it started, and its output so far is kept."""
    with contextlib.ExitStack() as stack:
        pipes = [output_pipe(), output_pipe()]
        captures = {ours: Capture(max_output) for ours, _ in pipes}
        for ours in captures:
            stack.callback(os.close, ours)
        try:
            warden = _launch(launch, [theirs for _, theirs in pipes])
        finally:
            for _, theirs in pipes:
                os.close(theirs)
        stack.callback(warden.close)
        stopped = _wait(warden, captures, time.monotonic() + timeout, stop)
        ended = warden.ask(("kill", False))
        for fd, capture in captures.items():
            drain(fd, capture)
    stopped = stopped or ended["cause"]
    stdout, stderr = (capture.text() for capture in captures.values())
    dropped = sum(capture.dropped for capture in captures.values())
    return Finished(None if stopped else ended["exit_code"], stdout, stderr, stopped, dropped)


def _wait(
    warden: WardenHandle, captures: dict[int, Capture], deadline: float, stop: threading.Event
) -> str | None:
    poll, next_ask, still_open = select.poll(), 0.0, len(captures)
    for fd in captures:
        poll.register(fd, select.POLLIN)
    while not stop.is_set():
        if (now := time.monotonic()) >= deadline:
            return "timeout"
        # The pipes cannot tell: a child left in the background holds them open.
        if now >= next_ask or not still_open:
            next_ask = now + _TICK_SECONDS
            if warden.ask("status")["exit_code"] is not None:
                return None
        for fd, _ in poll.poll(_TICK_SECONDS * (1000 if still_open else 100)):
            if data := os.read(fd, 1 << 16):
                captures[fd].add(data)
            else:
                poll.unregister(fd)
                still_open -= 1
    return "interrupted"


def _launch(launch: Launch, fds: Sequence[int]) -> WardenHandle:
    warden = WardenHandle(None)
    try:
        warden.launch(launch, fds)
    except BaseException:
        warden.close()
        raise
    return warden
