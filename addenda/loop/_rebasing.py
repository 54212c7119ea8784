"""When dropping dead deltas pays for itself. It is pure, so the lab simulates the same choices.

A delta that a later one has overwritten is dead, and is still paid for at each read of the cache.
A rebase drops the dead ones, at the price of writing part of the cache again. Nobody knows how
long a session will go on, so one is made only when both of these hold:

- If the session lasts as long again, the reads that it saves are worth 2.5 times its price.
- Waiting is no longer cheaper. Each step is written again once, whenever the next rebase comes,
  but the rest of the price is due at every rebase. The dead deltas must have cost that much.

Costs are in fresh tokens.
"""

import itertools
from collections.abc import Iterator

from attrs import define, frozen

from addenda.context._api import Message, Prompt, image_tokens, rewritten
from addenda.events import Rebased
from addenda.models._api import Rules
from addenda.renderers._api import count_tokens, dialect_of, drop_dead_deltas

# A smaller saving is not worth a break: in tokens, and as a share of the prompt.
_LEAST_FREED, _LEAST_SHARE = 250, 0.05
_ROOMY_SHARE = 0.25  # to be worth trying in place of a fold
_WEIGH_AGAIN = 1.2  # times the rent of the last time, since weighing reads the whole prompt
_CLEAR_SAVING = 2.5  # times the price
_MOST_LOOKED_BACK = 20  # blocks before a marker, among which a cache will find an older entry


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
        """Call it before each request, and make the rebase that it gives.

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
        """Under a new block, or under the old one, from where the last rebase left off."""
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
    """Signed reasoning does not survive a rebase, and a model needs that of the turn it is in."""
    this_turn = itertools.takewhile(lambda m: m.kind != "turn", reversed(prompt.messages))
    has_reasoning = any(m.opaque and not m.opaque.only_layout for m in this_turn)
    return dialect_of(prompt.system).may_rebase and not has_reasoning


def _blocks(message: Message) -> int:
    """How many places it takes on a wire with markers. Its reasoning goes with the rebase."""
    return bool(message.text) + bool(message.calls) + len(message.images)


def _sizes(prompt: Prompt) -> list[int]:
    """The tokens of the prompt with none of its messages, with one, and so on."""
    system = count_tokens(prompt.system.text)
    return list(itertools.accumulate(map(_size, prompt.messages), initial=system))


def _size(message: Message) -> int:
    text = message.text + "".join(call.arguments for call in message.calls)
    return count_tokens(text) + sum(map(image_tokens, message.images))
