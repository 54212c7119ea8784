"""Dialect 1's deltas: assignments and `del`, for exactly the keys that moved.

Its choices are part of stored prompts, so they never change. The lab also uses it to say where two
dicts differ, since each of its changes stands by itself.
"""

from typing import Any

from addenda.context._data._plain import Data
from addenda.context._state import Assign, Change, Delete, KeyPath
from addenda.renderers._dialects._align import Gap, gaps
from addenda.renderers._dialects._statements import render_changes, render_path
from addenda.renderers._literals import identity, likeness, middles, same, shorter_than


def diff(before: Data, after: Data, path: KeyPath = ()) -> list[Change]:
    """The changes between two plain dicts, in the order in which they must be applied."""
    if list(before) == list(after):  # as it mostly is; then no key need be looked up
        triples = zip(after, before.values(), after.values(), strict=True)
        moved = ((key, old, new) for key, old, new in triples if old is not new)
        return [c for key, old, new in moved for c in _diff_value(old, new, (*path, key))]
    changes: list[Change] = [Delete((*path, key)) for key in before if key not in after]
    for key, value in after.items():
        if key not in before:
            changes.append(Assign((*path, key), value))
        elif before[key] is not value:
            changes += _diff_value(before[key], value, (*path, key))
    return changes


def _diff_value(old: Any, new: Any, path: KeyPath) -> list[Change]:
    if type(old) is dict and type(new) is dict:
        changes = diff(old, new, path)
        # Assigning it whole must restate no key that stayed, at any depth.
        replaced = sum(isinstance(c, Assign) and len(c.path) == len(path) + 1 for c in changes)
        return _shorter(changes, Assign(path, new)) if replaced == len(new) else changes
    if type(old) is list and type(new) is list:
        return _shorter(_diff_list(old, new, path), Assign(path, new))
    return [] if same(old, new) else [Assign(path, new)]


def _diff_list(old: list[Any], new: list[Any], path: KeyPath) -> list[Change]:
    olds, news = middles(old, new)
    keys = [identity(old[i]) for i in olds], [identity(new[j]) for j in news]
    found = gaps(*keys, offset=olds.start)
    return [change for gap in found for change in _close(gap, old, new, path)]


def _close(gap: Gap, old: list[Any], new: list[Any], path: KeyPath) -> list[Change]:
    """The changes that turn a gap's old items into its new ones.

    Gaps close from left to right, so all that precedes this one is at its new index.
    """
    paired = min(len(gap.old), len(gap.new))
    if 0 < paired < max(len(gap.old), len(gap.new)):
        first, last = (likeness(old[gap.old[end]], new[gap.new[end]]) for end in (0, -1))
        if last > first:  # what was added or dropped is at the start, and the rest was edited
            front = Gap(gap.old[:-paired], gap.new[:-paired])
            rest = Gap(gap.old[-paired:], gap.new[-paired:])
            return _close(front, old, new, path) + _close(rest, old, new, path)
    pairs = list(zip(gap.old, gap.new, strict=False))
    changes = [change for i, j in pairs for change in _diff_value(old[i], new[j], (*path, j))]
    start, surplus = gap.new.start + len(pairs), len(gap.old) - len(pairs)
    if surplus:
        changes.append(Delete((*path, start if surplus == 1 else slice(start, start + surplus))))
    elif start < gap.new.stop:
        changes.append(Assign((*path, slice(start, start)), new[start : gap.new.stop]))
    if not pairs:
        return changes
    run = slice(gap.new.start, gap.new.start + len(gap.old))
    return _shorter(changes, Assign((*path, run), new[gap.new.start : gap.new.stop]))


def _shorter(changes: list[Change], whole: Assign) -> list[Change]:
    if not changes:
        return changes
    room = len(render_changes(changes)) - len(f"{render_path(whole.path)} = ")
    return [whole] if shorter_than(whole.value, room) else changes
