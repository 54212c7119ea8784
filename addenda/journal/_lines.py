"""Files of events: one a line, with its type and its time. A journal is one.

How a release tells a newer file from a damaged one: a format's version goes up with each new
event, or new value of a field, that an older release could not read. Any line may state a
`format`, and a reader stops at one that is above its own, and asks for an upgrade. The first line
states it, and so does the line that a newer release writes before it appends to an older file.
So a record that the file's stated version does not have is always damage.
"""

import json
import re
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic

from attrs import frozen
from typing_extensions import TypeVar

from addenda.context._api import Stored
from addenda.errors import JournalError, SessionBusyError
from addenda.journal._fields import structured, unstructured
from addenda.journal._file import AppendOnlyFile, DamagedLine, LineReader
from addenda.journal._upgrade import Upgrader

E = TypeVar("E", default=Stored)

_FORMAT_RAISED = "format_raised"
_LAST_TIME = 1e11  # the year 5138


@frozen
class Record(Generic[E]):
    """An event, with its line in the file and its time in Unix seconds."""

    line: int
    time: float
    event: E
    end: int = 0  # the offset just past it


class LineFormat(Generic[E]):
    """One kind of such files. `events` is a union, and a file opens with the first of them.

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
        return EventReader(path, self).records()


class EventReader(Generic[E]):
    """Reads a file's events, in today's form. It can be asked again for those added since."""

    def __init__(self, path: Path, format: LineFormat[E]) -> None:
        self.version: int | None = None  # the last that the file stated
        self._format = format
        self._lines = LineReader(path, format.noun)
        self._upgrade = format.upgrader() if format.upgrader else None

    def records(self) -> Iterator[Record[E]]:
        lines, format = self._lines, self._format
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
    """The one writer of a file of events, which it creates if need be, in a private folder."""

    def __init__(self, path: Path, format: LineFormat[E]) -> None:
        self.path, self._format = path, format
        self._version = format.version
        try:
            for folder in reversed(path.parents[:3]):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self._file = AppendOnlyFile(path, format.noun)
        except BlockingIOError:
            raise SessionBusyError(
                f"the session {path.parent.name} is busy: another agent has it open"
            ) from None
        except OSError as error:
            raise JournalError(f"cannot open the {format.noun} {path}: {error.strerror}") from None

    @property
    def closed(self) -> bool:
        return self._file.closed

    def replay(self) -> Iterator[Record[E]]:
        """The records so far. Read them all before appending to a file that has some."""
        reader = EventReader(self.path, self._format)
        yield from reader.records()
        self._version = reader.version or self._format.version
        self._file.mend_end()

    def append(self, event: E, time: float) -> None:
        if self._version < (newest := self._format.version):
            raised = {"type": _FORMAT_RAISED, "time": round(time, 3), "format": newest}
            self._file.append(json.dumps(raised).encode())
            self._version = newest
        self._file.append(self._format.encode(event, time))

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()


JOURNAL = LineFormat[Stored]("journal", 3, Stored, lambda: Upgrader().upgrade)
