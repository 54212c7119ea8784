"""Our own agent, in this process. A step is one of its turns."""

import asyncio
import typing
from collections.abc import Callable
from types import UnionType
from typing import Any

from addenda._util.aio import in_thread
from addenda.errors import AddendaError, ConfigError
from addenda.events import CellStarted, Event, ReplyReceived, TurnEnded, Warned
from addenda.journal._sessions import StoredSession
from addenda.loop import Agent
from addenda.loop._options import AgentKeywords
from addenda.models._protocol import Model
from addenda.supervision._kinds._base import PromptedAgent, check_options
from addenda.supervision._protocol import Activity, AgentSettings, SessionForgotten, StepResult
from addenda.tools._types import Checker

# The supervisor sets these, and a key does not belong on a command line.
_NOT_OPTIONS = ("workspace", "home", "session_id", "yolo", "max_steps", "api_key", "key_command")
_UNIONS = (typing.Union, UnionType)


class OwnAgent(PromptedAgent):
    """An `Agent`, as the supervisor drives it."""

    def __init__(self, settings: AgentSettings, make: Callable[..., Agent] = Agent) -> None:
        super().__init__(settings)
        self._make = make
        self._keywords = _keywords(settings)
        self._model: str | Model | None = settings.model
        self._agent: Agent | None = None
        self._ended: TurnEnded | None = None
        self._tokens = 0  # as the provider last counted them

    async def step(self, prompt: str) -> StepResult:
        agent = self._agent = self._agent or self._open()
        self._ended, self._tokens, error = None, 0, None
        try:
            await agent.arun(self._with_context(prompt), on_event=self._on_event)
        except asyncio.CancelledError:
            pass  # the turn has ended, and said what it used
        except ConfigError:
            raise
        except AddendaError as failure:
            error = str(failure)
        self.session_id = agent.session_id  # it changes when the agent hands itself off
        return self._result(agent, error)

    async def reset(self, seed: str) -> None:
        if self._agent and not hasattr(self._agent.model, "close"):
            self._model = self._agent.model  # so that a script goes on from where it was
        await self.close()
        await super().reset(seed)

    async def close(self) -> None:
        if agent := self._agent:
            self._agent = None
            await in_thread(agent.close)

    def _open(self) -> Agent:
        home = self._settings.home
        if self.session_id and not StoredSession.named(self.session_id, home).exists():
            raise SessionForgotten(f"the agent no longer has the session {self.session_id}")
        model = {"model": self._model} if self._model else {}
        agent = self._make(session_id=self.session_id, **model, **self._keywords)
        self.session_id = agent.session_id
        for warning in agent.warnings:
            self._tell(Activity("warning", warning))
        return agent

    def _on_event(self, event: Event) -> None:
        match event:
            case CellStarted(_, code):
                self._tell(Activity("tool", code))
            case ReplyReceived(reply=reply):
                self._tokens = (reply.usage.input or 0) + (reply.usage.output or 0)
            case Warned(text):
                self._tell(Activity("warning", text))
            case TurnEnded():
                self._ended = event

    def _result(self, agent: Agent, error: str | None) -> StepResult:
        if not (turn := self._ended):
            return StepResult(error=error)
        utilization: Any = agent.session.get("utilization") or {}
        cut_short = turn.stop_reason in ("max_steps", "cancelled")
        return StepResult(
            turn.answer,
            turn.usage,
            self._tokens or utilization.get("tokens"),
            utilization.get("limit"),
            cut_short,
            None if cut_short else error or turn.error,
            turn.stop_reason == "context_full",
        )


def _keywords(settings: AgentSettings) -> dict[str, Any]:
    options = {name.replace("-", "_"): value for name, value in settings.options.items()}
    types = _option_types()
    check_options(AgentSettings(cwd=settings.cwd, options=options), types)
    try:
        keywords = {name: Checker(types[name]).check(text, name) for name, text in options.items()}
    except TypeError as error:
        raise ConfigError(f"an option of the agent: {error}") from None
    chosen = {"yolo": settings.yolo, "max_steps": settings.max_turns_per_step}
    return keywords | {
        "workspace": settings.cwd,
        "home": settings.home,
        **{name: value for name, value in chosen.items() if value},
    }


def _option_types() -> dict[str, Any]:
    """The keywords of `Agent` that can be given as an option's text, each with its type."""
    return {
        name: member
        for name, hint in sorted(typing.get_type_hints(AgentKeywords).items())
        for member in (typing.get_args(hint) if typing.get_origin(hint) in _UNIONS else [hint])
        if member in (str, int, float, bool) or typing.get_origin(member) is typing.Literal
        if name not in _NOT_OPTIONS
    }
