"""Files of JSON Lines that are only ever appended to.

Sessions, supervised runs, batches and the recorder all keep one. A line is written whole or not at
all. A process that is killed in the middle of a write can still leave a torn last line, so readers
pass over one, and the next writer cuts it off.
"""

import fcntl
import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from addenda._util.files import private
from addenda._util.log import ignoring
from addenda.errors import JournalError

MAX_LINE_BYTES = 256 << 20


class DamagedLine(JournalError):
    """A line that cannot be what the file should hold."""

    def __init__(self, path: Path, line: int, why: str) -> None:
        super().__init__(f"{path} is damaged at line {line}: {why}")
        self.line = line


class AppendOnlyFile:
    """The writer of such a file. `noun` names the file in errors.

    It locks out other writers, unless all are `shared`. The lock ends with the process, however
    that ends. If the lock is taken, this raises `BlockingIOError`, for the caller to word.
    """

    def __init__(self, path: Path, noun: str, *, shared: bool = False) -> None:
        self.path, self._noun = path, noun
        try:
            # Unbuffered, so that a kill loses no line.
            self._file = open(path, "a+b", 0, opener=private)  # noqa: SIM115
        except OSError as error:
            raise JournalError(f"cannot open the {noun} {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError:
            self._file.close()
            raise

    @property
    def closed(self) -> bool:
        return self._file.closed

    def mend_end(self, opening: bytes = b"") -> bool:
        """Make the file end with a whole line. Call this once its lines are known to be ours.

        A torn line is cut off only if it could have started with `opening`. If it could not, the
        file is left as it is, and this returns False.
        """
        if not (size := self._size()):
            return True
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = content.rfind(b"\n") + 1
            last = content[start : start + MAX_LINE_BYTES]
        if not last:
            return True
        if _is_whole(last):
            self._write(b"\n")
        elif _is_torn(last) and opening.startswith(last[: len(opening)]):
            self._file.truncate(size - len(last))
        else:
            return False
        return True

    def append(self, line: bytes) -> None:
        """Write all of `line` and a line end, or nothing."""
        if len(line) >= MAX_LINE_BYTES:  # it could never be read again
            raise JournalError(f"a {self._noun} takes no record above {MAX_LINE_BYTES >> 20} MB")
        self._write(line + b"\n")

    def sync(self) -> None:
        """Have the disk keep what was appended. Only a machine that dies needs this."""
        with ignoring(OSError, ValueError):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _size(self) -> int:
        """0 for a pipe."""
        return os.fstat(self._file.fileno()).st_size

    def _write(self, data: bytes) -> None:
        if self.closed:
            raise JournalError(f"the {self._noun} was closed")
        written = 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            with ignoring(OSError):
                self._file.truncate(self._size() - written)
            why = f"cannot write the {self._noun} {self.path}: {error.strerror}"
            raise JournalError(why) from None


class LineReader:
    """The reader of such a file. It can be asked again for the lines that have been added since."""

    def __init__(self, path: Path, noun: str) -> None:
        self.path, self._noun = path, noun
        self.line = 0  # the number of the last one read
        self.end = 0  # the offset just past it

    def values(self) -> Iterator[Any]:
        """What each line holds. Blank lines and a torn last one are left out."""
        try:
            with self.path.open("rb") as file:
                if self.end:
                    file.seek(self.end)
                while line := file.readline(MAX_LINE_BYTES + 1):
                    if len(line) > MAX_LINE_BYTES:
                        raise self._damaged(f"it is longer than {MAX_LINE_BYTES >> 20} MB")
                    try:
                        parsed = _parsed(line)
                    except (ValueError, RecursionError):
                        if _is_torn(line):
                            return
                        in_cr = "its lines end in CR; make them LF"
                        why = in_cr if b"\r{" in line else "it is not JSON in UTF-8"
                        raise self._damaged(why) from None
                    self.line, self.end = self.line + 1, self.end + len(line)
                    yield from parsed
        except OSError as error:
            why = f"cannot read the {self._noun} {self.path}: {error.strerror}"
            raise JournalError(why) from None

    def _damaged(self, why: str) -> DamagedLine:
        return DamagedLine(self.path, self.line + 1, why)


def is_being_written(path: Path) -> bool:
    """Whether some process has this file open as an `AppendOnlyFile`."""
    with ignoring(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _parsed(line: bytes) -> list[Any]:
    """A list of the line's value, or an empty list for a blank line."""
    text = line.decode("utf-8-sig")
    return [json.loads(text)] if text.strip() else []


def _is_whole(line: bytes) -> bool:
    try:
        _parsed(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_torn(line: bytes) -> bool:
    """Whether a line that is not JSON is a last one that a kill cut off."""
    return not line.endswith(b"\n") and b"\r{" not in line  # else it is many, that end in CR
