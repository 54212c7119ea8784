"""A workspace's recorded files: keeping their bytes, reading them back, and showing changes.

Small files are packed together in the blob store, since a blob for each of 50,000 is slow to write.
Where a pack ends depends on the paths in it, so another session on much the same files makes the
same packs.
"""

import difflib
import hashlib
import json
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

from attrs import evolve, frozen

from addenda import events as ev
from addenda._util.files import opened_folder
from addenda._util.git import OUTER, located
from addenda._util.log import ignoring
from addenda._util.text import decode_text, is_binary
from addenda.context._events import Stored
from addenda.context._files import (
    NOT_READ,
    SAME_BYTES,
    SECRET,
    FileChange,
    FileState,
    Tree,
    change_tree,
    is_same,
    without_metadata,
    worth_showing,
)
from addenda.errors import JournalError
from addenda.journal._lines import structured, unstructured
from addenda.journal._store import Store

Key = TypeVar("Key")
Source = Callable[[], Iterator[bytes]]  # reads a file's bytes in pieces, as often as it is called
ContentsOf = Callable[[FileState | None], bytes | None]

NO_ROOM = "the blob store had no room"
SPECIAL = "not a regular file"
MOST_SHOWN_BYTES = 32 << 20
_LISTING_FORMAT = 1
_PACK_BYTES, _FILES_A_PACK = 4 << 20, 200
_PRIVATE_MARK = b"\0"  # starts each private blob, so that none is also somebody's public one
_MOST_LISTING_BYTES = 256 << 20

_MOST_NAMED = 8
_MOST_LINES = 20_000  # of one file, since a diff may take quadratic time


# Files as they are now. The host is not confined, so it follows no link in the workspace.


def state_of(mode: int, size: int, modified: int, target: str, why: str) -> FileState:
    """The state of what `lstat` has shown. `why` is the reason that a file's bytes are missing."""
    if stat.S_ISDIR(mode):
        return FileState("folder", mode & 0o777)
    if stat.S_ISLNK(mode):
        return FileState("link", content=target)
    if not stat.S_ISREG(mode):
        return FileState("file", mode & 0o777, left_out=SPECIAL)
    return FileState("file", mode & 0o777, size=size, modified=modified).without_bytes(why)


def state_now(root: str, path: str, why: str) -> FileState | None:
    root, path = located(root, path)
    folder, name = os.path.split(path)
    with ignoring(OSError, ValueError), opened_folder(root, folder) as fd:
        status = os.lstat(name, dir_fd=fd)
        target = os.readlink(name, dir_fd=fd) if stat.S_ISLNK(status.st_mode) else ""
        return state_of(status.st_mode, status.st_size, status.st_mtime_ns, target, why)
    return None


def opened_file(root: str, path: str) -> IO[bytes]:
    root, path = located(root, path)
    folder, name = os.path.split(path)
    with opened_folder(root, folder) as fd:
        if not stat.S_ISREG(os.lstat(name, dir_fd=fd).st_mode):
            raise OSError(f"{path} is {SPECIAL}")
        return open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd), "rb", 0)


def live_source(root: str, path: str, state: FileState) -> Source:
    """The bytes of a workspace's file. Reading raises `OSError` unless it is still in `state`."""

    def read() -> Iterator[bytes]:
        with opened_file(root, path) as file:
            yield from pieces_of(file, state.size)
            now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (state.size, state.modified):
                raise OSError(f"{path} has changed")

    return read


