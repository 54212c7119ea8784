"""Running a reply's cells. Every one of them gets a result, whatever happens."""

import asyncio
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from addenda._util.aio import Stop, to_the_end
from addenda.context._api import Place
from addenda.events import CellEnded, CellStarted, OutputStreamed
from addenda.loop._reminder import Reminder
from addenda.loop._replies import Action, call_ids_of
from addenda.loop._runtime import Runtime
from addenda.loop._session import Session
from addenda.loop._toolbox import CURRENT_CELL
from addenda.renderers._api import (
    AFTER_FINISH,
    INTERRUPTED,
    NEVER_STARTED,
    NOT_RUN,
    USERS_CELL,
    as_told,
    fenced,
    literal,
)
from addenda.sandbox._api import Cell


async def run_actions(runtime: Runtime, step: Place, actions: Sequence[Action]) -> list[str]:
    stop, failed, results = Stop(), False, []
    for number, action in enumerate(actions, start=1):
        place, last = evolve(step, cell=number), number == len(actions)
        result = AFTER_FINISH if runtime.finished else NOT_RUN
        if not failed and not runtime.finished:
            reminder = runtime.session.reminder(runtime.toolbox)
            cell, result = await _run_cell(runtime, place, action.code, stop, reminder)
            failed = cell.error is not None or stop.is_set()
        results.append(result)
        try:
            if last and not stop.is_set():
                await runtime.prepare()
        finally:
            runtime.session.tell(
                "result", place, result, call_id=action.call_id, is_error=failed, ends_step=last
            )
    if stop.is_set():
        runtime.session.watch_git()
        stop.raise_if_set()
    return results


async def run_users_cell(runtime: Runtime, code: str) -> Cell:
    """Between turns. It is numbered as one more cell of the last step."""
    session, stop = runtime.session, Stop()
    told = session.log.transcript
    last = max([told.last_finished or Place(0), *(m.until or m.place for m in told.messages[-1:])])
    place = evolve(last, cell=last.cell + 1) if last.step else evolve(last, step=1)
    cell, result = await _run_cell(runtime, place, code, stop)
    session.watch_git()
    session.tell("notice", place, f"{USERS_CELL}\n{fenced(code)}\n{result}")
    session.repl.checkpoint()
    stop.raise_if_set()
    return cell


def answer_open_cells(session: Session) -> None:
    """If the host failed in the middle of a step, give its cells their results. None runs again."""
    transcript = session.log.transcript
    since = list(
        itertools.takewhile(lambda m: m.role != "assistant", reversed(transcript.messages))
    )
    if transcript.answered or len(since) == len(transcript.messages):
        return
    asked = transcript.messages[-len(since) - 1]
    call_ids = call_ids_of(asked, session.route.actions)
    for number in range(len(since) + 1, len(call_ids) + 1):
        place, result, failed = evolve(asked.place, cell=number), NEVER_STARTED, True
        match transcript.last_cell:
            case CellEnded() as ended if ended.place == place:
                result, failed = as_told(ended), ended.status != "ok"
            case CellStarted(started) if started == place:
                result = INTERRUPTED
        session.tell(
            "result", place, result, call_id=call_ids[number - 1], is_error=failed, ends_step=False
        )


async def _run_cell(
    runtime: Runtime, place: Place, code: str, stop: Stop, reminder: Reminder | None = None
) -> tuple[Cell, str]:
    loop, log, repl = asyncio.get_running_loop(), runtime.log, runtime.session.repl
    memory, is_repeat = repl.memory, log.transcript.last_code == code

    def on_output(stream: Any, text: str) -> None:
        loop.call_soon_threadsafe(log.record, OutputStreamed(place, stream, text))

    def run(source: str) -> Cell:
        CURRENT_CELL.set(place)
        return repl.run(source, str(place), on_output, loop, stop)

    async def run_cell(source: str) -> Cell:
        log.record(CellStarted(place, source))
        return await to_the_end(functools.partial(run, source), stop)

    cell = await runtime.advice.around("run_cell", run_cell)(code)
    result = cell.render(repl.bounds.result_chars)
    changed = None if repl.memory is memory else literal(repl.memory)
    line = None
    if reminder and not runtime.finished:
        line = reminder.after_cell(code, cell, is_repeat=is_repeat)
    log.record(
        ended := CellEnded(place, result, cell.status, round(cell.seconds, 4), changed, line)
    )
    return cell, as_told(ended)
