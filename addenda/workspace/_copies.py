"""Making a workspace again as it was at a step."""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from addenda._util.log import ignoring
from addenda.context._files import FileChange, Tree
from addenda.errors import ConfigError, JournalError
from addenda.events import CellStarted, FilesFound
from addenda.journal._folder import SessionFolder
from addenda.lab._sessions._history import History, first_folder
from addenda.workspace._restoring import apply_in_own_folder, from_nothing
from addenda.workspace._trees import Contents, tree_of

MAX_COPIED_BYTES = 1 << 30
_CLOCK_SLACK = 0.02  # a file's times come from a coarser clock than the journal's
_NOT_COPIED = (".venv", "node_modules", "__pycache__")


def copy_of_step(history: History, records: int, target: Path) -> None:
    """Fill a new or empty folder with what was kept of the workspace, after so many records."""
    if (tree := tree_after(history, records)) is None:
        raise JournalError("the session has no record of its files at that step")
    try:
        target.mkdir(parents=True, exist_ok=True)
        if any(target.iterdir()):
            raise ConfigError(f"{target} is not empty; name a new folder for the files")
    except OSError as error:
        raise ConfigError(f"cannot make the folder {target}: {error.strerror}") from None
    change(history, target.resolve(), from_nothing(tree))


def tree_after(history: History, records: int) -> Tree | None:
    """The workspace is first recorded during the first request, which changes nothing in it."""
    events = history.events
    first = next((n for n, event in enumerate(events) if isinstance(event, FilesFound)), 0)
    if any(isinstance(event, CellStarted) for event in events[records:first]):
        return None
    return tree_of(events[: max(records, first + 1)], SessionFolder(history.path).blob_store())


def change(history: History, folder: Path, changes: Sequence[FileChange]) -> None:
    contents = Contents(SessionFolder(history.path).blob_store())
    kept = [c for c in changes if not (c.after and c.after.left_out)]
    wanted = {c.path for c in kept if c.after}
    for path, why in apply_in_own_folder(folder, kept, contents.of).items():
        if path in wanted:
            raise JournalError(f"the workspace cannot be had as it was: {path}: {why}")


def rebuild(history: History, original: Path, started: float, scratch: Path) -> None:
    """As the session found it: from its record, and the files that have not changed since.

    Release 0.1 kept a tar file in place of the record.
    """
    tree, snapshot = tree_after(history, 0), first_folder(history).workspace_copy
    entries = list(_entries(original))
    changed = {path for path, status in entries if status.st_ctime > started - _CLOCK_SLACK}
    if tree is None and not snapshot.exists() and (changed or not entries):
        why = f"{max(changed)} has changed since" if entries else f"{original} is gone"
        raise JournalError(
            f"the workspace cannot be had as the session found it: {why}, and the session kept no "
            "copy; give one with --workspace"
        )
    copy(original, scratch, changed)
    if tree is not None:
        change(history, scratch, from_nothing(tree))
    elif snapshot.exists():
        try:
            with tarfile.open(snapshot) as tar:
                for member in tar:
                    _unpack(tar, member, scratch)
        except (OSError, KeyError, RuntimeError, tarfile.TarError) as error:
            raise JournalError(f"{snapshot} cannot be unpacked: {error}") from None


def copy(source: Path, scratch: Path, leave_out: set[Path]) -> None:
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
    """Never outside `scratch`. tarfile's own filters are missing from Debian 12's Python."""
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
