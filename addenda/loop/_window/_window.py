"""Keeping the prompt within the model's window, and cheap: rebases, compaction and handoff.

A delta that a later one has overwritten is dead, and is still paid for at each read of the cache.
A rebase drops the dead ones, at the price of writing part of the cache again. Nobody knows how long
a session will go on, so one is made only when both of these hold:

- If the session lasts as long again, the reads that it saves are worth 2.5 times its price.
- Waiting is no longer cheaper. Each step is written again once, whenever the next rebase comes,
  but the rest of the price is due at every rebase. The dead deltas must have cost that much.

`RebasePlanner` decides that. It is pure, so the lab simulates the same choices.
"""

import itertools
import time
from collections.abc import Iterator

import attrs
from attrs import define, evolve, frozen

from addenda import events as ev
from addenda.context._data._images import image_tokens
from addenda.context._data._plain import Data
from addenda.context._messages import Message, Prompt, Reply, Span, System
from addenda.context._transcript import rewritten
from addenda.context._window import (
    FOLD_ABOVE,
    GIST_SHARE,
    KEPT_SHARE,
    MAX_TRIES,
    MOST_GIST_TOKENS,
    Decision,
    Situation,
    decide,
)
from addenda.errors import AddendaError, ModelError
from addenda.events import Rebased
from addenda.journal._sessions import new_session_id
from addenda.loop._limits import GuessedOverflow, TurnState
from addenda.loop._session._opening import first_event
from addenda.loop._session._session import Session
from addenda.loop._window._folding import Folds
from addenda.loop._window._images import PromptImages, images_fit, still_needed
from addenda.models._prices import Rules
from addenda.models._refusals import objection_of
from addenda.renderers._dialects._dialects import dialect_of
from addenda.renderers._dialects._edits import count_tokens
from addenda.renderers._dialects._folds import drop_dead_deltas, rebase
from addenda.renderers._for_people import render_message
from addenda.renderers._instructions import (
    ASK_FOR_GIST,
    COMPACTED,
    GIST_FOLLOWS,
    GIST_IS_PARTIAL,
    HANDED_OFF,
    NO_GIST,
    REBASED,
)
from addenda.renderers._literals import literal
from addenda.renderers._replies._code import without_thought
from addenda.renderers._values import cut_text

MANIFEST_FORMAT = 1
_LEAST_WINDOW = 3500  # tokens by our count; no real model takes fewer
_LEAST_GIST = 30  # tokens
_AFTERWARDS = 0.75  # the most of the window that the prompt may fill after a compaction

# A smaller saving is not worth a break: in tokens, and as a share of the prompt.
_LEAST_FREED, _LEAST_SHARE = 250, 0.05
_ROOMY_SHARE = 0.25  # of the prompt, which a rebase must free to stand in for a fold
_WEIGH_AGAIN = 1.2  # times the rent of the last time, since weighing reads the whole prompt
_CLEAR_SAVING = 2.5  # times the price
_MOST_LOOKED_BACK = 20  # blocks before a marker, among which a cache will find an older entry


class ContextFull(AddendaError):
    """Nothing more can be freed. The history is as it was."""


