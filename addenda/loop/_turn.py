"""The loop."""

import asyncio
import re
from typing import Any

from attrs import evolve, frozen

from addenda._util.aio import in_thread
from addenda.context._api import Place, Reply, StopReason, Usage
from addenda.errors import ModelError
from addenda.events import MessageAdded, ReplyRejected, TurnEnded
from addenda.loop._cells import answer_open_cells, run_actions
from addenda.loop._control import ContextFull
from addenda.loop._goals import GO_ON
from addenda.loop._reminder import needs_reminder
from addenda.loop._replies import Accepted, Expecting, Rejected, read_reply, shows_that_calls_fail
from addenda.loop._runtime import Runtime
from addenda.renderers._api import literal

MAX_REJECTED_IN_A_ROW = 3
MAX_STEPS_WITHOUT_GOAL = 100
MAX_REMINDED_REPEATS = 4  # a small model that reminders have not moved by then never stops
# As in "does not support tools" (Ollama) and '"auto" tool choice requires ...' (vLLM).
_TOOLS_REFUSED = re.compile(
    r"(?:not support|unsupported|no endpoints found that support)\b.{0,30}\b(?:tool|function)"
    r"|\b(?:tool|function).{0,30}\b(?:requires --|(?:not |un)(?:supported|enabled))",
    re.IGNORECASE,
)


@frozen
class Turn:
    """How one user message ended."""

    number: int
    answer: str
    stop_reason: StopReason
    usage: Usage
    steps: int
    error: str | None  # why there is no answer
    value: Any = None  # what the model gave to `finish`


class TurnLoop:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._session = runtime.session
        self._log = runtime.log
        self._max_steps = runtime.options.max_steps
        self._place = Place(0)
        self._rejected = self._steps_without_goal = 0

    async def run(self, text: str) -> Turn:
        self._runtime.finished = None
        self._runtime.goals.start_turn()
        await self._runtime.prepare()
        answer_open_cells(self._session)
        self._place = Place(self._session.open_turn(text, self._runtime.toolbox))
        budget = self._runtime.requester.budget
        try:
            turn = await self._steps_until(budget.deadline) or self._end(
                "max_time", error=f"no answer within {budget.max_time} s"
            )
        except (asyncio.CancelledError, KeyboardInterrupt):
            answer_open_cells(self._session)
            self._tell_queued()  # now, or it would have the last word over the next request
            self._end("cancelled")
            raise
        except Exception as error:
            self._end("error", error=str(error))
            raise
        await in_thread(self._settle)
        return turn

    async def _steps_until(self, deadline: float | None) -> Turn | None:
        turn = None
        try:
            async with asyncio.timeout_at(deadline) as clock:
                while not turn:
                    turn = self._limit_reached() or await self._step()
        except ContextFull as full:
            return self._end("context_full", error=str(full))
        except TimeoutError:
            if not clock.expired():
                raise
        return turn

    async def _step(self) -> Turn | None:
        runtime, session = self._runtime, self._session
        if not (reply := await self._ask()):
            return None
        place = self._place
        if reply.stop == "refusal":
            return self._end("refused", reply.text, "the model declined to go on")
        expecting = self._expecting()
        if runtime.routing.calls_untried and shows_that_calls_fail(reply, expecting):
            self._use_fences()
            expecting = evolve(self._expecting(), fences_are_new=True)
        read = read_reply(reply, place, expecting)
        if isinstance(read, Rejected):
            return await self._reject(read)
        self._rejected = 0
        self._log.record(MessageAdded(read.message))
        if not read.actions:
            return await self._answered(read)
        results = await run_actions(runtime, place, read.actions)
        runtime.goals.note_step(
            ([a.code for a in read.actions], results, literal(session.repl.memory))
        )
        if folded := runtime.folder.apply_asked():
            session.tell("notice", place, folded)
        if finished := runtime.finished:
            return self._end("answered", finished.answer, value=finished.value)
        return None

    def _expecting(self) -> Expecting:
        runtime = self._runtime
        return Expecting(
            actions=self._session.route.actions,
            tools={op.python_name for op in runtime.toolbox.table},
            must_act=runtime.options.output_type is not None,
            after_rejection=self._rejected > 0,
            calls_in_doubt=runtime.routing.calls_in_doubt,
        )

    def _use_fences(self) -> None:
        self._runtime.routing.use_fences()
        self._session.restate_actions()
        self._rejected = min(self._rejected, 1)  # the earlier tries had no chance

    async def _ask(self) -> Reply | None:
        """None if the prompt was too long or its tool was refused, which the next step mends."""
        session, control = self._session, self._runtime.control
        self._tell_queued()
        await control.make_room(self._place)
        self._place = Place(self._place.turn, self._place.step + 1)
        self._steps_without_goal += not self._runtime.goals.active
        try:
            reply = await self._runtime.requester.send(self._place, await session.workers_digest())
        except ModelError as error:
            if error.fault == "overflow":
                control.note_overflow()
            elif self._runtime.routing.calls_untried and _TOOLS_REFUSED.search(str(error)):
                self._use_fences()
            else:
                raise
            return None
        control.note_reply()
        return reply

    def _tell_queued(self) -> None:
        while self._log.transcript.queued:
            self._session.tell("aside", self._place, self._log.transcript.queued[0])

    def _limit_reached(self) -> Turn | None:
        most = self._max_steps or MAX_STEPS_WITHOUT_GOAL
        if (self._place.step if self._max_steps else self._steps_without_goal) >= most:
            return self._end("max_steps", error=f"no answer within {most} steps")
        if why := self._runtime.requester.budget.overspent:
            return self._end("max_cost", error=why)
        if stop := self._runtime.goals.stop():
            return self._end(stop[0], error=stop[1])
        repeats, goals = self._runtime.goals.repeats, self._runtime.goals
        if (
            repeats >= MAX_REMINDED_REPEATS
            and needs_reminder(self._session.route)
            and not goals.active
        ):
            return self._end("stalled", error="the model keeps running the same cell")
        return None

    async def _answered(self, read: Accepted) -> Turn | None:
        runtime = self._runtime
        runtime.read_inbox()
        if not self._log.transcript.queued and not runtime.goals.active:
            return self._end("answered", read.answer)
        # It is only progress, or was written without a message that has just come in.
        await runtime.prepare()
        if not self._log.transcript.queued:
            runtime.goals.note_step(None)
            self._session.tell("notice", self._place, GO_ON)
        return None

    def _settle(self) -> None:
        self._session.repl.checkpoint()  # whose standby saves the variables
        self._log.journal.sync()

    async def _reject(self, rejection: Rejected) -> Turn | None:
        self._log.record(ReplyRejected(self._place, rejection.reason))
        if rejection.message:
            self._log.record(MessageAdded(rejection.message))
        try:
            await self._runtime.prepare()
        finally:
            self._session.tell("notice", self._place, rejection.notice)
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
