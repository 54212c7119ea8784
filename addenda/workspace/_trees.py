"""A workspace's recorded files: keeping their bytes, reading them back, and showing changes.

Small files are packed together in the blob store, since a blob for each of 50,000 is slow to write.
Where a pack ends depends on the paths in it, so another session on much the same files makes the
same packs.
"""

import difflib
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from attrs import evolve

from addenda import events as ev
from addenda._util.text import decode_text, is_binary
from addenda.context._events import Stored
from addenda.context._files import FileChange, FileState, Tree, change_tree, worth_showing
from addenda.errors import JournalError
from addenda.journal._lines import structured, unstructured
from addenda.journal._store import Store

Put = Callable[[bytes], str | None]

NO_ROOM = "the blob store had no room"
_LISTING_FORMAT = 1
_PACK_BYTES, _FILES_A_PACK = 4 << 20, 200
_MOST_LISTING_BYTES = 256 << 20

ContentsOf = Callable[[FileState | None], bytes | None]

_MOST_NAMED = 8
_MOST_LINES = 20_000  # of one file, since a diff may take quadratic time


# Keeping files in the blob store


def packed(
    files: Iterable[tuple[str, FileState, bytes]], put: Put
) -> Iterator[tuple[str, FileState]]:
    """Store each file's bytes, and yield its state with their hash and their place."""
    states: Tree = {}
    pack = bytearray()

    def stored() -> Iterator[tuple[str, FileState]]:
        blob = put(bytes(pack)) if pack else ""
        for path, state in states.items():
            yield path, evolve(state, blob=blob or "", left_out=NO_ROOM if blob is None else "")
        states.clear()
        pack.clear()

    for path, state, data in files:
        states[path] = evolve(state, content=_hash(data), size=len(data), offset=len(pack))
        pack.extend(data)
        if len(pack) >= _PACK_BYTES or zlib.crc32(ascii(path).encode()) % _FILES_A_PACK == 0:
            yield from stored()
    yield from stored()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class Contents:
    """Reads files' bytes back. Ask in the order of their blobs, since it remembers one pack."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pack: tuple[str, bytes | None] = "", b""

    def of(self, state: FileState | None) -> bytes | None:
        """A file's bytes, or None if it is no file, was left out, or is no longer in the store."""
        if not state or state.kind != "file" or state.left_out:
            return None
        if not state.size:
            return b""
        if self._pack[0] != state.blob:
            self._pack = state.blob, self._store.get(state.blob)
        return self._pack[1] and self._pack[1][state.offset : state.offset + state.size]


def listing_of(tree: Tree) -> bytes:
    files = {path: unstructured(state) for path, state in tree.items()}
    return zlib.compress(json.dumps({"format": _LISTING_FORMAT, "files": files}).encode(), 1)


def tree_of(events: Sequence[Stored], store: Store) -> Tree | None:
    """The workspace after these events. None if it was not recorded, or the record is gone."""
    recorded = since_found(events)
    match recorded:
        case [ev.FilesFound(blob=str(blob)), *_] if (listing := store.get(blob)) is not None:
            tree = _read_listing(listing)
            for event in recorded:
                change_tree(tree, event.changes if isinstance(event, ev.FilesChanged) else ())
            return tree
    return None


def since_found(events: Iterable[Stored]) -> list[ev.FilesFound | ev.FilesChanged]:
    """The newest record of the workspace: its start, and each change."""
    recorded: list[ev.FilesFound | ev.FilesChanged] = []
    for event in events:
        if isinstance(event, ev.FilesFound):
            recorded = [event]
        elif isinstance(event, ev.FilesChanged) and recorded:
            recorded.append(event)
    return recorded


def _read_listing(listing: bytes) -> Tree:
    try:
        files = json.loads(zlib.decompressobj().decompress(listing, _MOST_LISTING_BYTES))["files"]
        return {path: structured(state, FileState, path) for path, state in files.items()}
    except (zlib.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise JournalError("the list of the workspace's files is damaged") from None


# Showing changes to people


def render_changed_files(kinds: Mapping[str, str], more: int = 0) -> str:
    """Sum up changes in one line, such as "changed a.py; added b.py, c.py"."""
    named: dict[str, list[str]] = {}
    changed_first = sorted(kinds.items(), key=lambda pair: pair[1] != "changed")
    for path, kind in changed_first[:_MOST_NAMED]:
        named.setdefault(kind, []).append(path)
    parts = [f"{kind} {', '.join(paths)}" for kind, paths in named.items()]
    more += max(len(kinds) - _MOST_NAMED, 0)
    return "; ".join([*parts, f"and {more:,} more"] if more else parts)


def render_file_diffs(changes: Iterable[FileChange], contents_of: ContentsOf) -> Iterator[str]:
    """Yield a heading and a unified diff for each changed file."""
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
    """A file's text: empty if nothing is there, and None if it cannot be shown as text."""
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
