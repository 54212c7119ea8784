"""Folds: settled steps give way to a gist. The journal keeps them all."""

import itertools
from collections.abc import Iterable

from attrs import evolve

from addenda.context._api import Data, Message, Place, Span, parse_spans
from addenda.errors import ConfigError, PromiseError
from addenda.events import BreakDeclared, CellEnded, CellStarted, Folded, MessageAdded, TurnStarted
from addenda.loop._session import Session
from addenda.loop._store import lineage
from addenda.loop._toolbox import CURRENT_CELL
from addenda.renderers import _folds
from addenda.renderers._api import diff, split_section, state_of
from addenda.tools._api import tool

_LARGE = 0.5  # of the prompt


class Folder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._log = session.log
        self._asked: list[tuple[list[Span], str]] = []

    @tool
    async def fold(self, steps: str | list[str], gist: str) -> None:
        """Free context: after this step, `gist` replaces earlier steps, such as "t1" or "t2/i3-i9".
        Variables and `session` stay."""
        spans = parse_spans(steps)
        self._check(spans, gist, CURRENT_CELL.get())
        self._asked.append((spans, gist))

    @tool(ceilings={"limit": 1000})
    def history(
        self, steps: str | None = None, contains: str = "", limit: int = 1000
    ) -> list[Data]:
        """Past steps, folded ones too: [{"step", "code", "result"} or {"step", "role", "text"}]."""
        spans, found, code = steps and parse_spans(steps), [], ""
        for record in lineage(self._log.journal.path):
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
                    entry = {"role": role, "text": split_section(text)[1] if said.kind else text}
                case _:
                    continue
            here = Span(step := Place(place.turn, place.step), step)
            if (not spans or any(s.covers(here) for s in spans)) and any(
                contains in v for v in entry.values()
            ):
                found.append({"step": str(place), **entry})
        return found[:limit]

    def apply_asked(self) -> str | None:
        """Make the folds that the last step asked for. Returns what to tell the model."""
        asked, self._asked, before = self._asked, [], self._log.meter.tokens
        said = []
        for spans, gist in asked:
            try:
                self.apply(spans, gist)
            except ConfigError as error:  # an earlier one of them took its steps
                said.append(f"Not folded: {error}.")
        if len(said) < len(asked):
            said.append(f"Folded: {before - self._log.meter.tokens:,} tokens freed.")
        return f"[{' '.join(said)}]" if said else None

    def apply(self, spans: list[Span], gist: str) -> None:
        runs = self._check(spans, gist, None)
        for start, stop in reversed(runs):  # so that the earlier indexes hold
            body = (
                f"[Folded. The gist:]\n{gist}"
                if start == runs[0][0]
                else "[Folded; see the gist above.]"
            )
            prompt, sizes = self._log.transcript.prompt, self._log.meter.sizes()
            ahead = prompt.messages[:start]
            large = sum(sizes[start + 1 : stop + 1]) >= sum(sizes) * _LARGE
            if large and len(runs) == 1 and all(message.role == "user" for message in ahead):
                body = "\n\n".join([*(split_section(m.text)[1] for m in ahead), body])
                self.commit(_folds.rebase(prompt, stop, self.with_request(body, start, stop)))
            else:
                self.commit(_folds.fold(prompt, start, stop, self.with_request(body, start, stop)))

    def with_request(self, body: str, start: int, stop: int) -> str:
        """No gist is trusted with the words that the model is still working on."""
        transcript = self._log.transcript
        if not transcript.request:
            return body
        carriers = (
            m for m in transcript.messages[start:stop] if m.kind in ("turn", "aside", "gist")
        )
        if any(Span.of(message).last.turn >= transcript.request_turn for message in carriers):
            return f"{body}\n\n[The user's open request:]\n" + "\n\n".join(transcript.request)
        return body

    def commit(self, folded: Folded) -> None:
        """Check that the dict is the same after the fold as before it, and only then make it."""
        prompt = self._log.transcript.prompt
        messages = (
            *prompt.messages[: folded.start],
            folded.message,
            *prompt.messages[folded.stop :],
        )
        state = state_of(evolve(prompt, system=folded.system or prompt.system, messages=messages))
        if diff(self._session.baseline, state):
            raise PromiseError("a fold would have changed the dict, and so was not made")
        lost = sum(self._log.meter.sizes()[0 if folded.system else folded.start + 1 :])
        self._log.record(BreakDeclared("rebase" if folded.system else "fold", lost))
        self._log.record(folded)
        self._session.adopt(state)

    def _check(self, spans: list[Span], gist: str, running: Place | None) -> list[tuple[int, int]]:
        """The runs of messages that `spans` name."""
        most = self._session.repl.bounds.result_chars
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
