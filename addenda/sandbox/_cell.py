"""What running a cell gives: its result, its output and its pictures.

`Cell` is the finished result. The other classes gather its parts while the cell runs, each within a
bound, or keep its output afterwards for `recall`.
"""

import codecs
import fcntl
import os
import struct
import termios
import threading
from collections.abc import Callable
from typing import Any, Literal

from attrs import field, frozen

from addenda._util.log import ignoring
from addenda.context._data._images import Image, image_of
from addenda.context._events import CellStatus
from addenda.renderers._values import Fitted, render_result
from addenda.sandbox._access._access import Grant

_MOST_GRANTS = 3  # that one result names
MOST_IMAGES = 10  # of one cell
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # in UTF-8, the bytes that start no character
_KEPT_CHARS = 16_000_000  # of all the output that is kept for `recall`
_OVERHEAD_CHARS = 500  # counted for each cell, besides its output


@frozen(kw_only=True)
class Cell:
    """The result of one cell. docs/reference/sandbox.md describes the fields."""

    place: str  # such as "t1/i2", by which `recall` knows it
    status: CellStatus
    stdout: str = ""
    stderr: str = ""
    value: Any = None  # the last expression's, as plain data, or else as its text
    shown: str = ""  # that value as a model reads it
    error: str | None = None
    notices: tuple[str, ...] = ()  # what the host adds: what was kept, undone or lost
    killed: bool = False
    dropped_bytes: int = 0
    seconds: float = 0.0
    images: tuple[Image, ...] = ()  # the pictures that the cell showed
    # The full lengths of stdout and stderr. Each is None unless some of that stream was dropped.
    _printed_chars: tuple[int | None, int | None] = field(default=(None, None), repr=False)
    _outcome_cut: bool = field(default=False, repr=False)  # `shown` or `error` is not whole
    _refused: tuple[Grant, ...] = field(default=(), repr=False)  # the grants that it lacked

    def render(self, limit: int = 12_000) -> str:
        """The whole result in about `limit` characters, as a model reads it."""
        return fit_result(self, limit).text


def fit_result(cell: Cell, limit: int) -> Fitted:
    """Render a cell as `Cell.render` does, and also say whether anything was left out."""
    outcome = cell.error or cell.shown
    text, output_cut = render_result(
        cell.place, cell.stdout, cell.stderr, outcome, cell.notices, limit, cell._printed_chars
    )
    return Fitted(text, cut=output_cut or cell._outcome_cut)


def grants_lacked(cell: Cell) -> tuple[Grant, ...]:
    return cell._refused


class Refusals:
    """Gathers, from any thread, the grants that the running cell has lacked."""

    def __init__(self) -> None:
        self._grants: dict[Grant, None] = {}

    def add(self, grant: Grant) -> None:
        if len(self._grants) < _MOST_GRANTS:
            self._grants[grant] = None

    def take(self) -> tuple[Grant, ...]:
        grants, self._grants = self._grants, {}
        return tuple(grants)


# Output, as it arrives

Stream = Literal["stdout", "stderr"]


OnOutput = Callable[[Stream, str], None]


class Capture:
    """Keeps up to `limit` bytes of one stream: its head and its tail, with a count of the rest.

    `on_text` is given the head as it arrives, and None at `end`.
    """

    def __init__(self, limit: int, on_text: Callable[[str | None], None] | None = None) -> None:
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
            if self._decoder and (text := self._decoder.decode(data[:room])):
                self._pass_on(text)
            data = data[room:]
        self._tail += data
        del self._tail[: -self._half]

    def end(self) -> str:
        """End the stream, and return its text."""
        self._pass_on(None)
        return self.text()

    def _pass_on(self, text: str | None) -> None:
        try:
            if self._on_text:
                self._on_text(text)
        except BaseException as error:  # it must not pass for a fault of the worker's
            self.raised, self._on_text = error, None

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
    """Make a pipe for a process's output, and return our end and theirs.

    Our end never blocks, even if another reader takes what was waiting.
    """
    ours, theirs = os.pipe()
    os.set_blocking(ours, False)
    return ours, theirs


def drain(fd: int, capture: Capture) -> None:
    """Take the output that is waiting, and no more, since a thread may never stop writing."""
    if waiting := struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0]:
        with ignoring(BlockingIOError):
            capture.add(os.read(fd, waiting))


# Pictures


class Gallery:
    """The host's end of `display`: it gathers the pictures that the running cell shows.

    It reads only a picture's header, since the bytes come from the cell and are untrusted.
    """

    def __init__(self) -> None:
        self._images: list[Image] = []
        self._left_out = 0
        self._lock = threading.Lock()

    def add(self, data: bytes) -> None:
        image = image_of(data)
        with self._lock:
            if image in self._images:  # as when a cell shows a figure, and also ends with it
                return
            if len(self._images) < MOST_IMAGES:
                self._images.append(image)
            else:
                self._left_out += 1

    def take(self) -> tuple[tuple[Image, ...], list[str]]:
        """The pictures since the last call, and the lines that tell of them."""
        with self._lock:
            images, left_out, self._images, self._left_out = self._images, self._left_out, [], 0
        lines = [f"shown: {image}" for image in images]
        if left_out:
            lines.append(f"{left_out:,} more images were not shown: a cell has {MOST_IMAGES}")
        return tuple(images), lines


# Output that is kept for `recall`


class Outputs:
    """The whole output of recent cells, for `recall`. Their values stay in the worker.

    The oldest is forgotten first.
    """

    def __init__(self) -> None:
        self._held: dict[str, tuple[str, str]] = {}
        self._chars = 0

    def remember(self, place: str, stdout: str, stderr: str) -> None:
        if stdout or stderr:
            self._forget(place)
            self._held[place] = stdout, stderr
            self._chars += len(stdout) + len(stderr) + _OVERHEAD_CHARS
            while self._chars > _KEPT_CHARS and len(self._held) > 1:
                self._forget(next(iter(self._held)))

    def recall(self, place: str, part: str) -> str:
        if part not in ("value", "stdout", "stderr"):
            raise ValueError('the part to recall is "value", "stdout" or "stderr"')
        if part == "value" or place not in self._held:
            raise LookupError(f"nothing is held for {place!r}: it gave nothing, or is too old")
        stdout, stderr = self._held[place]
        return stdout if part == "stdout" else stderr

    def _forget(self, place: str) -> None:
        if streams := self._held.pop(place, None):
            self._chars -= sum(map(len, streams)) + _OVERHEAD_CHARS
