"""Comparing two sequences: the start that they share, and which of their items are the same.

The search for common items has a budget of steps that is linear in the sequences' length.
"""

import bisect
from collections import Counter
from collections.abc import Hashable, Sequence

from attrs import frozen

_STEPS_PER_ITEM = 8
_STEPS_AT_LEAST = 20_000


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that two sequences share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


@frozen
class Gap:
    """A run of the old list that a run of the new one replaces. One of them may be empty."""

    old: range
    new: range

    def shifted(self, old_by: int, new_by: int) -> "Gap":
        old, new = self.old, self.new
        return Gap(
            range(old.start + old_by, old.stop + old_by),
            range(new.start + new_by, new.stop + new_by),
        )


def gaps(old: Sequence[Hashable], new: Sequence[Hashable], *, offset: int) -> list[Gap]:
    """Find the gaps where two runs differ. Both runs start at `offset` in their lists."""
    # An item that only one list has cannot be kept. Leaving those out makes the usual
    # changes (a sliding window, a new list) free for the search, whatever their size.
    in_both = set(old) & set(new)
    old_at = [i for i, item in enumerate(old) if item in in_both]
    new_at = [j for j, item in enumerate(new) if item in in_both]
    kept = _common([old[i] for i in old_at], [new[j] for j in new_at])
    found = gaps_between([(old_at[x], new_at[y]) for x, y in kept], len(old), len(new))
    return [gap.shifted(offset, offset) for gap in found]


def anchored_gaps(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[Gap]:
    """Find gaps as patience diff does, by first matching the items that each list has once.

    That leaves `gaps` only short runs, so its budget lasts through any number of changes.
    """
    once = [{item for item, count in Counter(items).items() if count == 1} for items in (old, new)]
    old_at = {item: i for i, item in enumerate(old) if item in once[0]}
    pairs = [(old_at[item], j) for j, item in enumerate(new) if item in once[1] and item in old_at]
    found = []
    for gap in gaps_between(in_order(pairs), len(old), len(new)):
        olds, news = old[gap.old.start : gap.old.stop], new[gap.new.start : gap.new.stop]
        found += [g.shifted(gap.old.start, gap.new.start) for g in gaps(olds, news, offset=0)]
    return found


def in_order(pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Keep as many pairs as can be in the old order too.

    `pairs` are (old index, new index), and come in the new order.
    """
    ends: list[int] = []  # for each length: the pair with the least old index that ends such a run
    previous: list[int | None] = []
    for number, (old_index, _) in enumerate(pairs):
        length = bisect.bisect(ends, old_index, key=lambda end: pairs[end][0])
        previous.append(ends[length - 1] if length else None)
        ends[length : length + 1] = [number]
    run, at = [], ends[-1] if ends else None
    while at is not None:
        run.append(pairs[at])
        at = previous[at]
    return run[::-1]


def gaps_between(kept: Sequence[tuple[int, int]], old_length: int, new_length: int) -> list[Gap]:
    """What lies between the pairs of indexes that are `kept`, which rise in both lists."""
    found, next_old, next_new = [], 0, 0
    for i, j in [*kept, (old_length, new_length)]:
        if i > next_old or j > next_new:
            found.append(Gap(range(next_old, i), range(next_new, j)))
        next_old, next_new = i + 1, j + 1
    return found


def _common(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Index pairs of a longest common subsequence (Myers, 1986), within a linear budget."""
    steps = _STEPS_AT_LEAST + _STEPS_PER_ITEM * (len(a) + len(b))
    # For each number of edits: how far along `a` each diagonal (x - y) has got.
    rounds: list[dict[int, int]] = [{1: 0}]
    while steps > 0:
        edits, reached = len(rounds) - 1, {}
        for diagonal in range(-edits, edits + 1, 2):
            x = start = _entry(rounds[-1], diagonal)[1]
            while x < len(a) and x - diagonal < len(b) and a[x] == b[x - diagonal]:
                x += 1
            if x >= len(a) and x - diagonal >= len(b):
                return _walk_back(rounds, diagonal, x)
            reached[diagonal] = x
            steps -= 1 + x - start
        rounds.append(reached)
    return [(i, i) for i, (left, right) in enumerate(zip(a, b, strict=False)) if left == right]


def _entry(reached: dict[int, int], diagonal: int) -> tuple[int, int]:
    """The neighbouring diagonal from which one more edit gets furthest, and the x it gets to."""
    by_deleting, by_inserting = reached.get(diagonal - 1, -2) + 1, reached.get(diagonal + 1, -1)
    if by_inserting >= by_deleting:
        return diagonal + 1, by_inserting
    return diagonal - 1, by_deleting


def _walk_back(rounds: list[dict[int, int]], diagonal: int, x: int) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for reached in reversed(rounds):
        source, start = _entry(reached, diagonal)
        pairs += ((i, i - diagonal) for i in range(x - 1, start - 1, -1))
        diagonal, x = source, reached[source]
    return pairs[::-1]
