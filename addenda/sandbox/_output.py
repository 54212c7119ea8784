"""A stream of output, kept within a bound as it arrives: its head, its tail and a count."""

import codecs
import fcntl
import os
import struct
import termios
from collections.abc import Callable


class Capture:
    def __init__(self, limit: int, on_text: Callable[[str], None] | None = None) -> None:
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self._seen = 0
        self._on_text = on_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if on_text else None

    def add(self, data: bytes) -> None:
        self._seen += len(data)
        room = self._half - len(self._head)
        if room > 0:
            self._head += data[:room]
            if self._on_text and self._decoder and (text := self._decoder.decode(data[:room])):
                self._on_text(text)
            data = data[room:]
        self._tail += data
        del self._tail[: -self._half]

    @property
    def dropped(self) -> int:
        return self._seen - len(self._head) - len(self._tail)

    def text(self) -> str:
        if not self._seen:
            return ""
        gap = f"\n[... {self.dropped:,} bytes dropped]\n" if self.dropped else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")


def drain(fd: int, capture: Capture) -> None:
    """Take the output that is waiting, and no more, since a thread may never stop writing."""
    if waiting := struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0]:
        capture.add(os.read(fd, waiting))
