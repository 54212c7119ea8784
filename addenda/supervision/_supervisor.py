"""The supervisor's loop, which keeps an agent taking steps until the run ends.

It knows an agent only by the protocol. Each step runs against the clock, and is recorded however it
ends.

All that the supervisor says to an agent is written here. Each message opens with a bracket, so that
no agent takes it for a flag, a file or a slash command.
"""

import asyncio
from typing import Literal

from attrs import asdict, evolve

from addenda._util.log import ignoring
from addenda.context._messages import sendable
from addenda.context._window import GIST_SHARE, KEPT_SHARE, MAX_TRIES, Decision, Policy, decide
from addenda.errors import AddendaError, ConfigError
from addenda.journal._lines import structured
from addenda.loop._limits import Budget, Limits, Repeats
from addenda.renderers._values import cut_text
from addenda.supervision._protocol import (
    HOW_TO_MARK,
    Activity,
    Resumable,
    SessionForgotten,
    StepResult,
    Supervised,
    Watchable,
    without_markers,
)
from addenda.supervision._run_log import (
    CHARS_A_TOKEN,
    Ending,
    Linked,
    Outcome,
    Restarted,
    RunLog,
    RunState,
    Stepped,
)

WORK = "[Work on the goal. If it is achieved or you must stop, end with the GOAL_STATUS line.]"
_ASK = (
    "[A fresh session is about to take over from you, and will know only the goal and what you "
    "write now. Write at most {words} words, and use no tools: what is done, what you found (exact "
    "values and paths), and what comes next.]"
)
_LARGEST_WINDOW = 50_000  # tokens; a seed does not grow with the window beyond this
_SECONDS_TO_KILL = 5
MAX_SAME_REPLY = 5

Stop = tuple[Ending, str]


# Taking one step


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
    """Check that a step gave a valid `StepResult`, and return it.

    Anything else would be written to the run's file, and then keep the run from being resumed.
    """
    if not isinstance(result, StepResult):
        raise AddendaError(f"the agent's step gave {result!r:.60}, not a StepResult")
    try:
        return structured(asdict(result), StepResult, "StepResult")
    except ValueError as error:
        raise AddendaError(f"the agent's step gave a wrong result: {error}") from None


# The loop


