"""A helper: a process that runs addenda's own file tools, inside the same walls as cells."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from addenda._util.log import ignoring
from addenda.sandbox._channel import Garbage, ReportReader, pack_order
from addenda.sandbox._exceptions import rebuild_exception
from addenda.sandbox._site import Site
from addenda.sandbox._spawn import WardenHandle, retried

_TICK_SECONDS = 0.02


class Helper:
    """Runs functions of addenda's, one at a time, in a confined process that stays."""

    def __init__(
        self, start: Callable[[Site, Sequence[int]], WardenHandle], site: Callable[[], Site]
    ) -> None:
        self._launch = start
        self._site = site
        self._lock = threading.Lock()
        self._running: tuple[WardenHandle, socket.socket, Site] | None = None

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
        if self._running and (self._running[2] is not self._site() or _is_gone(self._running[1])):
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

    def _start(self) -> tuple[WardenHandle, socket.socket, Site]:
        site = self._site()
        ours, theirs = socket.socketpair()
        with theirs, open(os.devnull, "wb") as nowhere, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            warden = self._launch(site, [nowhere.fileno(), nowhere.fileno(), theirs.fileno()])
            on_failure.pop_all()
        return warden, ours, site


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
