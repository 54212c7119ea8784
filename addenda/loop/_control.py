"""Keeping the prompt within its window: compaction and handoff, as the policy decides."""

import itertools

from attrs import evolve

from addenda.context import _events
from addenda.context._api import FOLD_ABOVE, Message, Place, Span
from addenda.errors import AddendaError, ConfigError, ModelError
from addenda.loop._folding import Folder
from addenda.loop._handoff import hand_off
from addenda.loop._policy import Decision, Policy, Situation
from addenda.loop._requests import Requester
from addenda.loop._session import Session
from addenda.renderers import _folds
from addenda.renderers._api import cut_text, render_section, without_thought

MAX_TRIES = 3
_LEAST_GIST = 30
# As shares of the window: the recent steps that are kept, the gist, and the most left afterwards.
_KEPT, _GIST, _AFTERWARDS = 0.15, 0.08, 0.75
_ASK = (
    "[Your context is nearly full, so its earlier steps are about to be replaced by a gist. Write "
    "that gist now, as prose of at most {words} words, with no code: what is done, what you found "
    "(exact values and paths), and what comes next. Variables and `session` are kept anyway.]"
)


class ContextFull(AddendaError):
    """Nothing more can be freed. The history is as it was."""


class Control:
    def __init__(self, session: Session, requester: Requester, folder: Folder, policy: Policy):
        self._session = session
        self._log = session.log
        self._requester = requester
        self._folder = folder
        self._policy = policy
        self._compactions = 0
        self._compacted_at: int | None = None  # replies so far, at the time
        self._overflows = 0

    def note_overflow(self) -> None:
        """The window is smaller than was thought, and from now on is taken to be below this."""
        self._overflows += 1
        route = self._session.route
        limit = min(self._log.meter.tokens * 9 // 10, route.context_limit or self._log.meter.tokens)
        self._log.record(_events.Routed(evolve(route, context_limit=limit)))

    def note_reply(self) -> None:
        self._overflows = 0

    async def make_room(self, place: Place) -> None:
        """Before each request. `place` is that of the last message."""
        if self._overflows > MAX_TRIES:
            self._overflows = 0
            raise ContextFull(self._what_does_not_fit("the provider keeps refusing it"))
        limit, replies = self._session.route.context_limit, self._log.transcript.replies
        since = None if self._compacted_at is None else replies - self._compacted_at
        tokens, threshold = self._log.meter.tokens, self._session.options.fold_above
        if not replies:  # there is nothing to fold yet
            threshold = None
        situation = Situation(
            tokens, limit, self._overflows > 0, self._compactions, since, threshold
        )
        decision = self._policy(situation)
        if not isinstance(decision, Decision):
            raise ConfigError(f"the policy must return a Decision, not {decision!r:.40}")
        self._log.record(_events.Decided(place, decision.action, decision.reason))
        if decision.action == "compact":
            await self.compact()
            self._session.tell(
                "notice", place, "[Earlier steps were folded; history() has them. Go on.]"
            )
        elif decision.action == "hand off":
            await self._hand_off(place, decision.reason)
        if limit and self._log.meter.tokens > limit:
            raise ContextFull(self._what_does_not_fit("it was not sent"))

    async def compact(self) -> None:
        sizes = self._log.meter.sizes()[1:]
        kept = min(self._aim() * _KEPT, sum(sizes) / 2)
        after = list(itertools.accumulate(reversed(sizes), initial=0))[::-1]
        stop = next(index for index in self._boundaries() if index and after[index] <= kept)
        # The last steps may be what shrank the dict.
        if self._room(stop, after[stop]) < _LEAST_GIST:
            stop = len(sizes)
        body = await self._gist(stop, after[stop])
        self._folder.commit(_folds.rebase(self._log.transcript.prompt, stop, body))
        self._compactions, self._compacted_at = self._compactions + 1, self._log.transcript.replies

    async def _gist(self, stop: int, kept: int) -> str:
        """For the messages before `stop`, once it is sure that it leaves enough room."""
        log, window, limit = self._log, self._window(), self._session.route.context_limit
        if (room := self._room(stop, kept)) < _LEAST_GIST:
            raise ContextFull(self._what_does_not_fit("folding would free too little"))
        sizes = list(itertools.accumulate(log.meter.sizes()))
        ask = _ASK.format(words=int(room * 0.6))
        fits = (limit or sizes[-1] * 2) - log.meter.measure(ask) - 20 - min(room, window * 0.05)
        for _ in range(MAX_TRIES):
            seen = max((index for index in self._boundaries() if sizes[index] <= fits), default=0)
            try:
                gist = await self._ask(seen, ask) if seen else "(none)"
            except ModelError as error:
                if error.fault != "overflow":
                    raise
                fits = sizes[seen] // 2
                continue
            if gist:
                unseen = "\n[The last of them did not fit in it.]" if seen < stop else ""
                chars = len(gist) * int(room) // log.meter.measure(gist)
                return self._folder.with_request(
                    f"[Folded. The gist:]\n{cut_text(gist, chars)}{unseen}", 0, stop
                )
        log.record(_events.BreakDeclared("fold", 0))  # the next request will not extend those
        raise ContextFull(self._what_does_not_fit(f"the model wrote no gist in {MAX_TRIES} tries"))

    async def _ask(self, seen: int, ask: str) -> str:
        """By appending to what was already sent, so that this request is served from the cache."""
        prompt = self._log.transcript.prompt
        place = Span.of(prompt.messages[seen - 1]).last
        message = Message("user", place, render_section(place, [], ask), kind="notice")
        cached = min(prompt.cached_messages, seen)
        reply = await self._requester.aside(
            evolve(prompt, messages=(*prompt.messages[:seen], message), cached_messages=cached)
        )
        usable = reply.stop in ("done", "length") and not reply.calls
        return without_thought(reply.text).strip() if usable else ""

    async def _hand_off(self, place: Place, reason: str) -> None:
        gist = await self._gist(len(self._log.transcript.messages), 0)
        hand_off(self._session, gist, reason)
        self._session.tell(
            "notice", place, "[This session takes over from the last; history() has it. Go on.]"
        )
        self._compactions, self._compacted_at = 0, self._log.transcript.replies

    def _window(self) -> int:
        return self._session.route.context_limit or self._log.meter.tokens

    def _aim(self) -> float:
        """The window, or the smaller one that the user's own threshold stands for."""
        threshold = self._session.options.fold_above
        return min(self._window(), threshold / FOLD_ABOVE) if threshold else self._window()

    def _boundaries(self) -> list[int]:
        """Where the transcript can be cut without parting a call from its result."""
        messages = self._log.transcript.messages
        starts = (i for i, m in enumerate(messages) if m.role == "assistant" or m.kind == "turn")
        return [*starts, len(messages)]

    def _room(self, stop: int, kept: int) -> float:
        """The tokens that a gist may have, if all before `stop` is folded."""
        most = min(max(self._aim() * _GIST, 2 * _LEAST_GIST), 4000)
        if not (limit := self._session.route.context_limit):
            return min(most, 1000) if self._session.options.fold_above else 1000
        body = self._folder.with_request("", 0, stop)
        folded = _folds.rebase(self._log.transcript.prompt, stop, body)
        assert folded.system
        fixed = self._log.meter.measure(folded.system.text + folded.message.text) + kept + 100
        return min(most, limit * _AFTERWARDS - fixed)

    def _what_does_not_fit(self, outcome: str) -> str:
        transcript, meter = self._log.transcript, self._log.meter
        request = meter.measure("".join(transcript.request))
        notes = meter.measure("".join(transcript.notes.values()))
        return (
            f"the prompt has {meter.tokens:,} tokens for a window of {self._window():,}, and "
            f"{outcome}: the system text (tools, instructions and the dict) takes "
            f"{meter.sizes()[0]:,}, the request {request:,} and the notes {notes:,}"
        )
