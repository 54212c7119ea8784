"""Changes as lines of Python. `_reading` is the inverse."""

import itertools
from collections.abc import Iterable, Iterator

from addenda.context._api import Assign, Change, Delete, Extend, Key, KeyPath, Move, Replace
from addenda.renderers._literals import literal, text_literal

_MOST_CHAINED = 20  # calls of `replace` in one statement, which Python parses by recursion


def render_changes(changes: Iterable[Change]) -> str:
    """One statement for each change."""
    return "\n".join(map(render_change, changes))


def render_joined(changes: Iterable[Change]) -> str:
    """With one statement for neighbours that edit one string, or that set keys of one dict."""
    groups = itertools.groupby(changes, _shared_by_group)
    return "\n".join(line for shared, group in groups for line in _lines(shared, list(group)))


def render_change(change: Change) -> str:
    return _commented(_statement(change), change.about)


def render_path(path: KeyPath) -> str:
    return "session" + "".join(f"[{_render_key(key)}]" for key in path)


def _render_key(key: Key) -> str:
    return f"{key.start or ''}:{key.stop}" if isinstance(key, slice) else literal(key)


def _statement(change: Change) -> str:
    target = render_path(change.path)
    match change:
        case Assign(value=value):
            return f"{target} = {literal(value)}"
        case Delete():
            return f"del {target}"
        case Extend(value=str(text)):
            return f"{target} += {text_literal(text)}"
        case Extend(value=items):
            return f"{target} += {literal(items)}"
        case Replace():
            return _replacements(change.path, [change])
        case Move(path, source, appends):
            item = f"{render_path(source[:-1])}.pop({_render_key(source[-1])})"
            if appends:
                return f"{target} += [{item}]"
            if isinstance(place := path[-1], slice):
                return f"{render_path(path[:-1])}[{place.start}:{place.stop}] = [{item}]"
            return f"{target} = {item}"


def _shared_by_group(change: Change) -> tuple[type, KeyPath, str] | None:
    """What changes must have in common to be joined. None for one that stands alone."""
    match change:
        case Replace(path):
            return Replace, path, change.about
        case Assign([_, *_, str()] as path):  # `session` itself is never the target
            return Assign, path[:-1], change.about
    return None


def _lines(shared: tuple[type, KeyPath, str] | None, group: list[Change]) -> Iterator[str]:
    if not shared or len(group) == 1:
        yield from map(render_change, group)
        return
    _, path, about = shared
    if fields := {c.path[-1]: c.value for c in group if isinstance(c, Assign)}:
        yield _commented(f"{render_path(path)} |= {literal(fields)}", about)
    edits = [change for change in group if isinstance(change, Replace)]
    for start in range(0, len(edits), _MOST_CHAINED):
        yield _commented(_replacements(path, edits[start : start + _MOST_CHAINED]), about)


def _replacements(path: KeyPath, edits: list[Replace]) -> str:
    calls = (f".replace({text_literal(edit.old)}, {text_literal(edit.new)})" for edit in edits)
    return f"{render_path(path)} = {render_path(path)}{''.join(calls)}"


def _commented(statement: str, about: str) -> str:
    return f"{statement}  # {about}" if about else statement
