"""The prompt as a view of events: the running agent and the lab build it the same way."""

import json
from collections.abc import Iterable

from attrs import evolve

from addenda.context import _events as ev
from addenda.context._data._images import Image
from addenda.context._goal import Goal
from addenda.context._messages import NO_USAGE, Message, Place, Prompt, Route, chain_hash
from addenda.errors import JournalError

_MOST_STEERING = 5
# The last three change only what a server has refused, and so was never cached.
_OPTIONS_OUTSIDE_THE_PROMPT = (
    *("max_tokens", "max_tokens_field", "cache_ttl", "extra_body"),
    *("without", "reply_after_results", "short_ids"),
)


class Transcript:
    """What a session's events add up to: the prompt, and the facts that go with it.

    It holds no clock and no file, so a stored session gives the same transcript as it did live.
    """

    def __init__(self) -> None:
        self.route: Route | None = None
        self.frozen: ev.PromptFrozen | None = None
        self.messages: list[Message] = []
        self.hash = ""
        self.broken = False  # a break has been declared since the last request
        self.calls_work = False  # a native call has arrived from the present model
        self._request_ends: list[int] = []  # how many messages each request had

        self.turn = self.request_turn = self.replies = self.goal_steps = 0
        self.usage = self.turn_usage = NO_USAGE
        self.request: list[str] = []  # the user's words that the open turn is about
        self.queued: list[ev.MessageQueued] = []  # messages that are not yet in the prompt
        self.notes: dict[str, str] = {}
        self.goal: Goal | None = None
        self.last_cell: ev.CellStarted | ev.CellEnded | None = None
        self.last_finished: Place | None = None
        self.last_started: ev.TurnStarted | None = None
        self.pending: dict[str, ev.CallDeferred] = {}  # by id
        self.unsettled: dict[str, tuple[ev.CallDeferred, ev.CallDecided]] = {}
        self.files: list[ev.FilesFound | ev.FilesChanged] = []  # from the last `FilesFound` on
        self.unfinished_undo: ev.Undone | None = None
        self.just_forked = self.answered = self.in_turn = False
        self._furthest = Place(0)  # the latest place ever named, even if it was undone

    @classmethod
    def of(cls, events: Iterable[ev.Event]) -> "Transcript":
        transcript = cls()
        for event in events:
            transcript.add(event)
        return transcript

    def add(self, event: ev.Event) -> None:
        self._move_prompt(event)
        self._move_rest(event)
        self._move_deferred(event)
        self._move_past(event)

    @property
    def prompt(self) -> Prompt:
        if self.frozen is None:
            raise JournalError("the session has no prompt yet")
        cached = next((end for end in self._request_ends[:-3:-1] if end < len(self.messages)), 0)
        effort = self.route.effort if self.route else None
        return Prompt(self.frozen.system, tuple(self.messages), effort, cached)

    @property
    def last_sent(self) -> Prompt | None:
        """The prompt that the next request must extend, or None at the start or after a break."""
        if self.broken or not self._request_ends:
            return None
        return evolve(self.prompt, messages=tuple(self.messages[: self._request_ends[-1]]))

    @property
    def images(self) -> list[Image]:
        """The images in the prompt."""
        return [image for message in self.messages for image in message.images]

    @property
    def last_place(self) -> Place:
        """The last place that the prompt's messages cover."""
        return (self.messages[-1].until or self.messages[-1].place) if self.messages else Place(0)

    @property
    def next_cell(self) -> Place:
        """The name for what happens between turns: it counts as one more cell of the last step."""
        last = max(self._furthest, self.last_finished or Place(0), self.last_place)
        return evolve(last, cell=last.cell + 1) if last.step else evolve(last, step=1)

    @property
    def request_ends(self) -> tuple[int, ...]:
        """How many messages the last two requests had, which is where a cache has its entries."""
        return tuple(self._request_ends[-2:])

    def _move_prompt(self, event: ev.Event) -> None:
        match event:
            case ev.MessageAdded(message):
                self.messages.append(message)
                self.answered = self.answered and message.role != "assistant"
                self.hash = chain_hash(self.hash, message)
            case ev.RequestSent():
                self.broken = False
                if self._request_ends[-1:] != [len(self.messages)]:
                    self._request_ends.append(len(self.messages))
            case ev.PromptFrozen():
                self.frozen = event
                self._rewritten_from(0)
            case ev.Folded() | ev.Rebased():
                prompt = rewritten(self.prompt, event)
                self.messages = list(prompt.messages)
                self.frozen = evolve(self.frozen, system=prompt.system) if self.frozen else None
                self._rewritten_from(event.start)
                if prompt.cached_messages > max(self._request_ends, default=0):
                    self._request_ends.append(prompt.cached_messages)
            case ev.BreakDeclared(cause):
                self.broken = True
                self.calls_work = self.calls_work and cause != "model"
                if cause in ("model", "actions", "encoder"):
                    self._rewritten_from(0)
            case ev.ImagesDropped(blobs):
                self._drop_images(set(blobs))
            case ev.Mended(start, message):
                if not 0 <= start < len(self.messages):
                    raise JournalError("a mend does not fit the prompt's messages")
                old, self.messages[start] = self.messages[start], message or self.messages[start]
                if message and old.kind in ("turn", "aside"):  # or a fold would restore the words
                    self.request = [words for words in self.request if words not in old.text]
                self._rewritten_from(start)
            case ev.Undone():
                self.frozen, self._request_ends = event.frozen or self.frozen, [*event.request_ends]
                self.messages[event.kept :] = event.messages
                self._hash_again()
            case ev.Inherited():
                self.broken, self._request_ends = True, [*event.request_ends]
            case ev.Routed(route):
                self.route = route

    def _drop_images(self, blobs: set[str]) -> None:
        first = len(self.messages)
        for index, message in enumerate(self.messages):
            kept = tuple(image for image in message.images if image.blob not in blobs)
            if kept != message.images:
                self.messages[index], first = evolve(message, images=kept), min(first, index)
        self._rewritten_from(first)

    def _move_deferred(self, event: ev.Event) -> None:
        match event:
            case ev.CallDeferred():
                self.pending[event.id] = event
            case ev.CallDecided() if event.id in self.pending:
                self.unsettled[event.id] = self.pending.pop(event.id), event
            case ev.CallSettled():
                self.unsettled.pop(event.id, None)
                self.queued.append(ev.MessageQueued(event.text, "host"))
            case ev.Undone(pending=calls):
                self.pending = {call.id: call for call in calls}
            case ev.Forked():  # or the same call could be made by both sessions
                self.pending, self.unsettled = {}, {}

    def _move_past(self, event: ev.Event) -> None:
        """Keep track of what an undo needs, and apply what it does besides changing the prompt."""
        match event:
            case ev.RequestSent(place) | ev.CellStarted(place):
                self._furthest = max(self._furthest, place)
            case ev.TurnStarted(turn):
                self._furthest = max(self._furthest, Place(turn))
            case ev.FilesFound():
                self.files = [event]
            case ev.FilesChanged(by=by):
                self.files.append(event)
                self.unfinished_undo = None if by == "undo" else self.unfinished_undo
            case ev.Undone():
                self.unfinished_undo, self.last_finished = event, event.place
                self.answered, self.in_turn, self.goal = event.answered, False, event.goal
                self.request, self.request_turn = list(event.request), event.request_turn
                self.last_cell = self.last_started = None
                if event.is_redo and self.queued and self.queued[-1].source == "undo":
                    self.queued.pop()  # what that undo could not take back no longer matters

    def _rewritten_from(self, index: int) -> None:
        """Drop the reasoning and the request ends that a rewrite at `index` voids, and rehash.

        Signed reasoning holds only for its own model, after its own prefix.
        """
        self.messages[index:] = [evolve(message, opaque=None) for message in self.messages[index:]]
        self._request_ends = [end for end in self._request_ends if end <= index]
        self._hash_again()

    def _hash_again(self) -> None:
        self.hash = chain_hash("", self.frozen.system) if self.frozen else ""
        for message in self.messages:
            self.hash = chain_hash(self.hash, message)

    def _move_rest(self, event: ev.Event) -> None:
        match event:
            case ev.MessageAdded(message) if message.kind == "aside" and self.queued:
                told = self.queued.pop(0)
                if told.source == "user" and self.in_turn:
                    steering = [*self.request[1:], told.text][-_MOST_STEERING:]
                    self.request = [*self.request[:1], *steering]
            case ev.ReplyReceived(reply=reply) | ev.Completed(reply=reply):
                self.calls_work = self.calls_work or bool(reply.calls)
                self.usage += reply.usage
                self.turn_usage += reply.usage
                self.replies += isinstance(event, ev.ReplyReceived)
                self.goal_steps += isinstance(event, ev.ReplyReceived)
            case ev.ChildEnded(usage=usage) | ev.RequestFailed(usage=usage):
                self.usage += usage
                self.turn_usage += usage
            case ev.CellStarted():
                self.last_cell = event
            case ev.CellEnded(place):
                self.last_cell, self.last_finished = event, place
            case ev.TurnStarted(turn, text):
                self.turn, self.turn_usage, self.last_started = turn, NO_USAGE, event
                # "Go on" means nothing without the task that an earlier turn left unfinished.
                self.request_turn = self.request_turn if self.request else turn
                self.request = [*self.request[:1], text]
                self.just_forked, self.in_turn = False, True
            case ev.TurnEnded(stop_reason=reason):
                self.answered, self.in_turn = reason == "answered", False
                if reason in ("answered", "cancelled", "refused", "context_full"):
                    self.request = []
            case ev.MessageQueued():
                self.queued.append(event)
            case ev.NoteSet(app, text) if text:
                self.notes[app] = text
            case ev.NoteSet(app):
                self.notes.pop(app, None)
            case ev.GoalSet(goal):
                self.goal, self.goal_steps = goal, 0
            case ev.Forked(files=has_files):
                self.just_forked = not has_files
            case ev.Inherited():
                self.turn, self.request = event.turn, list(event.request)
                self.usage, self.turn_usage = event.usage, event.turn_usage
                self.goal, self.goal_steps = event.goal, event.goal_steps
                self.last_finished, self.in_turn = event.last_finished, True


