"""What the supervisor needs of an agent, and the kinds of agent by name.

An agent must be `Supervised`, and may also be `Resumable` and `Watchable`. It says where its goal
stands with a marker, which is a `GOAL_STATUS` line in its reply. Each kind of agent is imported
only when it is asked for.
"""

import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Literal, Protocol, cast, runtime_checkable

from attrs import Factory, field, frozen

from addenda._util.home import Home
from addenda.context._messages import Usage
from addenda.errors import AddendaError, ConfigError

MarkerStatus = Literal["completed", "failed", "blocked", "waiting", "phase"]

HOW_TO_MARK = """\
You will be asked to go on until your reply ends with a line `GOAL_STATUS: WORD - one sentence`, \
where WORD is one of:
- completed: the whole goal is achieved, and you have checked it
- failed: it cannot be achieved
- blocked: something that you cannot change is in the way
- waiting: you need an answer from the user, or for something to happen
- phase: one phase is finished and more remains; a fresh session will take the next
Write no such line while you are in the middle of the work."""

# Models wrap the marker in Markdown, and vary its case and punctuation.
_MARKER = re.compile(
    r"[\s*_`#\[-]*goal(?:\\?_| )status[*_`]*:[\s*_`]*"
    r"(completed?|failed|blocked|waiting|phase)(?:[ _]boundary)?(?![^\W_]|\s*[|/])(.*)",
    re.IGNORECASE,
)
_FENCE = re.compile(r"\s*(```|~~~)[^`]*")


# The protocol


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
    """An agent that the supervisor can drive.

    It may also have `async close()`, which is awaited at the end.
    """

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


# Markers


@frozen
class Marker:
    """What an agent said of its goal at the end of a reply."""

    status: MarkerStatus
    reason: str


def find_marker(reply: str) -> Marker | None:
    """Find the last marker that starts a line of the reply.

    One in a code block counts only if it is the whole of a block that ends the reply.
    """
    lines = [line for line in reply.split("\n") if line.strip()]
    found, fenced, previous = None, False, ""
    for number, line in enumerate(lines, start=1):
        alone = number == len(lines) - 1 and _FENCE.fullmatch(previous)
        if _FENCE.fullmatch(line):
            fenced = not fenced
        elif not fenced or alone:
            found = _MARKER.match(line) or found
        previous = line
    if not found:
        return None
    word = found[1].lower()
    status = cast(MarkerStatus, "completed" if word == "complete" else word)
    return Marker(status, found[2].lstrip(" *_`]:.,-\u2013\u2014").rstrip(" *\r")[:1000])


def without_markers(reply: str) -> str:
    """Remove the marker lines from a reply, so that it can be quoted to a later session.

    That session must not take an old status for its own.
    """
    return "\n".join(line for line in reply.split("\n") if not _MARKER.match(line)).strip()


# Kinds of agent

AgentFactory = Callable[[AgentSettings], Supervised]

_KINDS: dict[str, AgentFactory | str] = {
    "acp": "addenda.supervision._kinds._acp:create",
    "addenda": "addenda.supervision._kinds._own:OwnAgent",
    "omp": "addenda.supervision._kinds._headless:omp",
    "pi": "addenda.supervision._kinds._headless:pi",
    "script": "addenda.supervision._kinds._script:ScriptedAgent",
}


def register_agent(kind: str, factory: AgentFactory) -> None:
    """Make `kind` mean `factory(settings)`."""
    _KINDS[kind] = factory


def create_agent(kind: str, settings: AgentSettings, own: Mapping[str, AgentFactory]) -> Supervised:
    installed = {point.name: point.value for point in entry_points(group="addenda.agents")}
    kinds: dict[str, AgentFactory | str] = {**installed, **_KINDS, **own}
    if kind not in kinds:
        raise ConfigError(f"{kind!r:.60} is no kind of agent ({', '.join(sorted(kinds))})")
    factory = kinds[kind]
    agent = (_load(factory) if isinstance(factory, str) else factory)(settings)
    if not isinstance(agent, Supervised):
        raise ConfigError(f"an agent of the kind {kind} lacks step, inject or reset")
    return agent


def _load(target: str) -> AgentFactory:
    try:
        factory: AgentFactory = pkgutil.resolve_name(target)
    except Exception as error:
        raise ConfigError(f"the agent kind at {target} cannot be loaded: {error!r}") from None
    return factory
