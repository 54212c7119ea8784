"""The broker's calls on sockets. It makes each connection itself, to an address that it has judged.

A namespace hides the host's ports, but not its Unix sockets, which are files. So one of those is
reached only if the kernel says that a process of this sandbox is listening on it.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Container, Iterator

from addenda.sandbox._walls import _tree
from addenda.sandbox._walls._callers import Caller, closing, path_of, signed
from addenda.sandbox._walls._linux import checked, libc, syscall

Address = tuple[str, int]

_LONGEST_ADDRESS = 128
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP, _LISTENING = 4, 20, 0x301, 1 << 10
_SHOW_NAME_AND_FILE, _NAME, _FILE = 3, 0, 1
_HEADER, _ABOUT, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("4xI8x"), struct.Struct("HH")


def can_be_seen() -> bool:
    """Whether the kernel lets a broker inspect sockets. Docker's default filter does not."""
    try:
        with closing(syscall("pidfd_open", os.getpid(), 0)) as process:
            os.close(syscall("pidfd_getfd", process, process, 0))
        next(_listeners(), None)
    except OSError:
        return False
    return True


def connect(caller: Caller, open_addresses: Container[Address] | None, sandbox: int) -> None:
    """Connect the caller's socket, if the address is one that it may reach.

    `open_addresses` is None where TCP and UDP may go anywhere. `sandbox` is the pid of the
    sandbox's first warden.
    """
    fd, pointer, size = caller.arguments[:3]
    address = caller.memory(pointer, min(signed(size), _LONGEST_ADDRESS))
    with contextlib.ExitStack() as stack:
        copy = stack.enter_context(closing(caller.descriptor(fd)))
        if _family_of(copy) == socket.AF_UNIX:
            address = _own_unix_address(caller, address, sandbox, stack)
        elif open_addresses is not None and _internet_address(address) not in open_addresses:
            raise OSError(errno.EPERM, "outside the sandbox")
        checked(libc.connect(copy, address, len(address)))


def listen(caller: Caller) -> None:
    """Make the caller's `listen` call, but only on a Unix socket.

    This is for a sandbox with no network of its own, whose ports would be the host's.
    """
    with closing(caller.descriptor(caller.arguments[0])) as copy:
        if _family_of(copy) != socket.AF_UNIX:
            raise OSError(errno.EPERM, "no loopback of its own")
        checked(libc.listen(copy, signed(caller.arguments[1])))


def listening_ports() -> set[int]:
    """The TCP ports on which something listens, on the network that this process is in."""
    ports = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as lines:
            rows = (line.split() for line in lines)
            ports |= {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}
    return ports


def _family_of(fd: int) -> int:
    borrowed = socket.socket(fileno=fd)
    borrowed.detach()
    return borrowed.family


def _internet_address(address: bytes) -> Address | None:
    (family,), (port,) = struct.unpack_from("H", address), struct.unpack_from("!H", address, 2)
    if family == socket.AF_INET:
        return socket.inet_ntop(family, address[4:8]), port
    if family == socket.AF_INET6:
        return socket.inet_ntop(family, address[8:24]).removeprefix("::ffff:"), port
    return None


def _own_unix_address(
    caller: Caller, address: bytes, sandbox: int, stack: contextlib.ExitStack
) -> bytes:
    """Check that a process of the sandbox listens at this Unix address.

    Returns an address of the same socket that the caller cannot redirect to another.
    """
    family, name = address[:2], address[2:]
    if name.startswith(b"\0"):
        wanted = _NAME, name
    else:
        handle = stack.enter_context(closing(caller.open(name.partition(b"\0")[0])))
        status, address = os.fstat(handle), family + path_of(handle).encode()
        device = os.major(status.st_dev) << 20 | os.minor(status.st_dev)
        wanted = _FILE, struct.pack("II", status.st_ino & 0xFFFFFFFF, device)
    listening = {f"socket:[{inode}]" for inode, attribute in _listeners() if attribute == wanted}
    if not listening or not listening <= _tree.files_beneath(sandbox):
        raise OSError(errno.ECONNREFUSED, "nothing in the sandbox listens there")
    return address


def _listeners() -> Iterator[tuple[int, tuple[int, bytes]]]:
    """The inode of each listening Unix socket, once with its name and once with its file."""
    request = struct.pack("BBHIII8x", socket.AF_UNIX, 0, 0, _LISTENING, 0, _SHOW_NAME_AND_FILE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                body, data = data[_HEADER.size : length], data[_padded(length) :]
                if kind != _BY_FAMILY:  # the end, with 0 or an error
                    if code := struct.unpack_from("i", body)[0]:
                        raise OSError(-code, os.strerror(-code))
                    return
                (inode,), attributes = _ABOUT.unpack_from(body), body[_ABOUT.size :]
                while attributes:
                    length, kind = _ATTRIBUTE.unpack_from(attributes)
                    yield inode, (kind, attributes[_ATTRIBUTE.size : length])
                    attributes = attributes[_padded(length) :]


def _padded(length: int) -> int:
    return (length + 3) // 4 * 4
