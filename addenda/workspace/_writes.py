"""The agent's changes to the workspace: from the sandbox's ledgers into the session's store.

The old bytes of every file are kept. The new bytes are kept only for the files that people are
shown, since an undo finds the others on the disk. Changes to ignored files and to those that hold
keys are private: they are listed in a blob that never leaves the store, and the journal has only
an outline of them.
"""

import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from attrs import evolve

from addenda._util.git import OUTER, located
from addenda._util.log import ignoring
from addenda._util.metadata import metadata_beneath
from addenda.context._files import (
    IGNORED,
    SAME_BYTES,
    SECRET,
    FileChange,
    FileState,
    has_metadata,
    is_bytecode,
    is_same,
    without_metadata,
)
from addenda.context._messages import Place
from addenda.errors import JournalError
from addenda.events import FilesChanged
from addenda.journal._store import STORE_IS_FULL
from addenda.sandbox._writes._ledger import Sighting, Write
from addenda.workspace._planning import is_git_index
from addenda.workspace._scanning import TOOLS_FOLDERS, Privacy
from addenda.workspace._trees import (
    MOST_SHOWN_BYTES,
    NO_ROOM,
    Packer,
    Source,
    Unkept,
    blobs_of,
    listing_of_changes,
    live_source,
    pieces_of,
    state_now,
    state_of,
)

Who = Literal["agent", "user", "unknown", "undo"]

_AGREED = "you agreed that it need not be kept, or it was still being written"
_ON_DISK = "its new contents are not stored"
_BRANCH = re.compile(r"\.git/(?:HEAD$|refs/(?:heads|tags)/)")
_MOST_OUTLINED = 50  # private changes that the journal names one by one
_MOST_NEW_BYTES = 128 << 20  # of one step


def store_writes(
    root: str, writes: Iterable[Write], packer: Packer, privacy: Privacy
) -> list[tuple[Who, FileChange]]:
    """Store the bytes of these writes, and return the changes, each path's in order.

    Raises `JournalError` if the store cannot take the old bytes.
    """
    writes = sorted(writes, key=operator.attrgetter("path", "time"))
    changes: list[tuple[Who, FileChange]] = []
    unkept: dict[tuple[int, str], Unkept] = {}
    room = _MOST_NEW_BYTES
    newest = {write.path: write for write in writes}
    for write in writes:
        change = _change_of(root, write)
        path, before, after = change.path, change.before, change.after
        has_old = before is not None and before.left_out == _ON_DISK
        if before == after and (not has_old or not after or _is_untouched(root, write, after)):
            if before and after:
                same = FileChange(path, *(s.without_bytes(SAME_BYTES) for s in (before, after)))
                if write.is_in_doubt and after.kind == "file":  # and so in earlier steps too
                    changes.append(("unknown", same))
                elif before.metadata != after.metadata:
                    changes.append(("agent", same))
            continue
        is_private = bool(privacy.why(path, is_folder=False))
        if before and has_old:
            unkept[len(changes), "before"] = Unkept(path, before, _old_bytes(write), is_private)
        is_shown = after and not is_private and after.size <= min(room, MOST_SHOWN_BYTES)
        # An undo compares the index's contents, and those of a file whose time has not changed.
        is_wanted = is_shown or is_git_index(path) or before == after
        if after and after.left_out == _ON_DISK and is_wanted:
            room -= after.size
            source = live_source(root, path, after)
            unkept[len(changes), "after"] = Unkept(path, after, source, is_private)
        is_in_doubt = write.is_in_doubt or (write is newest[path] and _has_a_double(root, write))
        changes.append(("unknown" if is_in_doubt else "agent", change))
    for (number, side), state in packer.keep(unkept).items():
        if side == "before" and state.left_out == NO_ROOM:
            raise JournalError(STORE_IS_FULL.format("the old contents of changed files"))
        who, change = changes[number]
        changes[number] = who, evolve(change, **{side: state})  # type: ignore[arg-type]
    return _joined(changes)


def _change_of(root: str, write: Write) -> FileChange:
    def state(sighting: Sighting | None, why: str) -> FileState | None:
        if not sighting:
            return None
        found = state_of(sighting.mode, sighting.size, sighting.modified, sighting.target, why)
        return evolve(found, inode=sighting.inode) if sighting is write.found else found

    old = {"kept": _ON_DISK, "not kept": _AGREED, "the same": SAME_BYTES}[write.keeping]
    new = SAME_BYTES if write.keeping == "the same" and not write.is_in_doubt else _ON_DISK
    after = state(write.left, new) if write.has_ended else state_now(root, write.path, _ON_DISK)
    if write.keeping == "not kept" and write.found == write.left:
        return FileChange(write.path)
    before = state(write.found, old)
    if before and write.metadata:
        now = metadata_beneath(*located(root, write.path)) if after else None
        if write.needs_metadata or (now and now != write.metadata):
            before = evolve(before, metadata=write.metadata)
            after = after and evolve(after, metadata=now)
    return FileChange(write.path, before, after)


