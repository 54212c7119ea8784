"""Adapting the standard library to a sandbox: its walls, its process pools and its output.

Where the library would meet a wall, it gets another way to do its work, or a message that helps.

A pool's child that starts a new interpreter gets a script's functions by running the script again.
Cells have no script, so their functions and classes are sent along, by value, with the globals that
they use.

stdout and stderr are flushed by lines, so that output streams and outlasts a kill.
"""

import _posixsubprocess
import contextlib
import ctypes
import errno
import importlib
import mmap
import os
import subprocess
import sys
import types
from typing import Any, NoReturn

import cloudpickle

from addenda.sandbox._protocol import WorkerSetup
from addenda.sandbox._walls import _seccomp
from addenda.sandbox._walls._linux import checked, libc
from addenda.sandbox._worker._imports import after_import
from addenda.sandbox._worker._saving._pickling import our_modules

_multiprocessing: Any = importlib.import_module("_multiprocessing")
_SemLock = _multiprocessing.SemLock
_semaphore_pages: list[mmap.mmap] = []

_flush_c_streams = libc.fflush


# Walls


def adapt_to_walls(setup: WorkerSetup) -> None:
    """Patch the standard library for a sandbox that has no broker. Most need none of this."""
    if setup.programs != "any":
        _refuse_programs()
    if setup.programs == "none":
        _seccomp.forbid_exec()
        _posixsubprocess.fork_exec = _no_programs
    if not setup.has_shared_memory:
        after_import("multiprocessing.heap", _keep_heap_in_temp)
        _multiprocessing.SemLock = _AnonymousSemLock
    if setup.programs == "none" or not setup.has_shared_memory:
        after_import("multiprocessing.context", _fork_by_default)
        os.environ["JOBLIB_MULTIPROCESSING"] = "0"


def _refuse_programs() -> None:
    for name in ("system", "execv", "execve", "posix_spawn", "posix_spawnp"):
        setattr(os, name, _no_programs)
    subprocess._fork_exec = _no_programs  # type: ignore[attr-defined]


def _fork_by_default(context: Any) -> None:
    context._default_context._default_context = context._concrete_contexts["fork"]


def _no_programs(*_: object, **__: object) -> NoReturn:
    raise PermissionError(
        errno.EPERM, "cells cannot start programs; use the `shell` tool if you have it"
    )


class _AnonymousSemLock:
    """A lock for multiprocessing that lives in anonymous memory.

    The usual ones live in /dev/shm, beside other programs' memory.
    """

    SEM_VALUE_MAX = _SemLock.SEM_VALUE_MAX

    def __new__(cls, kind: int, value: int, maximum: int, name: str, unlink: bool) -> Any:
        page = mmap.mmap(-1, mmap.PAGESIZE)  # shared with forks
        _semaphore_pages.append(page)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        checked(libc.sem_init(ctypes.c_void_p(address), 1, value))
        return _SemLock._rebuild(address, kind, maximum, None)


def _keep_heap_in_temp(heap: Any) -> None:
    """Put multiprocessing's shared values in the temp folder, and not in /dev/shm."""
    heap.Arena._dir_candidates = []


# Process pools

_IN_THE_CHILD = """
import importlib.util, pickle, sys
sys.path[:] = path
if importlib.util.find_spec("cloudpickle") is None:
    spec = importlib.util.spec_from_file_location("cloudpickle", package)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
vars(sys.modules["__main__"]).update(pickle.loads(definitions))
"""


def share_definitions() -> None:
    after_import("multiprocessing.spawn", _send_with_preparation)


def _send_with_preparation(spawn: Any) -> None:
    usual = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: usual(name) | {"definitions": _Definitions()}


class _Definitions:
    """An object that puts the cells' definitions in `__main__` when it is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        defined = {}
        with our_modules():
            for name, value in list(vars(sys.modules["__main__"]).items()):
                if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
                    with contextlib.suppress(Exception):  # it uses a global that cannot be sent
                        cloudpickle.Pickler(_Nowhere()).dump(value)
                        defined[name] = value
            definitions = cloudpickle.dumps(defined)
        scope = {
            "path": list(sys.path),
            "package": cloudpickle.__file__,
            "definitions": definitions,
        }
        return exec, (_IN_THE_CHILD, scope)


class _Nowhere:
    def write(self, data: bytes) -> None:
        """Discard the data, since the caller only wants to know whether pickling works."""


# Output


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
        """Reset the streams' locks in a standby that has taken over.

        A thread that no longer exists may have been in the middle of a write.
        """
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
