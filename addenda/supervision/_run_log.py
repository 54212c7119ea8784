"""A supervised run's file: one record a line, locked while the run goes on."""

import time
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs

from addenda._util.files import Home, state_folder
from addenda._util.secrets import Secrets
from addenda.errors import JournalError
from addenda.journal._api import EventFile, check_id
from addenda.supervision._protocol import Activity
from addenda.supervision._records import Event, Opened, Record
from addenda.supervision._state import RunState

T = TypeVar("T")

_NAME = "run.jsonl"
_NOT_PROSE = {"id", "agent_session", "cwd", "agent", "status", "action", "purpose", "kind"}


def run_path(run_id: str, home: Home) -> Path:
    return _runs(home) / check_id(run_id) / _NAME


def existing_run(run_id: str, home: Home) -> Path:
    """The run with this id, or the newest for `last`."""
    if run_id == "last":
        if not (paths := list(_runs(home).glob(f"*/{_NAME}"))):
            raise JournalError("there are no supervised runs yet")
        return max(paths, key=lambda path: path.stat().st_mtime_ns)
    if not (path := run_path(run_id, home)).exists():
        raise JournalError(f"unknown supervised run: {run_id}")
    return path


def load_state(file: EventFile[Record]) -> RunState:
    records = [record.event for record in file.replay()]
    if not records or not isinstance(records[0], Opened):
        raise JournalError(f"{file.path} holds no supervised run")
    state = RunState(records[0], records[0].goal)
    for record in records:
        state.apply(record)
    return state


@attrs.frozen
class RunLog:
    """Every event goes through here, and loses its secrets on the way."""

    file: EventFile[Record]
    state: RunState
    secrets: Secrets
    listener: Callable[[Event], None] | None

    def record(self, event: T) -> T:
        clean = self._hidden(event)
        if isinstance(clean, Record):
            self.file.append(clean, time.time())
            self.file.sync()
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
