"""Which earlier request each one continues, in a log that does not say.

A request's last reply answered some request: its own history up to there. If the log holds that
request, all is well. If it holds one much like it instead, the history was changed. Each request is
compared with a bounded number of others, so the time is linear in the size of the log.

A request that continues no other opens a conversation. `Openings` looks there for a clock or an id
near the top, without which it would share its start with an earlier opening.
"""

import heapq
import os
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import pairwise

from attrs import evolve, frozen

from addenda.context._window import estimate_tokens
from addenda.lab._audit._blocks import CLOCK, UUID, Block, Layout
from addenda.lab._audit._breaks import Break, break_between

_RAREST = 4  # the blocks of a request by which others like it are looked up
_HOLDERS = 4  # the requests remembered for each block
_LEAST_LOST = 200  # tokens
_SIGN_CHARS = 500  # of a request's start, by which others like it are found
_MOST_REMEMBERED = 1000


@frozen(eq=False)
class Placed:
    """A request that has been given its place in a conversation."""

    number: int
    layout: Layout
    follows: bool  # it follows an earlier request, so its replies are real and not examples


class _Node:
    """A prefix that some request began with."""

    __slots__ = ("children", "ended", "latest")

    def __init__(self) -> None:
        self.children: dict[str, _Node] = {}
        self.ended: Placed | None = None
        self.latest: Placed | None = None


class Lineage:
    """Takes the requests of a log in order, and finds the one that each continues."""

    def __init__(self) -> None:
        self._root = _Node()
        self._holders: dict[int, deque[Placed]] = defaultdict(partial(deque, maxlen=_HOLDERS))
        self._uses: Counter[int] = Counter()

    def add(self, number: int, layout: Layout) -> tuple[Placed, Placed | None, Break | None]:
        """Place a request in its conversation.

        Gives the placed request, the one that it continues, repeats or branches from, and any break
        between the two.
        """
        known = self._walk(layout.blocks)
        parent, broken = self._parent(layout, known)
        said = _said(layout.blocks)
        follows = bool(parent and (parent.follows or _said(parent.layout.blocks) != said))
        placed = Placed(number, layout, follows)
        for block in layout.blocks[len(known) - 1 :]:
            known.append(known[-1].children.setdefault(block.key, _Node()))
        for node in known:
            node.latest = placed
        known[-1].ended = placed
        self._uses.update(said)
        for likeness in said:
            self._holders[likeness].append(placed)
        return placed, parent, broken

    def _walk(self, blocks: list[Block]) -> list[_Node]:
        nodes = [node := self._root]
        for block in blocks:
            if (child := node.children.get(block.key)) is None:
                break
            nodes.append(node := child)
        return nodes

    def _parent(self, layout: Layout, known: list[_Node]) -> tuple[Placed | None, Break | None]:
        start, end = _last_reply(layout.blocks)
        if len(known) > len(layout.blocks) and known[-1].ended:  # a retry
            return known[-1].ended, None
        if not end:  # an opening
            return None, None
        ancestor = next((node.ended for node in reversed(known) if node.ended), None)
        if len(known) > end or (len(known) > start and known[start].ended):
            return ancestor, None
        history = _said(layout.blocks[:start])
        for other in self._alike(layout, history, [ancestor, known[-1].latest]):
            if other is ancestor:
                break
            if _repeats(other.layout, layout):
                return other, break_between(other.layout, layout)
            if _continues(other, layout, history):
                return other, break_between(other.layout, layout, start)
        return ancestor, None

    def _alike(self, layout: Layout, history: set[int], more: list[Placed | None]) -> list[Placed]:
        """The requests that share the most of this history, the closest first."""
        # In the blocks' order, so that ties do not depend on the hash seed.
        seen = dict.fromkeys(b.likeness for b in layout.blocks[::-1] if b.likeness in self._uses)
        rarest = heapq.nsmallest(_RAREST, seen, key=self._uses.__getitem__)
        others = {other for likeness in rarest for other in self._holders[likeness]}

        common = {o: len(_said(o.layout.blocks) & history) for o in (*others, *filter(None, more))}
        most = max(common.values(), default=0)
        return sorted(
            (other for other, count in common.items() if count == most),
            key=lambda other: (
                -other.layout.shared(layout),
                len(other.layout.blocks),
                -other.number,
            ),
        )


