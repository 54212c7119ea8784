"""Files of events: one a line, as JSON, with its type and its time. A journal is one."""

import codecs
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic

import cattrs
from attrs import evolve, frozen
from typing_extensions import TypeVar

from addenda.context._api import Place, Stored
from addenda.errors import JournalError

E = TypeVar("E", default=Stored)
T = TypeVar("T")

MAX_LINE_BYTES = 256 << 20
_NOT_JSON = "it is not JSON in UTF-8"
_LAST_TIME = 1e11  # the year 5138


@frozen
class Record(Generic[E]):
    """An event, with its line in the file and its time in Unix seconds."""

    line: int
    time: float
    event: E
    end: int = 0  # the offset just past it


class LineFormat(Generic[E]):
    def __init__(self, noun: str, version: int, events: object) -> None:
        """`events` is a union. A file opens with the first of them, which states its `format`."""
        self.noun, self.version = noun, version
        self._names = {
            kind: re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__).lower()
            for kind in typing.get_args(events)
        }
        self._types = {name: kind for kind, name in self._names.items()}
        self._opening = typing.get_args(events)[0]

    def fields(self, event: E) -> dict[str, Any]:
        return {"type": self._names[type(event)], **_CONVERTER.unstructure(event)}

    def encode(self, event: E, time: float) -> bytes:
        fields = {"type": self._names[type(event)], "time": round(time, 3)} | self.fields(event)
        # A lone surrogate comes out as its JSON escape.
        line = json.dumps(fields, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"
        if len(line) > MAX_LINE_BYTES:  # it could never be read again
            raise JournalError(f"a {self.noun} takes no record above {MAX_LINE_BYTES >> 20} MB")
        return line

    def read(self, path: Path, after: Record[E] | None = None) -> Iterator[Record[E]]:
        """A last line that was cut off is left out; other damage is an error."""
        try:
            with path.open("rb") as file:
                started, end = bool(after), after.end if after else 0
                if after:
                    file.seek(end)
                lines = iter(lambda: file.readline(MAX_LINE_BYTES + 1), b"")
                for number, line in enumerate(lines, start=after.line + 1 if after else 1):
                    end += len(line)
                    if record := self.decode(line, number, path):
                        if not started and not isinstance(record.event, self._opening):
                            raise JournalError(f"{path} does not start like a {self.noun}")
                        started = True
                        yield evolve(record, end=end)
        except OSError as error:
            raise JournalError(f"cannot read the {self.noun} {path}: {error.strerror}") from None

    def decode(self, line: bytes, number: int, path: Path) -> Record[E] | None:
        damaged = f"{path} is damaged at line {number}"
        if len(line) > MAX_LINE_BYTES:
            raise JournalError(f"{damaged}: it is longer than {MAX_LINE_BYTES >> 20} MB")
        if not (line := line.removeprefix(codecs.BOM_UTF8)) or line.isspace():
            return None
        try:
            fields = json.loads(line.decode())
        except (ValueError, RecursionError):
            if is_torn(line):
                return None
            why = "its lines end in CR; make them LF" if b"\r{" in line else _NOT_JSON
            raise JournalError(f"{damaged}: {why}") from None
        match fields:
            case {"format": int(version)} if version > self.version:
                raise JournalError(
                    f"{path} has format {version}, and this addenda reads up to {self.version}; "
                    "upgrade it"
                )
            case {"type": str(name), "time": int(time) | float(time)} if name in self._types:
                if not 0 <= time < _LAST_TIME:
                    raise JournalError(f"{damaged}: its time is no date")
                try:
                    return Record(number, time, structured(fields, self._types[name], name))
                except ValueError as error:
                    raise JournalError(f"{damaged}: {error}") from None
        raise JournalError(f"{damaged}: it is not a known record")


JOURNAL = LineFormat[Stored]("journal", 1, Stored)


def is_torn(line: bytes) -> bool:
    """Whether a line that is not JSON is a last one that a kill cut off, and may be dropped."""
    return not line.endswith(b"\n") and b"\r{" not in line  # else it is many, that end in CR


def structured(fields: object, kind: type[T], name: str) -> T:
    """JSON data as a `kind`, with nothing coerced. A `ValueError` says what is wrong."""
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
