"""Keeping the prompt within its window: compaction and handoff, as the policy decides."""

import contextlib
import itertools
import json
import os

import attrs
from attrs import evolve

from addenda import __version__
from addenda.context import _events
from addenda.context._messages import Message, Place
from addenda.context._steps import Span
from addenda.errors import AddendaError, ConfigError, ModelError
from addenda.loop import _store
from addenda.loop._fences import without_thought
from addenda.loop._folding import Folder
from addenda.loop._journal import Journal, private
from addenda.loop._policy import Decision, Policy, Situation
from addenda.loop._records import JOURNAL
from addenda.loop._requests import Requester
from addenda.loop._session import Session
from addenda.renderers import _folds
from addenda.renderers._literals import literal
from addenda.renderers._reading import state_of
from addenda.renderers._sections import render_section
from addenda.renderers._values import cut_text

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
        situation = Situation(
            self._log.meter.tokens, limit, self._overflows > 0, self._compactions, since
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
        window, sizes = self._window(), self._log.meter.sizes()[1:]
        kept = min(window * _KEPT, sum(sizes) / 2)
        after = list(itertools.accumulate(reversed(sizes), initial=0))[::-1]
        stop = next(index for index in self._boundaries() if index and after[index] <= kept)
        if (
            self._room(stop, after[stop]) < _LEAST_GIST
        ):  # the last steps may be what shrank the dict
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
        log, session = self._log, self._session
        old, path = log.transcript, log.journal.path
        body = await self._gist(len(old.messages), 0)
        successor = _store.new_session_id()
        seed = _folds.rebase(old.prompt, len(old.messages), body)
        assert old.frozen
        assert seed.system
        workspace = session.repl.access.workspace
        events: list[_events.Stored] = [
            _events.SessionStarted(
                JOURNAL.version,
                successor,
                __version__,
                str(workspace) if workspace else None,
                session.id,
            ),
            _events.Inherited(
                old.turn,
                tuple(old.request),
                old.usage,
                old.turn_usage,
                old.goal,
                old.goal_steps,
                old.last_finished,
            ),
            _events.Routed(session.route),
            *(_events.NoteSet(app, text) for app, text in old.notes.items()),
            *(_events.MessageQueued(text) for text in old.queued),
            evolve(old.frozen, system=seed.system),
            _events.MessageAdded(seed.message),
        ]
        self._write_manifest(successor, reason, body)
        journal = Journal(_store.sibling(path, successor))
        for slot in _store.SLOTS:  # the worker goes on writing the files that it has open
            with contextlib.suppress(OSError):
                os.link(path.with_name(slot), journal.path.with_name(slot))
        log.move_to(journal, events, _events.HandedOff(successor, reason[:500]))
        session.adopt(state_of(log.transcript.prompt))
        session.tell(
            "notice", place, "[This session takes over from the last; history() has it. Go on.]"
        )
        self._compactions, self._compacted_at = 0, log.transcript.replies

    def _write_manifest(self, successor: str, reason: str, gist: str) -> None:
        """For people and other programs. The new journal does not depend on it."""
        transcript = self._log.transcript
        manifest = {"format": 1, "from": self._session.id, "to": successor, "reason": reason}
        stated = {
            key: literal(self._session.baseline.get(key))
            for key in ("goal", "notes", "memory", "symbols")
        }
        rest = {
            "request": transcript.request,
            "gist": gist,
            "usage": attrs.asdict(transcript.usage),
        }
        with (
            contextlib.suppress(OSError),
            open(self._log.journal.path.with_name("handoff.json"), "w", opener=private) as file,
        ):
            json.dump(manifest | stated | rest, file, indent=1)

    def _window(self) -> int:
        return self._session.route.context_limit or self._log.meter.tokens

    def _boundaries(self) -> list[int]:
        """Where the transcript can be cut without parting a call from its result."""
        messages = self._log.transcript.messages
        starts = (i for i, m in enumerate(messages) if m.role == "assistant" or m.kind == "turn")
        return [*starts, len(messages)]

    def _room(self, stop: int, kept: int) -> float:
        """The tokens that a gist may have, if all before `stop` is folded."""
        if not (limit := self._session.route.context_limit):
            return 1000
        body = self._folder.with_request("", 0, stop)
        folded = _folds.rebase(self._log.transcript.prompt, stop, body)
        assert folded.system
        fixed = self._log.meter.measure(folded.system.text + folded.message.text) + kept + 100
        return min(limit * _GIST, limit * _AFTERWARDS - fixed, 4000)

    def _what_does_not_fit(self, outcome: str) -> str:
        transcript, meter = self._log.transcript, self._log.meter
        request = meter.measure("".join(transcript.request))
        notes = meter.measure("".join(transcript.notes.values()))
        return (
            f"the prompt has {meter.tokens:,} tokens for a window of {self._window():,}, and "
            f"{outcome}: the system text (tools, instructions and the dict) takes "
            f"{meter.sizes()[0]:,}, the request {request:,} and the notes {notes:,}"
        )
