"""Writing requests to a log, without their credentials.

Each line also has the reply's usage and timing, which a `Tap` reads as the reply passes through the
recorder.
"""

import json
import re
import threading
import time
import zlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from addenda._util.figures import count, field_at
from addenda._util.log import ignoring
from addenda._util.secrets import REDACTED, SHORTEST_SECRET, Secrets
from addenda.errors import ConfigError, JournalError
from addenda.journal._lines import AppendOnlyFile
from addenda.lab._audit._formats import VERSION, framework_in

_MOST_HELD = 16 << 20  # bytes, of one line or of a body that is not streamed
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|password|signature", re.IGNORECASE)
# Where a body carries credentials: for a gateway, or for MCP servers that the provider calls.
_SECRET_FIELDS = ("api_key", "authorization", "authorization_token", "headers", "extra_headers")


class Tap:
    """Reads a reply's usage and timing as it passes. It keeps nothing of what the model said."""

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


class Recording:
    """The recorder's log. Several recorders may append to the same one.

    A request's line is written when its reply ends, since it holds the reply's usage too.
    """

    def __init__(self, path: Path) -> None:
        self.count = 0
        self._lock = threading.Lock()
        self._secrets = Secrets()
        self._under_way: dict[Tap, dict[str, Any]] = {}
        try:
            self._file = AppendOnlyFile(path, "log", shared=True)
        except BlockingIOError:
            raise ConfigError(
                f"{path} is in use as something else; record to another file"
            ) from None
        except JournalError as error:
            raise ConfigError(str(error)) from None
        if not self._file.mend_end(b'{"addenda_record": '):
            self._file.close()
            raise ConfigError(f"{path} does not end with a whole line; record to another file")

    def start(
        self, tap: Tap, path: str, body: dict[str, Any], named: Iterable[tuple[str, str]]
    ) -> None:
        """Prepare a request's line, which `end` writes.

        `named` are the headers and the query. They are never written, and their secrets are hidden
        wherever else they appear.
        """
        body = _without_secret_fields(body)
        for name in ("tools", "mcp_servers"):
            if isinstance(body.get(name), list):
                body[name] = [_without_secret_fields(item) for item in body[name]]
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = {"addenda_record": VERSION, "time": time, "path": path, "body": body}
        named = list(named)
        clients = [value for name, value in named if name.lower() == "user-agent"]
        line |= {"framework": framework} if (framework := framework_in(clients)) else {}
        with self._lock:
            self._secrets.add(_secrets_in(named))
            self._under_way[tap] = line

    def end(self, tap: Tap) -> None:
        """Write the request's line, if it has one and that is not yet written."""
        with self._lock:
            if line := self._under_way.pop(tap, None):
                self._file.append(self._secrets.hide(json.dumps(line | tap.facts())).encode())
                self.count += 1

    def close(self) -> None:
        for tap in list(self._under_way):
            with ignoring(JournalError):
                self.end(tap)
        with self._lock:
            self._file.close()


def _numbers(value: object) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else ()
    return {
        name: item if type(item) in (int, float) else inner
        for name, item in items
        if (inner := _numbers(item)) or type(item) in (int, float)
    }


def _secrets_in(named: Iterable[tuple[str, str]]) -> Iterable[str]:
    for name, value in named:
        if _SECRET_NAME.search(name) and "idempotency" not in name.lower():
            secret = value.strip().rpartition(" ")[2]  # after a scheme such as Bearer
            if len(secret) >= SHORTEST_SECRET and not secret.isdigit():
                yield secret


def _without_secret_fields(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: REDACTED if name in _SECRET_FIELDS else item for name, item in value.items()}
