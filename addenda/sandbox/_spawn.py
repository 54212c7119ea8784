"""The host's handles on the fork server and on a warden."""

import atexit
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from addenda._util.log import ignoring
from addenda.errors import SandboxError
from addenda.sandbox._channel import Garbage, pack_order, receive_report
from addenda.sandbox._interpreter import boot_command
from addenda.sandbox._launch import Launch

T = TypeVar("T")

_PATIENCE = 60  # seconds, for a process of our own on an overloaded machine


def retried(start: Callable[[], T]) -> T:
    """A spare that was killed while it waited, or a process killed as it starts, is no failure."""
    too_late = time.monotonic() + _PATIENCE  # one that hung would only hang again
    for _ in range(3):
        try:
            return start()
        except SandboxError:
            if time.monotonic() > too_late:
                raise
    return start()


class _ForkServer:
    """One for each host process, started when it is first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._stop)

    def fork_warden(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            try:
                socket.send_fds(self._connection(), [b"w"], [theirs.fileno()])
            except OSError:  # someone killed it
                self._stop()
                socket.send_fds(self._connection(), [b"w"], [theirs.fileno()])
        return ours

    def _connection(self) -> socket.socket:
        if self._running is None:
            ours, theirs = socket.socketpair()
            loader = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")  # some Pythons cannot start without
            with theirs:
                process = subprocess.Popen(
                    boot_command(sys.executable, "server"),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={"LANG": "C.UTF-8"} | {k: os.environ[k] for k in loader if k in os.environ},
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
            self._running = process, ours
        return self._running[1]

    def _stop(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            process.kill()
            process.wait()

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        if self._running:
            self._running[0].returncode = 0  # not this process's child, so not its to wait for
            self._running[1].close()
            self._running = None


_FORK_SERVER = _ForkServer()


class WardenHandle:
    def __init__(self, temp: str | None) -> None:
        """The warden removes `temp` when it ends, even if the host was killed."""
        self._control = _FORK_SERVER.fork_warden()
        self._control.settimeout(_PATIENCE)
        ours, theirs = os.pipe()
        self._lifeline = open(ours, "rb", 0)  # noqa: SIM115
        with open(theirs, "wb", 0), ignoring(OSError):  # the first order will tell
            socket.send_fds(self._control, [b"l"], [theirs])
            self._control.sendall(pack_order((os.getpid(), temp)))

    def launch(self, launch: Launch, fds: Sequence[int]) -> bool:
        """Start a process, in place of any other. Returns whether its calls are brokered."""
        started = self.ask(launch, fds)
        if "error" in started:
            raise SandboxError(f"the sandbox could not start: {started['error']}")
        if sys.platform == "linux":
            # If the warden is itself killed, this pipe closes, and the kernel kills the group.
            with ignoring(ProcessLookupError):
                fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, -started["group"])
                fcntl.fcntl(self._lifeline, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return bool(started["brokered"])

    def ask(self, order: object, fds: Sequence[int] = ()) -> Any:
        try:
            socket.send_fds(self._control, [b"o"], fds)
            self._control.sendall(pack_order(order))
            return receive_report(self._control)
        except (OSError, EOFError, Garbage) as error:
            raise SandboxError(f"the sandbox's warden is gone ({error!r})") from None

    def close(self) -> None:
        """Returns once every process beneath the warden has ended."""
        with self._lifeline, self._control, ignoring(OSError):
            self._control.shutdown(socket.SHUT_WR)
            while self._control.recv(4096):
                pass
