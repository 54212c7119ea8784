"""Writing requests to a log, without their credentials."""

import json
import re
import threading
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from addenda._util.log import ignoring
from addenda._util.secrets import REDACTED, SHORTEST_SECRET, Secrets
from addenda.errors import ConfigError, JournalError
from addenda.journal._api import AppendOnlyFile
from addenda.lab._audit._formats import VERSION
from addenda.lab._audit._tap import Tap

_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|password|signature", re.IGNORECASE)
# Where a body carries credentials: for a gateway, or for MCP servers that the provider calls.
_SECRET_FIELDS = ("api_key", "authorization", "authorization_token", "headers", "extra_headers")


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
        """`named` are the headers and the query: never written, and their secrets nowhere."""
        body = _without_secret_fields(body)
        for name in ("tools", "mcp_servers"):
            if isinstance(body.get(name), list):
                body[name] = [_without_secret_fields(item) for item in body[name]]
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = {"addenda_record": VERSION, "time": time, "path": path, "body": body}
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
