"""The supervisor's loop. It knows an agent only by the protocol."""

import asyncio
from typing import Literal

from addenda._util.log import ignoring
from addenda.context._api import MAX_TRIES, Decision, Policy, decide
from addenda.errors import AddendaError, ConfigError
from addenda.loop._api import Budget, Limits, Repeats
from addenda.supervision import _prompts
from addenda.supervision._markers import without_markers
from addenda.supervision._protocol import Resumable, SessionForgotten, StepResult, Supervised
from addenda.supervision._records import Ending, Outcome, Restarted
from addenda.supervision._run_log import RunLog
from addenda.supervision._stepper import Stepper, TimedOut

MAX_SAME_REPLY = 5

Stop = tuple[Ending, str]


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
            await agent.inject(_prompts.brief(state) if last.steps else _prompts.seed(state))
            if state.opened.message and last.steps:
                await agent.inject(_prompts.from_user(state.opened.message))
        elif last.steps:
            await self._restart("retry", "the agent keeps no session to resume")
        else:
            await agent.reset(_prompts.seed(state))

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
        """Blank if the agent cannot write one. The seed then rests on its recorded replies."""
        with ignoring(SessionForgotten):
            result = await self._take("gist", _prompts.ask_for_gist(self._state))
            if result.error and not result.overflowed:
                raise AddendaError(result.error)  # its session is kept, for when that is mended
            if not result.error and not result.cut_short:
                return without_markers(result.text)
        return ""

    async def _work(self) -> StepResult:
        try:
            return await self._take("work", _prompts.WORK)
        except SessionForgotten as error:
            await self._restart("retry", str(error))
            return await self._take("work", _prompts.WORK)

    async def _restart(
        self, action: Literal["compact", "hand off", "retry"], reason: str, gist: str = ""
    ) -> None:
        self._log.record(Restarted(action, reason, gist))
        await self._agent.reset(_prompts.seed(self._state))

    def _judge(self, result: StepResult) -> Stop | None:
        self._overflows = self._overflows + 1 if result.overflowed else 0
        if result.overflowed and self._overflows < MAX_TRIES:
            return None
        if result.error or result.overflowed:
            return "error", result.error or "the agent's context is full"
        self._reply = result.text
        self._repeats.add(object() if result.cut_short else result.text)  # a cut one is never alike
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