class Supervisor:
    """Has an agent take steps towards the goal, until it says that it is done or must stop."""

    def __init__(
        self,
        agent: Supervised,
        log: RunLog,
        stepper: Stepper,
        policy: Policy,
        max_cost: float | None,
    ) -> None:
        self._agent = agent
        self._log = log
        self._state = log.state
        self._stepper = stepper
        self._policy = policy
        self._budget = Budget(Limits(steps=log.state.goal.budget, cost=max_cost))
        self._reply = ""
        self._repeats = Repeats()
        self._overflows = 0

    async def run(self) -> Outcome:
        try:
            return self._end(*await self._pursue())
        except asyncio.CancelledError:
            self._end("interrupted", "it was told to stop")
            raise
        except ConfigError as error:
            raise ConfigError(self._end("error", str(error)).reason) from None
        except AddendaError as error:
            return self._end("timed out" if isinstance(error, TimedOut) else "error", str(error))

    async def _pursue(self) -> Stop:
        await self._begin()
        stop = None
        while not stop:
            await self._make_room()
            stop = self._judge(await self._work()) or self._limit_reached()
        return stop

    async def _begin(self) -> None:
        agent, state, last = self._agent, self._state, self._state.conversation
        if last.id and isinstance(agent, Resumable):
            await agent.resume(last.id, last.usage)
            # Said again, since the goal may be new, or the seed may never have arrived.
            await agent.inject(brief(state) if last.steps else seed(state))
            if state.opened.message and last.steps:
                await agent.inject(from_user(state.opened.message))
        elif last.steps:
            await self._restart("retry", "the agent keeps no session to resume")
        else:
            await agent.reset(seed(state))

    async def _take(self, purpose: Literal["work", "gist"], prompt: str) -> StepResult:
        result = await self._stepper.take(purpose, prompt)
        if result.usage.cost is not None or not result.overflowed:  # a refused prompt is free
            self._budget.charge(result.usage)
        if purpose == "work":
            self._budget.count_step()
        return result

    def _limit_reached(self) -> Stop | None:
        if not (reached := self._budget.reached):
            return None
        if reached.limit == "max_steps":
            return (
                "out of budget",
                f"it has taken the steps that it may ({self._state.goal.budget})",
            )
        if self._budget.cost is None:
            return "out of budget", "the agent reports no cost, so --max-cost cannot be kept"
        return "out of budget", reached.why

    async def _make_room(self) -> None:
        now = self._state.conversation
        if not (now.steps or now.overflowed):
            return
        decision = decide(self._policy, self._state.situation)
        if now.marker and now.marker.status == "phase":
            decision = Decision("hand off", f"a phase ended: {now.marker.reason}".rstrip(": "))
        if decision.action != "continue":
            gist = "" if now.overflowed else await self._gist()
            await self._restart(decision.action, decision.reason, gist)

    async def _gist(self) -> str:
        """Ask the agent for a gist of its session, and return "" if it cannot write one.

        The seed then rests on the agent's recorded replies.
        """
        with ignoring(SessionForgotten):
            result = await self._take("gist", ask_for_gist(self._state))
            if result.error and not result.overflowed:
                raise AddendaError(result.error)  # its session is kept, for when that is mended
            if not result.error and not result.cut_short:
                return without_markers(result.text)
        return ""

    async def _work(self) -> StepResult:
        try:
            return await self._take("work", WORK)
        except SessionForgotten as error:
            await self._restart("retry", str(error))
            return await self._take("work", WORK)

    async def _restart(
        self, action: Literal["compact", "hand off", "retry"], reason: str, gist: str = ""
    ) -> None:
        self._log.record(Restarted(action, reason, gist))
        await self._agent.reset(seed(self._state))

    def _judge(self, result: StepResult) -> Stop | None:
        self._overflows = self._overflows + 1 if result.overflowed else 0
        if result.overflowed and self._overflows < MAX_TRIES:
            return None
        if result.error or result.overflowed:
            return "error", result.error or "the agent's context is full"
        self._reply = result.text
        self._repeats.add(object() if result.cut_short else result.text)  # a cut reply is no repeat
        if (marker := self._state.conversation.marker) and marker.status != "phase":
            return marker.status, marker.reason
        if self._repeats.count >= MAX_SAME_REPLY:
            return "stalled", f"{self._repeats.count} steps in a row gave the same reply"
        return None

    def _end(self, status: Ending, reason: str) -> Outcome:
        state, answer = self._state, without_markers(self._reply)
        return self._log.record(
            Outcome(
                state.opened.id,
                status,
                reason,
                answer,
                state.usage,
                state.steps,
                state.conversation.id,
            )
        )


# What the supervisor says


def brief(state: RunState) -> str:
    return _joined(
        _part("You are working under a supervisor, on this goal", state.goal.objective),
        _part("Keep to these rules", state.opened.rules),
        f"[{HOW_TO_MARK}]",
    )


def from_user(message: str) -> str:
    return _part("The user says", message)


def ask_for_gist(state: RunState) -> str:
    return _ASK.format(words=max(_room(state, GIST_SHARE) // 8, 30))


def seed(state: RunState) -> str:
    """The first message of a fresh session, which is all that the session is told."""
    gist = cut_text(state.gist, _room(state, GIST_SHARE))
    replies = cut_text("\n\n".join(state.replies), _room(state, KEPT_SHARE))
    return _joined(
        brief(state),
        _part("You take over from an earlier session, which left this gist", gist),
        _part("The last replies of the session before yours", replies),
        *map(from_user, state.messages),
    )


def _room(state: RunState, share: float) -> int:
    """The number of characters that take this share of the agent's window."""
    window = min(state.limit or _LARGEST_WINDOW, _LARGEST_WINDOW)
    return max(int(window * share * CHARS_A_TOKEN), 400)


def _part(title: str, text: str | None) -> str:
    return f"[{title}:]\n{text}" if text else ""


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
