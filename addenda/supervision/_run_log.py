"""A supervised run's file: one record a line, locked while the run goes on."""

import json
import time
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs
import cattrs

from addenda.context._home import state_folder
from addenda.errors import JournalError
from addenda.loop._journal import Journal
from addenda.loop._store import Home, journal_path
from addenda.supervision._protocol import Activity
from addenda.supervision._records import FORMAT, Event, Opened, Record
from addenda.supervision._secrets import Secrets
from addenda.supervision._state import RunState

T = TypeVar("T")

_NAME = "run.jsonl"
_TYPES = {kind.__name__.lower(): kind for kind in typing.get_args(Record)}
_NOT_PROSE = {"id", "agent_session", "cwd", "agent", "status", "action", "purpose", "kind"}
_CONVERTER = cattrs.Converter(omit_if_default=True)


def run_path(run_id: str, home: Home) -> Path:
    journal_path(run_id, home)  # refuses what cannot be an id
    return _runs(home) / run_id / _NAME


def existing_run(run_id: str, home: Home) -> Path:
    """The run with this id, or the newest for `last`."""
    if run_id == "last":
        if not (paths := list(_runs(home).glob(f"*/{_NAME}"))):
            raise JournalError("there are no supervised runs yet")
        return max(paths, key=lambda path: path.stat().st_mtime_ns)
    if not (path := run_path(run_id, home)).exists():
        raise JournalError(f"unknown supervised run: {run_id}")
    return path


class RunFile(Journal):
    """A journal's lock, modes and whole-record writes, for a run's records."""

    def load(self) -> RunState:
        """A last line that was cut off is dropped; other damage is an error."""
        *lines, tail = self.path.read_bytes().split(b"\n")
        whole = isinstance(_parsed(tail), dict)
        numbered = enumerate([*lines, tail] if whole else lines, start=1)
        records = [self._decode(line, number) for number, line in numbered if line.strip()]
        if not records or not isinstance(records[0], Opened):
            raise JournalError(f"{self.path} does not start like a supervised run")
        if whole:
            self._write(b"\n")
        elif tail:
            self._size = self._file.truncate(self._size - len(tail))
        state = RunState(records[0], records[0].goal)
        for record in records:
            state.apply(record)
        return state

    def add(self, record: Record) -> None:
        head = {"type": type(record).__name__.lower(), "time": round(time.time(), 3)}
        line = json.dumps(head | _CONVERTER.unstructure(record), ensure_ascii=False)
        self._write(line.encode("utf-8", "backslashreplace") + b"\n")
        self.sync()

    def _decode(self, line: bytes, number: int) -> Record:
        match fields := _parsed(line):
            case {"type": "opened", "format": int(version)} if version > FORMAT:
                raise JournalError(
                    f"{self.path} has format {version}, and this addenda reads up to {FORMAT}; "
                    "upgrade it"
                )
            case {"type": str(name)} if name in _TYPES:
                try:
                    record: Record = _CONVERTER.structure(fields, _TYPES[name])
                    return record
                except Exception as error:
                    why = cattrs.transform_error(error, name)[0]
            case _:
                why = "it is not a known record"
        raise JournalError(f"{self.path} is damaged at line {number}: {why}")


@attrs.frozen
class RunLog:
    """Every event goes through here, and loses its secrets on the way."""

    file: RunFile
    state: RunState
    secrets: Secrets
    listener: Callable[[Event], None] | None

    def record(self, event: T) -> T:
        clean = self._hidden(event)
        if isinstance(clean, Record):
            self.file.add(clean)
            # The user's own words go to the agent as they were typed.
            self.state.apply(event if isinstance(event, Opened) else clean)
        if self.listener and isinstance(clean, Record | Activity):
            self.listener(clean)
        return clean

    def _hidden(self, value: T) -> T:
        hidden: Any = value
        if isinstance(value, str):
            hidden = self.secrets.hide(value)
        elif isinstance(value, dict):
            hidden = {name: self._hidden(item) for name, item in value.items()}
        elif attrs.has(type(hidden)):
            names = attrs.fields_dict(type(hidden)).keys() - _NOT_PROSE
            hidden = attrs.evolve(hidden, **{n: self._hidden(getattr(value, n)) for n in names})
        return typing.cast(T, hidden)


def _runs(home: Home) -> Path:
    return state_folder(home).absolute() / "supervised"


def _parsed(line: bytes) -> object:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