def pieces_of(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (piece := file.read(min(size, _PACK_BYTES))):
        size -= len(piece)
        yield piece


def hashed(state: FileState, source: Source) -> FileState:
    """A file's state with the hash of its bytes, or as it was if they cannot be read."""
    with ignoring(OSError):
        digest = hashlib.sha256()
        for piece in source():
            digest.update(piece)
        return evolve(state, content=digest.hexdigest()[:32], left_out="")
    return state


def is_in_state(root: str, path: str, state: FileState | None) -> bool:
    """Whether a path holds this now. A file is read only if its time leaves that open."""
    now = state_now(root, path, NOT_READ)
    if now and state and not state.left_out and now.size == state.size and not is_same(now, state):
        now = hashed(now, live_source(root, path, now)) if now.left_out == NOT_READ else now
    return is_same(now, state)


# Keeping files in the blob store


@frozen
class Unkept:
    """A file whose bytes are to be kept."""

    path: str
    state: FileState
    source: Source
    is_private: bool = False


class Packer:
    """Keeps files' bytes in blobs. Private files, and any that hold a secret, are packed apart."""

    def __init__(
        self, put: Callable[[bytes], str | None], limit: int, holds_secret: Callable[[bytes], bool]
    ) -> None:
        self.put = put
        self.holds_secret = holds_secret
        self._blob_bytes = max(min(_PACK_BYTES, limit // 10), 1)

    def keep(
        self, files: Mapping[Key, Unkept], *, keeps_secrets: bool = True
    ) -> dict[Key, FileState]:
        """Store the files. A state that comes back without a hash says why it was not."""
        states: dict[Key, FileState] = {}
        packs = {is_private: _Pack(self.put, states, is_private) for is_private in (False, True)}
        for key, file in files.items():
            is_large = file.state.size > self._blob_bytes
            try:
                data = b"" if is_large else b"".join(file.source())
                pieces = file.source() if is_large else [data]
                is_private = file.is_private or any(map(self.holds_secret, pieces))
                if is_private and not keeps_secrets:
                    states[key] = file.state.without_bytes(SECRET)
                elif is_large:
                    states[key] = self._keep_large(file, is_private)
            except OSError:
                states[key] = file.state.without_bytes("unreadable")
            if key in states:
                continue
            pack = packs[is_private]
            pack.add(key, file.state, data)
            ends_here = zlib.crc32(ascii(file.path).encode()) % _FILES_A_PACK == 0
            if ends_here or len(pack.data) >= self._blob_bytes:
                pack.store()
        for pack in packs.values():
            pack.store()
        return states

    def _keep_large(self, file: Unkept, is_private: bool) -> FileState:
        mark, digest, blobs = _PRIVATE_MARK * is_private, hashlib.sha256(), []
        state = evolve(file.state, is_private=is_private)
        for piece in file.source():
            digest.update(piece)
            for start in range(0, len(piece), self._blob_bytes):
                if not (blob := self.put(mark + piece[start : start + self._blob_bytes])):
                    return state.without_bytes(NO_ROOM)
                blobs.append(blob)
        if not blobs:
            raise OSError(f"{file.path} has been emptied")
        content, (first, *more) = digest.hexdigest()[:32], blobs
        return evolve(
            state, content=content, left_out="", blob=first, more=(*more,), offset=len(mark)
        )


class _Pack:
    """Small files on their way into one blob. Their finished states go to `states`."""

    def __init__(
        self, put: Callable[[bytes], str | None], states: dict[Any, FileState], is_private: bool
    ) -> None:
        self._put, self._states, self._is_private = put, states, is_private
        self._waiting: list[tuple[object, FileState, str, int]] = []
        self.data = bytearray(_PRIVATE_MARK * is_private)

    def add(self, key: object, state: FileState, data: bytes) -> None:
        self._waiting.append((key, state, hashlib.sha256(data).hexdigest()[:32], len(self.data)))
        self.data += data

    def store(self) -> None:
        has_bytes = len(self.data) > self._is_private
        blob = self._put(bytes(self.data)) if has_bytes else ""
        for key, state, content, offset in self._waiting:
            place: dict[str, Any] = {"blob": blob or "", "offset": offset}
            kept = evolve(state, content=content, left_out="", is_private=self._is_private, **place)
            self._states[key] = kept.without_bytes(NO_ROOM) if blob is None else kept
        self._waiting, self.data = [], bytearray(_PRIVATE_MARK * self._is_private)


def blobs_of(states: Iterable[FileState | None]) -> list[str]:
    return list(dict.fromkeys(b for s in states if s and s.blob for b in (s.blob, *s.more)))


class Contents:
    """Reads files' bytes back. Ask in the order of their blobs, since it remembers one pack."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pack: tuple[str, bytes | None] = "", b""

    def of(self, state: FileState | None) -> bytes | None:
        """A file's bytes for a person to see. None if they are private, too many or not kept."""
        if state and state.kind == "file" and not (state.left_out or state.is_private):
            with ignoring(OSError):
                return b"".join(self.pieces(state)) if state.size <= MOST_SHOWN_BYTES else None
        return None

    def pieces(self, state: FileState) -> Iterator[bytes]:
        """A kept file's bytes. Raises `OSError` if they are no longer in the store."""
        for blob in (state.blob, *state.more) if state.size else ():
            if self._pack[0] != blob:
                self._pack = blob, self._store.get(blob)
            if not (data := self._pack[1]):
                raise OSError("its contents are no longer in the blob store")
            yield data[state.offset : state.offset + state.size]


# Lists of files and of changes, which are blobs too


def listing_of(tree: Tree) -> bytes:
    return _listing({path: unstructured(state) for path, state in tree.items()})


def listing_of_changes(changes: Iterable[FileChange]) -> bytes:
    return _listing([unstructured(change) for change in changes])


def _listing(files: object) -> bytes:
    return zlib.compress(json.dumps({"format": _LISTING_FORMAT, "files": files}).encode(), 1)


def changes_of(event: ev.FilesChanged | ev.Undone, store: Store) -> tuple[list[FileChange], bool]:
    """An event's changes, with the private ones in place of their outline, and whether all are.

    A journal may be a stranger's, so only the private list can speak of a repository's files.
    """
    stated = event.files if isinstance(event, ev.Undone) else event.changes
    stated = tuple(map(without_metadata, stated))
    changes = [c for c in stated if {".git", ".."}.isdisjoint(c.path.lower().split("/"))]
    if not event.private:
        return changes, True
    changes = [c for c in changes if not any(s and s.is_private for s in (c.before, c.after))]
    if (hidden := private_changes(event, store)) is None:
        return changes, False
    listed = {change.path for change in hidden}
    return [*(change for change in changes if change.path not in listed), *hidden], True


def private_changes(event: ev.FilesChanged | ev.Undone, store: Store) -> list[FileChange] | None:
    """The changes in an event's private list. None if that is not in this store."""
    if not event.private:
        return []
    if (listing := store.get(event.private[0])) is None:
        return None
    return _read_listing(listing, lambda files: [structured(c, FileChange, "") for c in files])


def read_tree(blob: str | None, store: Store) -> Tree | None:
    if not blob or (listing := store.get(blob)) is None:
        return None
    return _read_listing(
        listing, lambda files: {path: structured(s, FileState, path) for path, s in files.items()}
    )


def tree_of(events: Sequence[Stored], store: Store) -> Tree | None:
    """The workspace after these events. None if it was not recorded, or the record is gone."""
    match since_found(events):
        case [ev.FilesFound(blob=blob), *later] if (tree := read_tree(blob, store)) is not None:
            for event in later:
                assert isinstance(event, ev.FilesChanged)
                change_tree(tree, event.changes)
                tree |= read_tree(event.read, store) or {}
            closed = tuple(f"{p}/" for p, s in tree.items() if s.kind == "folder" and s.left_out)
            return {
                path: state for path, state in tree.items() if not path.startswith((*closed, OUTER))
            }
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


def inode_of(root: str) -> str | None:
    with ignoring(OSError):
        status = os.stat(root)
        return f"{status.st_dev}-{status.st_ino}"
    return None


def is_record_of(found: ev.FilesFound, root: str) -> bool:
    """Whether a record is of this folder, which may have been renamed since."""
    return found.root == root or (found.inode is not None and found.inode == inode_of(root))


def _read_listing(listing: bytes, read: Callable[[Any], Key]) -> Key:
    try:
        return read(
            json.loads(zlib.decompressobj().decompress(listing, _MOST_LISTING_BYTES))["files"]
        )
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
        old, new = sides
        diff = unified_diff(old, new, change.path) if old is not None and new is not None else ""
        yield f"{heading}\n{diff}" if diff else heading


def unified_diff(old: str, new: str, path: str) -> str:
    before, after = (text.splitlines(keepends=True) for text in (old, new))
    lines = difflib.unified_diff(before, after, f"a/{path}", f"b/{path}")
    return "\n".join(line.rstrip("\r\n") for line in lines)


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
    if newest.left_out == SAME_BYTES:
        return notes
    if newest.is_private:
        notes.append(f"not shown: {newest.left_out or SECRET}")
    elif newest.left_out:
        notes.append(f"not kept: {newest.left_out}")
    elif newest.kind != "file":
        notes.append(f"a link to {newest.content}" if newest.kind == "link" else "a folder")
    elif before and before.left_out:
        notes.append(f"the old text was not kept: {before.left_out}")
    elif None in sides:
        notes.append(f"{newest.size:,} bytes, not shown")
    elif before and after and before.content != after.content and sides[0] == sides[1]:
        notes.append("only its line ends or its encoding")
    return notes
