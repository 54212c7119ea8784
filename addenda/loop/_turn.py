"""One turn: from the user's message, through the model's steps, to the answer.

A turn opens by bringing the prompt up to date. Cells that a crash left without a result get one,
and messages that were waiting are appended. They are older than the user's new message, so they
must come before it, or they would overrule it. None of that counts against the turn's time.
Then the new message is appended.

Each step then goes in this order:

1. **Limits.** Steps, cost and stalling are checked before a request, so none is paid for in vain.
2. **Room.** Messages that came during the last step are appended. Dead deltas are dropped if
   that pays, and then the policy may compact the prompt or hand the session off.
3. **Request.** A prompt that is refused ends the step. The route or the prompt is corrected, if
   that can be done, and the next step tries again.
4. **Reading.** A reply is an answer, or cells, or unusable. Nothing of an unusable one runs, and
   the model is told so.
5. **Cells.** Each runs, and its result is appended with the delta that it caused. The host's own
   facts are read again only before the last result, so that all of a reply's cells see the dict
   that the reply was written for.
   A call that must wait for the user ends its cell, and then the turn, as `waiting`.
6. **Folds** that the cells asked for are made last, when the step is settled.

A turn that stalls or runs out of steps makes one last request, in which cells are ruled out, so
that the user gets what was found.

Once `TurnStarted` is recorded, however a turn ends (an answer, a limit, an error or a
cancellation), it leaves through the one `finally` in `TurnLoop.run`. So every call has its result,
and `TurnEnded` is the last event.
"""

import asyncio
import contextlib
import re
from typing import TYPE_CHECKING, Any, Literal

from attrs import Factory, evolve, frozen

from addenda._util.aio import Stop, in_thread, stoppable, to_the_end
from addenda._util.log import ignoring
from addenda.context._data._images import Image
from addenda.context._events import StopReason
from addenda.context._files import FileChange, without_ignored, worth_showing
from addenda.context._messages import Place, Reply, Usage
from addenda.errors import ModelError
from addenda.events import MessageAdded, ReplyRejected, TurnEnded, TurnStarted
from addenda.loop._limits import TurnState
from addenda.loop._notebook import turn_html
from addenda.loop._requests import kept_warm
from addenda.loop._window._window import ContextFull
from addenda.renderers._dialects._dialects import body_of
from addenda.renderers._instructions import ASK_FOR_ANSWER, GIVEN_AGAIN, GO_ON
from addenda.renderers._literals import literal
from addenda.renderers._replies._reading import (
    Accepted,
    Expecting,
    Rejected,
    read_last_reply,
    read_reply,
    shows_that_calls_fail,
)
from addenda.sandbox._variables import Packed
from addenda.tools._permissions import PermissionRequest

if TYPE_CHECKING:
    from addenda.loop._loop import AgentLoop

MAX_STEPS_WITHOUT_GOAL = 100
MAX_REJECTED_IN_A_ROW = 3
_ANSWERED_AT_THE_LIMIT = "the limit of steps was reached, so the work may not be finished"
_ROOM_FOR_AN_ANSWER = 400  # tokens
_MOST_FILES_NAMED = 50
_RECENT_MESSAGES = 20  # searched for the host's lines that a reply may have copied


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
    images: tuple[Image, ...] = ()  # that its cells showed
    pending: tuple[PermissionRequest, ...] = ()  # the calls that wait for `Agent.decide`
    files: tuple[FileChange, ...] = ()  # what it changed in the workspace

    def _repr_html_(self) -> str:
        return turn_html(self.answer, self.error, self.images, self.pending, self.steps, self.usage)


@frozen
class Opening:
    """What comes with the message that opens a turn."""

    images: tuple[Image, ...] = ()
    variables: Packed = Factory(dict)
    by: Literal["user", "host"] = "user"
    instructions: str | None = None
    typed: bool = False


@frozen
class _Ending:
    """Why a turn stops. The methods that take a step return one, or None to go on."""

    reason: StopReason
    answer: str = ""
    error: str | None = None
    value: Any = None
    steps: int | None = None  # set before a stopped turn's last request, which is no step

    def with_answer(self, answer: str) -> "_Ending":
        error = _ANSWERED_AT_THE_LIMIT if answer and self.reason == "max_steps" else self.error
        return evolve(self, answer=answer, error=error)