def rewritten(prompt: Prompt, rewrite: ev.Folded | ev.Rebased) -> Prompt:
    """The prompt after a fold or a rebase.

    After a rebase, its cache marker stands before the one delta that is left, so that the next
    rebase can start there and keep all the rest cached.
    """
    system, messages = rewrite.system or prompt.system, list(prompt.messages)
    if isinstance(rewrite, ev.Folded):
        messages[rewrite.start : rewrite.stop] = [rewrite.message]
        return Prompt(system, tuple(messages), prompt.effort)
    hosts = [i for i, message in enumerate(messages) if message.role != "assistant"]
    changed = [index for index in hosts if index >= rewrite.start]
    if len(changed) != len(rewrite.sections):
        raise JournalError("a rebase does not fit the prompt's messages")
    for index, (length, section) in zip(changed, rewrite.sections, strict=True):
        messages[index] = evolve(messages[index], text=section + messages[index].text[length:])
    marked = hosts[-2] + 1 if len(hosts) > 1 else 0
    return Prompt(system, tuple(messages), prompt.effort, marked)


def break_between(old: Route, new: Route) -> ev.BreakCause | None:
    """Why a request on the route `new` would not extend one on `old`, or None if it would."""
    moved: dict[ev.BreakCause, bool] = {
        "model": (old.provider, old.model) != (new.provider, new.model),
        "actions": old.actions != new.actions,
        "encoder": old.wire != new.wire or _prompt_options(old) != _prompt_options(new),
        "effort": old.effort != new.effort,
    }
    return next((cause for cause, differs in moved.items() if differs), None)


