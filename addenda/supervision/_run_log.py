"""A supervised run's file: its records, and the state of the run that they add up to.

The file has one record a line, and is locked while the run goes on. The names and fields of the
record classes are its stored format.
"""

import time
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import attrs
from attrs import Factory, define, frozen

from addenda._util.home import Home, state_folder
from addenda._util.secrets import Secrets
from addenda.context._goal import Goal, GoalStatus, moved
from addenda.context._messages import Usage, stated_sum
from addenda.context._window import Situation
from addenda.errors import JournalError
from addenda.journal._lines import EventFile, LineFormat
from addenda.journal._sessions import check_id
from addenda.supervision._protocol import Activity, Marker, StepResult, find_marker, without_markers

T = TypeVar("T")

Ending = Literal[
    "completed",
    "failed",
    "blocked",
    "waiting",
    "stalled",
    "out of budget",
    "timed out",
    "interrupted",
    "error",
]

_NAME = "run.jsonl"
# The fields in which no secret is looked for.
_NOT_PROSE = {"id", "agent_session", "cwd", "agent", "status", "action", "purpose", "kind"}
_MOST_REPLIES = 8
_KEPT_BY_COMPACTION = 2
CHARS_A_TOKEN = 4
_GOAL_STATUS: dict[Ending, GoalStatus] = {
    "completed": "complete",
    "failed": "blocked",
    "blocked": "blocked",
    "stalled": "blocked",
    "out of budget": "out of budget",
}


# The records


@frozen
class Opened:
    """The run starts, or is resumed."""

    format: int
    id: str
    cwd: str
    agent: str
    goal: Goal
    rules: str | None = None
    model: str | None = None
    max_turns_per_step: int | None = None
    context_limit: int | None = None
    options: dict[str, str] = Factory(dict)
    message: str | None = None


@frozen
class Linked:
    """The agent has named its session. The id holds from this record on."""

    agent_session: str


@frozen
class Stepped:
    """A step has ended: one of work, or one that asked for a gist."""

    purpose: Literal["work", "gist"]
    result: StepResult


@frozen
class Restarted:
    """The agent's conversation is dropped. A retry follows one that it could not resume."""

    action: Literal["compact", "hand off", "retry"]
    reason: str
    gist: str = ""  # blank if the agent wrote none


@frozen
class Outcome:
    """How the run stopped. The counts are of the whole run, across resumes."""

    id: str
    status: Ending
    reason: str
    answer: str  # the last reply, less its marker
    usage: Usage
    steps: int
    agent_session: str | None = None


Record = Opened | Linked | Stepped | Restarted | Outcome
Event = Record | Activity

RUN = LineFormat[Record]("supervised run", 1, Record)


# The state of a run


@define
class Conversation:
    """One session of the agent's, from a reset to the next."""

    id: str | None = None
    usage: Usage = Factory(Usage)
    tokens: int = 0
    steps: int = 0  # that ended without an error
    overflowed: bool = False
    marker: Marker | None = None  # of its last step


@define
class RunState:
    """The state of a supervised run. It is built from the run's records alone, so it can resume."""

    opened: Opened
    goal: Goal
    conversation: Conversation = Factory(Conversation)
    usage: Usage = Factory(Usage)
    steps: int = 0
    window: int | None = None
    compactions: int = 0
    restarted: bool = False
    gist: str = ""
    replies: list[str] = Factory(list)  # the newest, for a seed
    messages: list[str] = Factory(list)

    @property
    def limit(self) -> int | None:
        return min(filter(None, (self.opened.context_limit, self.window)), default=None)

    @property
    def situation(self) -> Situation:
        now = self.conversation
        since = now.steps if self.restarted else None
        return Situation(now.tokens, self.limit, now.overflowed, self.compactions, since)

    def apply(self, record: Record) -> None:
        match record:
            case Opened():
                self.opened, self.goal = record, record.goal
                self.messages += filter(None, [record.message])
            case Linked(agent_session):
                self.conversation.id = agent_session
            case Stepped(purpose, result):
                self.usage = stated_sum(self.usage, result.usage)
                self.conversation.usage = stated_sum(self.conversation.usage, result.usage)
                if purpose == "work":
                    self._worked(result)
            case Restarted():
                self._restart(record)
            case Outcome(status=status, reason=reason):
                self.goal = moved(self.opened.goal, _GOAL_STATUS.get(status, "paused"), reason)

    def _worked(self, result: StepResult) -> None:
        now = self.conversation
        self.steps += 1
        self.window = result.limit or self.window
        now.tokens = result.tokens or now.tokens + len(result.text) // CHARS_A_TOKEN
        now.steps += not result.error
        now.overflowed = result.overflowed
        now.marker = None if result.cut_short or result.error else find_marker(result.text)
        if said := without_markers(result.text) or (now.marker and now.marker.reason):
            self.replies = [*self.replies, said][-_MOST_REPLIES:]

    def _restart(self, record: Restarted) -> None:
        self.conversation = Conversation()
        if record.action == "retry":
            return
        compacted = record.action == "compact"
        self.restarted, self.compactions = True, self.compactions + 1 if compacted else 0
        if record.gist:
            self.gist = record.gist
            self.replies = self.replies[-_KEPT_BY_COMPACTION:] if compacted else []
        elif not compacted:
            self.replies = self.replies[-1:]


# The file


def run_path(run_id: str, home: Home) -> Path:
    return _runs(home) / check_id(run_id) / _NAME


def existing_run(run_id: str, home: Home) -> Path:
    """The path of the run with this id, or of the newest run for `last`."""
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
    """Records a run's events: in its file, in its state, and for its listener.

    Every event goes through here, and has its secrets hidden on the way.
    """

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
    return state_folder(home).supervised_runs
