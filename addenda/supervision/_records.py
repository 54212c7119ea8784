"""What happens in a supervised run. The names and fields here are its stored format."""

from typing import Literal

from attrs import Factory, frozen

from addenda.context._api import Goal, Usage
from addenda.journal._api import LineFormat
from addenda.supervision._protocol import Activity, StepResult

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
    """The agent's own id for its session, from here on."""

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
