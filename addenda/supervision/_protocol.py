"""What the supervisor needs of an agent, and what more it can use."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from attrs import Factory, field, frozen

from addenda._util.files import Home
from addenda.context._api import Usage
from addenda.errors import AddendaError


@frozen(kw_only=True)
class AgentSettings:
    """What a kind's factory is given."""

    cwd: Path
    model: str | None = None
    max_turns_per_step: int | None = None
    yolo: bool = False
    options: Mapping[str, str] = field(default=Factory(dict), repr=False)
    home: Home = None


@frozen
class StepResult:
    """What came of one prompt to the agent."""

    text: str = ""  # the last reply
    usage: Usage = Factory(Usage)  # of this step alone
    tokens: int | None = None  # in the agent's context afterwards
    limit: int | None = None  # its window
    cut_short: bool = False  # it was stopped in the middle of its work
    error: str | None = None
    overflowed: bool = False  # the error is that the context is full


@frozen
class Activity:
    """Something that an agent does during a step. It is shown, and not stored."""

    kind: Literal["text", "tool", "warning"]
    text: str


class SessionForgotten(AddendaError):
    """The agent no longer has the session that it was to go on with."""


@runtime_checkable
class Supervised(Protocol):
    """It may also have `async close()`, which is awaited at the end."""

    async def step(self, prompt: str) -> StepResult:
        """Work until there is a reply.

        A first cancellation asks it to stop, and it may still return what it has. A second one
        comes when the grace period is over.
        """

    async def inject(self, context: str) -> None:
        """Have the agent know `context` by its next step."""

    async def reset(self, seed: str) -> None:
        """Drop the conversation. The next step starts one that knows only `seed`."""


@runtime_checkable
class Resumable(Protocol):
    """An agent that keeps sessions of its own, which outlive the supervisor."""

    @property
    def session_id(self) -> str | None: ...

    async def resume(self, session_id: str, spent: Usage) -> None:
        """Go on with that session, which has used `spent`. `step` may raise `SessionForgotten`."""


@runtime_checkable
class Watchable(Protocol):
    """An agent that tells what it does while it works."""

    def watch(self, listener: Callable[[Activity], None]) -> None: ...
