"""A confined process that waits in a system call, as the broker sees it."""

import contextlib
import errno
import fcntl
import os
import re
import struct
from collections.abc import Iterator

from attrs import frozen

from addenda.sandbox._walls._linux import syscall

AT_FDCWD = -100
_STILL_WAITING = 0x40082102
_OWN_PROC = re.compile(rb"^/proc/(self|thread-self)/|^/dev/(?=fd/)")
_LONGEST_PATH = 4096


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

    def check_still_waiting(self) -> None:
        """Raises unless all that was read so far came from this caller, and not a reused id."""
        fcntl.ioctl(self.listener, _STILL_WAITING, struct.pack("Q", self.ticket))

    def memory(self, address: int, size: int) -> bytes:
        with closing(os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)) as memory:
            return os.pread(memory, size, address)

    def text(self, address: int, longest: int = _LONGEST_PATH) -> bytes:
        return self.memory(address, longest).partition(b"\0")[0] if address else b""

    def process(self) -> int:
        with open(f"/proc/{self.thread}/status", "rb") as status:
            return int(status.read().partition(b"\nTgid:")[2].split()[0])

    def descriptor(self, register: int) -> int:
        """Copy the caller's descriptor whose number is in `register`."""
        with closing(syscall("pidfd_open", self.process(), 0)) as process:
            self.check_still_waiting()
            return syscall("pidfd_getfd", process, signed(register), 0)

    def open(self, path: bytes, folder: int = AT_FDCWD, *, follow: bool = True) -> int:
        """Open a handle on the file that `path` means to the caller. An empty path is `folder`."""
        path = _OWN_PROC.sub(b"/proc/%d/" % self.thread, path)
        mode = os.O_PATH | (0 if follow else os.O_NOFOLLOW)
        if path.startswith(b"/"):
            return os.open(path, mode)
        start = "cwd" if folder == AT_FDCWD else f"fd/{folder}"
        handle = os.open(f"/proc/{self.thread}/{start}", os.O_PATH)
        if not path:
            return handle
        with closing(handle):
            return os.open(path, mode, dir_fd=handle)


def path_of(handle: int) -> str:
    """A path that leads to this very file, whatever is renamed meanwhile."""
    return f"/proc/self/fd/{handle}"


def check_beneath(handle: int, roots: tuple[str, ...]) -> None:
    real = os.readlink(path_of(handle))
    if not any(f"{real}/".startswith(root.rstrip("/") + "/") for root in roots):
        raise OSError(errno.EPERM, "outside the sandbox")


def signed(register: int) -> int:
    return ((register & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
