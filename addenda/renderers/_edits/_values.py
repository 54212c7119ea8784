"""The shortest changes from one dict to another, found by going down into what differs."""

from typing import Any

from attrs import evolve

from addenda.context._api import Assign, Change, Data, Delete, KeyPath
from addenda.renderers._edits._cost import cheaper, cost
from addenda.renderers._edits._lists import ListEditor
from addenda.renderers._edits._moves import find_moves
from addenda.renderers._edits._text import edit_text
from addenda.renderers._sameness import same

_LEAST_EDITED = 40  # characters; a shorter string is easier to read whole
# The host's descriptions. A model reads these and never runs them, so none is edited in place.
_DESCRIPTIONS = ("symbols", "env", "access", "tools", "warnings")


def find_edits(before: Data, after: Data) -> list[Change]:
    """The changes between two plain dicts, in the order in which they must be applied."""
    return _Editor(looks_for_moves=True).edit_tree(before, after, ())


def text_edits(old: object, new: object, path: KeyPath = ("",)) -> list[Change]:
    """For a view: a long string's edits. There are none if it is better shown whole."""
    if not isinstance(old, str) or not isinstance(new, str):
        return []
    changes = _Editor(looks_for_moves=False).edit_value(old, new, path)
    return [change for change in changes if not isinstance(change, Assign)]


class _Editor:
    def __init__(self, *, looks_for_moves: bool) -> None:
        self._looks_for_moves = looks_for_moves

    def edit_tree(self, old: Data, new: Data, path: KeyPath) -> list[Change]:
        """For the whole dict or a record of a list, within which things may have moved."""
        moves, moved = find_moves(old, new) if self._looks_for_moves else ([], old)
        changes = self._edit_keys(moved, new, path)
        if not moves:
            return changes
        placed = [evolve(m, path=(*path, *m.path), source=(*path, *m.source)) for m in moves]
        without = _Editor(looks_for_moves=False).edit_tree(old, new, path)
        return min([*placed, *changes], without, key=cost)

    def _edit_keys(self, old: Data, new: Data, path: KeyPath) -> list[Change]:
        changes: list[Change] = []
        if old.keys() != new.keys():
            changes += [Delete((*path, key)) for key in old if key not in new]
        for key, value in new.items():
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
        elif path[0] in _DESCRIPTIONS and not (kind is list and same(old, new[: len(old)])):
            return [] if same(old, new) else [whole]
        elif kind is list:
            changes = ListEditor(old, new, path, self.edit_value).changes()
        elif same(old, new):
            return []
        elif kind is str and min(len(old), len(new)) >= _LEAST_EDITED:
            changes = edit_text(old, new, path)
        return [whole] if changes is None else cheaper(changes, whole)