class Window:
    """Asks the policy before each request, and makes the room that it calls for."""

    def __init__(self, session: Session, folds: Folds) -> None:
        self._session, options = session, session.options
        self._log, self._state, self._routing = session.log, session.state, session.routing
        self._folds = folds
        self.images = PromptImages(session.log, session.routing)
        self._policy = options["policy"]
        self._fold_above = options["fold_above"]
        self._planner = RebasePlanner() if options["rebase"] else None
        self._compactions = 0
        self._needs_gist = False  # steps are not dropped unread on a guess that they do not fit
        self._compacted_at: int | None = None  # the count of replies at the last compaction

    def take_overflow(self, error: ModelError, turn: TurnState) -> None:
        """Take the refusal to be of the prompt's length. The window is lowered, so room is made."""
        if error.fault != "overflow":
            self._log.record(ev.Said(f"taken for a prompt that is too long: {error}"))
            turn.guess = turn.guess or GuessedOverflow(error, self._routing.route)
        turn.overflows += 1
        self._routing.lower_window(self._log.meter.tokens * 9 // 10)

    def looks_like_overflow(self, error: ModelError, tokens: int) -> bool:
        """Whether a refusal gives no cause, and only smaller prompts than this one have passed."""
        largest = self._log.cache.largest_answered
        is_largest = largest > 0 and tokens > max(largest, _LEAST_WINDOW)
        return is_largest and objection_of(error) == "unstated"

    async def make_room(self, turn: TurnState) -> bool:
        """Make the room that the policy calls for. Returns whether it compacted or handed off.

        Raises `ContextFull` if nothing would make the prompt fit.
        """
        if turn.overflows > MAX_TRIES:
            raise ContextFull(self._what_does_not_fit("the provider keeps refusing it"))
        if has_images := bool(self._log.transcript.images):
            self.images.check()
        self._drop_dead_deltas(turn)
        limit, replies = self._routing.route.context_limit, self._log.transcript.replies
        situation = Situation(
            tokens=self._log.meter.tokens,
            limit=limit,
            overflowed=turn.overflows > 0,
            compactions=self._compactions,
            steps_since_compaction=None
            if self._compacted_at is None
            else replies - self._compacted_at,
            fold_above=self._fold_above if replies else None,  # else there is nothing to fold yet
        )
        decision = decide(self._policy, situation)
        self._needs_gist = turn.guess is not None
        if decision.action == "continue" and has_images and not self._images_fit(0, None):
            decision = Decision("compact", "the prompt has more images than one request may")
        self._log.record(ev.Decided(turn.place, decision.action, decision.reason))
        if decision.action == "compact":
            await self.compact()
            self._state.tell("notice", turn.place, COMPACTED)
        elif decision.action == "hand off":
            await self._hand_off(decision.reason)
            self._state.tell("notice", turn.place, HANDED_OFF)
        if limit and self._log.meter.tokens > limit:
            raise ContextFull(self._what_does_not_fit("it was not sent"))
        return decision.action != "continue"

    async def compact(self) -> None:
        """Replace all but the last steps by a gist that the model writes, under a new block."""
        sizes = self._log.meter.sizes()[1:]
        kept = min(self._aim() * KEPT_SHARE, sum(sizes) / 2)
        after = list(itertools.accumulate(reversed(sizes), initial=0))[::-1]
        small = (index for index in self._boundaries() if index and after[index] <= kept)
        stop = next(index for index in small if self._images_fit(index, None, share=0.5))
        # The last steps may be what shrank the dict.
        if self._room(stop, after[stop]) < _LEAST_GIST:
            stop = len(sizes)
        body = await self._gist(stop, after[stop])
        self._folds.commit(rebase(self._log.transcript.prompt, stop, body))
        self._compactions, self._compacted_at = self._compactions + 1, self._log.transcript.replies

    def _drop_dead_deltas(self, turn: TurnState) -> None:
        log, route = self._log, self._routing.route
        if not self._planner or route.strategy:
            return
        is_full = "hint" in log.meter.utilization(route.context_limit, self._fold_above)
        prompt, rules = log.transcript.prompt, self._routing.cache_rules
        plan = self._planner.plan(prompt, rules, time.time(), log.cache.last_used, is_full=is_full)
        if plan:
            self._folds.commit(plan.event, plan.reason)
        if plan and is_full:  # the model has just been asked to fold, and need not
            self._state.tell("notice", turn.place, REBASED)

    async def _gist(self, stop: int, kept: int) -> str:
        """Have the model sum up the messages before `stop`. `kept` is the size of those after."""
        log, window, limit = self._log, self._window(), self._routing.route.context_limit
        if (room := self._room(stop, kept)) < _LEAST_GIST:
            raise ContextFull(self._what_does_not_fit("folding would free too little"))
        sizes = list(itertools.accumulate(log.meter.sizes()))
        ask = ASK_FOR_GIST.format(words=int(room * 0.6))
        fits = (limit or sizes[-1] * 2) - log.meter.measure(ask) - 20 - min(room, window * 0.05)
        for _ in range(MAX_TRIES):
            small = (index for index in reversed(self._boundaries()) if sizes[index] <= fits)
            seen = next((index for index in small if self._images_fit(0, index)), 0)
            if not seen and self._needs_gist:
                break
            try:
                gist = await self._ask(seen, ask) if seen else "(none)"
            except ModelError as error:
                size = sizes[seen] + log.meter.measure(ask)
                is_too_long = error.fault == "overflow" or self.looks_like_overflow(error, size)
                if not is_too_long and objection_of(error) != "too many images":
                    raise
                fits = sizes[seen] // 2
                continue
            if gist:
                unseen = f"\n{GIST_IS_PARTIAL}" if seen < stop else ""
                chars = len(gist) * int(room) // log.meter.measure(gist)
                return self._folds.with_request(
                    f"{GIST_FOLLOWS}\n{cut_text(gist, chars)}{unseen}", 0, stop
                )
        log.record(ev.BreakDeclared("fold", 0))  # the next request will not extend those
        raise ContextFull(self._what_does_not_fit(f"the model wrote no gist in {MAX_TRIES} tries"))

    async def _ask(self, seen: int, ask: str) -> str:
        """Ask after the first `seen` messages, so that a cache serves all but the question."""
        prompt = self._log.transcript.prompt
        place = Span.of(prompt.messages[seen - 1]).last
        text = dialect_of(prompt.system).render_section(place, [], ask)
        message = Message("user", place, text, kind="notice")
        cached = min(prompt.cached_messages, seen)
        reply = await self._session.requester.send_side_request(
            evolve(prompt, messages=(*prompt.messages[:seen], message), cached_messages=cached),
            "gist",
        )
        if _tries_to_act(reply):
            # With the steps as one text and no tool in sight, there is nothing to call.
            steps = "\n\n".join(map(render_message, prompt.messages[:seen]))
            message = Message("user", place, f"{steps}\n\n{ask}", kind="notice")
            bare = Prompt(System(None, "", "", ""), (message,))
            reply = await self._session.requester.send_side_request(bare, "gist")
        if _tries_to_act(reply):
            return NO_GIST
        return without_thought(reply.text).strip() if reply.stop in ("done", "length") else ""

    def _images_fit(self, start: int, stop: int | None, share: float = 1) -> bool:
        route = self._routing.route
        return not route.vision or images_fit(
            self._log.transcript.messages[start:stop], route, share
        )

    def _window(self) -> int:
        return self._routing.route.context_limit or self._log.meter.tokens

    def _aim(self) -> float:
        """The window, or the smaller one that the user's own threshold stands for."""
        threshold = self._fold_above
        return min(self._window(), threshold / FOLD_ABOVE) if threshold else self._window()

    def _boundaries(self) -> list[int]:
        """Where the transcript can be cut without parting a call from its result."""
        messages = self._log.transcript.messages
        starts = (i for i, m in enumerate(messages) if m.role == "assistant" or m.kind == "turn")
        return [*starts, len(messages)]

    def _room(self, stop: int, kept: int) -> float:
        """The tokens that a gist may have, if all before `stop` is folded."""
        most = min(max(self._aim() * GIST_SHARE, 2 * _LEAST_GIST), MOST_GIST_TOKENS)
        if not (limit := self._routing.route.context_limit):
            return min(most, 1000) if self._fold_above else 1000
        body = self._folds.with_request("", 0, stop)
        folded = rebase(self._log.transcript.prompt, stop, body)
        assert folded.system
        fixed = self._log.meter.measure(folded.system.text + folded.message.text) + kept + 100
        fixed += sum(map(image_tokens, still_needed(self._log.transcript, 0, stop)[0]))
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

    # Handing off

    async def _hand_off(self, reason: str) -> None:
        """Go on in a fresh, linked journal, with the same sandbox and the same totals."""
        session, log, successor = self._session, self._log, new_session_id()
        gist = await self._gist(len(log.transcript.messages), 0)
        log.stored.write_manifest(self._manifest(successor, gist, reason))
        root = (self._state.baseline["workspace"] or {}).get("root")
        started = first_event(
            successor, root, handed_off_by=log.id, spawned_by=log.stored.parent_id
        )
        with log.lock:  # so that the successor misses no note or message of another thread
            prompt = log.transcript.prompt
            folded = self._folds.with_images(rebase(prompt, len(prompt.messages), gist))
            session.restore(session.snapshot().for_handoff(started, folded, reason[:500]))
        self._compactions, self._compacted_at = 0, log.transcript.replies

    def _manifest(self, successor: str, gist: str, reason: str) -> Data:
        transcript, keys = self._log.transcript, ("goal", "notes", "memory", "symbols")
        return {
            "format": MANIFEST_FORMAT,
            "from": self._log.id,
            "to": successor,
            "reason": reason,
            **{key: literal(self._state.baseline.get(key)) for key in keys},
            "request": transcript.request,
            "gist": gist,
            "usage": attrs.asdict(transcript.usage),
        }


def _tries_to_act(reply: Reply) -> bool:
    is_a_cell = without_thought(reply.text).lstrip().startswith(("```py", "<tool_call>"))
    return bool(reply.calls) or reply.stop in ("calls", "invalid") or is_a_cell


# Planning rebases. Costs are in fresh tokens.


@frozen
class Rebase:
    """A rebase that is worth making, and why."""

    event: Rebased
    reason: str


@frozen
class _Option:
    event: Rebased
    freed: int  # tokens
    price: float  # what the next request costs with it, less what it costs without


@define
class _Ledger:
    """What the deltas have cost since the prompt was last rewritten."""

    prompt: Prompt | None = None  # as far as it has been read
    stated: int = 0  # the tokens of all the statements in the prompt
    rent: int = 0  # the tokens of statements in all the requests so far
    weighed: int = 0  # the rent when the options were last weighed
    was_full: bool = False
    base: int = 0  # how many messages the last rebase left cached, before its one delta
    base_written: float = 0

    def read(self, prompt: Prompt) -> None:
        split = dialect_of(prompt.system).split_section
        for message in prompt.messages[len(self.prompt.messages) if self.prompt else 0 :]:
            if message.role == "assistant":
                self.rent += self.stated
            else:
                self.stated += count_tokens(split(message.text)[0])
        self.prompt = prompt


class RebasePlanner:
    """Watches one session's prompts, and says when to rebase."""

    def __init__(self) -> None:
        self._ledger = _Ledger()

    def plan(
        self, prompt: Prompt, rules: Rules, now: float, last_used: float, *, is_full: bool = False
    ) -> Rebase | None:
        """Return the rebase to make before this request, if any. Call it before every request.

        `last_used` is when the cache last served the session. With `is_full`, a fold is due.
        """
        if self._ledger.prompt and not prompt.extends(self._ledger.prompt):
            self._ledger = _Ledger()
        ledger = self._ledger
        ledger.read(prompt)
        # Only caches with markers state their lifetime; the others state the least.
        expired = rules.markers and rules.ttl is not None and now - last_used > rules.ttl
        has_grown = rules.read > 0 and ledger.rent > ledger.weighed * _WEIGH_AGAIN
        is_due = expired or has_grown or (is_full and not ledger.was_full)
        if ledger.stated < _LEAST_FREED or not is_due or not _may_rebase(prompt):
            return None
        ledger.weighed, ledger.was_full = ledger.rent, is_full
        if rebase := self._choose(prompt, rules, now, expired=expired, is_full=is_full):
            after = rewritten(prompt, rebase.event)
            self._ledger = _Ledger(base=after.cached_messages, base_written=now)
            self._ledger.read(after)
        return rebase

    def _choose(
        self, prompt: Prompt, rules: Rules, now: float, *, expired: bool, is_full: bool
    ) -> Rebase | None:
        sizes = _sizes(prompt)
        least = max(_LEAST_FREED, sizes[-1] * _LEAST_SHARE)
        options = [o for o in self._options(prompt, sizes, rules, now, expired) if o.freed >= least]
        if not options:
            return None
        largest = max(options, key=lambda option: option.freed)
        dead = f"{largest.freed:,} tokens of dead deltas"
        if expired:
            return Rebase(largest.event, f"the cache had expired, so {dead} are dropped for free")
        if is_full and largest.freed >= sizes[-1] * _ROOMY_SHARE:
            return Rebase(largest.event, f"dropping {dead} makes room without a gist")
        ledger, steps = self._ledger, sum(m.role == "assistant" for m in prompt.messages)
        # What it costs to write the steps since the last rebase again.
        due_once = (sizes[-1] - sizes[ledger.base] - ledger.stated) * (rules.write - rules.read)
        paying = [
            option
            for option in options
            if option.freed * rules.read * steps > max(_CLEAR_SAVING * option.price, 0)
            and option.freed * rules.read * ledger.rent / ledger.stated >= option.price - due_once
        ]
        if not paying:
            return None
        best = max(paying, key=lambda option: option.freed * rules.read * steps - option.price)
        why = f"{best.freed:,} tokens of dead deltas cost more to keep than to drop"
        return Rebase(best.event, why)

    def _options(
        self, prompt: Prompt, sizes: list[int], rules: Rules, now: float, expired: bool
    ) -> Iterator[_Option]:
        """Price two rebases: from where the last one left off, and whole under a new block."""
        base = self._ledger.base
        blocks = sum(map(_blocks, prompt.messages[base:]))
        is_in_reach = not rules.markers or blocks <= _MOST_LOOKED_BACK
        is_alive = rules.ttl is None or now - self._ledger.base_written <= rules.ttl
        kept_from_base = sizes[base if is_in_reach and is_alive else 0]
        before_block = sizes[0] - count_tokens(prompt.system.block)
        anchor = count_tokens(prompt.system.anchor) if rules.markers else before_block

        def cost(tokens: int, cached: int) -> float:
            cached = 0 if expired or cached < rules.minimum else cached
            return cached * rules.read + (tokens - cached) * rules.write

        without = cost(sizes[-1], sizes[prompt.cached_messages])
        for event, kept in (
            (drop_dead_deltas(prompt, base), kept_from_base),
            (drop_dead_deltas(prompt, 0, new_block=True), anchor),
        ):
            tokens = _sizes(rewritten(prompt, event))[-1]
            yield _Option(event, sizes[-1] - tokens, cost(tokens, kept) - without)


def _may_rebase(prompt: Prompt) -> bool:
    """Whether a rebase is allowed. It drops signed reasoning, which the open turn must keep."""
    this_turn = itertools.takewhile(lambda m: m.kind != "turn", reversed(prompt.messages))
    has_reasoning = any(m.opaque and not m.opaque.only_layout for m in this_turn)
    return dialect_of(prompt.system).may_rebase and not has_reasoning


def _blocks(message: Message) -> int:
    """Count a message's blocks on a wire with markers, without reasoning, which a rebase drops."""
    return bool(message.text) + bool(message.calls) + len(message.images)


def _sizes(prompt: Prompt) -> list[int]:
    """The tokens of the prompt with none of its messages, with one, and so on."""
    system = count_tokens(prompt.system.text)
    return list(itertools.accumulate(map(_size, prompt.messages), initial=system))


def _size(message: Message) -> int:
    text = message.text + "".join(call.arguments for call in message.calls)
    return count_tokens(text) + sum(map(image_tokens, message.images))
