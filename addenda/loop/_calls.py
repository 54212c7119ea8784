"""What one call of `run` or `decide` does around its turn: its terms, its advice and its budget."""

from typing import Literal

from addenda._util.aio import in_thread
from addenda.context._api import NO_USAGE
from addenda.loop._assembly import Parts
from addenda.loop._cells import Cells
from addenda.loop._current import TurnState
from addenda.loop._images import read_images
from addenda.loop._limits import Budget, Limits
from addenda.loop._options import RunKeywords
from addenda.loop._permissions import Reject
from addenda.loop._turn import MAX_STEPS_WITHOUT_GOAL, Opening, Turn, TurnLoop, catch_up
from addenda.renderers._api import DECIDED


async def take_turn(parts: Parts, budget: Budget, text: str, given: RunKeywords) -> Turn:
    opening = await _read_opening(parts, given, "user")
    has_terms = given["output_type"] is not None or given["tools"] or given["instructions"]
    if has_terms and not parts.log.transcript.frozen:
        await parts.prepare()  # which freezes the system text without them
    with parts.terms.of_one_call(given):
        return await _advised_turn(parts, budget, text, opening)


async def decide(
    parts: Parts, call: TurnState, request_id: str, answer: bool | Reject, given: RunKeywords
) -> Turn:
    opening = await _read_opening(parts, given, "host")
    with parts.terms.of_one_call(given):
        if parts.log.transcript.frozen:
            await catch_up(parts, Cells(parts, call))
        is_news = request_id in parts.log.transcript.pending
        await parts.decisions.settle(request_id, answer)
        transcript = parts.log.transcript
        others_wait = any(
            other.place.turn == transcript.turn for other in transcript.pending.values()
        )
        ended = None if transcript.in_turn else transcript.last_ended
        if others_wait:
            parts.repl.checkpoint()  # which saves the call's result
            return Turn(
                transcript.turn, "", "waiting", NO_USAGE, 0, None, pending=parts.decisions.pending
            )
        if ended and not is_news and ended.stop_reason not in ("waiting", "error", "cancelled"):
            fields = (
                ended.turn,
                ended.answer,
                ended.stop_reason,
                ended.usage,
                ended.steps,
                ended.error,
            )
            return Turn(*fields, pending=parts.decisions.pending)
        return await _advised_turn(parts, call.budget, DECIDED, opening)


async def _read_opening(parts: Parts, given: RunKeywords, by: Literal["user", "host"]) -> Opening:
    """First, so that what cannot be read is refused before anything has moved."""
    images, variables = given["images"], given["variables"]
    if not images and variables is None:
        return Opening(by=by)
    packed = await in_thread(lambda: parts.repl.pack({} if variables is None else variables))
    return Opening(await in_thread(lambda: read_images(images or ())), packed, by)


async def _advised_turn(parts: Parts, budget: Budget, prompt: str, opening: Opening) -> Turn:
    """Advice may take several turns in one call. They share its cost and its time."""
    limits = Limits(steps=parts.options["max_steps"] or MAX_STEPS_WITHOUT_GOAL)
    openings = iter([opening])

    async def loop(text: str) -> Turn:
        with parts.current.running(Budget(limits, parent=budget)) as state:
            return await TurnLoop(parts, state).run(text, next(openings, Opening()))

    return await parts.advice.around("loop", loop)(prompt)