class TurnLoop:
    """Takes one turn. `turn` is new, and holds the budget."""

    def __init__(self, loop: "AgentLoop", turn: TurnState) -> None:
        self._loop, self._session, self._turn = loop, loop.session, turn
        self._log, self._state = loop.session.log, loop.session.state

    async def run(self, text: str, opening: Opening) -> Turn:
        await self._session.catch_up()
        text = self._session.repl.secrets.hide(text)
        place = self._turn.place = Place(self._log.transcript.turn + 1)
        # A delta tells of a new variable, but not of one that is replaced by another like it.
        known, names = self._session.repl.mirror.symbols, tuple(opening.variables)
        untold = [name for name in names if name in known or name.startswith("_")]
        if names:
            await in_thread(lambda: self._give(opening, place))
        self._log.record(
            TurnStarted(
                place.turn,
                text,
                images=opening.images,
                by=opening.by,
                variables=names,
                instructions=opening.instructions,
                typed=opening.typed,
            )
        )
        text = f"{text}\n{GIVEN_AGAIN.format(names=', '.join(untold))}" if untold else text
        ending = _Ending("cancelled")
        try:
            self._state.tell_request(place, text, opening.images)
            ending = await self._take_steps()
        except Exception as error:
            ending = _Ending("error", error=str(error))
            raise
        finally:
            turn = await self._close(ending)
        return turn

    def _give(self, opening: Opening, place: Place) -> None:
        """Set the turn's variables, and store them before the journal says that they were given."""
        variables = self._session.repl.variables
        variables.put(opening.variables, str(place))
        variables.checkpoint()
        variables.wait()

    async def _take_steps(self) -> _Ending:
        ending = None
        try:
            async with asyncio.timeout(self._turn.budget.seconds_left) as clock:
                while not ending:
                    ending = self._limit_reached() or await self._step()
                if self._loop.goals.needs_another_check(self._turn.place.turn):
                    async with self._session.files.recording(self._log.transcript.next_cell):
                        await self._loop.goals.check_again()
                if self._deserves_a_last_request(ending):
                    ending = evolve(ending, steps=self._turn.place.step)
                    ending = ending.with_answer(await self._last_answer())
        except ContextFull as error:
            return _Ending("context_full", error=str(error))
        except TimeoutError:
            if not clock.expired():
                raise
        seconds = self._session.options["max_time"]
        return ending or _Ending("max_time", error=f"no answer within {seconds} s")

    def _deserves_a_last_request(self, ending: _Ending) -> bool:
        """Whether the turn was stopped with work done, and one more request is within its cost."""
        last, last_cell = self._turn.last_usage, self._log.transcript.last_finished
        has_worked = last_cell is not None and last_cell.turn == self._turn.place.turn
        was_stopped = ending.reason in ("max_steps", "out_of_budget", "stalled", "bad_replies")
        # What the last request would have cost with no cache, grown as the prompt has since.
        growth = max(self._log.meter.tokens / last.input, 1) if last.input else 1
        cost = ((last.cost or 0) + max(last.saved or 0, 0)) * growth
        return has_worked and was_stopped and self._turn.budget.can_pay(cost)

    async def _last_answer(self) -> str:
        """Ask for what was found and what is left, with cells ruled out. Returns "" on failure."""
        session, turn, limit = self._session, self._turn, self._session.routing.route.context_limit
        self._log.read_inbox()
        self._state.tell_queued(turn.place)
        with ignoring(ModelError, ContextFull):
            if limit and self._log.meter.tokens > limit - _ROOM_FOR_AN_ANSWER:
                await self._loop.window.compact()
            ask = "\n".join(filter(None, [ASK_FOR_ANSWER, session.coach.before_last_request()]))
            self._session.tell("notice", turn.place, ask)
            turn.place = Place(turn.place.turn, turn.place.step + 1)
            digest = await self._state.workers_digest()
            reply = await session.requester.send(turn.place, digest, session.coach.last_constraint)
            read = read_last_reply(reply, turn.place, self._expecting())
            if isinstance(read, Accepted):
                self._log.record(MessageAdded(read.message))
                return read.answer
            self._log.record(ReplyRejected(turn.place, read.reason))
        return ""

    def _limit_reached(self) -> _Ending | None:
        turn, goals = self._turn, self._loop.goals
        if reached := turn.budget.reached:
            return _Ending(reached.limit, error=reached.why)
        if stop := goals.stop(turn):
            return _Ending(stop[0], error=stop[1])
        if self._session.coach.has_given_up and not goals.active:
            return _Ending("stalled", error="the model keeps running the same cell")
        return None

    async def _step(self) -> _Ending | None:
        try:
            await self._make_room()
            reply = await self._ask()
        except (ContextFull, ModelError) as error:
            await self._loop.mender.recover(error, self._turn)
            return None
        if reply.stop == "refusal":
            return _Ending("refused", reply.text, "the model declined to go on")
        read = self._read(reply)
        if isinstance(read, Rejected):
            return await self._reject(read)
        self._turn.rejected = 0
        self._log.record(MessageAdded(read.message))
        return await (self._act(read) if read.actions else self._take_answer(read))

    async def _make_room(self) -> None:
        self._state.tell_queued(self._turn.place)
        if await self._loop.window.make_room(self._turn):
            self._log.read_inbox()  # the gist took a while, and the user may have spoken
            self._state.tell_queued(self._turn.place)

    async def _ask(self) -> Reply:
        session, turn = self._session, self._turn
        turn.place = Place(turn.place.turn, turn.place.step + 1)
        digest = await self._state.workers_digest()
        reply = await session.requester.send(turn.place, digest, session.coach.constraint)
        if session.options["max_steps"] or not self._loop.goals.active:  # a goal has its own budget
            turn.budget.count_step()
        turn.overflows, turn.mends, turn.guess, turn.last_usage = 0, 0, None, reply.usage
        return reply

    def _read(self, reply: Reply) -> Accepted | Rejected:
        """Find the reply's cells. If it shows that native calls do not work, go over to fences."""
        expecting = self._expecting()
        if self._session.routing.calls_untried and shows_that_calls_fail(reply, expecting):
            self._loop.mender.use_fences(self._turn)
            expecting = evolve(self._expecting(), fences_are_new=True)
        return read_reply(reply, self._turn.place, expecting)

    def _expecting(self) -> Expecting:
        transcript = self._log.transcript
        assert transcript.frozen
        notices = (m for m in transcript.messages[-_RECENT_MESSAGES:] if m.kind == "notice")
        return Expecting(
            actions=self._session.routing.route.actions,
            tool_name=transcript.frozen.system.tool_name,
            said=[*(body_of(m).partition("\n")[0] for m in notices), *self._session.coach.said],
            asked=transcript.request,
            tools=self._session.toolbox.names,
            must_act=self._session.current.must_finish,
            must_look=self._session.coach.awaits_a_look and not self._turn.rejected,
            after_rejection=self._turn.rejected > 0,
            calls_in_doubt=self._session.routing.calls_in_doubt,
        )

    async def _act(self, read: Accepted) -> _Ending | None:
        turn = self._turn
        async with self._while_cells_run():
            results = await self._session.run_reply(read.actions, turn)
        work = (
            [action.code for action in read.actions],
            results,
            literal(self._session.repl.mirror.memory),
        )
        turn.repeats.add(re.sub(r"t\d+/i\d+", "", ascii(work)))  # a traceback names its step
        turn.prose = 0
        if turn.asked_folds:
            self._loop.folds.apply_asked(turn, turn.place)
        if turn.deferred:
            return _Ending("waiting")
        if turn.finished:
            return _Ending("answered", turn.finished.answer, value=turn.finished.value)
        return None

    def _while_cells_run(self) -> contextlib.AbstractAsyncContextManager[None]:
        if not self._session.options["keep_warm"]:
            return contextlib.nullcontext()
        return kept_warm(self._log, self._session.requester, self._session.routing.cache_rules)

    async def _take_answer(self, read: Accepted) -> _Ending | None:
        """End the turn with a reply in prose, unless a goal is active or a message has come."""
        log = self._log
        log.read_inbox()
        if not log.transcript.queued and not self._loop.goals.active:
            value = read.answer if self._loop.settings.prose_is_value else None
            return _Ending("answered", read.answer, value=value)
        await self._session.prepare()
        if not log.transcript.queued:
            self._turn.prose += 1
            self._session.tell("notice", self._turn.place, GO_ON)
        return None

    async def _reject(self, rejection: Rejected) -> _Ending | None:
        turn = self._turn
        self._log.record(ReplyRejected(turn.place, rejection.reason))
        if rejection.is_echo:
            self._session.coach.note_echo()
        if rejection.message:
            self._log.record(MessageAdded(rejection.message))
        try:
            await self._session.prepare()
        finally:
            self._session.tell("notice", turn.place, rejection.notice)
        turn.rejected += 1
        if turn.rejected < MAX_REJECTED_IN_A_ROW:
            return None
        why = f"{turn.rejected} unusable replies in a row; the last: {rejection.reason}"
        return _Ending("bad_replies", error=why)

    async def _close(self, ending: _Ending) -> Turn:
        self._session.answer_open_cells()
        transcript, place, stop = self._log.transcript, self._turn.place, Stop()
        files = await to_the_end(lambda: self._session.files.of_turn(place.turn), stop)
        turn = Turn(
            number=place.turn,
            answer=ending.answer,
            stop_reason=ending.reason,
            usage=transcript.turn_usage,
            steps=place.step if ending.steps is None else ending.steps,
            error=ending.error,
            value=ending.value,
            images=tuple(self._turn.images),
            pending=self._session.decisions.pending,
            files=tuple(without_ignored(files)),
        )
        self._log.record(_end_of(turn, transcript.hash))
        await stoppable(lambda _: self._save())
        stop.raise_if_set()
        return turn

    def _save(self) -> None:
        self._log.sync()
        self._session.repl.variables.checkpoint()  # which also saves them
        if self._log.store.is_remote:  # another host may take the next turn
            self._session.repl.variables.wait()
        self._state.leave_bookmark()


def _end_of(turn: Turn, prompt_hash: str) -> TurnEnded:
    shown = worth_showing(turn.files)
    kinds: dict[str, str] = {change.path: change.kind for change in shown[:_MOST_FILES_NAMED]}
    return TurnEnded(
        turn=turn.number,
        stop_reason=turn.stop_reason,
        answer=turn.answer,
        usage=turn.usage,
        steps=turn.steps,
        hash=prompt_hash,
        error=turn.error,
        files=kinds,
        more_files=len(shown) - len(kinds),
    )
