"""Where the standard library would meet a wall, a way round it or a message that helps."""

import _posixsubprocess
import ctypes
import errno
import importlib
import mmap
import os
import sys
from typing import Any, NoReturn

from addenda.sandbox._launch import WorkerSetup
from addenda.sandbox._walls import _seccomp
from addenda.sandbox._walls._linux import checked, libc
from addenda.sandbox._worker._imports import after_import

_multiprocessing: Any = importlib.import_module("_multiprocessing")
_SemLock = _multiprocessing.SemLock
_semaphore_pages: list[mmap.mmap] = []


def adapt_to_walls(setup: WorkerSetup) -> None:
    """Most machines need none of this: only those that give no broker, or no namespaces."""
    if not setup.may_ask_for_programs:
        _refuse_programs()
    if not setup.has_shared_memory:
        after_import("multiprocessing.heap", _keep_heap_in_temp)
        _multiprocessing.SemLock = _AnonymousSemLock
    if not (setup.may_ask_for_programs and setup.has_shared_memory):
        after_import("multiprocessing.context", _fork_by_default)
        os.environ["JOBLIB_MULTIPROCESSING"] = "0"


def _refuse_programs() -> None:
    _seccomp.forbid_exec()
    for name in ("system", "execv", "execve", "posix_spawn", "posix_spawnp"):
        setattr(os, name, _no_programs)
    _posixsubprocess.fork_exec = _no_programs
    if subprocess := sys.modules.get("subprocess"):
        subprocess._fork_exec = _no_programs  # type: ignore[attr-defined]


def _fork_by_default(context: Any) -> None:
    context._default_context._default_context = context._concrete_contexts["fork"]


def _no_programs(*_: object, **__: object) -> NoReturn:
    raise PermissionError(
        errno.EPERM, "cells cannot start programs; use the `shell` tool if you have it"
    )


class _AnonymousSemLock:
    """multiprocessing's locks live in /dev/shm, beside other programs' memory. These do not."""

    SEM_VALUE_MAX = _SemLock.SEM_VALUE_MAX

    def __new__(cls, kind: int, value: int, maximum: int, name: str, unlink: bool) -> Any:
        page = mmap.mmap(-1, mmap.PAGESIZE)  # shared with forks
        _semaphore_pages.append(page)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        checked(libc.sem_init(ctypes.c_void_p(address), 1, value))
        return _SemLock._rebuild(address, kind, maximum, None)


def _keep_heap_in_temp(heap: Any) -> None:
    """multiprocessing's shared values would be in /dev/shm too."""
    heap.Arena._dir_candidates = []
