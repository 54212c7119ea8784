"""Whether this machine has room for a model, asked before the time is spent on fetching it."""

import importlib
import shutil
import sys
from pathlib import Path

from addenda._util.log import ignoring
from addenda.errors import ModelError
from addenda.renderers._api import render_bytes

CONTEXT_TOKENS = 16_384  # of the window that a local model is given
_BUFFERS_SHARE = 0.15  # of the weights' size
# A token's keys and values: Qwen3-4B's and 8B's. Smaller weights are taken to need less.
_CACHE_BYTES, _AT_WEIGHTS_BYTES = 147_456, 2_400_000_000
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_disk(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise ModelError(
            f"the model needs {render_bytes(needed)} of disk, and {folder} has "
            f"{render_bytes(free)}; free some, or set ADDENDA_MODELS to a folder on another disk"
        )


def check_memory(weights_bytes: int, context_tokens: int) -> None:
    """Refuse a model whose weights, cache and buffers would not fit in the memory that is free."""
    cache = context_tokens * _CACHE_BYTES * min(weights_bytes / _AT_WEIGHTS_BYTES, 1)
    needed = int(weights_bytes * (1 + _BUFFERS_SHARE) + cache)
    if needed > (free := _available_memory()):
        raise ModelError(
            f"the model needs about {render_bytes(needed)} of memory, and {render_bytes(free)} is "
            "free; close other programs, name a smaller model with --model local:OWNER/NAME, "
            'or set ADDENDA_LLAMA_ARGS="--ctx-size 4096"'
        )


def _available_memory() -> int:
    limits = [sys.maxsize]
    with ignoring(ImportError):  # with a server of the user's own, and no extra
        limits.append(importlib.import_module("psutil").virtual_memory().available)
    for path in _CONTAINER_LIMITS:
        with ignoring(OSError, ValueError):  # there is none, or it says "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
