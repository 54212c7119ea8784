"""What one call of `run` or `decide` does around its turn: its terms, its advice and its budget."""

import asyncio
import itertools
from typing import Literal

from attrs import evolve

from addenda._util.aio import in_thread
from addenda.context._messages import NO_USAGE
from addenda.errors import ConfigError
from addenda.events import CallDecided, TurnEnded, TurnStarted, Undone
from addenda.loop._calls._permissions import Reject
from addenda.loop._limits import Budget, Limits, TurnState
from addenda.loop._options import RunKeywords
from addenda.loop._session._cells import Cells
from addenda.loop._session._session import Parts
from addenda.loop._turn import MAX_STEPS_WITHOUT_GOAL, Opening, Turn, TurnLoop, catch_up
from addenda.loop._window._images import read_images
from addenda.renderers._instructions import DECIDED


async def take_turn(parts: Parts, budget: Budget, text: str, given: RunKeywords) -> Turn:
    opening = await _read_opening(parts, given, "user")
    has_terms = given["output_type"] is not None or given["tools"] or given["instructions"]
    if has_terms and not parts.log.transcript.frozen:
        await parts.look_at_files()
        await parts.prepare()  # which freezes the system text without them
    with parts.terms.of_one_call(given):
        return await _advised_turn(parts, budget, text, opening)


async def decide(
    parts: Parts, call: TurnState, request_id: str, answer: bool | Reject, given: RunKeywords
) -> Turn:
    given = _with_terms_of_its_turn(parts, request_id, given)
    opening = await _read_opening(parts, given, "host")
    with parts.terms.of_one_call(given):
        if parts.log.transcript.frozen:
            await catch_up(parts, Cells(parts, call))
        is_news = request_id in parts.log.transcript.pending
        try:
            async with asyncio.timeout(call.budget.seconds_left):
                await parts.decisions.settle(request_id, answer)
        except TimeoutError:
            parts.decisions.report_unsettled()
        transcript, pending = parts.log.transcript, parts.decisions.pending
        if not is_news and (ended := _turn_that_followed(parts, request_id)):
            return Turn(
                number=ended.turn,
                answer=ended.answer,
                stop_reason=ended.stop_reason,
                usage=ended.usage,
                steps=ended.steps,
                error=ended.error,
                value=None if ended.error else parts.terms.value_in(ended.answer),
                pending=pending,
            )
        if any(other.place.turn == transcript.turn for other in transcript.pending.values()):
            parts.repl.checkpoint()  # which saves the call's result
            await in_thread(parts.files.wait)
            return Turn(transcript.turn, "", "waiting", NO_USAGE, 0, None, pending=pending)
        return await _advised_turn(parts, call.budget, DECIDED, opening)


def _with_terms_of_its_turn(parts: Parts, request_id: str, given: RunKeywords) -> RunKeywords:
    """Instructions are stored. A type cannot be, so it must be given again."""
    started, call = parts.log.transcript.last_started, parts.log.transcript.pending.get(request_id)
    if not started or not call or call.place.turn != started.turn:
        return given
    if started.typed and given["output_type"] is None:
        raise ConfigError("the run that waits had an output_type; give it to decide too")
    return given | {"instructions": given["instructions"] or started.instructions}


def _turn_that_followed(parts: Parts, request_id: str) -> TurnEnded | None:
    """None if the model has yet to go on from this decision, and nothing else has come since."""
    events = (record.event for record in parts.log.folder.lineage())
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


async def _read_opening(parts: Parts, given: RunKeywords, by: Literal["user", "host"]) -> Opening:
    """First, so that what cannot be read is refused before anything has moved."""
    images, variables = given["images"], given["variables"]
    opening = Opening(
        by=by, instructions=given["instructions"], typed=given["output_type"] is not None
    )
    if not images and variables is None:
        return opening
    packed = await in_thread(lambda: parts.repl.pack({} if variables is None else variables))
    return evolve(
        opening, images=await in_thread(lambda: read_images(images or ())), variables=packed
    )


async def _advised_turn(parts: Parts, budget: Budget, prompt: str, opening: Opening) -> Turn:
    """Advice may take several turns in one call. They share its cost and its time."""
    limits = Limits(steps=parts.options["max_steps"] or MAX_STEPS_WITHOUT_GOAL)
    openings = iter([opening])

    async def loop(text: str) -> Turn:
        with parts.current.running(Budget(limits, parent=budget)) as state:
            return await TurnLoop(parts, state).run(text, next(openings, Opening()))

    return await parts.advice.around("loop", loop)(prompt)
