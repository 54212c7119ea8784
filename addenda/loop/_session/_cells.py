"""Running cells. Every cell that a reply asks for gets a result, whatever happens."""

import asyncio
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal

from attrs import evolve

from addenda._util.aio import Stop, in_thread, outlast, to_the_end
from addenda.context._data._images import Image
from addenda.context._messages import Place
from addenda.events import CellEnded, CellStarted, OutputStreamed
from addenda.loop._calls._decisions import brief
from addenda.loop._limits import TurnState
from addenda.loop._session._session import Parts
from addenda.renderers._dialects._statements import fenced
from addenda.renderers._instructions import (
    AFTER_FINISH,
    AFTER_WAITING,
    CANNOT_SEE,
    INTERRUPTED,
    NEVER_STARTED,
    NOT_RUN,
    USERS_CELL,
    WAITS,
)
from addenda.renderers._literals import literal
from addenda.renderers._replies._reading import Action, call_ids_of
from addenda.renderers._values import as_told, cut_text
from addenda.sandbox._cell import Cell, fit_result, grants_lacked
from addenda.sandbox._repl import MAX_CODE_CHARS


class Cells:
    """Runs the cells of one turn, or one cell of the user's, and tells the model what they gave."""

    def __init__(self, parts: Parts, turn: TurnState) -> None:
        self._parts = parts
        self._log, self._state, self._repl = parts.log, parts.state, parts.repl
        self._turn = turn

    async def run_actions(self, actions: Sequence[Action]) -> list[str]:
        """Run a reply's cells in order, up to one that fails or finishes. Gives their results.

        A cancellation stops the running cell, and is raised only once every cell has its result.
        """
        turn, stop, failed, results = self._turn, Stop(), False, []
        if self._parts.workspace:
            await in_thread(lambda: self._parts.files.before_cells(turn.place))
        for number, action in enumerate(actions, start=1):
            place, is_last = evolve(turn.place, cell=number), number == len(actions)
            cell, result = None, AFTER_FINISH if turn.finished else NOT_RUN
            result = AFTER_WAITING if turn.deferred else result
            if not failed and not turn.finished and not turn.deferred:
                cell, result = await self._run(place, action.code, "model", stop)
                failed = cell.error is not None or stop.is_set()
            results.append(result)
            try:
                if cell and not stop.is_set():
                    await self._parts.grants.offer(grants_lacked(cell))
                if is_last and not stop.is_set():
                    await self._parts.prepare()
            finally:
                self._state.tell(
                    "result",
                    place,
                    result,
                    call_id=action.call_id,
                    is_error=failed,
                    ends_step=is_last,
                    images=cell.images if cell else (),
                )
        if stop.is_set():
            self._state.watch_git()
            stop.raise_if_set()
        return results

    async def run_users_cell(self, code: str) -> Cell:
        """Between turns. It is numbered as one more cell of the last step."""
        place, stop, files = self._log.transcript.next_cell, Stop(), self._parts.files
        await in_thread(files.wait)
        cell, result = await self._run(place, code, "user", stop)
        await to_the_end(files.wait, stop)
        self._state.watch_git()
        shown = fenced(cut_text(code, self._repl.bounds.result_chars))
        self._state.tell("notice", place, f"{USERS_CELL}\n{shown}\n{result}", images=cell.images)
        self.make_asked_folds(place)
        self._repl.checkpoint()
        stop.raise_if_set()
        return cell

    def make_asked_folds(self, place: Place) -> None:
        if said := self._parts.folds.apply_asked(self._turn):
            self._state.tell("notice", place, said)

    def answer_open_cells(self) -> None:
        """If the host failed in the middle of a step, give its cells results. None runs again."""
        transcript = self._log.transcript
        newest_first = reversed(transcript.messages)
        since = list(itertools.takewhile(lambda m: m.role != "assistant", newest_first))
        if transcript.answered or len(since) == len(transcript.messages):
            return
        asked = transcript.messages[-len(since) - 1]
        call_ids = call_ids_of(asked, self._parts.routing.route.actions)
        for number in range(len(since) + 1, len(call_ids) + 1):
            place, result, failed = evolve(asked.place, cell=number), NEVER_STARTED, True
            images: tuple[Image, ...] = ()
            match transcript.last_cell:
                case CellEnded() as ended if ended.place == place:
                    result, failed, images = as_told(ended), ended.status != "ok", ended.images
                case CellStarted(started) if started == place:
                    result = INTERRUPTED
            self._state.tell(
                "result",
                place,
                result,
                call_id=call_ids[number - 1],
                is_error=failed,
                ends_step=False,
                images=images,
            )

    async def _end_children(self, stop: Stop) -> None:
        """None outlives its cell, so that its usage and its files belong to that cell."""
        while running := [task for task in self._turn.children if not task.done()]:
            for task in running:
                if not task.cancelling():
                    task.cancel()
            await outlast(running, stop)
            for task in running:
                if not task.cancelled():
                    task.exception()  # its cell is over, so there is nobody left to raise it to

    async def _run(
        self, place: Place, code: str, by: Literal["model", "user"], stop: Stop
    ) -> tuple[Cell, str]:
        """The cell, and its result as the model is to read it."""
        loop, log, repl, turn = asyncio.get_running_loop(), self._log, self._repl, self._turn
        memory = repl.mirror.memory

        def on_output(stream: Any, text: str) -> None:
            loop.call_soon_threadsafe(log.record, OutputStreamed(place, stream, text))

        def run(source: str) -> Cell:
            self._parts.current.cell.set(place)
            return repl.run(source, str(place), on_output, loop, stop)

        async def run_cell(source: str) -> Cell:
            # Of code that is too long to run, only enough is kept for replay to refuse it too.
            log.record(CellStarted(place, source[: MAX_CODE_CHARS + 1], by))
            return await to_the_end(functools.partial(run, source), stop)

        try:
            cell = await self._parts.advice.around("run_cell", run_cell)(code)
        finally:
            await self._end_children(stop)
            self._parts.files.after_cells(place)
        result = fit_result(cell, repl.bounds.result_chars)
        turn.images += cell.images
        lines = [WAITS.format(action=brief(action)) for action in turn.deferred]
        if by == "model" and not turn.finished and not lines:
            lines += filter(None, [self._parts.coach.after_cell(code, cell, self._state.baseline)])
        if cell.images and not self._parts.routing.route.vision:
            lines.insert(0, CANNOT_SEE)
        ended = CellEnded(
            place,
            result.text,
            cell.status,
            round(cell.seconds, 4),
            memory=None if repl.mirror.memory is memory else literal(repl.mirror.memory),
            reminder="\n".join(lines) or None,
            images=cell.images,
            cut=result.cut,
            unstored_calls=self._parts.calls.end_cell(),
        )
        log.record(ended)
        return cell, as_told(ended)
