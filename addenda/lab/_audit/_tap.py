"""Reading a reply's usage and timing as it passes through the recorder."""

import json
import time
import zlib
from collections.abc import Mapping
from typing import Any

from addenda._util.figures import count, field_at
from addenda._util.log import ignoring

_MOST_HELD = 16 << 20  # bytes, of one line or of a body that is not streamed
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


class Tap:
    """Keeps only numbers: nothing of what the model said."""

    def __init__(self) -> None:
        self.is_whole = False  # the client may stop reading now
        self._started = time.monotonic()
        self._facts: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._held, self._left, self._is_stream = bytearray(), -1, False
        self._unpacker: zlib._Decompress | None = None

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._facts["status"] = status
        self._is_stream = "text/event-stream" in headers.get("content-type", "")
        with ignoring(KeyError, ValueError):
            self._left = int(headers["content-length"])
        if headers.get("content-encoding") in ("gzip", "deflate"):
            self._unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def feed(self, piece: bytes) -> None:
        self._facts.setdefault("first_byte_seconds", self._seconds())
        self._left -= len(piece)
        self.is_whole |= self._left == 0
        with ignoring(zlib.error):
            self._held += self._unpacker.decompress(piece, _MOST_HELD) if self._unpacker else piece
        if self._is_stream and (self._unpacker or b"\n" in piece):
            *lines, self._held = self._held.split(b"\n")
            for line in lines:
                self._read(line.removeprefix(b"data:").strip())
        del self._held[_MOST_HELD:]

    def facts(self) -> dict[str, Any]:
        """The fields that the request's line gets."""
        self._read(self._held)
        usage = {"usage": self._usage} if self._usage else {}
        return self._facts | {"seconds": self._seconds()} | usage

    def _read(self, data: bytearray) -> None:
        self.is_whole |= data == b"[DONE]"
        with ignoring(ValueError, RecursionError):
            event = json.loads(data) if data.lstrip().startswith(b"{") else None
            self.is_whole |= field_at(event, "type") in _LAST_EVENTS
            cached, fresh = (count(event, "timings", name) for name in ("cache_n", "prompt_n"))
            # llama.cpp gives these even if usage is not asked for.
            if cached is not None and fresh is not None:
                details = {"prompt_tokens_details": {"cached_tokens": cached}}
                output = count(event, "timings", "predicted_n") or 0
                counts = {"prompt_tokens": cached + fresh, "completion_tokens": output}
                self._usage = counts | details | self._usage
            for path in (("usage",), ("message", "usage"), ("response", "usage")):
                self._usage |= _numbers(field_at(event, *path))

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)


def _numbers(value: object) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else ()
    return {
        name: item if type(item) in (int, float) else inner
        for name, item in items
        if (inner := _numbers(item)) or type(item) in (int, float)
    }
