"""Files of JSON Lines that are only ever appended to, and the events that they hold.

Sessions, supervised runs, batches and the recorder all keep one. A line is written whole or not at
all. A process that is killed in the middle of a write can still leave a torn last line, so readers
pass over one, and the next writer cuts it off.

A file of events, such as a journal, has one event a line, with its type and its time. Its format's
version goes up with each new event, or new value of a field, that an older release could not read.
Any line may state a `format`, and a reader stops at one that is above its own, and asks for an
upgrade. The first line states it, and so does the line that a newer release writes before it
appends to an older file. So a record that the file's stated version does not have is always damage.
"""

import fcntl
import functools
import json
import mmap
import os
import re
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, Protocol

import cattrs
from attrs import frozen
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override
from typing_extensions import TypeVar

from addenda._util.files import private
from addenda._util.log import ignoring
from addenda.context._data._images import Image
from addenda.context._events import Stored
from addenda.context._messages import Place, System
from addenda.errors import JournalError, SessionBusyError

MAX_LINE_BYTES = 256 << 20

T = TypeVar("T")

E = TypeVar("E", default=Stored)

_FORMAT_RAISED = "format_raised"
_LAST_TIME = 1e11  # the year 5138


# Writing and reading lines


class DamagedLine(JournalError):
    """A line that cannot be what the file should hold."""

    def __init__(self, path: Path, line: int, why: str) -> None:
        super().__init__(f"{path} is damaged at line {line}: {why}")
        self.line = line


class LineWriter(Protocol):
    """The one writer of some lines, wherever they are kept. It holds their lock until `close`."""

    @property
    def closed(self) -> bool: ...

    def mend_end(self) -> bool:
        """Cut off a last line that a killed writer left torn. False if that cannot be done."""

    def append(self, line: bytes) -> None:
        """Write all of `line` and a line end, or nothing and raise `JournalError`."""

    def flush(self) -> None:
        """Make what was appended outlast this process. Raises `JournalError` if it cannot."""

    def sync(self) -> None:
        """Make what was appended outlast the death of this machine."""

    def close(self) -> None: ...


class AppendOnlyFile:
    """The `LineWriter` of a file. `noun` names the file in errors.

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

    def flush(self) -> None:
        """There is nothing to do, since nothing is buffered."""

    def sync(self) -> None:
        """Have the disk keep what was appended. Only a machine that dies needs this."""
        with ignoring(OSError, ValueError):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _size(self) -> int:
        """The file's size in bytes, which is 0 for a pipe."""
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
    """Reads JSON Lines, and can be asked again for those that have been added since.

    They come from the file at `path`, unless `lines_from` gives those after an offset.
    """

    def __init__(
        self, path: Path, noun: str, lines_from: Callable[[int], Iterator[bytes]] | None = None
    ) -> None:
        self.path = path
        self.line = 0  # the number of the last one read
        self.end = 0  # the offset just past it
        self._lines_from = lines_from or functools.partial(lines_of_file, path, noun)

    def values(self) -> Iterator[Any]:
        """Yield the value of each line. Blank lines and a torn last one are left out."""
        for line in self._lines_from(self.end):
            if len(line) > MAX_LINE_BYTES:
                raise self._damaged(f"it is longer than {MAX_LINE_BYTES >> 20} MB")
            try:
                parsed = _parsed(line)
            except (ValueError, RecursionError):
                if _is_torn(line):
                    return
                in_cr = "its lines end in CR; make them LF"
                raise self._damaged(
                    in_cr if b"\r{" in line else "it is not JSON in UTF-8"
                ) from None
            self.line, self.end = self.line + 1, self.end + len(line)
            yield from parsed

    def _damaged(self, why: str) -> DamagedLine:
        return DamagedLine(self.path, self.line + 1, why)


def lines_of_file(path: Path, noun: str, offset: int = 0) -> Iterator[bytes]:
    """Yield the file's lines after `offset`. One that is too long is cut, just past the limit."""
    try:
        with path.open("rb") as file:
            if offset:  # a pipe cannot seek
                file.seek(offset)
            while line := file.readline(MAX_LINE_BYTES + 1):
                yield line
    except OSError as error:
        raise JournalError(f"cannot read the {noun} {path}: {error.strerror}") from None


def lock_file(path: Path, noun: str) -> AppendOnlyFile:
    """Become the one writer of a file, which is created if need be, in a private folder."""
    try:
        for folder in reversed(path.parents[:3]):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        return AppendOnlyFile(path, noun)
    except BlockingIOError:
        raise SessionBusyError(
            f"the session {path.parent.name} is busy: another agent has it open"
        ) from None
    except OSError as error:
        raise JournalError(f"cannot open the {noun} {path}: {error.strerror}") from None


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
    return not line.endswith(b"\n") and b"\r{" not in line  # else it is many lines that end in CR


# Frozen classes as JSON data, and back


def unstructured(value: object) -> Any:
    """Convert `value` to JSON data. Fields at their default are left out."""
    return _CONVERTER.unstructure(value)


def structured(fields: object, kind: type[T], name: str) -> T:
    """Convert JSON data to a `kind`, with nothing coerced. A `ValueError` says what is wrong."""
    try:
        return _CONVERTER.structure(fields, kind)
    except Exception as error:
        why = cattrs.transform_error(error, name)[0]
        raise ValueError(re.sub(r"(?s)^unknown error .* @", "invalid value @", why)[:300]) from None


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise TypeError(f"expected {kind.__name__}")
    if type(value) is int and value.bit_length() > 63:
        raise ValueError("too large")
    return kind(value)


