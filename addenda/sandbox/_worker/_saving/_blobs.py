"""The worker's end of the socket to the host's store of blobs."""

import hashlib
import io
import mmap
import os
import socket
from collections.abc import Iterable
from typing import Any

from addenda.sandbox._channel import MAX_BLOB_BYTES, receive_blob, send_blob
from addenda.sandbox._launch import AS_A_FILE
from addenda.sandbox._worker._saving._index import Blobs

_MAP_FIXED = 0x10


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
