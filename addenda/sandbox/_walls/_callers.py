"""A confined process that waits in a system call, as the broker sees it."""

import contextlib
import fcntl
import os
import re
import struct
from collections.abc import Callable, Iterator

from attrs import frozen

AT_FDCWD = -100
_STILL_WAITING, _ADD_DESCRIPTOR = 0x40082102, 0x40182103
_AND_END_CALL = 2
_CAN_END_CALL = not os.uname().release.startswith("5.13.")  # the first Linux with Landlock
_STREAMS = {b"/dev/stdin": b"/dev/fd/0", b"/dev/stdout": b"/dev/fd/1", b"/dev/stderr": b"/dev/fd/2"}
_OWN_PROC = re.compile(rb"^/proc/(self|thread-self)/|^/dev/(?=fd/)")
_LONGEST_PATH = 4096


Wait = Callable[["Caller"], int | None]


class MustWait(Exception):
    """A call needs something slow, which must not hold up the broker.

    `wait` gives the call's result, or None if the call is then to be judged again.
    """

    def __init__(self, wait: Wait) -> None:
        self.wait = wait


@frozen
class Caller:
    """A thread that waits in a system call for the broker's answer.

    Its process's other threads can change its memory and its descriptors at any time. So what must
    be safe is done by the broker itself, on its own copy of each.
    """

    listener: int
    ticket: int
    thread: int
    call: str
    arguments: tuple[int, ...]
    shared_memory: str | None = None  # the folder that stands for its /dev/shm, if one does

    def check_still_waiting(self) -> None:
        """Raises unless all that was read so far came from this caller, and not a reused id."""
        fcntl.ioctl(self.listener, _STILL_WAITING, struct.pack("Q", self.ticket))

    def memory(self, address: int, size: int) -> bytes:
        return self._read("mem", size, address)

    def text(self, address: int, longest: int = _LONGEST_PATH) -> bytes:
        return self.memory(address, longest).partition(b"\0")[0] if address else b""

    def process(self) -> int:
        return int(self._status(b"Tgid"))

    def umask(self) -> int:
        return int(self._status(b"Umask"), 8)

    def give(self, fd: int, flags: int) -> int:
        """Hand the caller `fd`, which was opened with `flags`. Returns its number there.

        It is quickest to end the call in the same step. But a program cannot be run while anyone
        has it open for writing, so the caller of such a file must wait until ours is closed.
        """
        try:
            how = 0 if os.fstat(fd).st_mode & 0o111 or not _CAN_END_CALL else _AND_END_CALL
            request = struct.pack("QIIII", self.ticket, how, fd, 0, flags & os.O_CLOEXEC)
            return int(fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, bytearray(request)))
        finally:
            os.close(fd)

    def finds(self, path: bytes) -> bool:
        """Whether `path` leads to something for the caller."""
        return bool(path) and os.access(self._reaching(path, AT_FDCWD), os.F_OK)

    def link_to(self, fd: int) -> str:
        """The link in /proc to one of the caller's descriptors."""
        return f"/proc/{self.thread}/fd/{fd}"

    def open(self, path: bytes, folder: int = AT_FDCWD, *, follow: bool = True) -> int:
        """Open a handle on the file that `path` means to the caller. An empty path is `folder`."""
        mode = os.O_PATH | (0 if follow or not path else os.O_NOFOLLOW)
        return os.open(self._reaching(path, folder), mode)

    def own_path(self, path: bytes) -> bytes:
        """Rewrite a path to the caller's descriptors or shared memory, so that it is not ours."""
        if not path.startswith((b"/proc/", b"/dev/")):
            return path
        if self.shared_memory and path.startswith(b"/dev/shm/"):
            return os.fsencode(self.shared_memory) + path.removeprefix(b"/dev/shm")
        return _OWN_PROC.sub(b"/proc/%d/" % self.thread, _STREAMS.get(path, path))

    def _reaching(self, path: bytes, folder: int) -> bytes:
        if path.startswith(b"/"):
            return self.own_path(path)
        start = b"cwd" if folder == AT_FDCWD else b"fd/%d" % folder
        return b"/proc/%d/%s%s" % (self.thread, start, path and b"/" + path)

    def _status(self, name: bytes) -> bytes:
        return self._read("status", 512, 0).partition(b"\n%s:" % name)[2].split()[0]

    def _read(self, name: str, size: int, offset: int) -> bytes:
        fd = os.open(f"/proc/{self.thread}/{name}", os.O_RDONLY)
        try:
            return os.pread(fd, size, offset)
        finally:
            os.close(fd)


def can_be_read() -> bool:
    """Whether a broker may read its callers' memory. Yama's two strictest settings forbid that."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as scope:
        return int(scope.read()) < 2
    return True


def path_of(handle: int) -> str:
    """A path that leads to this very file, whatever is renamed meanwhile."""
    return f"/proc/self/fd/{handle}"


def signed(register: int) -> int:
    return ((register & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
