"""The files that cells leave open: flushing them after each cell, and closing them at the end.

A script that never closes a file still writes it, because the interpreter soon exits. A worker
lives on, so it flushes between cells, and at its end it runs the interpreter's real exit.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import signal
import sys
import weakref
from typing import Any

from addenda.sandbox._worker._forks import writable_files

_BUFFERING = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_THREADS_SECONDS = 2  # at exit; a server's thread would never end


class FileBuffers:
    """Writes out what Python has buffered for the files that are open for writing.

    Finding the objects means looking at every object. So that is done only if a descriptor is open
    for writing, and again only if the descriptors or those objects have changed.
    """

    def __init__(self) -> None:
        self._files: list[weakref.ref[Any]] = []
        self._searched_at: object = None
        atexit.register(_flush_everything)  # first, so that it runs after the cells' handlers

    def flush(self) -> list[str]:
        """Flush the files, and return a notice for each one that could not be written."""
        if not (descriptors := writable_files()):
            return []
        if self._searched_at != (descriptors, self._uses()):
            self._files = [weakref.ref(f) for f in _buffers() if _descriptor(f) in descriptors]
            self._searched_at = descriptors, self._uses()
        notices = []
        for file in [each for reference in self._files if (each := reference()) is not None]:
            try:
                file.flush()
            except OSError as error:
                notices.append(f"{file.name} is still open, and could not be written: {error}")
            except Exception:  # a thread has closed it, or it is of a cell's own subclass
                continue
        return list(dict.fromkeys(notices))

    def _uses(self) -> list[tuple[int | None, int]]:
        """Each file's descriptor and count of references, which a new wrapper around it raises."""
        files = (reference() for reference in self._files)
        return [(_descriptor(f), 0 if f is None else sys.getrefcount(f)) for f in files]


def exit_as_python_does() -> None:
    """End this process as a script ends: with its threads, `atexit` handlers and finalizers.

    Raising `SystemExit` would not do, since a forked worker must not return to its caller.
    """
    for number in (signal.SIGINT, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, _THREADS_SECONDS)
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)  # last, so it runs after the threads
    ctypes.pythonapi.Py_Exit(0)


def _flush_everything() -> None:
    """Flush every buffer, since the collector may close a file before the buffer above it."""
    for file in _buffers() if writable_files() else ():
        with contextlib.suppress(Exception):
            file.flush()


def _buffers() -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), _BUFFERING)]


def _descriptor(file: Any) -> int | None:
    """The descriptor just under a buffer. A compressor has none, as a flush alters its bytes."""
    with contextlib.suppress(Exception):  # it is closed or detached
        binary = getattr(file, "buffer", file)
        if isinstance(raw := getattr(binary, "raw", binary), io.FileIO):
            return raw.fileno()
    return None