def _prompt_options(route: Route) -> object:
    """The wire's options that bear on how a prompt is written."""
    try:
        options = dict(json.loads(route.wire_options))
    except (ValueError, TypeError, RecursionError):  # a user's own model may put anything there
        return route.wire_options
    return {k: v for k, v in options.items() if k not in _OPTIONS_OUTSIDE_THE_PROMPT}


def needed_blobs(event: ev.Stored) -> list[str]:
    """The names of an event's blobs without which the session cannot go on as it was."""
    if isinstance(event, ev.CallDeferred):
        return [event.blob]
    return [image.blob for image in images_of(event)]


def undo_blobs(event: ev.Stored) -> list[str]:
    """The names of an event's blobs that hold the old bytes of files."""
    if not isinstance(event, ev.FilesChanged | ev.Undone):
        return []
    changes = event.files if isinstance(event, ev.Undone) else event.changes
    old = [change.before for change in changes if change.before and change.before.blob]
    return sorted({*event.private, *(blob for state in old for blob in (state.blob, *state.more))})


def private_blobs(event: ev.Stored) -> tuple[str, ...]:
    """The names of an event's blobs that no export holds, and that no import may bring."""
    return event.private if isinstance(event, ev.FilesFound | ev.FilesChanged | ev.Undone) else ()


def images_of(event: ev.Stored) -> tuple[Image, ...]:
    if isinstance(event, ev.MessageAdded | ev.Folded | ev.Mended):
        return event.message.images if event.message else ()
    if isinstance(event, ev.Undone):
        return tuple(image for message in event.messages for image in message.images)
    return event.images if isinstance(event, ev.TurnStarted | ev.CellEnded) else ()
