"""Changes to files as people read them: one line for a turn, or a unified diff."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping

from addenda._util.text import decode_text, is_binary
from addenda.context._api import FileChange, FileState, worth_showing

ContentsOf = Callable[[FileState | None], bytes | None]

_MOST_NAMED = 8
_MOST_LINES = 20_000  # of one file, since comparing may take the square of them


def render_changed_files(kinds: Mapping[str, str], more: int = 0) -> str:
    """Such as "changed a.py; added b.py, c.py"."""
    named: dict[str, list[str]] = {}
    changed_first = sorted(kinds.items(), key=lambda pair: pair[1] != "changed")
    for path, kind in changed_first[:_MOST_NAMED]:
        named.setdefault(kind, []).append(path)
    parts = [f"{kind} {', '.join(paths)}" for kind, paths in named.items()]
    more += max(len(kinds) - _MOST_NAMED, 0)
    return "; ".join([*parts, f"and {more:,} more"] if more else parts)


def render_file_diffs(changes: Iterable[FileChange], contents_of: ContentsOf) -> Iterator[str]:
    """One text for each file."""
    for change in worth_showing(changes):
        heading = f"{change.kind} {change.path}"
        sides = [text_of(state, contents_of) for state in (change.before, change.after)]
        if notes := _notes(change, sides):
            heading += f" ({'; '.join(notes)})"
        lines: Iterable[str] = ()
        if sides[0] is not None and sides[1] is not None:
            old, new = (text.splitlines(keepends=True) for text in (sides[0], sides[1]))
            lines = difflib.unified_diff(old, new, f"a/{change.path}", f"b/{change.path}")
        yield "\n".join([heading, *(line.rstrip("\r\n") for line in lines)])


def text_of(state: FileState | None, contents_of: ContentsOf) -> str | None:
    """Empty if nothing is there. None if it cannot be shown as text."""
    if state is None:
        return ""
    data = contents_of(state)
    is_text = data is not None and not is_binary(data) and data.count(b"\n") <= _MOST_LINES
    return decode_text(data or b"") if is_text else None


def _notes(change: FileChange, sides: list[str | None]) -> list[str]:
    before, after = change.before, change.after
    newest = after or before
    assert newest
    notes = []
    if before and after and before.kind == after.kind and before.mode != after.mode:
        notes.append(f"mode {before.mode:o} -> {after.mode:o}")
    if newest.left_out:
        notes.append(f"not kept: {newest.left_out}")
    elif newest.kind != "file":
        notes.append(f"a link to {newest.content}" if newest.kind == "link" else "a folder")
    elif None in sides:
        notes.append(f"{newest.size:,} bytes, not shown")
    elif before and after and before.content != after.content and sides[0] == sides[1]:
        notes.append("only its line ends or its encoding")
    return notes
