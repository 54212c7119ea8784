"""The system calls that change files, as the warden makes them for a confined process.

Each path is resolved once, to an open folder and a name in it, and the call is made there. A call
that is not about the sandbox's own folders is left to the kernel, whose Landlock then refuses it,
whatever the caller has swapped meanwhile.
"""

import contextlib
import errno
import os
import shutil
import stat
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from addenda.sandbox._protocol import Walls
from addenda.sandbox._secrets._finding import is_named_as_secret
from addenda.sandbox._walls._callers import (
    AT_FDCWD,
    Caller,
    MustWait,
    Wait,
    closing,
    path_of,
    signed,
)
from addenda.sandbox._walls._descriptors import TERMINAL, open_terminal
from addenda.sandbox._walls._linux import checked, libc, syscall
from addenda.sandbox._writes._guards import is_beneath, is_first_settings_file
from addenda.sandbox._writes._ledger import Sighting, Trace, status_at
from addenda.sandbox._writes._open_files import has_writers

if TYPE_CHECKING:
    from addenda.sandbox._writes._writer import Writer

_AT_SYMLINK_NOFOLLOW = 0x100
_AT_REMOVEDIR = 0x200
_AT_SYMLINK_FOLLOW = 0x400
_AT_EMPTY_PATH = 0x1000
_NO_REPLACE, _EXCHANGE = 1, 2
_MOST_LINKS, _OWNER = 40, 0o600
_JUST_WRITTEN_SECONDS = 5
_BLOCKS_OF_A_NAME = 1  # so that empty files count toward the limit too
_UNMAPPED = 65534  # how a user namespace shows each other user and group

# Each call's newest form, and where that finds its arguments: by their index, or as constants.
_HERE = (AT_FDCWD,)
_FORMS: dict[str, tuple[str, tuple[int | tuple[int], ...]]] = {
    "open": ("open", (_HERE, 0, 1, 2)),
    "creat": ("open", (_HERE, 0, (os.O_WRONLY | os.O_CREAT | os.O_TRUNC,), 1)),
    "openat": ("open", (0, 1, 2, 3)),
    "fallocate": ("reserve", (3,)),
    "truncate": ("truncate", (0, 1)),
    "mkdir": ("mkdir", (_HERE, 0, 1)),
    "mkdirat": ("mkdir", (0, 1, 2)),
    "mknod": ("mknod", (_HERE, 0, 1)),
    "mknodat": ("mknod", (0, 1, 2)),
    "symlink": ("symlink", (0, _HERE, 1)),
    "symlinkat": ("symlink", (0, 1, 2)),
    "link": ("link", (_HERE, 0, _HERE, 1, (0,))),
    "linkat": ("link", (0, 1, 2, 3, 4)),
    "unlink": ("unlink", (_HERE, 0, (0,))),
    "rmdir": ("unlink", (_HERE, 0, (_AT_REMOVEDIR,))),
    "unlinkat": ("unlink", (0, 1, 2)),
    "rename": ("rename", (_HERE, 0, _HERE, 1, (0,))),
    "renameat": ("rename", (0, 1, 2, 3, (0,))),
    "renameat2": ("rename", (0, 1, 2, 3, 4)),
}


class NotOurs(Exception):
    """The call is for the kernel to make or to refuse."""


@frozen
class _Spot:
    """A name in an open folder, with its real path, and what is there now."""

    folder: int
    name: str
    path: str
    status: os.stat_result | None
    slash: str = ""  # if the caller wrote one after the name

    @property
    def as_written(self) -> str:
        """The name for a call that follows no link. The kernel then knows what the slash means."""
        return self.name + self.slash

    def has(self, is_kind: Callable[[int], bool]) -> bool:
        return self.status is not None and is_kind(self.status.st_mode)


