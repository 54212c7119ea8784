"""Bringing saved variables back. What cannot be loaded is left out, and named."""

import contextlib
import heapq
import importlib
import io
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from addenda.context._changes import lookup
from addenda.sandbox._worker._saving._blobs import BlobReader, read_buffer
from addenda.sandbox._worker._saving._format_1 import newest_save
from addenda.sandbox._worker._saving._index import Group, Index
from addenda.sandbox._worker._saving._pickling import Unpickler


def restore(
    saved: tuple[str, int] | list[bytes],
    host: socket.socket,
    namespace: dict[str, Any],
    session: Any,
) -> tuple[Index, dict[str, Any]]:
    """Fill `namespace`, and give the report too.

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
    return {
        "lost": [name for name in index.names if name not in found][:100],
        "used_modules": index.used_modules,
        "had_temp_files": index.had_temp_files,
    }


def _load(group: Group, host: socket.socket) -> Iterator[tuple[str, Any]]:
    """Up to the first that fails, since those after it may hold its half-built parts."""
    buffers = (read_buffer(host, blobs, size) for size, blobs in group.buffers)
    if isinstance(group.stream, bytes):
        file: IO[bytes] = io.BytesIO(group.stream)
    else:
        file = io.BufferedReader(BlobReader(host, group.stream))
    unpickler = Unpickler(file, buffers=buffers)
    with contextlib.suppress(Exception):
        for name in group.names:
            yield name, unpickler.load()
