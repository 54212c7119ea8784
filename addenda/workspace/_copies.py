"""Copies of a workspace as it was at a step, for a fork or a replay."""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from addenda._util.log import ignoring
from addenda.context._files import FileChange, Tree
from addenda.errors import ConfigError, JournalError
from addenda.events import CellStarted, FilesFound, SessionStarted
from addenda.journal._lines import Record
from addenda.journal._snapshots import Snapshot
from addenda.journal._store import Store
from addenda.workspace._restoring import apply_in_own_folder, from_nothing
from addenda.workspace._trees import Contents, tree_of

MAX_COPIED_BYTES = 1 << 30
_CLOCK_SLACK = 0.02  # a file's times come from a coarser clock than the journal's
_NOT_COPIED = (".venv", "node_modules", "__pycache__")


def copy_of_step(snapshot: Snapshot, target: Path) -> None:
    """Fill a new or empty folder with what was kept of the workspace at the snapshot's place."""
    if (
        tree := _tree_at(snapshot.session.store, snapshot.read_records(), len(snapshot.records))
    ) is None:
        raise JournalError("the session has no record of its files at that step")
    try:
        target.mkdir(parents=True, exist_ok=True)
        if any(target.iterdir()):
            raise ConfigError(f"{target} is not empty; name a new folder for the files")
    except OSError as error:
        raise ConfigError(f"cannot make the folder {target}: {error.strerror}") from None
    change(snapshot.session.store, target.resolve(), from_nothing(tree))


def _tree_at(store: Store, every: Sequence[Record], records: int) -> Tree | None:
    """The workspace after the first `records` records, or None if it was not recorded then.

    It is first recorded during the first request, which changes nothing in it.
    """
    events = [record.event for record in every]
    first = next((n for n, event in enumerate(events) if isinstance(event, FilesFound)), 0)
    if any(isinstance(event, CellStarted) for event in events[records:first]):
        return None
    return tree_of(events[: max(records, first + 1)], store)


def change(store: Store, folder: Path, changes: Sequence[FileChange]) -> None:
    """Make recorded changes in a scratch folder. Raises `JournalError` if a file is lost."""
    contents = Contents(store)
    kept = [c for c in changes if not (c.after and c.after.left_out)]
    wanted = {c.path for c in kept if c.after}
    for path, why in apply_in_own_folder(folder, kept, contents.of).items():
        if path in wanted:
            raise JournalError(f"the workspace cannot be had as it was: {path}: {why}")


def rebuild(snapshot: Snapshot, original: Path, started: float, scratch: Path) -> None:
    """Make the workspace as the session found it, from its record and its unchanged files.

    Release 0.1 kept a tar file in place of the record.
    """
    store = snapshot.session.store
    tree = _tree_at(store, snapshot.read_records(), 0)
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
        change(store, scratch, from_nothing(tree))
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