def _repeats(earlier: Layout, later: Layout) -> bool:
    """Whether `later` is a retry with something changed. Asking another model is no retry."""
    return earlier.model == later.model and _said(earlier.blocks) == _said(later.blocks)


def _continues(other: Placed, later: Layout, history: set[int]) -> bool:
    """Whether `later` carries on from `other`, and is not a branch or another conversation."""
    earlier = other.layout
    at = earlier.shared(later)
    start, end = _last_reply(earlier.blocks)
    said = _said(earlier.blocks)
    # Any request that carries on holds the last reply, or at first the last question.
    last = _said(earlier.blocks[start:end] if end else earlier.blocks[-1:])
    if at < end or not end:
        if last & history:
            return 2 * len(said & history) >= min(len(said), len(history))
        if end:
            return False
    # Only what came after the last reply differs, as it would after shared examples too.
    if _replies(later.blocks) != _replies(earlier.blocks) + 1 or at >= len(later.blocks):
        return False
    if other.follows or at == len(earlier.blocks):
        return True
    old, new = earlier.blocks[at], later.blocks[at]
    if not old.likeness:
        return False
    if new.from_model or old.role == "tool" or _said(earlier.blocks[at:]) & history:
        return True
    texts = isinstance(old.value, str) and isinstance(new.value, str)
    return texts and (old.value in new.value or new.value in old.value)


def _said(blocks: list[Block]) -> set[int]:
    """The likenesses of the blocks that tell one conversation from another."""
    return {block.likeness for block in blocks if block.likeness}


def _last_reply(blocks: list[Block]) -> tuple[int, int]:
    """Find the blocks at which the model's last reply starts and ends.

    The model's words at the very end of a request are a prefill, and do not count.
    """
    end = len(blocks)
    while end and blocks[end - 1].from_model:
        end -= 1
    while end and not blocks[end - 1].from_model:
        end -= 1
    start = end
    while start and blocks[start - 1].from_model:
        start -= 1
    return start, end


def _replies(blocks: list[Block]) -> int:
    return sum(a.from_model and not b.from_model for a, b in pairwise(blocks))


# Requests that continue no other.


class Openings:
    """Remembers how recent conversations began, to compare each new one with them."""

    def __init__(self) -> None:
        self._last: dict[str, Placed] = {}  # by how it starts, clocks and ids aside

    def add(self, placed: Placed) -> tuple[Placed | None, Break | None]:
        """Find the last request that began like this one, and any clock or id that differs."""
        text = _text(placed.layout)
        sign = _timeless(text[: 2 * _SIGN_CHARS])[:_SIGN_CHARS]
        earlier, self._last[sign] = self._last.pop(sign, None), placed
        if len(self._last) > _MOST_REMEMBERED:
            del self._last[next(iter(self._last))]
        broken = earlier and break_between(earlier.layout, placed.layout)
        if not earlier or not broken or broken.cause not in ("timestamp", "random id"):
            return earlier, None
        texts = [_text(earlier.layout), text]
        lost = _shared_tokens([*map(_timeless, texts)]) - _shared_tokens(texts)
        return earlier, evolve(broken, tokens=lost) if lost >= _LEAST_LOST else None


def _text(layout: Layout) -> str:
    return "\n".join(block.key for block in layout.blocks)


def _timeless(text: str) -> str:
    return CLOCK.sub("", UUID.sub("", text))


def _shared_tokens(texts: list[str]) -> int:
    return estimate_tokens(os.path.commonprefix(texts))  # noqa: RUF071
