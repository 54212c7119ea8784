"""When two values are the same, so that no delta is due.

1, 1.0 and True differ, NaN is NaN, and the order of a dict's keys does not count.
"""

from collections.abc import Hashable
from typing import Any


def same(old: Any, new: Any) -> bool:
    """As `identity` has it, but building nothing: most of a large value has not moved."""
    if old is new:
        return True
    if (kind := type(old)) is not type(new):
        return False
    if kind is dict:
        return old.keys() == new.keys() and all(map(same, old.values(), map(new.get, old)))
    if kind is list:
        return len(old) == len(new) and all(map(same, old, new))
    return bool(repr(old) == repr(new) if kind is float else old == new)


def identity(value: Any) -> Hashable:
    """A key that is equal for values that are the same."""
    kind = type(value)
    if kind is dict:
        return frozenset([(key, identity(item)) for key, item in value.items()])
    if kind is list:
        return tuple([identity(item) for item in value])
    if kind is float or kind is bool:
        return repr(value).encode()
    scalar: Hashable = value
    return scalar


def likeness(old: Any, new: Any) -> int:
    """How many fields two records have in common."""
    if type(old) is not dict or type(new) is not dict:
        return 0
    return sum(key in old and old[key] == item for key, item in new.items())


def middles(old: list[Any], new: list[Any]) -> tuple[range, range]:
    """What is left of each list without the start and the end that the two share."""
    start, old_end, new_end = 0, len(old), len(new)
    while start < old_end and start < new_end and same(old[start], new[start]):
        start += 1
    while start < old_end and start < new_end and same(old[old_end - 1], new[new_end - 1]):
        old_end, new_end = old_end - 1, new_end - 1
    return range(start, old_end), range(start, new_end)
