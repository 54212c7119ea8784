"""Things that left one place and came to another: a renamed key, or a ticket in another queue.

Only dicts and lists that are reached through keys alone are looked at, since no move shifts those.
A move within one list is that list's own business.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from attrs import frozen

from addenda.context._api import Data, KeyPath, Move, apply, copy_plain, lookup
from addenda.renderers._edits._cost import is_worth_moving
from addenda.renderers._edits._records import id_field, name_key, name_records
from addenda.renderers._sameness import identity, likeness, middles

_MOST_MOVES = 200  # since each reads two lists


@frozen
class _Item:
    """A value that a container has either before or after, but not both."""

    container: KeyPath
    key: str | int
    value: Any
    field: str | None = None  # that identifies the records of its list


def find_moves(old: Data, new: Data) -> tuple[list[Move], Data]:
    """The moves that bring `old` nearer to `new`, and `old` as they leave it."""
    gone: list[_Item] = []
    come: list[_Item] = []
    _compare(old, new, (), gone, come)
    if not gone or not come or not (pairs := list(_paired(gone, come))[:_MOST_MOVES]):
        return [], old
    moved, moves, places = copy_plain(old), [], _Places(old, new)
    for source, target in pairs:
        moves.append(places.move(source, target))
        apply(moved, moves[-1:])
    return moves, moved


def _compare(old: Any, new: Any, path: KeyPath, gone: list[_Item], come: list[_Item]) -> None:
    if type(old) is dict and type(new) is dict:
        if old.keys() != new.keys():
            gone += [_Item(path, key, value) for key, value in old.items() if key not in new]
            come += [_Item(path, key, value) for key, value in new.items() if key not in old]
        for key, value in new.items():
            if type(value) in (dict, list) and key in old and old[key] != value:
                _compare(old[key], value, (*path, key), gone, come)
    elif type(old) is list and type(new) is list:
        olds, news = middles(old, new)
        field = id_field(old, new, new[news.start : news.stop])
        old_keys = {_key_of(old[i], field): i for i in olds}
        new_keys = {_key_of(new[j], field): j for j in news}
        gone += [_Item(path, i, old[i], field) for k, i in old_keys.items() if k not in new_keys]
        come += [_Item(path, j, new[j], field) for k, j in new_keys.items() if k not in old_keys]


def _paired(gone: list[_Item], come: list[_Item]) -> Iterator[tuple[_Item, _Item]]:
    """A thing is known again by its value, or if it is much the same, by its id or its key."""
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
        """It goes behind the nearest item that will come before it, and is there already."""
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
