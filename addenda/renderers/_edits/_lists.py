"""A list's changes: the moves that put the kept items in order, then all else, left to right.

Records are matched by the field that identifies them, so one that is edited and moved is still the
same record. Other items are matched by their whole value.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from attrs import evolve

from addenda.context._api import Assign, Change, Delete, Extend, KeyPath, Move
from addenda.renderers._align import Gap, anchored_gaps, gaps_between, in_order
from addenda.renderers._edits._cost import cheaper, is_worth_moving
from addenda.renderers._edits._records import id_field, name_records
from addenda.renderers._sameness import identity, likeness, middles

Pairs = list[tuple[int, int]]  # of an item's index in the old list and in the new one
EditValue = Callable[[Any, Any, KeyPath], list[Change]]

# Each move reads the list, so a list gets only so many, or else so many items read.
_LEAST_MOVES, _LEAST_READ = 100, 5_000_000


class ListEditor:
    """Finds the changes from one list to another. `edit_value` finds those inside an item."""

    def __init__(self, old: list[Any], new: list[Any], path: KeyPath, edit_value: EditValue):
        olds, news = middles(old, new)
        self._offset, self._is_at_end = olds.start, news.stop == len(new)
        # Only the part that differs. `_old` is kept as the changes found so far leave it.
        self._old, self._new = old[olds.start : olds.stop], new[news.start : news.stop]
        self._field = id_field(old, new, self._new) if olds or news else None
        self._path, self._edit_value = path, edit_value

    def changes(self) -> list[Change]:
        staying, moving = self._match_records() if self._field else self._match_values()
        if len(moving) > max(_LEAST_MOVES, _LEAST_READ // (len(self._old) + 1)):
            moving = []  # they are dropped and written again
        changes, kept = self._move(staying, moving)
        gaps = {gap.new.stop: gap for gap in gaps_between(kept, len(self._old), len(self._new))}
        for i, j in kept:
            changes += self._close(gaps.pop(j)) if j in gaps else []
            changes += self._edit(i, j) if self._field else []
        return changes + [change for gap in gaps.values() for change in self._close(gap)]

    def _match_records(self) -> tuple[Pairs, Pairs]:
        old_at = {record[self._field]: i for i, record in enumerate(self._old)}
        ids = (record[self._field] for record in self._new)
        pairs = [(old_at[known], j) for j, known in enumerate(ids) if known in old_at]
        staying = in_order(pairs)
        return staying, list(set(pairs) - set(staying))

    def _match_values(self) -> tuple[Pairs, Pairs]:
        olds, news = [*map(identity, self._old)], [*map(identity, self._new)]
        gaps = anchored_gaps(olds, news)
        gone, come = {i for gap in gaps for i in gap.old}, {j for gap in gaps for j in gap.new}
        kept_old = (i for i in range(len(olds)) if i not in gone)
        kept_new = (j for j in range(len(news)) if j not in come)
        spare: dict[Hashable, list[int]] = defaultdict(list)
        for i in sorted(gone, reverse=True):
            spare[olds[i]].append(i)
        moving = [
            (spare[news[j]].pop(), j)
            for j in sorted(come)
            if spare[news[j]] and is_worth_moving(self._new[j])
        ]
        return list(zip(kept_old, kept_new, strict=True)), moving

    def _move(self, staying: Pairs, moving: Pairs) -> tuple[list[Change], Pairs]:
        """Put each moving item behind the kept one that it follows. Gives all kept items' pairs."""
        if not moving:
            return [], staying
        order, moves, movers = list(range(len(self._old))), list[Change](), set(moving)
        kept = sorted(staying + moving, key=lambda pair: pair[1])
        for number, (i, j) in enumerate(kept):
            if (i, j) in movers:
                del order[source := order.index(i)]
                target = order.index(kept[number - 1][0]) + 1 if number else 0
                order.insert(target, i)
                appends = self._is_at_end and target == len(order) - 1
                path = self._path if appends else self._at(slice(target, target))
                about = name_records(self._field, [self._old[i]])
                moves.append(Move(path, self._at(source), appends, about=about))
        self._old = [self._old[i] for i in order]
        now_at = {i: place for place, i in enumerate(order)}
        return moves, [(now_at[i], j) for i, j in kept]

    def _close(self, gap: Gap) -> list[Change]:
        """All that precedes the gap is at its new index by now."""
        olds, news = (
            self._old[gap.old.start : gap.old.stop],
            self._new[gap.new.start : gap.new.stop],
        )
        start, about = gap.new.start, name_records(self._field, olds) if olds else ""
        if not news:
            where = start if len(olds) == 1 else slice(start, start + len(olds))
            return [Delete(self._at(where), about=about)]
        if not olds and self._is_at_end and gap.old.stop == len(self._old):
            return [Extend(self._path, news)]
        whole = Assign(self._at(slice(start, start + len(olds))), news, about=about)
        if not olds or (self._field and not _differ_only_in_id(olds, news)):
            return [whole]
        return cheaper(list(self._edit_in_pairs(gap)), whole)

    def _edit_in_pairs(self, gap: Gap) -> Iterator[Change]:
        """Items are added or dropped at the gap's end, or at its start if that fits better."""
        paired = min(len(gap.old), len(gap.new))
        first, last = (likeness(self._old[gap.old[n]], self._new[gap.new[n]]) for n in (0, -1))
        if last > first and len(gap.old) != len(gap.new):
            yield from self._close(Gap(gap.old[:-paired], gap.new[:-paired]))
            gap = Gap(gap.old[-paired:], gap.new[-paired:])
        for i, j in zip(gap.old, gap.new, strict=False):
            yield from self._edit(i, j)
        if len(gap.old) != len(gap.new):
            yield from self._close(Gap(gap.old[paired:], gap.new[paired:]))

    def _edit(self, i: int, j: int) -> list[Change]:
        changes = self._edit_value(self._old[i], self._new[j], self._at(j))
        if not changes or not (name := name_records(self._field, [self._old[i]])):
            return changes
        return [evolve(c, about=f"{name}, {c.about}" if c.about else name) for c in changes]

    def _at(self, place: int | slice) -> KeyPath:
        """The path of a place in the part that differs."""
        if isinstance(place, slice):
            return (*self._path, slice(place.start + self._offset, place.stop + self._offset))
        return (*self._path, place + self._offset)


def _differ_only_in_id(olds: list[Any], news: list[Any]) -> bool:
    """Else they are other records, and to edit one into another would mislead."""
    pairs = zip(olds, news, strict=False)
    return len(olds) == len(news) and all(likeness(old, new) >= len(new) - 1 for old, new in pairs)
