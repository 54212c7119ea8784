"""The supervisor's loop. It knows an agent only by the protocol."""

import asyncio
from typing import Literal

from addenda._util.log import ignoring
from addenda.errors import AddendaError, ConfigError
from addenda.loop._api import MAX_TRIES, Decision, Policy
from addenda.supervision import _prompts
from addenda.supervision._markers import without_markers
from addenda.supervision._protocol import Resumable, SessionForgotten, StepResult, Supervised
from addenda.supervision._records import Ending, Outcome, Restarted
from addenda.supervision._run_log import RunLog
from addenda.supervision._stepper import Stepper, TimedOut

MAX_SAME_REPLY = 5

Stop = tuple[Ending, str]


class Supervisor:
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
        self._max_cost = max_cost
        self._steps_before, self._cost_before = log.state.steps, log.state.usage.cost or 0
        self._reply = ""
        self._repeats = self._overflows = 0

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

    def _limit_reached(self) -> Stop | None:
        state = self._state
        if state.steps - self._steps_before >= state.goal.budget:
            return "out of budget", f"it has taken the steps that it may ({state.goal.budget})"
        cost = (state.usage.cost or 0) - self._cost_before
        if self._max_cost and cost >= self._max_cost:
            return "out of budget", f"${cost:.4f} is spent, of the ${self._max_cost:g} allowed"
        return None

    async def _make_room(self) -> None:
        now = self._state.conversation
        if not (now.steps or now.overflowed):
            return
        decision = self._policy(self._state.situation)
        if not isinstance(decision, Decision):
            raise ConfigError(f"the policy must return a Decision, not {decision!r:.40}")
        if now.marker and now.marker.status == "phase":
            decision = Decision("hand off", f"a phase ended: {now.marker.reason}".rstrip(": "))
        if decision.action != "continue":
            gist = "" if now.overflowed else await self._gist()
            await self._restart(decision.action, decision.reason, gist)

    async def _gist(self) -> str:
        """Blank if the agent cannot write one. The seed then rests on its recorded replies."""
        with ignoring(SessionForgotten):
            result = await self._stepper.take("gist", _prompts.ask_for_gist(self._state))
            if result.error and not result.overflowed:
                raise AddendaError(result.error)  # its session is kept, for when that is mended
            if not result.error and not result.cut_short:
                return without_markers(result.text)
        return ""

    async def _work(self) -> StepResult:
        try:
            return await self._stepper.take("work", _prompts.WORK)
        except SessionForgotten as error:
            await self._restart("retry", str(error))
            return await self._stepper.take("work", _prompts.WORK)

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
        same = result.text == self._reply and not result.cut_short
        self._reply, self._repeats = result.text, self._repeats + 1 if same else 1
        if (marker := self._state.conversation.marker) and marker.status != "phase":
            return marker.status, marker.reason
        if self._repeats >= MAX_SAME_REPLY:
            return "stalled", f"{self._repeats} steps in a row gave the same reply"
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
