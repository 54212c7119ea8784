"""Whether this machine has room for a model, asked before the time is spent on fetching it."""

import importlib
import shutil
import sys
from pathlib import Path

from addenda._util.log import ignoring
from addenda.errors import ModelError
from addenda.renderers._api import render_bytes

_WORKING_SHARE = 1.5  # of the weights' size: they, the context and the engine's buffers
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_disk(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise ModelError(
            f"the model needs {render_bytes(needed)} of disk, and {folder} has "
            f"{render_bytes(free)}; free some, or set ADDENDA_MODELS to a folder on another disk"
        )


def check_memory(weights_bytes: int) -> None:
    needed = int(weights_bytes * _WORKING_SHARE)
    if needed > (free := _available_memory()):
        raise ModelError(
            f"the model needs about {render_bytes(needed)} of memory, and {render_bytes(free)} is "
            "free; close other programs, or name a smaller model with --model local:OWNER/NAME"
        )


def _available_memory() -> int:
    limits = [sys.maxsize]
    with ignoring(ImportError):  # with a server of the user's own, and no extra
        limits.append(importlib.import_module("psutil").virtual_memory().available)
    for path in _CONTAINER_LIMITS:
        with ignoring(OSError, ValueError):  # there is none, or it says "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
