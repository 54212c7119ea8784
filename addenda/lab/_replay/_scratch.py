"""Making a workspace again as a session found it."""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from addenda._util.log import ignoring
from addenda.errors import ConfigError, JournalError

MAX_COPIED_BYTES = 1 << 30
_CLOCK_SLACK = 0.02  # a file's times come from a coarser clock than the journal's
_NOT_COPIED = (".venv", "node_modules", "__pycache__")


def rebuild(original: Path, started: float, snapshot: Path, scratch: Path) -> None:
    """From the files that have not changed since `started`, and the session's own snapshot."""
    entries = list(_entries(original))
    changed = {path for path, status in entries if status.st_ctime > started - _CLOCK_SLACK}
    if not snapshot.exists() and (changed or not entries):
        why = f"{max(changed)} has changed since" if entries else f"{original} is gone"
        raise JournalError(
            f"the workspace cannot be had as the session found it: {why}, and the session kept no "
            "copy; give one with --workspace"
        )
    copy(original, scratch, changed)
    if snapshot.exists():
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
