"""Counting the patches to each text and list, so that one with too many is stated whole again.

The last assignment to a key gives its value, however many came before. But a replacement in a text,
or a change at a list's index, makes sense only to a reader who has followed all the earlier ones.
Those are the patches. An append is none, since it leaves the rest where it was.
"""

from collections.abc import Iterable, Iterator

from attrs import Factory, define

from addenda.context._state import Assign, Change, Delete, Key, KeyPath, Replace, paths_of
from addenda.renderers._literals import shorter_than

# A value is restated once it has had a patch for every so many of its characters. The probe chose
# this. A patch is about as long, so restating can about double what a value's changes cost.
CHARACTERS_A_PATCH = 100


@define
class Patches:
    """How often a value, and each one within it, has been patched since it was last stated."""

    count: int = 0
    within: dict[Key, "Patches"] = Factory(dict)

    def note(self, changes: Iterable[Change]) -> None:
        """Count changes that the reader has been told."""
        for change in changes:
            for path in set(_patched_by(change)):
                found = self
                for key in path:
                    found = found.within.setdefault(key, Patches())
                found.count += 1
            key = change.path[-1]
            if isinstance(change, Assign | Delete) and not isinstance(key, slice):
                self._at(change.path[:-1]).within.pop(key, None)

    def are_too_many(self, path: KeyPath, value: object) -> bool:
        """Whether a reader could not follow one more patch to the value at `path`."""
        count = self._at(path).count
        return count > 0 and shorter_than(value, (count + 1) * CHARACTERS_A_PATCH)

    def _at(self, path: KeyPath) -> "Patches":
        found = self
        for key in path:
            found = found.within.get(key) or Patches()
        return found


def _patched_by(change: Change) -> Iterator[KeyPath]:
    """The paths of the text that a change edits, and of each list that it reaches by an index."""
    if isinstance(change, Replace):
        yield change.path
    for path in paths_of(change):
        yield from (path[:depth] for depth, key in enumerate(path) if not isinstance(key, str))
