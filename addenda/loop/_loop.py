"""The loop around a session: what one call of `run`, `decide`, `fold` or `run_cell` does."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from attrs import evolve

from addenda._util.aio import Stop, in_thread
from addenda.context._messages import NO_USAGE, parse_spans
from addenda.errors import ConfigError
from addenda.events import CallDecided, MessageQueued, TurnEnded, TurnStarted, Undone
from addenda.journal._log import Log
from addenda.loop._calls._built_ins import CallSettings, Guide, ask_tool, finish_tool
from addenda.loop._limits import Budget, Goals, Limits, TurnState
from addenda.loop._options import RunKeywords
from addenda.loop._session._session import Session
from addenda.loop._turn import MAX_STEPS_WITHOUT_GOAL, Opening, Turn, TurnLoop
from addenda.loop._window._folding import Folds
from addenda.loop._window._images import read_images
from addenda.loop._window._mending import Mender
from addenda.loop._window._window import Window
from addenda.renderers._dialects._statements import fenced
from addenda.renderers._instructions import DECIDED, HOSTS_CALL, USERS_CELL
from addenda.renderers._values import as_text, cut_text, render_value
from addenda.sandbox._cell import Cell
from addenda.tools._permissions import Reject, ToolCall


class AgentLoop:
    """Takes turns in one session. It holds all that decides what the next step is.

    Each method gets the `TurnState` of its call, which has that call's budget.
    """

    def __init__(self, session: Session) -> None:
        self.session, options, toolbox = session, session.options, session.toolbox
        workspace = session.workspace if options["builtins"] else None
        self.goals = Goals(session.log, workspace.shell if workspace else None)
        self.folds = Folds(session.log, session.state, session.repl, session.current)
        self.window = Window(session, self.folds)
        self.mender = Mender(session, self.folds, self.window)
        self.settings = CallSettings(toolbox, session.current, self.goals, options["output_type"])
        finish = finish_tool(session.current, self.goals, options["output_type"])
        toolbox.add([self.goals, self.folds, Guide(toolbox), finish], built_in=True)
        if options["builtins"]:
            ask = ask_tool(session.requester, session.other_model)
            toolbox.add([ask, *(workspace.tools() if workspace else ())], built_in=True)

    async def take_turn(self, call: TurnState, text: str, given: RunKeywords) -> Turn:
        """Answer a message of the user's."""
        session, opening = self.session, await self._read_opening(given, "user")
        has_settings = given["output_type"] is not None or given["tools"] or given["instructions"]
        if has_settings and not session.log.transcript.frozen:
            await session.catch_up_with_files()
            await session.prepare()  # which freezes the system text without them
        with self.settings.of_one_call(given):
            return await self._advised_turn(call.budget, text, opening)

    async def decide(
        self, call: TurnState, answers: Mapping[str, bool | Reject], given: RunKeywords
    ) -> Turn:
        """Settle calls that wait, and let the model go on if no other call of its turn does."""
        session = self.session
        for request_id in answers:
            given = self._with_settings_of_its_turn(request_id, given)
        opening = await self._read_opening(given, "host")
        with self.settings.of_one_call(given):
            if session.log.transcript.frozen:
                await session.catch_up()
            is_news = not answers.keys().isdisjoint(session.log.transcript.pending)
            for request_id, answer in answers.items():
                session.decisions.check(request_id, answer)
            try:
                async with asyncio.timeout(call.budget.seconds_left):
                    for request_id, answer in answers.items():
                        await session.decisions.settle(request_id, answer)
            except TimeoutError:
                session.decisions.report_unsettled()
            transcript, pending = session.log.transcript, session.decisions.pending
            if not is_news and (ended := _turn_that_followed(session.log, request_id)):
                return Turn(
                    number=ended.turn,
                    answer=ended.answer,
                    stop_reason=ended.stop_reason,
                    usage=ended.usage,
                    steps=ended.steps,
                    error=ended.error,
                    value=None if ended.error else self.settings.value_in(ended.answer),
                    pending=pending,
                )
            if any(other.place.turn == transcript.turn for other in transcript.pending.values()):
                await session.log.flushed()
                session.repl.variables.checkpoint()  # which saves the call's result
                return Turn(transcript.turn, "", "waiting", NO_USAGE, 0, None, pending=pending)
            return await self._advised_turn(call.budget, DECIDED, opening)

    async def fold(self, steps: str | Iterable[str] | None, gist: str) -> int:
        """Between turns, fold `steps`, or else all but the last. Returns the tokens freed."""
        await self.session.catch_up()
        before = self.session.log.meter.tokens
        if steps is None:
            await self.window.compact()
        else:
            self.folds.apply(parse_spans(steps), self.session.log.hide_secrets(gist))
        return before - self.session.log.meter.tokens

    async def run_users_cell(self, call: TurnState, code: str) -> Cell:
        """Between turns, run the user's code. It is numbered as one more cell of the last step."""
        session, stop = self.session, Stop()
        await session.catch_up()
        place = session.log.transcript.next_cell
        cell, result = await session.run_cell(place, code, "user", call, stop)
        session.watch_git()
        shown = fenced(cut_text(session.log.hide_secrets(code), session.repl.bounds.result_chars))
        session.tell("notice", place, f"{USERS_CELL}\n{shown}\n{result}", images=cell.images)
        self.folds.apply_asked(call, place)
        session.repl.variables.checkpoint()
        stop.raise_if_set()
        return cell

    async def call_tool(self, call: ToolCall, *, tell: bool) -> Any:
        """Call a tool for the application. With `tell`, the model is shown the call."""
        session, log = self.session, self.session.log
        async with contextlib.AsyncExitStack() as recording:
            if (call.op.tag != "read" or call.name == "spawn") and not session.current.turn:
                await session.catch_up_with_files()
                await recording.enter_async_context(
                    session.files.recording(log.transcript.next_cell)
                )
            result = await session.toolbox.call(call.op.name, **call.kwargs)
        if tell:
            room = session.repl.bounds.result_chars
            opening = HOSTS_CALL.format(call=f"{call.name}({cut_text(call.written, room)})")
            shown = render_value(as_text(result) or result, room)
            log.record(MessageQueued(f"{opening}\n{shown}", "host"))
        return result

    def _with_settings_of_its_turn(self, request_id: str, given: RunKeywords) -> RunKeywords:
        """Add the instructions of the turn that waits. Its type must be given again."""
        transcript = self.session.log.transcript
        started, call = transcript.last_started, transcript.pending.get(request_id)
        if not started or not call or call.place.turn != started.turn:
            return given
        if started.typed and given["output_type"] is None:
            raise ConfigError("the run that waits had an output_type; give it to decide too")
        return given | {"instructions": given["instructions"] or started.instructions}

    async def _read_opening(self, given: RunKeywords, by: Literal["user", "host"]) -> Opening:
        """Read the images and variables, so that a bad one is refused before anything moves."""
        images, variables = given["images"], given["variables"]
        pack = self.session.repl.variables.pack
        opening = Opening(
            by=by, instructions=given["instructions"], typed=given["output_type"] is not None
        )
        if not images and variables is None:
            return opening
        packed = await in_thread(lambda: pack({} if variables is None else variables))
        return evolve(
            opening, images=await in_thread(lambda: read_images(images or ())), variables=packed
        )

    async def _advised_turn(self, budget: Budget, prompt: str, opening: Opening) -> Turn:
        """Take the turn within the `loop` advice, which may take several that share the budget."""
        session, openings = self.session, iter([opening])
        limits = Limits(steps=session.options["max_steps"] or MAX_STEPS_WITHOUT_GOAL)

        async def take_one(text: str) -> Turn:
            with session.current.running(Budget(limits, parent=budget)) as state:
                return await TurnLoop(self, state).run(text, next(openings, Opening()))

        return await session.advice.around("loop", take_one)(prompt)


def _turn_that_followed(log: Log, request_id: str) -> TurnEnded | None:
    """The end of the turn after this decision, or None if the model has yet to go on from it."""
    events = (record.event for record in log.stored_records())
    since = itertools.dropwhile(
        lambda e: not (isinstance(e, CallDecided) and e.id == request_id), events
    )
    failed = None
    for event in since:
        match event:
            case TurnEnded(stop_reason="error" | "cancelled"):
                failed = event
            case TurnEnded():
                return event
            case TurnStarted(turn, by="user"):
                return failed or TurnEnded(turn - 1, "waiting", "", NO_USAGE, 0, "")
            case Undone(place):
                return failed or TurnEnded(place.turn, "waiting", "", NO_USAGE, 0, "")
    return None
