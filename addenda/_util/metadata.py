"""A file's owner and extended attributes, which a new file with the same bytes would lack."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import TypeVar

from attrs import frozen

from addenda._util.files import opened_folder

T = TypeVar("T")

# The others are the system's to give, or grant privileges.
_KEPT_ATTRIBUTES = ("user.", "system.posix_acl_")
_ONLY_TO_PASS = getattr(os, "O_PATH", os.O_RDONLY)  # which needs no right to list a folder
_FOLDER_BITS = stat.S_ISGID | stat.S_ISVTX


@frozen
class Metadata:
    """What a path has besides its contents, its times and its ordinary permissions."""

    user: int
    group: int
    folder_bits: int  # of a shared folder's mode: set-group-ID and sticky
    attributes: dict[str, str]  # with their values in hexadecimal

    @classmethod
    def at(cls, path: str) -> "Metadata":
        status = os.lstat(path)
        bits = status.st_mode & _FOLDER_BITS if stat.S_ISDIR(status.st_mode) else 0
        return cls(status.st_uid, status.st_gid, bits, _attributes_at(path))

    @property
    def is_default(self) -> bool:
        """Whether it is just what this process gives to a new file."""
        return self == Metadata(os.geteuid(), os.getegid(), 0, {})

    def without_change(self, old: "Metadata", new: "Metadata") -> "Metadata":
        """Take back the change from `old` to `new`, but keep each part that has changed since."""

        def pick(now: T, before: T, after: T) -> T:
            return before if now == after else now

        versions = self.attributes, old.attributes, new.attributes
        names = {*self.attributes, *old.attributes}
        values = {name: pick(*(each.get(name) for each in versions)) for name in names}
        return Metadata(
            pick(self.user, old.user, new.user),
            pick(self.group, old.group, new.group),
            pick(self.folder_bits, old.folder_bits, new.folder_bits),
            {name: value for name, value in values.items() if value is not None},
        )


def metadata_beneath(root: str, path: str) -> Metadata | None:
    """The metadata of `path` under `root`, with no link followed. None if it cannot be read."""
    with contextlib.suppress(OSError, ValueError), _without_links(root, path) as real:
        return Metadata.at(real)
    return None


def put_metadata(root: str, path: str, wanted: Metadata) -> None:
    """Give `path` under `root` this metadata. Only root can give a file to another user."""
    with _without_links(root, path) as real:
        _set_attributes(real, wanted.attributes)
        now = Metadata.at(real)
        if now.group != wanted.group:
            os.chown(real, -1, wanted.group, follow_symlinks=False)
        if now.folder_bits != wanted.folder_bits and stat.S_ISDIR(mode := os.lstat(real).st_mode):
            os.chmod(real, mode & 0o777 | wanted.folder_bits, follow_symlinks=False)
        if now.user != wanted.user:
            os.chown(real, wanted.user, -1, follow_symlinks=False)


def copy_metadata(source: str, target: str) -> None:
    """Give the real path `target` the metadata of `source`, as far as that can be done."""
    if wanted := metadata_beneath("/", source):
        with contextlib.suppress(OSError):
            put_metadata("/", target, wanted)


def _attributes_at(path: str) -> dict[str, str]:
    with contextlib.suppress(OSError, AttributeError):  # not every system can read them
        names = os.listxattr(path, follow_symlinks=False)
        kept = (name for name in names if name.startswith(_KEPT_ATTRIBUTES))
        return {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in kept}
    return {}


def _set_attributes(path: str, wanted: dict[str, str]) -> None:
    if (now := _attributes_at(path)) == wanted:
        return
    mode = os.lstat(path).st_mode
    os.chmod(path, mode | stat.S_IWUSR, follow_symlinks=False)  # which setting them needs
    try:
        for name in now.keys() - wanted.keys():
            os.removexattr(path, name, follow_symlinks=False)
        for name in sorted(wanted, reverse=True):  # an access list comes last: it changes the mode
            os.setxattr(path, name, bytes.fromhex(wanted[name]), follow_symlinks=False)
    finally:
        os.chmod(path, mode, follow_symlinks=False)


@contextlib.contextmanager
def _without_links(root: str, path: str) -> Iterator[str]:
    """A name for `path` through its folder's descriptor, since attributes take no `dir_fd`."""
    folder, name = os.path.split(path)
    if name == "..":
        raise ValueError("the path leads out of its folder")
    with opened_folder(root, folder, _ONLY_TO_PASS) as fd:
        yield f"/proc/self/fd/{fd}/{name}"