_CONVERTER = cattrs.Converter(omit_if_default=True)
_CONVERTER.register_unstructure_hook(Place, str)
_CONVERTER.register_structure_hook(Place, lambda text, _: Place.parse(text))
for _kind in (str, int, float, bool):
    _CONVERTER.register_structure_hook(_kind, _exactly)
_NO_BYTES: dict[str, Any] = {"_source": override(omit=True)}  # the bytes are in the blob store
_CONVERTER.register_unstructure_hook(
    Image, make_dict_unstructure_fn(Image, _CONVERTER, **_NO_BYTES)
)
_CONVERTER.register_structure_hook(Image, make_dict_structure_fn(Image, _CONVERTER, **_NO_BYTES))
# Formats 1 and 2 stated no name for the tool, which was always "python".
_CONVERTER.register_unstructure_hook(
    System,
    make_dict_unstructure_fn(
        System, _CONVERTER, _cattrs_omit_if_default=True, tool_name=override(omit_if_default=False)
    ),
)
_read_system = make_dict_structure_fn(System, _CONVERTER)
_CONVERTER.register_structure_hook(
    System, lambda fields, _: _read_system({"tool_name": "python", **fields}, System)
)


# Files of events


@frozen
class Record(Generic[E]):
    """An event, with its line in the file and its time in Unix seconds."""

    line: int
    time: float
    event: E
    end: int = 0  # the offset just past it


class LineFormat(Generic[E]):
    """The format of a file of events. `events` is a union, and a file opens with the first of them.

    `upgrader` makes the function through which each event of version 1 passes as it is read.
    """

    def __init__(
        self,
        noun: str,
        version: int,
        events: object,
        upgrader: Callable[[], Callable[[E], E]] | None = None,
    ) -> None:
        self.noun, self.version, self.upgrader = noun, version, upgrader
        self.opening = typing.get_args(events)[0]
        self._names = {
            kind: re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__).lower()
            for kind in typing.get_args(events)
        }
        self._types = {name: kind for kind, name in self._names.items()}

    def fields(self, event: E) -> dict[str, Any]:
        return {"type": self._names[type(event)], **unstructured(event)}

    def encode(self, event: E, time: float) -> bytes:
        fields = {"type": self._names[type(event)], "time": round(time, 3)} | self.fields(event)
        # A lone surrogate comes out as its JSON escape.
        return json.dumps(fields, ensure_ascii=False).encode("utf-8", "backslashreplace")

    def decode(self, fields: object) -> tuple[float, E]:
        """A line's time and event. A `ValueError` says what is wrong with it."""
        match fields:
            case {"type": str(name), "time": int(time) | float(time)} if name in self._types:
                if not 0 <= time < _LAST_TIME:
                    raise ValueError("its time is no date")
                return time, structured(fields, self._types[name], name)
        raise ValueError("it is not a known record")

    def read(self, path: Path) -> Iterator[Record[E]]:
        """The events of the file at `path`."""
        return EventReader(LineReader(path, self.noun), self).records()

    def lock(self, path: Path) -> "EventFile[E]":
        """Become the one writer of the file at `path`."""
        return EventFile(lock_file(path, self.noun), EventReader(LineReader(path, self.noun), self))


class EventReader(Generic[E]):
    """Reads a file's events, in today's form. It can be asked again for those added since."""

    def __init__(self, lines: LineReader, format: LineFormat[E]) -> None:
        self.version: int | None = None  # the last that the file stated
        self.lines, self.format = lines, format
        self._upgrade = format.upgrader() if format.upgrader else None

    def records(self) -> Iterator[Record[E]]:
        lines, format = self.lines, self.format
        for fields in lines.values():
            is_first = self.version is None
            match fields:
                case {"format": int(version)} if version > format.version:
                    raise JournalError(
                        f"{lines.path} has format {version}, and this addenda reads up to "
                        f"{format.version}; upgrade it"
                    )
                case {"format": int(version), "type": kind}:
                    self.version = version
                    if kind == _FORMAT_RAISED and not is_first:
                        continue
            try:
                time, event = format.decode(fields)
            except ValueError as error:
                raise DamagedLine(lines.path, lines.line, str(error)) from None
            if is_first and not isinstance(event, format.opening):
                raise JournalError(f"{lines.path} does not start like a {format.noun}")
            if self._upgrade and self.version == 1:
                event = self._upgrade(event)
            yield Record(lines.line, time, event, lines.end)


class EventFile(Generic[E]):
    """The one writer of some events. `reader` is a new reader of the same lines."""

    def __init__(self, writer: LineWriter, reader: EventReader[E]) -> None:
        self.path, self._format = reader.lines.path, reader.format
        self._file, self.reader = writer, reader
        self._version = reader.format.version

    @property
    def closed(self) -> bool:
        return self._file.closed

    def replay(self) -> Iterator[Record[E]]:
        """Yield the records so far. Read them all before appending to a file that has some."""
        yield from self.reader.records()
        self._version = self.reader.version or self._format.version
        self._file.mend_end()

    def append(self, event: E, time: float) -> None:
        if self._version < (newest := self._format.version):
            raised = {"type": _FORMAT_RAISED, "time": round(time, 3), "format": newest}
            self._file.append(json.dumps(raised).encode())
            self._version = newest
        self._file.append(self._format.encode(event, time))

    def flush(self) -> None:
        self._file.flush()

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()