class Call:
    """One call. `end` must follow `make`."""

    def __init__(self, writer: "Writer", caller: Caller, walls: Walls, owner: int) -> None:
        self._writer, self._caller, self._walls, self._owner = writer, caller, walls, owner
        self._descriptors: list[int] = []
        self._changed: list[str] = []
        self._files, self._guards = writer.open_files, writer.guards(walls)

    def make(self) -> int:
        call, registers = self._caller.call, self._caller.arguments
        if call not in _FORMS:
            return self._change_metadata()
        name, places = _FORMS[call]
        arguments = [registers[p] if isinstance(p, int) else p[0] for p in places]
        return getattr(self, f"_{name}")(*arguments) or 0

    def end(self) -> None:
        os.umask(0o077)
        for fd in self._descriptors:
            os.close(fd)
        self._note_what_is_left()

    def _note_what_is_left(self) -> None:
        """Tell the ledger what the call has left, whether or not it failed.

        This must come before the caller goes on. What is at a path after that may be the user's.
        """
        changed, self._changed = self._changed, []
        for path in changed:
            assert self._writer.ledger
            status = status_at(path)
            trace = status and (self._files.trace_of(status) or Trace(Sighting.of(status, path)))
            self._writer.ledger.after(path, trace or Trace(None), self._owner)

    # Files' contents

    def _open(self, folder: int, address: int, flags: int, mode: int) -> int:
        flags, path = flags & 0x7FFFFFFF, self._caller.text(address)
        if flags & os.O_PATH or (path.endswith(b"/") and not flags & os.O_DIRECTORY):
            raise NotOurs
        if self._walls.brokers_terminals and TERMINAL.fullmatch(path):
            return self._caller.give(open_terminal(path, flags), flags)
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            spot = _Spot(self._folder(folder, path, is_ours=True)[0], ".", "", None)
        else:
            is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
            spot = self._find(folder, path, follow=not (flags & os.O_NOFOLLOW or is_exclusive))
            if spot.status and is_exclusive:
                raise FileExistsError(errno.EEXIST, "it exists")
            if spot.has(stat.S_ISDIR) or spot.has(stat.S_ISLNK):
                raise NotOurs
            if spot.status and not spot.has(stat.S_ISREG):  # a pipe waits for its other end
                raise MustWait(_opening_slowly(spot, flags))
            if not spot.status and not flags & os.O_CREAT:
                raise FileNotFoundError(errno.ENOENT, "no such file")
        fd = self._open_file(spot, flags, mode)
        self._note_what_is_left()
        return self._caller.give(fd, flags)

    def _open_file(self, spot: _Spot, flags: int, mode: int) -> int:
        is_nameless = not spot.path
        writes = flags & (os.O_ACCMODE | os.O_TRUNC)
        if spot.status and not writes:
            return os.open(spot.name, flags | os.O_NOFOLLOW, dir_fd=spot.folder)
        self._writer.check_room()
        if spot.status and not os.access(
            spot.name, os.W_OK, dir_fd=spot.folder, effective_ids=True
        ):
            raise PermissionError(errno.EACCES, "the file is read-only")
        # libgit2 makes a repository's settings empty, and then fills them by a rename. With a
        # descriptor that cannot write, that needs no yes.
        is_empty = not spot.status and not flags & os.O_EXCL and is_first_settings_file(spot.path)
        flags &= ~os.O_ACCMODE if is_empty else -1
        had_writers = False
        if not is_nameless:
            self._prepare(spot, is_guarded=not is_empty)
            flags |= os.O_NOFOLLOW
        if spot.status and not is_nameless:
            handle = self._held(os.open(spot.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=spot.folder))
            had_writers = bool(has_writers(handle))
        withheld = 0 if spot.status else _OWNER & ~mode  # until it is watched, which needs reading
        mode = 0 if spot.status else self._under_umask(mode & 0o777 | _OWNER)
        fd = os.open(spot.name, flags, mode, dir_fd=spot.folder)
        try:
            if flags & os.O_ACCMODE:
                blocks = spot.status.st_blocks if spot.status else 0
                self._files.add(fd, spot.folder, blocks, self._owner, had_writers=had_writers)
            if withheld:
                os.fchmod(fd, os.fstat(fd).st_mode & 0o777 & ~withheld)
        except OSError:
            os.close(fd)
            raise
        self._files.count(0 if spot.status else _BLOCKS_OF_A_NAME)
        return fd

    def _truncate(self, address: int, length: int) -> None:
        spot = self._find(AT_FDCWD, self._caller.text(address), follow=True)
        if not spot.has(stat.S_ISREG):
            raise NotOurs
        self._writer.check_room(length)
        with closing(self._open_file(spot, os.O_WRONLY, 0)) as fd:
            os.ftruncate(fd, length)

    def _reserve(self, length: int) -> None:
        """Check that there is room for `fallocate`, which takes it faster than a look can see."""
        self._files.take_events()
        self._files.measure(every=False)
        self._writer.check_room(length, more=length)
        self._files.bytes_promised += length
        raise NotOurs

    def _change_metadata(self) -> int:
        """Change a mode, an owner or times. Landlock knows nothing of those, so none is left."""
        caller, call = self._caller, self._caller.call
        folder, address, values, flags = _decode_metadata(call, list(caller.arguments))
        path = caller.text(address)
        times = _times(caller, values[0]) if "utime" in call else None
        if address and not path and not flags & _AT_EMPTY_PATH:
            raise FileNotFoundError(errno.ENOENT, "empty path")
        target = self._held(caller.open(path, folder, follow=not flags & _AT_SYMLINK_NOFOLLOW))
        real, status = os.readlink(path_of(target)), os.fstat(target)
        if not is_beneath(real, self._walls.write):
            raise PermissionError(errno.EPERM, "outside the sandbox")
        if status.st_nlink and is_beneath(real, self._walls.brokered):
            real = real if status_at(real) else min(self._names_of(real, status), default=real)
            spot = self._spot(self._held(os.open(os.path.dirname(real), os.O_PATH)), real)
            if not spot.status or not os.path.samestat(spot.status, status):
                raise PermissionError(errno.EPERM, "its only other names may be outside")
            self._prepare(spot, keeps_bytes=True, is_guarded="chmod" in call)
            target = self._held(os.open(spot.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=spot.folder))
        if "utime" in call:
            checked(libc.utimensat(AT_FDCWD, path_of(target).encode(), times, 0))
        elif "chown" in call:
            os.chown(path_of(target), signed(values[0]), signed(values[1]))
        elif stat.S_ISLNK(status.st_mode):
            raise OSError(errno.ENOTSUP, "links have no mode")
        else:
            mask = 0o7777 if stat.S_ISDIR(status.st_mode) else 0o1777
            os.chmod(path_of(target), values[0] & mask)
        return 0

    def _prepare(self, spot: _Spot, *, keeps_bytes: bool = False, is_guarded: bool = True) -> None:
        """Get ready to change a file in place, under each name that it has in the sandbox.

        If it has a name outside too, as a package has in uv's cache, this name gets a copy.
        """
        names, status = [spot.path], spot.status
        is_shared = False
        if status and status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
            is_shared = len(inside := self._names_of(spot.path, status)) < status.st_nlink
            names = names if is_shared else inside
        for name in names if is_guarded and not spot.has(stat.S_ISDIR) else ():
            new = name if keeps_bytes else None  # git tries a mode on its settings
            self._writer.require_yes(name, self._guards.objection(name, new=new))
        for name in names:
            self._changing(name, status, keeps_bytes=keeps_bytes)
        if is_shared and spot.path not in self._walls.brokered:  # else the user named this file
            self._replace_by_copy(spot)

    def _replace_by_copy(self, spot: _Spot) -> None:
        """Give a name a file of its own, with the same bytes, mode, metadata and times."""
        assert spot.status
        draft, folder = f".addenda-{os.urandom(6).hex()}", spot.folder
        only_new = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with (
                open(os.open(spot.name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as old,
                open(os.open(draft, only_new, dir_fd=folder), "wb") as new,
            ):
                os.fchmod(new.fileno(), spot.status.st_mode & 0o777)
                shutil.copyfileobj(old, new)
            self._writer.copy_metadata(spot.path, os.path.join(os.path.dirname(spot.path), draft))
            os.utime(draft, ns=(spot.status.st_atime_ns, spot.status.st_mtime_ns), dir_fd=folder)
            os.replace(draft, spot.name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=folder)

    def _names_of(self, path: str, status: os.stat_result) -> list[str]:
        """A file's names in the sandbox's folders. Those are searched at most once in a step."""
        writer = self._writer

        def known() -> list[str]:
            names = writer.names.get(status.st_ino, set()) | {path}
            return [n for n in names if (now := status_at(n)) and os.path.samestat(now, status)]

        if len(known()) < status.st_nlink and not writer.has_searched:
            writer.has_searched = True
            for entry in (entry for root in self._walls.brokered for entry in _beneath(root)):
                writer.names.setdefault(entry.inode(), set()).add(entry.path)
        return known()

    # Names

    def _mkdir(self, folder: int, address: int, mode: int) -> None:
        spot = self._new(folder, address, is_folder=True)
        os.mkdir(spot.name, self._under_umask(mode & 0o1777), dir_fd=spot.folder)
        self._files.count(os.lstat(spot.name, dir_fd=spot.folder).st_blocks)

    def _mknod(self, folder: int, address: int, mode: int) -> None:
        if stat.S_IFMT(mode) not in (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
            raise NotOurs
        spot, mode = self._new(folder, address), stat.S_IFMT(mode) | mode & 0o777
        os.mknod(spot.as_written, self._under_umask(mode), dir_fd=spot.folder)

    def _symlink(self, target: int, folder: int, address: int) -> None:
        spot = self._new(folder, address)
        os.symlink(self._caller.text(target), spot.as_written, dir_fd=spot.folder)

    def _link(self, old_folder: int, old: int, folder: int, address: int, flags: int) -> None:
        path = self._caller.text(old)
        if not path and not flags & _AT_EMPTY_PATH:
            raise NotOurs
        follow = bool(flags & _AT_SYMLINK_FOLLOW)
        source = self._held(self._caller.open(path, signed(old_folder), follow=follow))
        real = os.readlink(path_of(source))
        if not is_beneath(real, self._walls.brokered):
            raise NotOurs
        spot = self._new(folder, address)
        os.link(path_of(source), spot.as_written, dst_dir_fd=spot.folder, follow_symlinks=True)
        self._writer.names.setdefault(os.fstat(source).st_ino, set()).update((real, spot.path))

    def _new(self, folder: int, address: int, *, is_folder: bool = False) -> _Spot:
        """Get ready to make a name."""
        spot = self._find(folder, self._caller.text(address))
        if spot.status:
            raise FileExistsError(errno.EEXIST, "it exists")
        self._writer.check_room()
        if not is_folder:
            self._writer.require_yes(spot.path, self._guards.objection(spot.path))
        self._changing(spot.path, None)
        self._files.count(_BLOCKS_OF_A_NAME)
        return spot

    def _unlink(self, folder: int, address: int, flags: int) -> None:
        spot = self._find(folder, self._caller.text(address))
        if not spot.status:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        self._changing(spot.path, spot.status)
        (os.rmdir if flags & _AT_REMOVEDIR else os.unlink)(spot.as_written, dir_fd=spot.folder)
        self._count_as_gone(spot.status)

    def _rename(self, old_folder: int, old: int, new_folder: int, new: int, flags: int) -> None:
        source = self._find(old_folder, self._caller.text(old))
        target, flags = self._find(new_folder, self._caller.text(new)), signed(flags)
        if not source.status:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        if flags & ~(_NO_REPLACE | _EXCHANGE) or target.path.startswith(f"{source.path}/"):
            raise OSError(errno.EINVAL, "no such move")
        if flags & _NO_REPLACE and target.status:
            raise FileExistsError(errno.EEXIST, "it exists")
        if os.fstat(source.folder).st_dev != os.fstat(target.folder).st_dev:
            raise OSError(errno.EXDEV, "another file system")
        pairs = [(source, target), (target, source)] if flags & _EXCHANGE else [(source, target)]
        moves = [move for pair in pairs for move in self._checked_moves(*pair)]
        for changed in dict.fromkeys(path for move in moves for path in move):
            self._changing(changed, status_at(changed))
        if not flags and _is_new_version(source.status, target.status):
            self._writer.copy_metadata(target.path, source.path)
        old_name, new_name = (os.fsencode(spot.as_written) for spot in (source, target))
        syscall("renameat2", source.folder, old_name, target.folder, new_name, flags)
        if target.status and not flags and not os.path.samestat(source.status, target.status):
            self._count_as_gone(target.status)
        if source.status.st_ino in self._writer.names:
            self._writer.names[source.status.st_ino].add(target.path)
        if source.has(stat.S_ISDIR) or flags & _EXCHANGE:
            self._guards.forget()

    def _checked_moves(self, source: _Spot, target: _Spot) -> Iterator[tuple[str, str]]:
        """The old and new path of all that a rename moves, once the guards have passed each."""

        def find(path: str) -> str:
            is_moved = is_beneath(path, [target.path])
            return source.path + path.removeprefix(target.path) if is_moved else path

        beneath = _beneath(source.path, strict=True) if source.has(stat.S_ISDIR) else ()
        for old in (source.path, *(entry.path for entry in beneath)):
            new = target.path + (tail := old.removeprefix(source.path))
            yield old, new
            if stat.S_ISDIR((status := os.lstat(old)).st_mode):
                continue
            if not (objection := self._guards.objection(new, find=find)):
                continue
            if "/." in tail and self._guards.objection(old):  # a whole project is being moved
                continue
            if stat.S_ISREG(status.st_mode) and not self._guards.objection(new, new=old, find=find):
                # No descriptor or other name may change it once it has passed.
                self._changing(old, status)
                with closing(os.open(os.path.dirname(old), os.O_PATH)) as folder:
                    self._replace_by_copy(self._spot(folder, old))
                objection = self._guards.objection(new, new=old, find=find)
            self._writer.require_yes(new, objection)

    def _count_as_gone(self, status: os.stat_result) -> None:
        is_freed = stat.S_ISDIR(status.st_mode) or status.st_nlink == 1
        is_freed &= not self._files.trace_of(status)
        self._files.count(-_BLOCKS_OF_A_NAME - status.st_blocks * is_freed)

    # The ledger

    def _changing(
        self, path: str, status: os.stat_result | None, *, keeps_bytes: bool = False
    ) -> None:
        """Have the ledger note what is at `path` now, and again once the call has been made."""
        if (
            not status
            and is_beneath(path, self._walls.guarded)
            and is_named_as_secret(os.path.basename(path))
        ):
            self._writer.announce_secrets(path)
        if status and self._files.trace_of(status):
            self._files.take_events(decide=True)
        self._writer.keep(path, status, keeps_bytes=keeps_bytes)
        if (ledger := self._writer.ledger) and path in ledger:
            self._changed.append(path)

    # Paths

    def _find(self, start: int, path: bytes, *, follow: bool = False) -> _Spot:
        """Resolve one of the caller's paths. Raises `NotOurs` unless the sandbox may change it."""
        start, path = signed(start), self._caller.own_path(path)
        for _ in range(_MOST_LINKS):
            above, slash, name = path.rstrip(b"/").rpartition(b"/")
            if name in (b"", b".", b"..") or (follow and path.endswith(b"/")):
                break
            folder, real = self._folder(start, above + slash)
            spot = self._spot(folder, f"{real.rstrip('/')}/{os.fsdecode(name)}")
            if follow and spot.has(stat.S_ISLNK):
                if real.startswith("/proc/") and (nameless := self._nameless(spot)):
                    return nameless
                link = os.fsencode(os.readlink(spot.name, dir_fd=folder))
                path = self._caller.own_path(os.path.join(os.fsencode(real), link))
            elif is_beneath(spot.path if follow and spot.status else real, self._walls.brokered):
                return evolve(spot, slash="/") if path.endswith(b"/") else spot
            else:
                break
        raise NotOurs

    def _nameless(self, link: _Spot) -> _Spot | None:
        """The spot for a descriptor's link in /proc, if its file has lost its name."""
        if not (real := os.readlink(link.name, dir_fd=link.folder)).endswith(" (deleted)"):
            return None
        handle = self._held(os.open(link.name, os.O_PATH, dir_fd=link.folder))
        status, real = os.fstat(handle), os.readlink(path_of(handle))
        if status.st_nlink or not stat.S_ISREG(status.st_mode):
            raise NotOurs
        if not is_beneath(real, self._walls.brokered):
            raise NotOurs
        return _Spot(link.folder, path_of(handle), "", status)

    def _folder(self, start: int, path: bytes, *, is_ours: bool = False) -> tuple[int, str]:
        folder = self._held(self._caller.open(path, signed(start)))
        real = os.readlink(path_of(folder))
        if is_ours and not is_beneath(real, self._walls.brokered):
            raise NotOurs
        return folder, real

    def _spot(self, folder: int, path: str) -> _Spot:
        name = path.rpartition("/")[2]
        try:
            return _Spot(folder, name, path, os.lstat(name, dir_fd=folder))
        except FileNotFoundError:
            return _Spot(folder, name, path, None)

    def _under_umask(self, mode: int) -> int:
        """Take the caller's umask until the call ends, for the kernel to apply. Returns `mode`."""
        os.umask(self._caller.umask())
        return mode

    def _held(self, fd: int) -> int:
        self._descriptors.append(fd)
        return fd


def _opening_slowly(spot: _Spot, flags: int) -> Wait:
    handle = os.open(spot.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=spot.folder)

    def open_it(caller: Caller) -> int:
        safe = flags & ~(os.O_CREAT | os.O_NOFOLLOW) | os.O_NOCTTY | os.O_NONBLOCK
        with closing(handle):
            while True:
                caller.check_still_waiting()
                try:
                    fd = os.open(path_of(handle), safe)
                    os.set_blocking(fd, not flags & os.O_NONBLOCK)
                    return caller.give(fd, flags)
                except OSError as error:
                    lacks_reader = error.errno == errno.ENXIO and spot.has(stat.S_ISFIFO)
                    if flags & os.O_NONBLOCK or not lacks_reader:
                        raise
                time.sleep(0.005)

    return open_it


def _beneath(top: str, *, strict: bool = False) -> Iterator[os.DirEntry[str]]:
    """All that is under a folder, parents first. With `strict`, one that is unreadable raises."""
    pending = [top]
    for folder in pending:
        with contextlib.suppress(*([] if strict else [OSError])), os.scandir(folder) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)


def _is_new_version(new: os.stat_result, old: os.stat_result | None) -> bool:
    """Whether a file that replaces another has just been written, with the other's mode and owner.

    Editors save like that. In the sandbox they cannot copy the extended attributes themselves, nor
    an owner or a group that a user namespace hides.
    """
    if not old or not stat.S_ISREG(new.st_mode) or new.st_nlink > 1:
        return False
    has_owner = old.st_uid in (new.st_uid, _UNMAPPED) and old.st_gid in (new.st_gid, _UNMAPPED)
    is_fresh = time.time() - new.st_mtime < _JUST_WRITTEN_SECONDS
    return new.st_mode == old.st_mode and has_owner and is_fresh


def _decode_metadata(call: str, arguments: Sequence[int]) -> tuple[int, int, Sequence[int], int]:
    """Decode any metadata call as (folder descriptor, address of the path, new values, flags)."""
    first, second = arguments[:2]
    if call in ("fchmod", "fchown"):
        return signed(first), 0, arguments[1:], 0
    if call in ("chmod", "chown", "lchown", "utime", "utimes"):
        if not first:
            raise OSError(errno.EFAULT, "no path")
        return AT_FDCWD, first, arguments[1:], _AT_SYMLINK_NOFOLLOW if call == "lchown" else 0
    flags_at = {"fchmodat2": 3, "utimensat": 3, "fchownat": 4}.get(call)
    return signed(first), second, arguments[2:], arguments[flags_at] if flags_at else 0


def _times(caller: Caller, address: int) -> bytes | None:
    """The caller's two times as `utimensat` takes them. None means now."""
    if not address:
        return None
    if caller.call == "utime":
        accessed, modified = struct.unpack("2q", caller.memory(address, 16))
        return struct.pack("4q", accessed, 0, modified, 0)
    a, a_part, m, m_part = struct.unpack("4q", caller.memory(address, 32))
    to_nanoseconds = 1 if caller.call == "utimensat" else 1000
    return struct.pack("4q", a, a_part * to_nanoseconds, m, m_part * to_nanoseconds)
