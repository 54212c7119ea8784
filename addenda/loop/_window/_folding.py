"""Folds: settled steps give way to a gist. The journal keeps them all.

One delta after the gist states all that the folded steps changed, so the prompt stays true. If a
fold covers over half of the prompt, and no reply comes before it, the block is written anew. Later
messages lose their signed reasoning, since a signature holds only for its own prompt.
"""

import itertools
from collections.abc import Iterable

from attrs import evolve

from addenda.context._data._plain import Data
from addenda.context._messages import Message, Place, Span, parse_spans
from addenda.context._transcript import rewritten
from addenda.errors import ConfigError, PromiseError
from addenda.events import (
    BreakDeclared,
    CellEnded,
    CellStarted,
    Folded,
    MessageAdded,
    Rebased,
    TurnStarted,
)
from addenda.journal._log import Log
from addenda.journal._snapshots import standing
from addenda.loop._limits import AskedFold, Current, TurnState
from addenda.loop._session._state import SessionDict
from addenda.loop._window._images import still_needed
from addenda.renderers._dialects._assignments import diff
from addenda.renderers._dialects._dialects import body_of, state_of
from addenda.renderers._dialects._folds import fold, rebase
from addenda.renderers._instructions import GIST_FOLLOWS, GIST_IS_ABOVE, OPEN_REQUEST
from addenda.sandbox._repl import Repl
from addenda.tools._op import tool

_LARGE = 0.5  # of the prompt


class Folds:
    """Makes folds, and gives the model the tools `fold` and `history`."""

    def __init__(self, log: Log, state: SessionDict, repl: Repl, current: Current) -> None:
        self._log = log
        self._state = state
        self._repl = repl
        self._current = current

    @tool
    async def fold(self, steps: str | list[str], gist: str) -> None:
        """Free context: after this step, `gist` replaces earlier steps, such as "t1" or "t2/i3-i9".
        Variables and `session` stay."""
        spans = parse_spans(steps)
        self._check(spans, gist, self._current.cell.get())
        if turn := self._current.turn:
            turn.asked_folds.append(AskedFold(spans, gist))
        else:
            self.apply(spans, gist)

    @tool(ceilings={"limit": 1000})
    def history(
        self, steps: str | None = None, contains: str = "", limit: int = 1000
    ) -> list[Data]:
        """Past steps, folded ones too: [{"step", "code", "result"} or {"step", "role", "text"}]."""
        spans, found, code = steps and parse_spans(steps), [], ""
        for record in standing(self._log.stored_records()):
            match record.event:
                case CellStarted(_, code):
                    continue
                case CellEnded(place, result):
                    entry = {"code": code, "result": result}
                case TurnStarted(turn, text):
                    place, entry = Place(turn), {"role": "user", "text": text}
                case MessageAdded(Message(role, place, text) as said) if text and said.kind in (
                    None,
                    "aside",
                ):
                    entry = {"role": role, "text": body_of(said)}
                case _:
                    continue
            here = Span(step := Place(place.turn, place.step), step)
            if (not spans or any(s.covers(here) for s in spans)) and any(
                contains in v for v in entry.values()
            ):
                found.append({"step": str(place), **entry})
        return found[:limit]

    def apply_asked(self, turn: TurnState, place: Place) -> None:
        """Make the folds that the cells at `place` asked for, and tell the model."""
        asked, turn.asked_folds, before = turn.asked_folds, [], self._log.meter.tokens
        said = []
        for each in asked:
            try:
                self.apply(each.spans, each.gist)
            except ConfigError as error:  # an earlier one of them took its steps
                said.append(f"Not folded: {error}.")
        if len(said) < len(asked):
            said.append(f"Folded: {before - self._log.meter.tokens:,} tokens freed.")
        if said:
            self._state.tell("notice", place, f"[{' '.join(said)}]")

    def apply(self, spans: list[Span], gist: str) -> None:
        runs = self._check(spans, gist, None)
        for start, stop in reversed(runs):  # so that the earlier indexes hold
            body = f"{GIST_FOLLOWS}\n{gist}" if start == runs[0][0] else GIST_IS_ABOVE
            prompt, sizes = self._log.transcript.prompt, self._log.meter.sizes()
            ahead = prompt.messages[:start]
            large = sum(sizes[start + 1 : stop + 1]) >= sum(sizes) * _LARGE
            if large and len(runs) == 1 and all(message.role == "user" for message in ahead):
                body = "\n\n".join([*(body_of(m) for m in ahead), body])
                self.commit(rebase(prompt, stop, self.with_request(body, start, stop)))
            else:
                self.commit(fold(prompt, start, stop, self.with_request(body, start, stop)))

    def with_request(self, body: str, start: int, stop: int) -> str:
        """Add the user's open request to `body` word for word, since a gist may drop some of it."""
        transcript = self._log.transcript
        if not transcript.request:
            return body
        carriers = (
            m for m in transcript.messages[start:stop] if m.kind in ("turn", "aside", "gist")
        )
        if any(Span.of(message).last.turn >= transcript.request_turn for message in carriers):
            return f"{body}\n\n{OPEN_REQUEST}\n" + "\n\n".join(transcript.request)
        return body

    def with_images(self, folded: Folded) -> Folded:
        """Attach to a gist the images that the model still needs, which no words can replace."""
        images, lost = still_needed(self._log.transcript, folded.start, folded.stop)
        if lost:
            self._log.warn(
                f"{lost} of the newest images did not fit, and the model cannot see them"
            )
        return evolve(folded, message=evolve(folded.message, images=tuple(images)))

    def commit(self, rewrite: Folded | Rebased, reason: str = "") -> None:
        """Check that the dict is the same after the rewrite as before it, and only then make it."""
        prompt = self._log.transcript.prompt
        rewrite = self.with_images(rewrite) if isinstance(rewrite, Folded) else rewrite
        if diff(self._state.baseline, state_of(rewritten(prompt, rewrite))):
            raise PromiseError("a fold would have changed the dict, and so was not made")
        lost = sum(self._log.meter.sizes()[0 if rewrite.system else rewrite.start + 1 :])
        is_fold = isinstance(rewrite, Folded) and not rewrite.system
        self._log.record(BreakDeclared("fold" if is_fold else "rebase", lost, reason))
        self._log.record(rewrite)
        self._state.adopt()

    def _check(self, spans: list[Span], gist: str, running: Place | None) -> list[tuple[int, int]]:
        """Check that a fold can be made, and return the runs of messages that `spans` name."""
        most = self._repl.bounds.result_chars
        if not gist.strip() or len(gist) > most:
            raise ConfigError(f"a gist needs from 1 to {most:,} characters")
        now = running and Span(step := Place(running.turn, running.step), step)
        theirs = [Span.of(message) for message in self._log.transcript.messages]
        for span in spans:
            if now and span.last >= now.first:
                raise ConfigError(f"{span} is not settled; fold only steps before {now}")
            if not (touched := [other for other in theirs if span.touches(other)]):
                raise ConfigError(f"the prompt has no step in {span}")
            if partly := [other for other in touched if not any(s.covers(other) for s in spans)]:
                raise ConfigError(f"{partly[0]} is already one gist; fold all of it or none")
        return list(_runs(any(span.covers(other) for span in spans) for other in theirs))


def _runs(chosen: Iterable[bool]) -> Iterable[tuple[int, int]]:
    start = 0
    for is_chosen, group in itertools.groupby(chosen):
        stop = start + len(list(group))
        if is_chosen:
            yield start, stop
        start = stop
