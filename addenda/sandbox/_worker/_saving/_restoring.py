"""Bringing saved variables back. What cannot be loaded is left out, and named.

Saves in format 1, which release 0.1 wrote, are loaded too. They are two files, written in turn and
checksummed.
"""

import contextlib
import heapq
import importlib
import io
import os
import pickle
import socket
import struct
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from attrs import frozen

from addenda.context._saves import Format1Files
from addenda.context._state import lookup
from addenda.sandbox._protocol import STAND_IN
from addenda.sandbox._worker._saving._index import HAS_VIEWS, BlobReader, Group, Index, read_buffer
from addenda.sandbox._worker._saving._pickling import FindsOurModules, Unpickler

# The layout of a file in format 1.
_FORMAT = b"addenda variables 1 "
_HEADER = struct.Struct("!32sQQI")  # the format with the Python, a serial, length, checksum
_LENGTH = struct.Struct("!I")


def restore(
    saved: tuple[str, int] | Format1Files,
    host: socket.socket,
    namespace: dict[str, Any],
    session: Any,
) -> tuple[Index, dict[str, Any]]:
    """Load a save into `namespace`. Returns its index, and the report for the host.

    `saved` is an index, with how many of its largest groups to leave out, or the files of format 1.
    """
    if isinstance(saved, tuple):
        index = Index.from_text(saved[0])
        left_out = heapq.nlargest(saved[1], index.groups, key=lambda group: group.size)
        groups = [group for group in index.groups if group not in left_out]

        def load() -> dict[str, Any]:
            return dict(pair for group in groups for pair in _load(group, host))

        return index, _restore(index, load, namespace, session)
    if not (old := newest_save(saved)):
        return Index(), {}
    if not old.is_readable:
        return Index(), {"python": old.python}
    place, index = old.describe()
    return index, _restore(index, old.load, namespace, session) | {"after": place}


def _restore(
    index: Index, load: Callable[[], dict[str, Any]], namespace: dict[str, Any], session: Any
) -> dict[str, Any]:
    with contextlib.suppress(OSError):  # it is gone, and the dict will say where cells are
        os.chdir(index.folder)
    sys.path[1:1] = index.search_path
    for module in index.imports:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    found = load()
    for name, path in index.aliases:
        with contextlib.suppress(LookupError, TypeError):
            found[name] = lookup(session, path)
    namespace.update((name, found[name]) for name in index.names if name in found)
    views = (name for g in index.groups if HAS_VIEWS in g.globals_used for name in g.names)
    return {
        "unshared": [name for name in views if name in found][:100],
        "lost": [name for name in index.names if name not in found][:100],
        "used_modules": index.used_modules,
        "had_temp_files": index.had_temp_files,
    }


def _load(group: Group, host: socket.socket) -> Iterator[tuple[str, Any]]:
    """Load a group's variables, up to the first that fails.

    Those after it may hold its half-built parts.
    """
    buffers = (read_buffer(host, blobs, size) for size, blobs in group.buffers)
    if isinstance(group.stream, bytes):
        if STAND_IN.search(group.stream):  # for a secret that is gone, which it must not pass for
            return
        file: IO[bytes] = io.BytesIO(group.stream)
    else:
        file = io.BufferedReader(BlobReader(host, group.stream))
    unpickler = Unpickler(file, buffers=buffers)
    with contextlib.suppress(Exception):
        for name in group.names:
            yield name, unpickler.load()


# Format 1


@frozen
class OldSave:
    """One file in format 1. `body` is a description, and then a pickle of each variable."""

    serial: int
    python: str
    body: bytes

    @property
    def is_readable(self) -> bool:
        """Whether this version of Python wrote it. No other can load its code objects."""
        return self.python == "{}.{}".format(*sys.version_info)

    def describe(self) -> tuple[str, Index]:
        """The place of the cell after which the save was made, and an index of what it holds."""
        place, names, aliases, imports = pickle.loads(self.body[_LENGTH.size : self._start])
        return place, Index(tuple(names), aliases=tuple(aliases.items()), imports=tuple(imports))

    def load(self) -> dict[str, Any]:
        pickles = self.body[self._start :]
        try:
            return _load_all(io.BytesIO(pickles), careful=False)
        except Exception:
            return _load_all(io.BytesIO(pickles), careful=True)

    @property
    def _start(self) -> int:
        return int(_LENGTH.size + _LENGTH.unpack_from(self.body)[0])


def newest_save(files: Sequence[bytes]) -> OldSave | None:
    saves = []
    for file in files:
        with contextlib.suppress(struct.error):
            magic, serial, length, checksum = _HEADER.unpack_from(file)
            body = file[_HEADER.size : _HEADER.size + length]
            if magic.startswith(_FORMAT) and zlib.crc32(body) == checksum:
                python = magic.removeprefix(_FORMAT).rstrip(b"\0").decode(errors="replace")
                saves.append(OldSave(serial, python, body))
    return max(saves, key=lambda save: save.serial, default=None)


class _CarefulUnpickler(FindsOurModules, pickle._Unpickler):
    """An unpickler whose memo can be edited, which only the slower, pure-Python one allows."""


def _load_all(file: io.BytesIO, *, careful: bool) -> dict[str, Any]:
    """Load the variables from a file of format 1.

    With `careful`, a variable that fails is skipped, as is any that shares a part of it.
    """
    unpickler: Any = (_CarefulUnpickler if careful else Unpickler)(file)
    found: dict[str, Any] = {}
    while prefix := file.read(_LENGTH.size):
        end, known = file.tell() + _LENGTH.unpack(prefix)[0], len(unpickler.memo) if careful else 0
        try:
            found.update([unpickler.load()])
        except Exception:
            if not careful:
                raise
            for index in list(unpickler.memo)[known:]:
                if not isinstance(unpickler.memo[index], str | bytes | type | types.FunctionType):
                    del unpickler.memo[index]  # it may be half built
        file.seek(end)
    return found
