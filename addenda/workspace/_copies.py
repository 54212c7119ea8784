"""Copies of a workspace as it was at a step, for a fork or a replay.

The record has the bytes of the files that cells read or changed. Of the others it has the size and
the time, and their bytes are taken from the workspace itself.
"""

import os
import shutil
import stat
import tarfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from attrs import evolve

from addenda._util.files import opened_folder
from addenda._util.log import ignoring
from addenda.context._files import NOT_READ, SAME_BYTES, FileChange, FileState, Tree, is_same
from addenda.errors import ConfigError, JournalError
from addenda.events import CellStarted, FilesChanged, FilesFound, SessionStarted
from addenda.journal._snapshots import Snapshot
from addenda.workspace._restoring import apply_here, from_nothing
from addenda.workspace._trees import (
    Contents,
    changes_of,
    live_source,
    read_tree,
    state_now,
    tree_of,
)

MAX_COPIED_BYTES = 1 << 30
_CLOCK_SLACK = 0.02  # a file's times come from a coarser clock than the journal's
_NOT_COPIED = (".venv", ".addenda-venv", "node_modules", "__pycache__")
_MOST_NAMED = 5


class RecordedFiles:
    """Makes the files of one session's record in a scratch folder or a new copy.

    Only a replay is made `with_private` files, since those may not leave the store.
    """

    def __init__(self, snapshot: Snapshot, *, with_private: bool) -> None:
        self._store, self._with_private = snapshot.session.store, with_private
        self._events = [record.event for record in snapshot.read_records()]
        self._roots = {event.root for event in self._events if isinstance(event, FilesFound)}
        self._kept: dict[tuple[str, int, int], FileState] = {}
        for event in self._events:
            if isinstance(event, FilesChanged):
                states = [(c.path, s) for c in self.changes(event) for s in (c.before, c.after)]
                states += (read_tree(event.read, self._store) or {}).items()
                self._kept |= {
                    (p, s.size, s.modified): s for p, s in states if s and not s.left_out
                }

    def changes(self, event: FilesChanged) -> Sequence[FileChange]:
        return changes_of(event, self._store)[0] if self._with_private else event.changes

    def tree_at(self, records: int, before: Snapshot | None = None) -> Tree | None:
        """The workspace after the first `records` records, or None if it was not recorded then.

        It is first recorded during the first request, which changes nothing in it. A step's
        changes may be recorded during the next request, so they are also sought `before` a place.
        """
        events = self._events
        first = next((n for n, event in enumerate(events) if isinstance(event, FilesFound)), 0)
        if any(isinstance(event, CellStarted) for event in events[records:first]):
            return None
        end, place = max(records, first + 1), before and before.place
        late = (
            e for e in events[end:] if isinstance(e, FilesChanged) and place and e.place < place
        )
        return tree_of([*events[:end], *late], self._store)

    def make(self, folder: Path, changes: Sequence[FileChange]) -> list[str]:
        """Make changes in `folder`. Raises `JournalError` if a file that was kept is lost.

        Returns the files that no cell read, and that are no longer as they were. They are not made.
        """
        contents, live, due, changed = Contents(self._store), {}, [], []
        for change in changes:
            path, state = change.path, change.after
            if state and state.kind == "file" and state.left_out:
                if kept := self._kept.get((path, state.size, state.modified)):
                    state = evolve(kept, mode=state.mode)
                elif state.left_out == SAME_BYTES and change.before:
                    due.append(change)
                    continue
                elif not state.is_private and state.left_out in (NOT_READ, SAME_BYTES):
                    if root := self._root_with(path, state):
                        live[path] = live_source(root, path, state)
                        state = evolve(state, left_out="")
                    else:
                        changed.append(path)
            if not state or not (state.left_out or (state.is_private and not self._with_private)):
                due.append(evolve(change, after=state))
        failed = apply_here(
            folder, due, lambda p, s: live[p]() if p in live else contents.pieces(s)
        )
        for path in failed.keys() & {change.path for change in due if change.after}:
            raise JournalError(f"the workspace cannot be had as it was: {path}: {failed[path]}")
        return changed

    def make_for_replay(self, folder: Path, changes: Sequence[FileChange]) -> None:
        """Make changes as `make` does. A file that no cell read needs only its name and size."""
        states = {change.path: change.after for change in changes}
        for path in self.make(folder, changes):
            with ignoring(OSError), opened_folder(str(folder), os.path.dirname(path)) as fd:
                flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
                with open(os.open(os.path.basename(path), flags, 0o644, dir_fd=fd), "wb") as file:
                    file.truncate((states[path] or FileState("file")).size)

    def take_as_they_are(self, folder: Path, paths: Sequence[str]) -> None:
        """Copy these files as they are in the workspace now, if they are still there."""
        for root in self._roots:
            states = ((path, state_now(root, path, NOT_READ)) for path in paths)
            tree = {path: state for path, state in states if state and state.left_out == NOT_READ}
            self.make(folder, from_nothing(tree))

    def _root_with(self, path: str, state: FileState) -> str | None:
        """A folder in which the session worked, and which still has this very file."""
        now = ((root, state_now(root, path, NOT_READ)) for root in self._roots)
        return next((r for r, s in now if s and is_same(evolve(s, mode=state.mode), state)), None)


