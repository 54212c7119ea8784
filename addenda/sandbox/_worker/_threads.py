"""The worker's other threads. A fork has none of them, so they decide what a fork is good for."""

import contextlib
import os
import sys
import threading
import time

_TASKS = "/proc/self/task"
_HARMLESS = ("jemalloc_bg_thd",)  # an allocator's, which works without it
_HARMLESS_MODULES = ("tqdm._monitor",)  # it only redraws a progress bar


def has_several() -> bool:
    """A quick look, for after each cell. Where there is no /proc, it must assume so."""
    try:
        return os.stat(_TASKS).st_nlink > 3  # 2, and one for each thread
    except OSError:
        return True


def cells_have_threads() -> bool:
    """Whether any thread runs the cells' own code, directly or in a pool of Python's."""
    return not all(map(_is_a_librarys, _python_threads()))


def libraries_have_threads() -> bool:
    """Whether some library has threads that it would wait for in a fork, for ever.

    Call this just after a fork: OpenBLAS ends its own threads then, and restarts them later.
    """
    if any(map(_is_a_librarys, _python_threads())):
        return True
    if not _has_native_threads():
        return False
    time.sleep(0.002)  # one that was just joined is still listed
    return _has_native_threads()


def _python_threads() -> list[threading.Thread]:
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return [thread for thread in others if type(thread).__module__ not in _HARMLESS_MODULES]


def _is_a_librarys(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
    package = str(module).partition(".")[0]
    return package != "__main__" and package not in sys.stdlib_module_names


def _has_native_threads() -> bool:
    try:
        native = os.stat(_TASKS).st_nlink - 2 - threading.active_count()
    except OSError:  # there is no /proc, so any compiled package may have some
        modules = list(sys.modules.items())
        files = (str(vars(module).get("__file__")) for _, module in modules if module)
        return any("-packages/" in file and file.endswith(".so") for file in files)
    with contextlib.suppress(OSError):
        for task in os.listdir(_TASKS) if native > 0 else ():
            with open(f"{_TASKS}/{task}/comm") as name:
                native -= name.read().strip() in _HARMLESS
    return native > 0
