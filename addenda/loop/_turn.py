"""The loop."""

import asyncio
from typing import Any

from attrs import frozen

from addenda.context._events import MessageAdded, ReplyRejected, StopReason, TurnEnded
from addenda.context._messages import Place, Usage
from addenda.loop._cells import answer_open_cells, run_actions
from addenda.loop._replies import Accepted, Rejected, read_reply
from addenda.loop._runtime import Runtime
from addenda.sandbox._threads import in_thread

MAX_REJECTED_IN_A_ROW = 3


@frozen
class Turn:
    number: int
    answer: str
    stop_reason: StopReason
    usage: Usage
    steps: int
    error: str | None  # why there is no answer
    value: Any = None  # what the model gave to `finish`


class TurnLoop:
    def __init__(self, runtime: Runtime, max_steps: int) -> None:
        self._runtime = runtime
        self._session = runtime.session
        self._log = runtime.log
        self._max_steps = max_steps
        self._place = Place(0)
        self._rejected = 0

    async def run(self, text: str) -> Turn:
        self._runtime.finished = None
        await self._runtime.prepare()
        answer_open_cells(self._session)
        self._place = Place(self._session.open_turn(text))
        budget = self._runtime.requester.budget
        try:
            turn = await self._steps_until(budget.deadline) or self._end(
                "max_time", error=f"no answer within {budget.max_time} s"
            )
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._end("cancelled")
            raise
        except Exception as error:
            self._end("error", error=str(error))
            raise
        await in_thread(self._log.journal.sync)
        return turn

    async def _steps_until(self, deadline: float | None) -> Turn | None:
        turn = None
        try:
            async with asyncio.timeout_at(deadline) as clock:
                while not turn:
                    turn = self._limit_reached() or await self._step()
        except TimeoutError:
            if not clock.expired():
                raise
        return turn

    async def _step(self) -> Turn | None:
        runtime, session = self._runtime, self._session
        while self._log.transcript.queued:
            session.tell("aside", self._place, self._log.transcript.queued[0])
        place = self._place = Place(self._place.turn, self._place.step + 1)
        reply = await runtime.requester.send(place, await session.workers_digest())
        if reply.stop == "refusal":
            return self._end("refused", reply.text, "the model declined to go on")
        read = read_reply(reply, place, session.route.actions, must_act=runtime.must_finish)
        if isinstance(read, Rejected):
            return await self._reject(read)
        self._rejected = 0
        self._log.record(MessageAdded(read.message))
        if not read.actions:
            return await self._answered(read)
        await run_actions(runtime, place, read.actions)
        if finished := runtime.finished:
            return self._end("answered", finished.answer, value=finished.value)
        return None

    def _limit_reached(self) -> Turn | None:
        if self._place.step >= self._max_steps:
            return self._end("max_steps", error=f"no answer within {self._max_steps} steps")
        if why := self._runtime.requester.budget.overspent:
            return self._end("max_cost", error=why)
        return None

    async def _answered(self, read: Accepted) -> Turn | None:
        if self._log.transcript.queued:  # it was written without what has just come in
            await self._runtime.prepare()
            return None
        return self._end("answered", read.answer)

    async def _reject(self, rejection: Rejected) -> Turn | None:
        self._log.record(ReplyRejected(self._place, rejection.reason))
        if rejection.message:
            self._log.record(MessageAdded(rejection.message))
        try:
            await self._runtime.prepare()
        finally:
            notice = f"[Nothing of your reply ran: {rejection.reason}. {rejection.advice}.]"
            self._session.tell("notice", self._place, notice)
        self._rejected += 1
        if self._rejected < MAX_REJECTED_IN_A_ROW:
            return None
        why = f"{self._rejected} unusable replies in a row; the last: {rejection.reason}"
        return self._end("bad_replies", error=why)

    def _end(
        self, reason: StopReason, answer: str = "", error: str | None = None, value: Any = None
    ) -> Turn:
        transcript, number, steps = self._log.transcript, self._place.turn, self._place.step
        usage = transcript.turn_usage
        self._log.record(TurnEnded(number, reason, answer, usage, steps, transcript.hash, error))
        return Turn(number, answer, reason, usage, steps, error, value)
