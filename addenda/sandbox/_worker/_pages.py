"""Paying for a checkpoint's page faults while the model thinks, so that the next cell need not.

After a fork, the first write to each page copies it, which makes a short cell half as slow again.
The pages that the worker wrote before the fork are those it is likely to write after it.
"""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Callable, Iterator

from addenda.sandbox._walls._linux import libc

# The heap, and the interpreter's own data.
_MAPPING = re.compile(rb"(?m)^(\w+)-(\w+) rw-p \w+ \S+ (?:0 |.*/(?:lib)?python[^/\n]*$)")
_ENTRY_BYTES = 8  # of /proc/self/pagemap, for each page
_OWN_PAGES = re.compile(rb"\x81{1,256}")  # an entry's last byte: in memory, and not shared
_LARGEST_MAPPING = 64 << 20  # a larger one holds data, which is read more than written
_MOST_BYTES = 16 << 20
_POPULATE_WRITE = 23  # for madvise, since Linux 5.14


class WrittenPages:
    """Those that are still to be copied, as runs of (address, bytes)."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, int]] = []

    def __bool__(self) -> bool:
        return bool(self._runs)

    def note(self) -> None:
        """Just before a fork. If there was no pause to copy the last ones in, those will do."""
        if self._runs:
            return
        room = _MOST_BYTES
        with contextlib.suppress(OSError):  # there is no /proc
            for address, size in _unshared_runs():
                if (room := room - size) < 0:
                    break
                self._runs.append((address, size))

    def copy(self, is_wanted: Callable[[], object]) -> None:
        """Until the worker `is_wanted`. It changes no byte, and passes over what was unmapped."""
        while self._runs and not is_wanted():
            address, size = self._runs.pop()
            libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _POPULATE_WRITE)


def _unshared_runs() -> Iterator[tuple[int, int]]:
    page = mmap.PAGESIZE
    with open("/proc/self/maps", "rb") as maps, open("/proc/self/pagemap", "rb", 0) as pagemap:
        for mapping in _MAPPING.finditer(maps.read()):
            start, end = int(mapping[1], 16), int(mapping[2], 16)
            if end - start <= _LARGEST_MAPPING:
                size, offset = (end - start) // page * _ENTRY_BYTES, start // page * _ENTRY_BYTES
                entries = os.pread(pagemap.fileno(), size, offset)
                for run in _OWN_PAGES.finditer(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]):
                    yield start + run.start() * page, len(run[0]) * page
