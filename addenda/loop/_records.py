"""Files of events: one a line, as JSON, with its type and its time. A journal is one."""

import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic

import cattrs
from attrs import evolve, frozen
from typing_extensions import TypeVar

from addenda.context._events import Stored
from addenda.context._messages import Place
from addenda.errors import JournalError

E = TypeVar("E", default=Stored)


@frozen
class Record(Generic[E]):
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
        return json.dumps(fields, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"

    def read(self, path: Path, after: Record[E] | None = None) -> Iterator[Record[E]]:
        """A last line that was cut off is left out; other damage is an error."""
        try:
            with path.open("rb") as file:
                started, end = bool(after), after.end if after else 0
                if after:
                    file.seek(end)
                for number, line in enumerate(file, start=after.line + 1 if after else 1):
                    end += len(line)
                    if line.strip() and (record := self.decode(line, number, path)):
                        if not started and not isinstance(record.event, self._opening):
                            raise JournalError(f"{path} does not start like a {self.noun}")
                        started = True
                        yield evolve(record, end=end)
        except OSError as error:
            raise JournalError(f"cannot read the {self.noun} {path}: {error.strerror}") from None

    def decode(self, line: bytes, number: int, path: Path) -> Record[E] | None:
        damaged = f"{path} is damaged at line {number}"
        try:
            fields = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            if b"\r{" in line:  # which must not pass for one torn line, and be cut off
                raise JournalError(f"{damaged}: its lines end in CR; make them LF") from None
            if not line.endswith(b"\n"):
                return None
            raise JournalError(f"{damaged}: it is not JSON in UTF-8") from None
        match fields:
            case {"format": int(version)} if version > self.version:
                raise JournalError(
                    f"{path} has format {version}, and this addenda reads up to {self.version}; "
                    "upgrade it"
                )
            case {"type": str(name), "time": int(time) | float(time)} if name in self._types:
                try:
                    return Record(number, time, _CONVERTER.structure(fields, self._types[name]))
                except Exception as error:
                    why = cattrs.transform_error(error, name)[0]
                    raise JournalError(f"{damaged}: {why}") from None
        raise JournalError(f"{damaged}: it is not a known record")


JOURNAL = LineFormat[Stored]("journal", 1, Stored)


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}")
    return value


_CONVERTER = cattrs.Converter(omit_if_default=True)
_CONVERTER.register_unstructure_hook(Place, str)
_CONVERTER.register_structure_hook(Place, lambda text, _: Place.parse(text))
for _kind in (str, int, bool):
    _CONVERTER.register_structure_hook(_kind, _exactly)
