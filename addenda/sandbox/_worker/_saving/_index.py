"""One save: its index, the blobs that it names, and which of its variables may have changed.

The index says which variables a save holds, and in which blobs. Those travel on a socket to and
from the host's store.

A large variable is not read again after cells that cannot have changed it. Those are the cells that
use only built-in data, and name neither it nor a variable that shares objects with it. Any other
code may hold a reference of its own, as a module does, so after it every variable is read.
"""

import base64
import hashlib
import io
import mmap
import os
import pickle
import socket
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

from attrs import asdict, frozen

from addenda.context._state import KeyPath
from addenda.sandbox._protocol import AS_A_FILE, MAX_BLOB_BYTES, receive_blob, send_blob

Blobs = tuple[str, ...]  # the names of the pieces of one run of bytes, in order

REACHES_MODULES = "modules"  # the name that stands for any use of a module, function or class
HAS_VIEWS = "has views"  # among a group's names in use, if some of its arrays shared their memory
# Through these, code can reach a variable without naming it.
_REACH_ALL = frozenset(
    {"globals", "locals", "vars", "eval", "exec", "__main__", "gc", "recall", REACHES_MODULES}
)
_ALWAYS_CHECKED_BYTES = 2 << 20
_MAP_FIXED = 0x10


@frozen
class Group:
    """Variables that share objects. They are pickled together, so that they go on sharing them."""

    names: tuple[str, ...]
    size: int
    stream: bytes | Blobs  # a pickle of each, in turn; a short stream is held here
    buffers: tuple[tuple[int, Blobs], ...]  # the arrays that it refers to, each with its size
    globals_used: tuple[str, ...]  # the names that using it amounts to

    @property
    def blobs(self) -> list[str]:
        own = () if isinstance(self.stream, bytes) else self.stream
        return [*own, *(name for _, names in self.buffers for name in names)]


@frozen
class Index:
    """All that a restore needs, apart from the blobs."""

    names: tuple[str, ...] = ()  # of every variable, saved or not, oldest first
    groups: tuple[Group, ...] = ()
    aliases: tuple[tuple[str, KeyPath], ...] = ()  # variables that are parts of `session`
    imports: tuple[str, ...] = ()  # with a dot, since `import a.b` binds only `a`
    search_path: tuple[str, ...] = ()  # what cells added to `sys.path`
    folder: str = "."  # the working folder, from the workspace
    used_modules: bool = False
    had_temp_files: bool = False

    @property
    def blobs(self) -> set[str]:
        return {name for group in self.groups for name in group.blobs}

    def as_text(self) -> str:
        fields = asdict(self, recurse=False)
        fields["groups"] = [asdict(group, recurse=False) for group in self.groups]
        return base64.b64encode(pickle.dumps(fields, 5)).decode()

    @classmethod
    def from_text(cls, text: str) -> "Index":
        fields: dict[str, Any] = pickle.loads(base64.b64decode(text))
        fields["groups"] = tuple(Group(**group) for group in fields["groups"])
        return cls(**fields)


# Sending and fetching blobs


class BlobWriter:
    """Cuts bytes into blobs, and sends the host those that are not `known` to it."""

    def __init__(self, host: socket.socket, known: Iterable[str]) -> None:
        self._host = host
        self._known = set(known)

    def write(self, data: bytes | bytearray | memoryview) -> Blobs:
        view, names = memoryview(data), []
        for start in range(0, len(view), MAX_BLOB_BYTES):
            piece = view[start : start + MAX_BLOB_BYTES]
            names.append(name := hashlib.sha256(piece).hexdigest())
            if name not in self._known:
                send_blob(self._host, piece)
                self._known.add(name)
        return tuple(names)


class BlobReader(io.RawIOBase):
    """Some blobs as one file. Each is fetched from the host when the reading reaches it."""

    def __init__(self, host: socket.socket, names: Blobs) -> None:
        self._host = host
        self._names = iter(names)
        self._blob = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._blob.readinto(buffer)) and (name := next(self._names, None)):
            send_blob(self._host, name.encode())
            if not (blob := receive_blob(self._host)):
                raise LookupError(f"the blob {name} is no longer in the store")
            self._blob = io.BytesIO(blob)
        return count


def read_buffer(host: socket.socket, names: Blobs, size: int) -> bytearray | mmap.mmap:
    """Some blobs as one writable buffer.

    Where the host lends their files, they are mapped side by side. Then nothing is copied until it
    is written, and all the children of one parent share the memory.
    """
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if size > MAX_BLOB_BYTES else None
    if memory and all(_map(host, n, memory, at * MAX_BLOB_BYTES) for at, n in enumerate(names)):
        return memory
    io.BufferedReader(BlobReader(host, names)).readinto(buffer := bytearray(size))
    return buffer


def _map(host: socket.socket, name: str, memory: mmap.mmap, offset: int) -> bool:
    send_blob(host, f"{AS_A_FILE}{name}".encode())
    if not (fds := socket.recv_fds(host, 1, 1)[1]):
        return False
    import ctypes

    try:
        if (size := os.fstat(fds[0]).st_size) != min(MAX_BLOB_BYTES, len(memory) - offset):
            return False
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory, offset))
        place = ctypes.CDLL(None).mmap
        place.restype = ctypes.c_void_p
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        where = ctypes.c_void_p(address), ctypes.c_size_t(size)
        return bool(place(*where, access, flags, fds[0], ctypes.c_long(0)) == address)
    finally:
        os.close(fds[0])


# Finding what may have changed


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` names, in the functions that it defines too."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from names_in(constant)


def unchanged(groups: Sequence[Group], named: set[str], unsaved: Iterable[str]) -> list[Group]:
    """The groups that need no pickling again, after cells that used the names in `named`."""
    named, kept = set(named), list(groups)
    while reached := [group for group in kept if not named.isdisjoint(group.names)]:
        kept = [group for group in kept if named.isdisjoint(group.names)]
        named.update(name for group in reached for name in group.globals_used)
    if not named.isdisjoint([*_REACH_ALL, *unsaved]):  # what an unsaved one holds is unknown
        return []
    large, total = [], 0
    for group in sorted(kept, key=lambda group: group.size):
        if (total := total + group.size) > _ALWAYS_CHECKED_BYTES:
            large.append(group)
    return large
