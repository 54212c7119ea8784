"""A stream of output, kept within a bound as it arrives: its head, its tail and a count."""

import codecs
import fcntl
import os
import struct
import termios
from collections.abc import Callable

from addenda._util.log import ignoring

_CONTINUATIONS = bytes(range(0x80, 0xC0))  # in UTF-8, the bytes that start no character


class Capture:
    """Keeps up to `limit` bytes of one stream, and shows its start to `on_text` as it comes."""

    def __init__(self, limit: int, on_text: Callable[[str], None] | None = None) -> None:
        self.raised: BaseException | None = None  # by `on_text`, which is then not called again
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self._seen = self._chars = 0
        self._on_text = on_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if on_text else None

    def add(self, data: bytes) -> None:
        self._seen += len(data)
        self._chars += len(data if data.isascii() else data.translate(None, _CONTINUATIONS))
        room = self._half - len(self._head)
        if room > 0:
            self._head += data[:room]
            if self._on_text and self._decoder and (text := self._decoder.decode(data[:room])):
                try:
                    self._on_text(text)
                except BaseException as error:  # it must not pass for a fault of the worker's
                    self.raised, self._on_text = error, None
            data = data[room:]
        self._tail += data
        del self._tail[: -self._half]

    @property
    def dropped(self) -> int:
        return self._seen - len(self._head) - len(self._tail)

    @property
    def printed_chars(self) -> int | None:
        """How many characters came, if that is more than `text` has."""
        return self._chars if self.dropped else None

    def text(self) -> str:
        if not self._seen:
            return ""
        gap = f"\n[... {self.dropped:,} bytes dropped]\n" if self.dropped else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")


def output_pipe() -> tuple[int, int]:
    """Our end never blocks, even if another reader takes what was waiting."""
    ours, theirs = os.pipe()
    os.set_blocking(ours, False)
    return ours, theirs


def drain(fd: int, capture: Capture) -> None:
    """Take the output that is waiting, and no more, since a thread may never stop writing."""
    if waiting := struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0]:
        with ignoring(BlockingIOError):
            capture.add(os.read(fd, waiting))
