"""Deltas: the statements that turn one dict into another, for exactly the keys that moved."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from addenda.context._api import Assign, Change, Data, Delete, Key, KeyPath, to_plain_dict
from addenda.renderers._align import Gap, gaps
from addenda.renderers._literals import literal, shorter_than


def render_delta(before: Mapping[str, object], after: Mapping[str, object]) -> str | None:
    """The statements that turn `before` into `after`, one a line, or None if nothing moved."""
    return render_changes(diff(to_plain_dict(before), to_plain_dict(after))) or None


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


def render_changes(changes: Iterable[Change]) -> str:
    return "\n".join(map(render_change, changes))


def render_change(change: Change) -> str:
    if isinstance(change, Delete):
        return f"del {render_path(change.path)}"
    return f"{render_path(change.path)} = {literal(change.value)}"


def render_path(path: KeyPath) -> str:
    return "session" + "".join(f"[{_render_key(key)}]" for key in path)


def _render_key(key: Key) -> str:
    return f"{key.start or ''}:{key.stop}" if isinstance(key, slice) else literal(key)


def _diff_value(old: Any, new: Any, path: KeyPath) -> list[Change]:
    if type(old) is dict and type(new) is dict:
        changes = diff(old, new, path)
        # Assigning it whole must restate no key that stayed, at any depth.
        replaced = sum(isinstance(c, Assign) and len(c.path) == len(path) + 1 for c in changes)
        return _shorter(changes, Assign(path, new)) if replaced == len(new) else changes
    if type(old) is list and type(new) is list:
        return _shorter(_diff_list(old, new, path), Assign(path, new))
    return [] if _same(old, new) else [Assign(path, new)]


def _diff_list(old: list[Any], new: list[Any], path: KeyPath) -> list[Change]:
    start, old_end, new_end = 0, len(old), len(new)
    while start < old_end and start < new_end and _same(old[start], new[start]):
        start += 1
    while start < old_end and start < new_end and _same(old[old_end - 1], new[new_end - 1]):
        old_end, new_end = old_end - 1, new_end - 1
    middles = (list(map(_identity, items)) for items in (old[start:old_end], new[start:new_end]))
    found = gaps(*middles, offset=start)
    return [change for gap in found for change in _close(gap, old, new, path)]


def _close(gap: Gap, old: list[Any], new: list[Any], path: KeyPath) -> list[Change]:
    """Gaps close from left to right, so all that precedes this one is at its new index."""
    paired = min(len(gap.old), len(gap.new))
    if 0 < paired < max(len(gap.old), len(gap.new)):
        first, last = (_likeness(old[gap.old[end]], new[gap.new[end]]) for end in (0, -1))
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


def _likeness(old: Any, new: Any) -> int:
    if type(old) is not dict or type(new) is not dict:
        return 0
    return sum(key in old and old[key] == item for key, item in new.items())


def _shorter(changes: list[Change], whole: Assign) -> list[Change]:
    if not changes:
        return changes
    room = len(render_changes(changes)) - len(f"{render_path(whole.path)} = ")
    return [whole] if shorter_than(whole.value, room) else changes


def _same(old: Any, new: Any) -> bool:
    """As `_identity` has it, but building nothing: most of a large value has not moved."""
    if old is new:
        return True
    if (kind := type(old)) is not type(new):
        return False
    if kind is dict:
        return old.keys() == new.keys() and all(map(_same, old.values(), map(new.get, old)))
    if kind is list:
        return len(old) == len(new) and all(map(_same, old, new))
    return bool(repr(old) == repr(new) if kind is float else old == new)


def _identity(value: Any) -> Hashable:
    """Equal where no delta is due: 1, 1.0 and True differ, NaN is NaN, key order is ignored."""
    kind = type(value)
    if kind is dict:
        return frozenset([(key, _identity(item)) for key, item in value.items()])
    if kind is list:
        return tuple([_identity(item) for item in value])
    if kind is float or kind is bool:
        return repr(value).encode()
    scalar: Hashable = value
    return scalar
