"""The loop."""

import asyncio

from addenda.context._events import MessageAdded, ReplyRejected, StopReason, TurnEnded
from addenda.context._messages import NO_USAGE, Place
from addenda.loop._cells import answer_open_cells, run_actions
from addenda.loop._replies import Accepted, Rejected, read_reply
from addenda.loop._requests import Requester
from addenda.loop._session import Session
from addenda.sandbox._threads import in_thread

MAX_REJECTED_IN_A_ROW = 3


class TurnLoop:
    def __init__(self, session: Session, requester: Requester, max_steps: int) -> None:
        self._session = session
        self._requester = requester
        self._max_steps = max_steps
        self._turn = self._steps = 0
        self._usage = NO_USAGE

    async def run(self, text: str) -> TurnEnded:
        answer_open_cells(self._session)
        self._turn = self._session.open_turn(text)
        try:
            ended = await self._take_steps()
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._end("cancelled")
            raise
        except Exception as error:
            self._end("error", error=str(error))
            raise
        await in_thread(self._session.log.journal.sync)
        return ended

    async def _take_steps(self) -> TurnEnded:
        session, rejected = self._session, 0
        while self._steps < self._max_steps:
            self._steps += 1
            place = Place(self._turn, self._steps)
            reply = await self._requester.send(place, await session.workers_digest())
            self._usage += reply.usage
            if reply.stop == "refusal":
                return self._end("refused", reply.text, "the model declined to go on")
            match read_reply(reply, place, session.route.actions):
                case Accepted(message, actions) as accepted:
                    session.log.record(MessageAdded(message))
                    if not actions:
                        return self._end("answered", accepted.answer)
                    await run_actions(session, place, actions)
                    rejected = 0
                case Rejected() as rejection:
                    await self._reject(place, rejection)
                    if (rejected := rejected + 1) == MAX_REJECTED_IN_A_ROW:
                        why = f"{rejected} unusable replies in a row; the last: {rejection.reason}"
                        return self._end("bad_replies", error=why)
        return self._end("max_steps", error=f"no answer within {self._max_steps} steps")

    async def _reject(self, place: Place, rejection: Rejected) -> None:
        session = self._session
        session.log.record(ReplyRejected(place, rejection.reason))
        if rejection.message:
            session.log.record(MessageAdded(rejection.message))
        try:
            await session.refresh()
        finally:
            session.tell(
                place, f"[Nothing of your reply ran: {rejection.reason}. {rejection.advice}.]"
            )

    def _end(self, reason: StopReason, answer: str = "", error: str | None = None) -> TurnEnded:
        log = self._session.log
        ended = TurnEnded(
            self._turn, reason, answer, self._usage, self._steps, log.transcript.hash, error
        )
        log.record(ended)
        return ended