def copy_of_step(snapshot: Snapshot, target: Path) -> None:
    """Fill a new or empty folder with the workspace as the session knew it at a place."""
    files = RecordedFiles(snapshot, with_private=False)
    if (tree := files.tree_at(len(snapshot.records), snapshot)) is None:
        raise JournalError("the session has no record of its files at that step")
    try:
        target.mkdir(parents=True, exist_ok=True)
        if any(target.iterdir()):
            raise ConfigError(f"{target} is not empty; name a new folder for the files")
    except OSError as error:
        raise ConfigError(f"cannot make the folder {target}: {error.strerror}") from None
    if changed := files.make(target.resolve(), from_nothing(tree)):
        files.take_as_they_are(target.resolve(), changed)
        more = f" and {len(changed) - _MOST_NAMED:,} more" if changed[_MOST_NAMED:] else ""
        names = ", ".join(changed[:_MOST_NAMED]) + more
        warnings.warn(
            f"the agent never read {names}, so the copy has them as they are now", stacklevel=3
        )


def rebuild(snapshot: Snapshot, original: Path, started: float, scratch: Path) -> None:
    """Make the workspace as the session found it, from its record and its unchanged files.

    Release 0.1 kept a tar file in place of the record.
    """
    files = RecordedFiles(snapshot, with_private=True)
    tree = files.tree_at(0)
    archive = _first_archive(snapshot) if tree is None else None
    entries = list(_entries(original))
    changed = {path for path, status in entries if status.st_ctime > started - _CLOCK_SLACK}
    if tree is None and not archive and (changed or not entries):
        why = f"{max(changed)} has changed since" if entries else f"{original} is gone"
        raise JournalError(
            f"the workspace cannot be had as the session found it: {why}, and the session kept no "
            "copy; give one with --workspace"
        )
    copy(original, scratch, changed)
    if tree is not None:
        missing = {
            path: state for path, state in tree.items() if not os.path.lexists(scratch / path)
        }
        files.make_for_replay(scratch, from_nothing(missing))
    elif archive:
        try:
            with archive, tarfile.open(fileobj=archive) as tar:
                for member in tar:
                    _unpack(tar, member, scratch)
        except (OSError, KeyError, RuntimeError, tarfile.TarError) as error:
            raise JournalError(
                f"the session's copy of the workspace cannot be unpacked: {error}"
            ) from None


def _first_archive(snapshot: Snapshot) -> IO[bytes] | None:
    """Open the first session's tar file. The journal is not read again, since it may be a pipe."""
    ids = [r.event.id for r in snapshot.read_records() if isinstance(r.event, SessionStarted)]
    return (snapshot.session.sibling(ids[0]) if ids[1:] else snapshot.session).first_workspace()


def copy(source: Path, scratch: Path, leave_out: set[Path]) -> None:
    """Copy a folder as it is now, without its installed packages."""
    wanted = [(path, status) for path, status in _entries(source) if path not in leave_out]
    if sum(status.st_size for _, status in wanted) > MAX_COPIED_BYTES:
        raise ConfigError(f"{source} is larger than 1 GB; give a smaller copy with --workspace")
    for path, status in wanted:
        target = scratch / path.relative_to(source)
        with ignoring(OSError):  # the replay will show whether it mattered
            (target if stat.S_ISDIR(status.st_mode) else target.parent).mkdir(
                parents=True, exist_ok=True
            )
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                shutil.copy2(path, target, follow_symlinks=False)


def _entries(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in _NOT_COPIED]
        links = (name for name in folders if os.path.islink(os.path.join(parent, name)))
        for path in (Path(parent), *(Path(parent, name) for name in (*files, *links))):
            with ignoring(OSError):
                yield path, path.lstat()


def _unpack(tar: tarfile.TarFile, member: tarfile.TarInfo, scratch: Path) -> None:
    """Unpack one member, never outside `scratch`. Debian 12's tarfile has no filters for that."""
    target = scratch / member.name
    if ".." in target.parts or not target.parent.resolve().is_relative_to(scratch):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if (member.isfile() or member.islnk()) and (content := tar.extractfile(member)):
        target.unlink(missing_ok=True)
        with open(target, "xb") as file:
            shutil.copyfileobj(content, file)
        target.chmod(member.mode & 0o755 | 0o600)
        os.utime(target, (member.mtime, member.mtime))
    elif member.isdir() and not os.path.lexists(target):
        target.mkdir()
    elif member.issym() and not os.path.lexists(target):
        target.symlink_to(member.linkname)
