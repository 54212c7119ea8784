"""A small file system of this process's own, which can really be filled."""

import contextlib
import os
from pathlib import Path

from attrs import frozen

from addenda.sandbox._walls import _linux, _namespaces


@frozen
class Disk:
    """`can_fill` is False where mounting is refused. Then it is an ordinary folder."""

    path: Path
    can_fill: bool

    def fill(self):
        """Use up all the room that is left."""
        with contextlib.suppress(OSError), open(self.path / "ballast", "ab", 0) as ballast:
            room = os.statvfs(self.path)
            os.posix_fallocate(ballast.fileno(), 0, (room.f_bavail - 16) * room.f_frsize)
        with contextlib.suppress(OSError), open(self.path / "ballast", "ab", 0) as ballast:
            while True:
                ballast.write(bytes(1 << 16))

    def free(self):
        (self.path / "ballast").unlink(missing_ok=True)


@contextlib.contextmanager
def small_disk(folder, megabytes):
    """Mount one on `folder`. Call it before the process has a second thread."""
    try:
        _enter_own_mounts()
        _namespaces._mount("tmpfs", str(folder), 0, f"size={megabytes}m")
    except OSError as error:
        print(f"NO FULL DISK IS TRIED, since none can be mounted here: {error.strerror}")
        yield Disk(Path(folder), can_fill=False)
        return
    try:
        yield Disk(Path(folder), can_fill=True)
    finally:
        lazily = 2
        _linux.syscall("umount2", os.fsencode(folder), lazily)


def _enter_own_mounts():
    user, group = os.geteuid(), os.getegid()
    _linux.checked(_linux.libc.unshare(_namespaces._MOUNTS | (_namespaces._USERS if user else 0)))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _namespaces._mount("none", "/", flags=_namespaces._ONLY_FOLLOW_THE_HOST)
