"""Putting files, links and folders in place. No link is followed, and a step can be repeated."""

import contextlib
import os
import stat
from collections.abc import Sequence
from typing import Literal

from attrs import frozen

from addenda._util.files import opened_folder

DRAFT_NAME = ".addenda-draft"  # always the same, so that a second try removes what a crash left


@frozen
class Step:
    """One thing to do at a path. A file is written to a draft, which "file" then puts in place."""

    action: Literal["remove", "folder", "link", "hard link", "mode", "draft", "drop draft", "file"]
    path: str
    mode: int = 0
    data: bytes = b""  # a piece of a file, a link's target, or a hard link's other name
    number: int = 0  # a piece's offset; or a file's time in nanoseconds, unless that is to be now


def carry_out(root: str, steps: Sequence[Step]) -> dict[str, str]:
    """Carry out the steps under `root`. Returns the paths that failed, each with why."""
    failed: dict[str, str] = {}
    for step in steps:
        folder, name = os.path.split(step.path)
        try:
            if name in ("", ".."):
                raise ValueError("no such path is ever recorded")
            if step.action == "hard link":
                _hard_link(root, step, failed)
            elif step.path not in failed:
                with opened_folder(root, folder) as fd:
                    _ACTIONS[step.action](fd, name, step)
        except (OSError, ValueError) as error:
            failed[step.path] = getattr(error, "strerror", None) or str(error)
            with contextlib.suppress(OSError, ValueError), opened_folder(root, folder) as fd:
                _drop_draft(fd, name, step)
    return failed


def _remove(fd: int, name: str, step: Step) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode):
            return os.unlink(name, dir_fd=fd)
        with opened_folder(fd, name) as inside:
            for entry in os.listdir(inside):  # sockets are in no record
                if entry == DRAFT_NAME or stat.S_ISSOCK(os.lstat(entry, dir_fd=inside).st_mode):
                    os.unlink(entry, dir_fd=inside)
        os.rmdir(name, dir_fd=fd)
    return None


def _folder(fd: int, name: str, step: Step) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, step.mode & 0o777, dir_fd=fd)
        _give_to_owner(fd, name)
    if not stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode):
        raise ValueError("something else is in its place")
    _mode(fd, name, step)


def _mode(fd: int, name: str, step: Step) -> None:
    if (mode := os.lstat(name, dir_fd=fd).st_mode) & 0o777 != step.mode & 0o777:
        with contextlib.suppress(NotImplementedError):  # a link has taken its place
            os.chmod(name, mode & 0o3000 | step.mode & 0o777, dir_fd=fd, follow_symlinks=False)


def _link(fd: int, name: str, step: Step) -> None:
    _remove(fd, name, step)
    os.symlink(step.data, name, dir_fd=fd)


def _hard_link(root: str, step: Step, failed: dict[str, str]) -> None:
    if (other := os.fsdecode(step.data)) in failed:
        raise ValueError(failed[other])
    (old_folder, old), (folder, name) = os.path.split(other), os.path.split(step.path)
    with opened_folder(root, old_folder) as old_fd, opened_folder(root, folder) as fd:
        _drop_draft(fd, name, step)
        os.link(old, DRAFT_NAME, src_dir_fd=old_fd, dst_dir_fd=fd, follow_symlinks=False)
        os.replace(DRAFT_NAME, name, src_dir_fd=fd, dst_dir_fd=fd)


def _draft(fd: int, name: str, step: Step) -> None:
    if not step.number:
        _drop_draft(fd, name, step)
    flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    flags |= 0 if step.number else os.O_CREAT | os.O_EXCL
    with open(os.open(DRAFT_NAME, flags, 0o600, dir_fd=fd), "ab") as file:
        if (os.fstat(file.fileno()).st_nlink, file.tell()) != (1, step.number):
            raise ValueError("something else is writing there")
        file.write(step.data)


def _drop_draft(fd: int, name: str, step: Step) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(DRAFT_NAME, dir_fd=fd)


def _file(fd: int, name: str, step: Step) -> None:
    _give_to_owner(fd, DRAFT_NAME)
    with contextlib.suppress(PermissionError):  # a sandbox with no broker can change neither
        _mode(fd, DRAFT_NAME, step)
        if step.number:
            os.utime(DRAFT_NAME, ns=(step.number,) * 2, dir_fd=fd, follow_symlinks=False)
    os.replace(DRAFT_NAME, name, src_dir_fd=fd, dst_dir_fd=fd)


def _give_to_owner(fd: int, name: str) -> None:
    """If root is at work in a user's folder, give that user what it has made there."""
    if os.geteuid() == 0 != (owner := os.fstat(fd)).st_uid:
        with contextlib.suppress(PermissionError):
            os.chown(name, owner.st_uid, owner.st_gid, dir_fd=fd, follow_symlinks=False)


_ACTIONS = {
    "remove": _remove,
    "folder": _folder,
    "link": _link,
    "mode": _mode,
    "draft": _draft,
    "drop draft": _drop_draft,
    "file": _file,
}
