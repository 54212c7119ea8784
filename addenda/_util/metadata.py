"""A file's owner and extended attributes, which a new file with the same bytes would lack."""

import contextlib
import os
from collections.abc import Iterator

from attrs import frozen

from addenda._util.files import opened_folder

# The others are the system's to give, or grant privileges.
_KEPT_ATTRIBUTES = ("user.", "system.posix_acl_")


@frozen
class Metadata:
    """The owner and group of a path, and its attributes. Their values are in hexadecimal."""

    user: int
    group: int
    attributes: dict[str, str]

    @classmethod
    def at(cls, path: str) -> "Metadata":
        status = os.lstat(path)
        return cls(status.st_uid, status.st_gid, attributes_at(path))

    @property
    def is_plain(self) -> bool:
        """Whether it is just what this process gives to a new file."""
        return (self.user, self.group, self.attributes) == (os.geteuid(), os.getegid(), {})


def attributes_at(path: str) -> dict[str, str]:
    """A path's extended attributes. There are none if its system cannot read them."""
    with contextlib.suppress(OSError, AttributeError):
        names = os.listxattr(path, follow_symlinks=False)
        kept = (name for name in names if name.startswith(_KEPT_ATTRIBUTES))
        return {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in kept}
    return {}


def copy_attributes(source: str, target: str) -> None:
    """Give `target` those attributes of `source` that it can be given, unless it has its own."""
    if (attributes := attributes_at(source)) and not attributes_at(target):
        for name, value in attributes.items():
            with contextlib.suppress(OSError):
                os.setxattr(target, name, bytes.fromhex(value), follow_symlinks=False)


def metadata_beneath(root: str, path: str) -> Metadata | None:
    """The metadata of `path` under `root`, with no link followed. None if it cannot be read."""
    with contextlib.suppress(OSError, ValueError), _without_links(root, path) as real:
        return Metadata.at(real)
    return None


def put_metadata(root: str, path: str, wanted: Metadata) -> None:
    """Give `path` under `root` this metadata. Only root can give a file to another user."""
    with _without_links(root, path) as real:
        now, mode = Metadata.at(real), os.lstat(real).st_mode
        if now.attributes != wanted.attributes:
            os.chmod(
                real, mode | 0o200, follow_symlinks=False
            )  # attributes need the right to write
            try:
                for name in now.attributes.keys() - wanted.attributes.keys():
                    os.removexattr(real, name, follow_symlinks=False)
                for name, value in sorted(wanted.attributes.items(), reverse=True):  # ACLs last
                    os.setxattr(real, name, bytes.fromhex(value), follow_symlinks=False)
            finally:
                os.chmod(real, mode, follow_symlinks=False)
        if now.group != wanted.group:
            os.chown(real, -1, wanted.group, follow_symlinks=False)
        if now.user != wanted.user:
            os.chown(real, wanted.user, -1, follow_symlinks=False)


@contextlib.contextmanager
def _without_links(root: str, path: str) -> Iterator[str]:
    """A name for `path` through its folder's descriptor, since attributes take no `dir_fd`."""
    folder, name = os.path.split(path)
    if name == "..":
        raise ValueError("the path leads out of its folder")
    with opened_folder(root, folder) as fd:
        yield f"/proc/self/fd/{fd}/{name}"
