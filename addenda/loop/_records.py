"""The journal's format: one event a line, as JSON, with its type and its time."""

import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cattrs
from attrs import evolve, frozen

from addenda.context._events import SessionStarted, Stored
from addenda.context._messages import Place
from addenda.errors import JournalError

FORMAT = 1

_NAMES = {
    kind: re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__).lower() for kind in typing.get_args(Stored)
}
_TYPES = {name: kind for kind, name in _NAMES.items()}


@frozen
class Record:
    line: int
    time: float
    event: Stored
    end: int = 0  # the offset just past it


def event_fields(event: Stored) -> dict[str, Any]:
    return {"type": _NAMES[type(event)], **_CONVERTER.unstructure(event)}


def encode_record(event: Stored, time: float) -> bytes:
    fields = {"type": _NAMES[type(event)], "time": round(time, 3)} | event_fields(event)
    # A lone surrogate comes out as its JSON escape.
    return json.dumps(fields, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"


def read_records(path: Path, after: Record | None = None) -> Iterator[Record]:
    """A journal's records. A last line that was cut off is left out; other damage is an error."""
    try:
        with path.open("rb") as file:
            started, end = bool(after), after.end if after else 0
            if after:
                file.seek(end)
            for number, line in enumerate(file, start=after.line + 1 if after else 1):
                end += len(line)
                if line.strip() and (record := decode_record(line, number, path)):
                    if not started and not isinstance(record.event, SessionStarted):
                        raise JournalError(f"{path} does not start like a journal")
                    started = True
                    yield evolve(record, end=end)
    except OSError as error:
        raise JournalError(f"cannot read the journal {path}: {error.strerror}") from None


def decode_record(line: bytes, number: int, path: Path) -> Record | None:
    try:
        fields = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        if not line.endswith(b"\n"):
            return None
        raise JournalError(f"{path} is damaged at line {number}: it is not JSON in UTF-8") from None
    match fields:
        case {"type": "session_started", "format": int(version)} if version > FORMAT:
            raise JournalError(
                f"{path} has format {version}, and this addenda reads up to {FORMAT}; upgrade it"
            )
        case {"type": str(name), "time": int(time) | float(time)} if name in _TYPES:
            try:
                return Record(number, time, _CONVERTER.structure(fields, _TYPES[name]))
            except Exception as error:
                why = cattrs.transform_error(error, name)[0]
                raise JournalError(f"{path} is damaged at line {number}: {why}") from None
    raise JournalError(f"{path} is damaged at line {number}: it is not a known record")


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}")
    return value


_CONVERTER = cattrs.Converter(omit_if_default=True)
_CONVERTER.register_unstructure_hook(Place, str)
_CONVERTER.register_structure_hook(Place, lambda text, _: Place.parse(text))
for _kind in (str, int, bool):
    _CONVERTER.register_structure_hook(_kind, _exactly)
