"""Putting files, links and folders in place. No link is followed, and a step can be repeated."""

import contextlib
import os
import stat
from collections.abc import Sequence

from addenda._util.files import opened_folder

DRAFT_NAME = ".addenda-draft"  # always the same, so that a second try removes what a crash left

# What to do, the path, the mode, and a file's bytes or a link's target.
Step = tuple[str, str, int, bytes]


def carry_out(root: str, steps: Sequence[Step]) -> dict[str, str]:
    """Carry out the steps under `root`. Returns the paths that failed, each with why."""
    failed = {}
    for action, path, mode, data in steps:
        folder, name = os.path.split(path)
        try:
            if name in ("", ".", "..") or ".git" in path.lower().split("/"):
                raise ValueError("no such path is ever recorded")
            with opened_folder(root, folder) as fd:
                _ACTIONS[action](fd, name, mode & 0o777, data)
        except (OSError, ValueError) as error:
            failed[path] = getattr(error, "strerror", None) or str(error)
    return failed


def _remove(fd: int, name: str, mode: int, data: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode)
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=fd)


def _folder(fd: int, name: str, mode: int, data: bytes) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, mode, dir_fd=fd)
    if not stat.S_ISDIR((status := os.lstat(name, dir_fd=fd)).st_mode):
        raise ValueError("something else is in its place")
    if status.st_mode & 0o777 != mode:
        os.chmod(name, mode, dir_fd=fd)


def _file(fd: int, name: str, mode: int, data: bytes) -> None:
    _remove(fd, DRAFT_NAME, 0, b"")
    flags, owner = os.O_WRONLY | os.O_CREAT | os.O_EXCL, os.fstat(fd)
    try:
        with open(os.open(DRAFT_NAME, flags, mode, dir_fd=fd), "wb") as file:
            file.write(data)
            made = os.fstat(file.fileno())
            with contextlib.suppress(PermissionError):
                if made.st_uid == 0 != owner.st_uid:  # root is at work in a user's folder
                    os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
                if made.st_mode & 0o777 != mode:
                    os.fchmod(file.fileno(), mode)
        os.replace(DRAFT_NAME, name, src_dir_fd=fd, dst_dir_fd=fd)
    except OSError:
        _remove(fd, DRAFT_NAME, 0, b"")
        raise


def _link(fd: int, name: str, mode: int, data: bytes) -> None:
    _remove(fd, name, 0, b"")
    os.symlink(data, name, dir_fd=fd)


_ACTIONS = {"remove": _remove, "folder": _folder, "file": _file, "link": _link}
