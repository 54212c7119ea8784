"""Checking a journal: at every step, the prompt was true (promise 1) and only grew (promise 2).

None of the journal's text is executed.
"""

from attrs import frozen

from addenda.context._data._images import Image, is_kept
from addenda.context._data._plain import Data
from addenda.context._events import Stored
from addenda.context._messages import Message, Place, sendable
from addenda.context._transcript import Transcript, break_between
from addenda.errors import JournalError, StateError
from addenda.events import (
    BreakDeclared,
    CellEnded,
    Folded,
    Mended,
    MessageAdded,
    PromptFrozen,
    Rebased,
    RequestSent,
    Routed,
    SessionStarted,
    TurnEnded,
    TurnStarted,
    Undone,
)
from addenda.journal._snapshots import Cursor
from addenda.lab._sessions._history import History, request_place
from addenda.renderers._dialects._assignments import diff
from addenda.renderers._dialects._dialects import body_of
from addenda.renderers._dialects._statements import render_path
from addenda.renderers._literals import digest
from addenda.renderers._values import as_told, render_data


@frozen
class Verdict:
    """What `verify` found."""

    requests: int  # how many were checked and found right
    problem: str | None = None  # the first that was found
    line: int | None = None

    @property
    def ok(self) -> bool:
        """Whether there was no problem."""
        return self.problem is None


def verify(history: History) -> Verdict:
    """Check that every prompt was true, and extended the one before it."""
    checker = _Checker()
    for record in history.records:
        if problem := checker.check(record.event):
            return Verdict(checker.requests, problem, record.line)
    # A request's bytes cannot be made again once the store has dropped one of its images.
    if checker.requests and all(map(is_kept, _images_sent_last(history))):
        try:
            history.request("end")  # the last request contains all the earlier ones
        except JournalError as error:
            return Verdict(checker.requests - 1, f"promise 2: {error}", history.records[-1].line)
    return Verdict(checker.requests)


def _images_sent_last(history: History) -> list[Image]:
    prompt = history.prompt(str(request_place(history, "end")))
    return [image for message in prompt.messages for image in message.images]


class _Checker:
    """Takes a journal's events in order, and says of each what is wrong with it, if anything."""

    def __init__(self) -> None:
        self.requests = 0
        self._sent = False
        self._cursor = Cursor()
        self._unanswered: list[str] = []
        self._hashes: dict[Place, str] = {}  # of the prompt as each step found it

    @property
    def _transcript(self) -> Transcript:
        return self._cursor.transcript

    def check(self, event: Stored) -> str | None:
        route, before = self._transcript.route, self._cursor.state
        self._note_start(event)
        self._cursor.feed(event)
        if isinstance(event, SessionStarted):  # the next session, after a handoff
            self._sent = False
        undeclared = self._sent and not self._transcript.broken
        match event:
            case Routed(new) if new.strategy:
                return f"it ran under the strategy {new.strategy!r}, which is outside the promises"
            case Routed(new) if undeclared and route and (cause := break_between(route, new)):
                return f"promise 2: the {cause} changes, with no declared break"
            case PromptFrozen() | Folded() | Rebased() | Mended() | Undone() if undeclared:
                return "promise 2: what was sent is rewritten, with no declared break"
            case Undone(step=step) if (
                self._hashes.get(step, self._transcript.hash) != self._transcript.hash
            ):
                return f"promise 2: an undo does not give the prompt of {step}"
            case PromptFrozen() | Folded() | Rebased() | Mended() | Undone():
                try:
                    after = self._cursor.state
                except StateError as error:
                    return f"promise 1: the new prompt cannot be run: {error}"
                if isinstance(event, Folded | Rebased | Mended) and (moved := diff(before, after)):
                    return f"promise 1: a fold changes {render_path(moved[0].path)}"
            case MessageAdded(message):
                try:
                    self._cursor.catch_up()
                except StateError as error:
                    return f"promise 1, in the section {message.place}: {error}"
                return self._check_pairing(message)
            case RequestSent(place):
                if self._unanswered:
                    return f"at {place}: the call {self._unanswered[0]} has no result"
                if difference := _first_difference(self._cursor.state, event.digest):
                    return f"promise 1, at {place}: {difference}"
                if event.hash != self._transcript.hash:
                    return f"promise 2, at {place}: the request sent is not the last one, extended"
                self.requests, self._sent = self.requests + 1, True
            case TurnEnded(turn) if event.hash != self._transcript.hash:
                return f"promise 2, at the end of t{turn}: a message is not as it was appended"
        return None

    def _note_start(self, event: Stored) -> None:
        match event:
            case TurnStarted(turn):
                self._hashes[Place(turn)] = self._transcript.hash
            case RequestSent(place):
                self._hashes[place] = self._transcript.hash
            case Undone(place):
                self._hashes[place], self._unanswered = self._transcript.hash, []
            case BreakDeclared("model" | "actions" | "encoder"):  # an undo then drops old reasoning
                self._hashes.clear()

    def _check_pairing(self, message: Message) -> str | None:
        self._unanswered += [call.id for call in message.calls]
        if message.call_id in self._unanswered:
            self._unanswered.remove(message.call_id)
        cell = self._transcript.last_cell
        if (
            not isinstance(cell, CellEnded)
            or cell.place != message.place
            or message.kind != "result"
        ):
            return None
        if body_of(message) != sendable(as_told(cell)):
            return f"at {message.place}: the cell's recorded result is not what the model was told"
        return None


def _first_difference(state: Data, workers: dict[str, str]) -> str | None:
    prompts = digest(state)
    for key in {**prompts, **workers}:
        path = render_path((key,))
        if key not in workers:
            return f"the prompt has {path}, and the worker's dict does not"
        if key not in prompts:
            return f"the worker's dict has {path}, and the prompt does not"
        if prompts[key] != workers[key]:
            shown = render_data(state[key], 200)
            return f"the worker's {path} is not what the prompt gives, which is {shown}"
    if list(prompts) != list(workers):
        return "the worker's keys are in another order than the prompt's"
    return None
