"""The one writer of a session's journal, or of another file of events."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Generic

from addenda._util.files import private
from addenda._util.log import ignoring
from addenda.errors import JournalError, SessionBusyError
from addenda.loop._records import JOURNAL, E, LineFormat, Record


class Journal(Generic[E]):
    def __init__(self, path: Path, format: LineFormat[E] = JOURNAL) -> None:  # type: ignore[assignment]
        """Open or create it. The lock ends with the process, however that ends."""
        self.path, self._format = path, format
        try:
            for folder in reversed(path.parents[:3]):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self._file = open(path, "r+b", 0, opener=private)  # noqa: SIM115
        except OSError as error:
            raise JournalError(f"cannot open the journal {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise SessionBusyError(
                f"the session {path.parent.name} is busy: another agent has it open"
            ) from None
        self._size = self._file.seek(0, os.SEEK_END)

    def replay(self) -> Iterator[Record[E]]:
        """Its records. Once all have been read, a torn last one is cut off."""
        end = 0
        for record in self._format.read(self.path):
            end = record.end
            yield record
        if end < self._size:
            self._file.truncate(end)
        self._size = end
        if end and os.pread(self._file.fileno(), 1, end - 1) != b"\n":
            self._write(b"\n")

    def append(self, event: E, time: float) -> None:
        """Write the whole record or none of it."""
        if self._file.closed:
            raise JournalError("the session was closed")
        self._write(self._format.encode(event, time))

    def sync(self) -> None:
        """A killed process loses nothing that was appended. This is for a machine that dies."""
        with ignoring(OSError, ValueError):
            os.fsync(self._file.fileno())

    def close(self, *, discard: bool = False) -> None:
        if discard and not self._file.closed:
            shutil.rmtree(self.path.parent, ignore_errors=True)
        self._file.close()

    def _write(self, data: bytes) -> None:
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._file.fileno(), data[written:], self._size + written)
        except OSError as error:
            with ignoring(OSError):
                self._file.truncate(self._size)
            raise JournalError(f"cannot write the journal {self.path}: {error.strerror}") from None
        self._size += len(data)


def is_open(path: Path) -> bool:
    """Whether some agent is writing this journal."""
    with ignoring(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
