"""The worker's stdout and stderr: by lines, so that output streams and outlasts a kill."""

import contextlib
import ctypes
import sys
from typing import Any

from addenda.sandbox._walls._linux import libc

_flush_c_streams = libc.fflush


class Streams:
    """Installs both streams, and keeps them working whatever a cell does to them."""

    def __init__(self) -> None:
        self._own = _install_both()
        with contextlib.suppress(ValueError):  # the symbol has other names off Linux
            libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, 1, 0)

    def flush(self) -> None:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
            if sys.stdout is not self._own[0] or sys.stderr is not self._own[1]:
                for stream in self._own:
                    stream.flush()
        except Exception:  # a cell closed one, and no later cell could print
            self._own = _install_both()
        _flush_c_streams(None)

    def unlock(self) -> None:
        """In a standby: a thread that no longer exists may have been in the middle of a write."""
        for stream in self._own:
            with contextlib.suppress(ValueError):
                stream.buffer.__init__(stream.buffer.raw)


def _install_both() -> list[Any]:
    return [_install(1, "stdout"), _install(2, "stderr")]


def _install(fd: int, name: str) -> Any:
    with contextlib.suppress(OSError):
        stream = open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return getattr(sys, name)
