"""Dialect 2's deltas: assignments, appends, moves and edits, each chosen where it is shortest.

`find_edits` goes down into what differs between two dicts, and compares ways of saying it by their
cost in tokens. That count is an estimate that needs no vocabulary, so that a delta is the same on
every machine.

A list's changes are the moves that put the kept items in order, then all else, left to right.
Records are matched by the field that identifies them, so one that is edited and moved is still the
same record. Other items are matched by their whole value.

A value may also leave one container and come to another, as a renamed key does, or a ticket that
changes queues. Such moves are sought only among the dicts and lists that are reached through keys
alone, since no move shifts those. A move within one list is left to `ListEditor`.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from attrs import evolve, frozen

from addenda.context._data._plain import Data, copy_plain
from addenda.context._state import Assign, Change, Delete, Extend, KeyPath, Move, apply, lookup
from addenda.renderers._dialects._align import Gap, anchored_gaps, gaps_between, in_order
from addenda.renderers._dialects._patches import Patches
from addenda.renderers._dialects._statements import render_joined
from addenda.renderers._dialects._text_edits import edit_text
from addenda.renderers._literals import identity, likeness, literal, middles, same, shorter_than

Pairs = list[tuple[int, int]]  # of an item's index in the old list and in the new one
EditValue = Callable[[Any, Any, KeyPath], list[Change]]

_LEAST_EDITED = 40  # characters; a shorter string is easier to read whole
# The host's descriptions. A model reads these and never runs them, so none is edited in place.
_DESCRIPTIONS = ("symbols", "env", "access", "tools", "warnings")

_MANY_KEYS = 256  # from which it pays to compare a dict's values as a list

_LONGEST_TOKEN = 16  # characters
# Cuts text about where models' tokenizers do.
_TOKEN = re.compile(
    r"""
    [ _.\\/<-]?[A-Z]?[a-z]{1,10}    # a word, with the space or the sign before it
    | [ _]?[A-Z]{1,3}
    | [0-9]{1,3}
    | [ ]?[!-/:-@\[-`{-~]{1,4}\n?   # signs
    | [ ]?[\u00c0-\u1fff]{1,3}      # letters of other alphabets
    | \s{1,16}
    | .
    """,
    re.VERBOSE,
)
_LEAST_MOVED = 6  # tokens; a smaller value that seems to have moved is mere coincidence

_MOST_FIELDS = 30  # of a record, that are considered
_SAMPLE = 50  # records, on which the fields are compared
_MOST_CHARS = 60  # of a name in a comment
_MOST_NAMED = 10
_LONG_HEX = re.compile(r"[0-9a-fA-F-]{24,}")  # a UUID or a hash, which costs a token a digit or two
# Where the data cannot tell two fields apart, their names do. The best comes first.
_LIKELY_NAMES = (r"(?i)_?(id|key|uu?id|pk)", r"(?i)sku|number|code|slug|name|path", r".*(_id|Id)")

# Each move reads the whole list. A list is allowed this many moves, or as many as read this many
# items in all, whichever is more.
_LEAST_MOVES, _LEAST_READ = 100, 5_000_000
_MOST_MOVES = 200  # between containers, since each reads two lists


def find_edits(before: Data, after: Data, patches: Patches | None = None) -> list[Change]:
    """The changes between two plain dicts, in the order in which they must be applied.

    `patches` are those that the reader has had. A value with too many is assigned whole.
    """
    return _Editor(_Outlines(), patches or Patches()).edit_tree(before, after, ())


def text_edits(old: object, new: object, path: KeyPath = ("",)) -> list[Change]:
    """A long string's edits, for a view to show. There are none if it is better shown whole."""
    if not isinstance(old, str) or not isinstance(new, str):
        return []
    changes = _Editor(_Outlines(), Patches()).edit_value(old, new, path)
    return [change for change in changes if not isinstance(change, Assign)]


@frozen
class _Outline:
    """Two lists, the indexes between which they differ, and the field that identifies a record."""

    old: list[Any]
    new: list[Any]
    olds: range
    news: range
    field: str | None


# Gives the outline of two lists at a path, or None if nothing may be moved into or out of them.
_OutlineAt = Callable[[list[Any], list[Any], KeyPath], _Outline | None]


class _Outlines:
    """Outlines each pair of lists once, since that reads both whole."""

    def __init__(self) -> None:
        # Each holds its lists, so their ids stay unique.
        self._known: dict[tuple[int, int], _Outline] = {}

    def of(self, old: list[Any], new: list[Any]) -> _Outline:
        if (pair := (id(old), id(new))) not in self._known:
            olds, news = middles(old, new)
            field = id_field(old, new, new[news.start : news.stop]) if olds or news else None
            self._known[pair] = _Outline(old, new, olds, news, field)
        return self._known[pair]


@frozen
class _Editor:
    _outlines: _Outlines
    _patches: Patches
    _looks_for_moves: bool = True

    def edit_tree(self, old: Data, new: Data, path: KeyPath) -> list[Change]:
        """Find the changes to the whole dict or to a list's record, with any moves within it."""

        def outline(olds: list[Any], news: list[Any], at: KeyPath) -> _Outline | None:
            is_restated = self._patches.are_too_many((*path, *at), news)
            return None if is_restated else self._outlines.of(olds, news)

        moves, moved = find_moves(old, new, outline) if self._looks_for_moves else ([], old)
        changes = self._edit_keys(moved, new, path)
        if not moves:
            return changes
        placed = [evolve(m, path=(*path, *m.path), source=(*path, *m.source)) for m in moves]
        without = evolve(self, looks_for_moves=False).edit_tree(old, new, path)
        return min([*placed, *changes], without, key=cost)

    def _edit_keys(self, old: Data, new: Data, path: KeyPath) -> list[Change]:
        changes: list[Change] = []
        keys = list(new)
        if len(keys) >= _MANY_KEYS and keys == list(old):
            _, news = middles(list(old.values()), list(new.values()))
            keys = keys[news.start : news.stop]
        elif old.keys() != new.keys():
            changes += [Delete((*path, key)) for key in old if key not in new]
        for key in keys:
            value = new[key]
            if key not in old:
                changes.append(Assign((*path, key), value))
            elif old[key] is not value:
                changes += self.edit_value(old[key], value, (*path, key))
        return changes

    def edit_value(self, old: Any, new: Any, path: KeyPath) -> list[Change]:
        whole, kind = Assign(path, new), type(new)
        changes: list[Change] | None = None
        if type(old) is not kind:
            return [whole]
        if kind is dict:
            is_record = isinstance(path[-1], int)
            changes = (self.edit_tree if is_record else self._edit_keys)(old, new, path)
        elif self._patches.are_too_many(path, new) or (
            path[0] in _DESCRIPTIONS and not (kind is list and same(old, new[: len(old)]))
        ):
            return [] if same(old, new) else [whole]
        elif kind is list:
            changes = ListEditor(self._outlines.of(old, new), path, self.edit_value).changes()
        elif same(old, new):
            return []
        elif kind is str and min(len(old), len(new)) >= _LEAST_EDITED:
            changes = edit_text(old, new, path)
        return [whole] if changes is None else cheaper(changes, whole)


# The cost of changes, in tokens


def count_tokens(text: str) -> int:
    return _TOKEN.subn("", text)[1]


def cost(changes: Sequence[Change]) -> int:
    return count_tokens(render_joined(changes))


def cheaper(changes: list[Change], whole: Assign) -> list[Change]:
    """`changes`, or the one assignment that does the same. The time is bounded by `changes`."""
    if not changes or changes == [whole]:
        return changes
    tokens = cost(changes)
    is_near = shorter_than(whole.value, tokens * _LONGEST_TOKEN)
    return [whole] if is_near and cost([whole]) < tokens else changes


def is_worth_moving(value: Any) -> bool:
    is_long = not shorter_than(value, _LEAST_MOVED * _LONGEST_TOKEN)
    return is_long or count_tokens(literal(value)) >= _LEAST_MOVED


# Identifying and naming records


def id_field(old: Sequence[Any], new: Sequence[Any], changed: Sequence[Any]) -> str | None:
    """The field by which a record of `old` is known again in `new`, if there is one.

    It is text or a whole number, and no two records of one list share it. A rank or a price may be
    so too, so the best field is the one that leads from the `changed` records of `new` to those of
    `old` that are most like them.
    """
    if not old or {*map(type, old), *map(type, new)} != {dict}:
        return None
    first = itertools.islice(old[0].items(), _MOST_FIELDS)
    fields = [name for name, value in first if type(value) in (str, int)]

    def unique(names: list[str]) -> list[str]:
        return [name for name in names if _is_unique(name, old) and _is_unique(name, new)]

    def merit(name: str) -> tuple[bool | int, ...]:
        known = {record[name]: record for record in old}
        pairs = [(known[r[name]], r) for r in changed[:_SAMPLE] if r[name] in known]
        agreeing = sum(likeness(before, after) for before, after in pairs)
        is_short = len(literal(old[0][name])) <= _MOST_CHARS
        is_rank = type(old[0][name]) is int and old[0][name] in (0, 1)
        return (
            agreeing,
            *(bool(re.fullmatch(p, name)) for p in _LIKELY_NAMES),
            is_short,
            not is_rank,
        )

    # A field that is plainly named as the identifier is believed, at every step alike.
    plain = [name for name in fields if re.fullmatch(_LIKELY_NAMES[0], name)]
    found = unique(plain) or unique(fields)
    return found[0] if len(found) == 1 else max(found, key=merit, default=None)


def name_records(field: str | None, records: Sequence[Any]) -> str:
    """Name records for a comment, as in `id 1017`: one short line, whatever they hold."""
    if field is None:
        return ""
    label = name_key(field)
    if len(records) > _MOST_NAMED:
        return f"{label} {_short(records[0][field])} to {_short(records[-1][field])}"
    return f"{label} {', '.join(_short(record[field]) for record in records)}"


def name_key(key: object) -> str:
    """A dict's key, for a comment. It is quoted unless it is one plain word."""
    return str(key) if re.fullmatch(r"\w{1,30}", str(key), re.ASCII) else _short(str(key))


def _is_unique(name: str, records: Sequence[dict[str, Any]]) -> bool:
    values = [record.get(name) for record in records]
    return set(map(type, values)) <= {str, int} and len(set(values)) == len(values)


def _short(value: str | int) -> str:
    if isinstance(value, str) and _LONG_HEX.fullmatch(value):
        return literal(f"{value[:4]}...{value[-4:]}")
    if isinstance(value, str):
        return literal(value if len(value) <= _MOST_CHARS else value[:_MOST_CHARS] + "...")
    return literal(value)[:_MOST_CHARS]


# Changes within a list


class ListEditor:
    """Finds the changes from one list to another. `edit_value` finds those inside an item."""

    def __init__(self, outline: _Outline, path: KeyPath, edit_value: EditValue):
        old, new, olds, news = outline.old, outline.new, outline.olds, outline.news
        self._offset, self._is_at_end = olds.start, news.stop == len(new)
        # Only the part that differs. `_old` is kept as the changes found so far leave it.
        self._old, self._new = old[olds.start : olds.stop], new[news.start : news.stop]
        self._field = outline.field
        self._path, self._edit_value = path, edit_value

    def changes(self) -> list[Change]:
        if not self._old and not self._new:
            return []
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
        """Put each moving item behind the kept one that it follows.

        Return the moves, and the pairs of all the kept items.
        """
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
                # A record that is also edited is named there.
                is_edited = not same(self._old[i], self._new[j])
                about = "" if is_edited else name_records(self._field, [self._old[i]])
                moves.append(Move(path, self._at(source), appends, about=about))
        self._old = [self._old[i] for i in order]
        now_at = {i: place for place, i in enumerate(order)}
        return moves, [(now_at[i], j) for i, j in kept]

    def _close(self, gap: Gap) -> list[Change]:
        """The changes that turn a gap's old items into its new ones.

        Gaps close from left to right, so all that precedes this one is at its new index.
        """
        olds = self._old[gap.old.start : gap.old.stop]
        news = self._new[gap.new.start : gap.new.stop]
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
        """Edit a gap's old items into its new ones, pair by pair.

        The surplus is added or dropped at the gap's end, or at its start if that fits better.
        """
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
        if same(self._old[i], self._new[j]):
            return []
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
    """Whether each new record differs from its old one in at most one field, the id.

    If not, they are different records, and to edit one into another would mislead.
    """
    pairs = zip(olds, news, strict=False)
    return len(olds) == len(news) and all(likeness(old, new) >= len(new) - 1 for old, new in pairs)


# Moves between containers


@frozen
class _Item:
    """A value that a container has either before or after, but not both."""

    container: KeyPath
    key: str | int
    value: Any
    field: str | None = None  # that identifies the records of its list


def find_moves(old: Data, new: Data, outlines: _OutlineAt) -> tuple[list[Move], Data]:
    """The moves that bring `old` nearer to `new`, and `old` as they leave it."""
    gone: list[_Item] = []
    come: list[_Item] = []
    _compare(old, new, (), gone, come, outlines)
    if not gone or not come or not (pairs := list(_paired(gone, come))[:_MOST_MOVES]):
        return [], old
    moved, moves, places = copy_plain(old), [], _Places(old, new)
    for source, target in pairs:
        moves.append(places.move(source, target))
        apply(moved, moves[-1:])
    return moves, moved


def _compare(
    old: Any, new: Any, path: KeyPath, gone: list[_Item], come: list[_Item], outlines: _OutlineAt
) -> None:
    if type(old) is dict and type(new) is dict:
        if old.keys() != new.keys():
            gone += [_Item(path, key, value) for key, value in old.items() if key not in new]
            come += [_Item(path, key, value) for key, value in new.items() if key not in old]
        for key, value in new.items():
            if type(value) in (dict, list) and key in old and old[key] != value:
                _compare(old[key], value, (*path, key), gone, come, outlines)
    elif type(old) is list and type(new) is list and (outline := outlines(old, new, path)):
        olds, news, field = outline.olds, outline.news, outline.field
        old_keys = {_key_of(old[i], field): i for i in olds}
        new_keys = {_key_of(new[j], field): j for j in news}
        gone += [_Item(path, i, old[i], field) for k, i in old_keys.items() if k not in new_keys]
        come += [_Item(path, j, new[j], field) for k, j in new_keys.items() if k not in old_keys]


def _paired(gone: list[_Item], come: list[_Item]) -> Iterator[tuple[_Item, _Item]]:
    """Pair each item that came with one that went.

    An item is recognised by its value or, if the value is much the same, by its id or its key.
    """
    fields = list(dict.fromkeys(item.field for item in gone if item.field))[:10]
    leavers: dict[Hashable, list[_Item]] = defaultdict(list)
    for item in reversed(gone):
        for sign in _signs(item, [item.field] if item.field else []):
            leavers[sign].append(item)
    taken: set[int] = set()
    for target in come:
        for sign in _signs(target, fields):
            source = leavers[sign].pop() if leavers[sign] else None
            if source and id(source) not in taken and _is_same_thing(source, target):
                taken.add(id(source))
                yield source, target
                break


def _signs(item: _Item, fields: list[str]) -> Iterator[Hashable]:
    if is_worth_moving(item.value):
        yield "value", identity(item.value)
        if isinstance(item.value, dict):
            yield from (("id", f, identity(item.value[f])) for f in fields if f in item.value)
            yield from [("key", item.key)] if isinstance(item.key, str) else []


def _is_same_thing(source: _Item, target: _Item) -> bool:
    if source.container == target.container and isinstance(source.key, int):
        return False
    is_record = isinstance(target.value, dict)
    return not is_record or likeness(source.value, target.value) * 2 >= len(target.value)


def _key_of(item: Any, field: str | None) -> Hashable:
    return identity(item[field] if field else item)


class _Places:
    """Turns pairs of items into moves, and keeps track of how those shift each list."""

    def __init__(self, old: Data, new: Data) -> None:
        self._old, self._new = old, new
        self._keys: dict[KeyPath, list[Hashable]] = {}  # of each list's items, as they stand now

    def move(self, source: _Item, target: _Item) -> Move:
        origin = (*source.container, self._take(source))
        about = name_records(source.field, [source.value])
        if isinstance(target.key, str):
            return Move((*target.container, target.key), origin, about=about)
        if about:  # a small model takes the list in the `pop` for the record's new place
            about += f" is now in {name_key(target.container[-1])}"
        if (index := self._insert(target, target.key)) == len(self._keys_now(target)) - 1:
            return Move(target.container, origin, appends=True, about=about)
        return Move((*target.container, slice(index, index)), origin, about=about)

    def _take(self, item: _Item) -> str | int:
        if isinstance(item.key, str):
            return item.key
        keys = self._keys_now(item)
        del keys[index := keys.index(_key_of(item.value, item.field))]
        return index

    def _insert(self, item: _Item, final_index: int) -> int:
        """Put `item` into its list's keys, and return the index at which it went.

        It goes behind the nearest item that will come before it, and is there already.
        """
        keys, items = self._keys_now(item), lookup(self._new, item.container)
        places = {key: index for index, key in enumerate(keys)}
        earlier = (_key_of(items[j], item.field) for j in reversed(range(final_index)))
        index = next((places[key] + 1 for key in earlier if key in places), 0)
        keys.insert(index, _key_of(item.value, item.field))
        return index

    def _keys_now(self, item: _Item) -> list[Hashable]:
        if item.container not in self._keys:
            items = lookup(self._old, item.container)
            self._keys[item.container] = [_key_of(each, item.field) for each in items]
        return self._keys[item.container]
