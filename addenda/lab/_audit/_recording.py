"""Writing requests to a log, without their credentials."""

import json
import os
import re
import threading
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from addenda.errors import ConfigError
from addenda.lab._audit._log import VERSION

REDACTED = "[redacted]"
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|password|signature", re.IGNORECASE)
_SHORTEST_SECRET = 8  # shorter ones are stand-ins such as "none", and common in text
# Where a body carries credentials: for a gateway, or for MCP servers that the provider calls.
_SECRET_FIELDS = ("api_key", "authorization", "authorization_token", "headers", "extra_headers")


class Recording:
    def __init__(self, path: Path) -> None:
        self.count = 0
        self._lock = threading.Lock()
        self._secrets: set[str] = set()
        try:
            # Prompts are private. Unbuffered, so that a kill loses no line.
            self._file = open(path, "a+b", 0, opener=lambda p, flags: os.open(p, flags, 0o600))  # noqa: SIM115
            if self._file.seekable() and self._file.tell():
                self._check_tail(path)
        except OSError as error:
            raise ConfigError(f"cannot write the log {path}: {error.strerror}") from None

    def add(self, path: str, body: dict[str, Any], named: Iterable[tuple[str, str]]) -> None:
        """`named` are the headers and the query: never written, and their secrets nowhere."""
        body = _without_secret_fields(body)
        for name in ("tools", "mcp_servers"):
            if isinstance(body.get(name), list):
                body[name] = [_without_secret_fields(item) for item in body[name]]
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"addenda_record": VERSION, "time": time, "path": path, "body": body})
        with self._lock:
            self._secrets.update(_secrets_in(named))
            for secret in sorted(self._secrets, key=len, reverse=True):
                line = line.replace(json.dumps(secret)[1:-1], REDACTED)
            data = memoryview(f"{line}\n".encode())
            while data:
                data = data[self._file.write(data) :]
            self.count += 1

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _check_tail(self, path: Path) -> None:
        self._file.seek(-1, os.SEEK_END)
        if self._file.read(1) != b"\n":
            self._file.close()
            raise ConfigError(f"{path} does not end with a whole line; record to another file")


def _secrets_in(named: Iterable[tuple[str, str]]) -> Iterable[str]:
    for name, value in named:
        if _SECRET_NAME.search(name) and "idempotency" not in name.lower():
            secret = value.strip().rpartition(" ")[2]  # after a scheme such as Bearer
            if len(secret) >= _SHORTEST_SECRET and not secret.isdigit():
                yield secret


def _without_secret_fields(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: REDACTED if name in _SECRET_FIELDS else item for name, item in value.items()}
