"""Taking one step against the clock, and recording it however it ends."""

import asyncio
from typing import Literal

from attrs import asdict, evolve

from addenda.context._api import sendable
from addenda.errors import AddendaError, ConfigError
from addenda.journal._api import structured
from addenda.supervision._protocol import (
    Activity,
    Resumable,
    SessionForgotten,
    StepResult,
    Supervised,
    Watchable,
)
from addenda.supervision._records import Linked, Stepped
from addenda.supervision._run_log import RunLog

_SECONDS_TO_KILL = 5


class TimedOut(AddendaError):
    """A step took too long, and has been stopped."""


class Stepper:
    """Sends a supervised agent one message at a time, and stops it when its time is up."""

    def __init__(self, agent: Supervised, log: RunLog, timeout: float, grace: float) -> None:
        self._agent = agent
        self._log = log
        self._timeout = timeout
        self._grace = grace
        if isinstance(agent, Watchable):
            agent.watch(self._on_activity)

    async def take(self, purpose: Literal["work", "gist"], prompt: str) -> StepResult:
        task = asyncio.ensure_future(self._agent.step(sendable(prompt)))
        try:
            await asyncio.wait([task], timeout=self._timeout)
        finally:
            if stopped := not task.done():
                await self._stop(task)
            self._link()
            result = _salvaged(task) if stopped else _result_of(task)
            result = self._log.record(Stepped(purpose, result)).result
        if stopped:
            raise TimedOut(f"a step took more than {self._timeout:g} s")
        return result

    async def _stop(self, task: asyncio.Future[StepResult]) -> None:
        task.cancel()
        try:
            await asyncio.wait([task], timeout=self._grace)
        finally:
            if task.cancel():
                await asyncio.wait([task], timeout=_SECONDS_TO_KILL)

    def _on_activity(self, activity: Activity) -> None:
        self._link()  # early, so that a supervisor that is killed in this step can resume it
        self._log.record(activity)

    def _link(self) -> None:
        session_id = self._agent.session_id if isinstance(self._agent, Resumable) else None
        if session_id and session_id != self._log.state.conversation.id:
            self._log.record(Linked(session_id))


def _salvaged(task: asyncio.Future[StepResult]) -> StepResult:
    returned = task.done() and not task.cancelled() and not task.exception()
    result = _result_of(task) if returned else StepResult()
    return evolve(result, cut_short=True, error=None, overflowed=False)


def _result_of(task: asyncio.Future[StepResult]) -> StepResult:
    try:
        return _storable(task.result())
    except (SessionForgotten, ConfigError):
        raise
    except AddendaError as error:
        return StepResult(error=str(error))
    except Exception as error:
        return StepResult(error=f"the agent raised {type(error).__name__}: {error}")


def _storable(result: object) -> StepResult:
    """Anything else would be written, and then keep the run from being resumed."""
    if not isinstance(result, StepResult):
        raise AddendaError(f"the agent's step gave {result!r:.60}, not a StepResult")
    try:
        return structured(asdict(result), StepResult, "StepResult")
    except ValueError as error:
        raise AddendaError(f"the agent's step gave a wrong result: {error}") from None
