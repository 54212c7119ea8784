"""The worker's end of the socket to the host's store of blobs."""

import hashlib
import io
import socket
from collections.abc import Iterable
from typing import Any

from addenda.sandbox._channel import MAX_BLOB_BYTES, receive_blob, send_blob
from addenda.sandbox._worker._saving._index import Blobs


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