def _has_a_double(root: str, write: Write) -> bool:
    """Whether another file has taken the path so soon that it has the same size and time."""
    with ignoring(OSError):
        status, left = os.lstat(os.path.join(*located(root, write.path))), write.left
        if left and left.inode and left.inode != status.st_ino:
            return (left.size, left.modified) == (status.st_size, status.st_mtime_ns)
    return False


def _old_bytes(write: Write) -> Source:
    def read() -> Iterator[bytes]:
        holder, offset, size = write.source
        with holder.open("rb") as file:
            file.seek(offset)
            yield from pieces_of(file, size)

    return read


def _is_untouched(root: str, write: Write, after: FileState) -> bool:
    """Whether a file has its old bytes. Its times do not show a write through a mapping."""
    with ignoring(OSError):
        new = live_source(root, write.path, after)()
        return all(itertools.starmap(operator.eq, itertools.zip_longest(_old_bytes(write)(), new)))
    return True


def _joined(changes: Sequence[tuple[Who, FileChange]]) -> list[tuple[Who, FileChange]]:
    """Join a path's changes where one begins as the last ended, as when two wardens wrote it."""
    joined: list[tuple[Who, FileChange]] = []
    for who, change in changes:
        if joined and joined[-1][0] == who and (last := joined[-1][1]).path == change.path:
            is_whole = not (last.before and last.before.left_out == SAME_BYTES)
            if is_whole and is_same(last.after, change.before):
                after = change.after
                if after and last.after and after.left_out == SAME_BYTES:
                    after = evolve(last.after, mode=after.mode, modified=after.modified)
                    after = after.without_bytes(after.left_out) if after.left_out else after
                first = joined.pop()[1].before
                if first and not first.metadata and change.before:
                    first = evolve(first, metadata=change.before.metadata)
                change = FileChange(change.path, first, after)
        if change.before or change.after:
            joined.append((who, change))
    return joined


def event_of(
    place: Place,
    by: Who,
    changes: Iterable[FileChange],
    privacy: Privacy | None,
    packer: Packer,
) -> FilesChanged:
    """Make the event for these changes, and store the list of the private ones.

    Without `privacy`, a change is private only if one of its files holds a secret.
    """
    public, hidden, outlined = [], [], []
    for change in changes:
        states = [state for state in (change.before, change.after) if state]
        why = privacy.why(change.path, is_folder=states[-1].kind == "folder") if privacy else ""
        why = why or (SECRET if any(state.is_private for state in states) else "")
        names = (change.path, *(state.content for state in states if state.kind == "link"))
        if _is_only_touched(change) or any(map(packer.holds_secret, map(os.fsencode, names))):
            hidden.append(change)
        elif why:
            hidden.append(change)
            outlined += [(change, why)] if _is_worth_naming(change.path) else []
        else:
            public.append(without_metadata(change))
            # An undo puts a guarded file back only from the list that no import can bring.
            is_guarded = privacy and privacy.is_guarded(change.path)
            hidden += [change] if is_guarded or has_metadata(change) else []
    if not hidden:
        return FilesChanged(place, by, tuple(public))
    if privacy and len(outlined) > _MOST_OUTLINED:
        outlined = [(c, why) for c, why in outlined if why != IGNORED or privacy.starts_at(c.path)]
    if not (listing := packer.put(listing_of_changes(hidden))):
        raise JournalError(STORE_IS_FULL.format("the list of changed files"))
    private = (s for c in hidden for s in (c.before, c.after) if s and s.is_private)
    public += (_outline(change, why) for change, why in outlined)
    public.sort(key=lambda change: change.path)
    return FilesChanged(place, by, tuple(public), (listing, *blobs_of(private)))


def _is_only_touched(change: FileChange) -> bool:
    before, after = change.before, change.after
    return bool(before and after and before.left_out == SAME_BYTES and before.mode == after.mode)


def _is_worth_naming(path: str) -> bool:
    """Whether people want to hear of a private path: a branch, but no other file of a tool's."""
    is_a_tools = not TOOLS_FOLDERS.isdisjoint(path.split("/")[:-1]) or is_bytecode(path)
    return not path.startswith(OUTER) and (not is_a_tools or _BRANCH.search(path) is not None)


def _outline(change: FileChange, why: str) -> FileChange:
    before, after = (
        state and evolve(state.without_bytes(why), is_private=True, metadata=None)
        for state in (change.before, change.after)
    )
    return FileChange(change.path, before, after)
