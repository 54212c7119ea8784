"""A session's folder, and the one writer of its journal."""

import contextlib
import os
import re
import secrets
from pathlib import Path

from addenda.context._events import Stored
from addenda.context._home import state_folder
from addenda.errors import ConfigError, JournalError
from addenda.loop._records import encode_record

Home = str | os.PathLike[str] | None

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,127}")
_ID_LETTERS = "23456789abcdefghjkmnpqrstuvwxyz"


def new_session_id() -> str:
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(8))


def journal_path(session_id: str, home: Home = None) -> Path:
    if not isinstance(session_id, str) or not _ID.fullmatch(session_id) or session_id == "last":
        raise ConfigError(
            f"{session_id!r:.40} cannot be a session id: use up to 128 letters, digits and ._@-,"
            ' starting with a letter or a digit, and not "last"'
        )
    return state_folder(home).absolute() / "sessions" / session_id / "journal.jsonl"


def all_journals(home: Home = None) -> list[Path]:
    """The most recently written first."""
    times = {}
    for path in (state_folder(home) / "sessions").glob("*/journal.jsonl"):
        with contextlib.suppress(OSError):
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            for folder in reversed(path.parents[:3]):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self._file = open(path, "xb", 0, opener=_private)  # noqa: SIM115
        except OSError as error:
            if path.exists():
                raise ConfigError(f"the session {path.parent.name} already exists") from None
            raise JournalError(f"cannot create the journal {path}: {error.strerror}") from None
        self._size = 0

    def append(self, event: Stored, time: float) -> None:
        """Write the whole record or none of it."""
        if self._file.closed:
            raise JournalError("the session was closed")
        data = encode_record(event, time)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._file.fileno(), data[written:], self._size + written)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise JournalError(f"cannot write the journal {self.path}: {error.strerror}") from None
        self._size += len(data)

    def sync(self) -> None:
        """A killed process loses nothing that was appended. This is for a machine that dies."""
        with contextlib.suppress(OSError, ValueError):
            os.fsync(self._file.fileno())

    def close(self, *, discard: bool) -> None:
        if discard:
            with contextlib.suppress(OSError):
                self.path.unlink()
                self.path.parent.rmdir()
        self._file.close()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
