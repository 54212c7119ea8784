"""The broker's calls on sockets. It makes each connection itself, to an address that it has judged.

A namespace hides the host's ports, but not its Unix sockets, which are files. So one of those is
reached only if the kernel says that a process of this sandbox is listening on it.

Without a namespace, the sandbox shares the host's loopback. It then reaches only the ports on which
it listens itself. A port that it asks for by number is put on an address of its own, so that it
takes none of the host's, and gets no connection that was meant for the host.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator

from addenda.sandbox._walls import _tree
from addenda.sandbox._walls._callers import Caller, closing, path_of, signed
from addenda.sandbox._walls._descriptors import Copies
from addenda.sandbox._walls._linux import checked, libc

Address = tuple[str, int]

_LONGEST_ADDRESS, _SO_BINDTODEVICE = 128, 25
_ANYWHERE = ("0.0.0.0", "::")
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP, _LISTENING = 4, 20, 0x301, 1 << 10
_SHOW_NAME_AND_FILE, _NAME, _FILE = 3, 0, 1
_HEADER, _ABOUT, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("4xI8x"), struct.Struct("HH")


class Sockets:
    """Makes one sandbox's calls on sockets.

    With `is_on_hosts_loopback` it keeps the sandbox to its own ports and to `open_addresses`.
    """

    def __init__(self, copies: Copies) -> None:
        self.copies = copies
        self.is_on_hosts_loopback = False
        self.open_addresses: set[Address] = set()
        self.for_ipv4 = self.for_ipv6 = "127.0.0.1"  # until they are set by `own_loopback`

    def connect(self, caller: Caller) -> int:
        address = _address_given(caller)
        with contextlib.ExitStack() as stack:
            own = stack.enter_context(self._socket_of(caller))
            if own.family == socket.AF_UNIX:
                address = _own_unix_address(caller, address, stack)
            elif self.is_on_hosts_loopback:
                host, port = _internet_address(address)
                if (host, port) not in self.open_addresses:
                    host = self._own_address(host, port, stack)
                address = _address_for(own, host, port)
            try:
                checked(libc.connect(own.fileno(), address, len(address)))
            except BlockingIOError as error:
                if error.errno == errno.EINPROGRESS:
                    self.copies.let_go(own.fileno())
                raise
            if own.type != socket.SOCK_DGRAM:  # which may connect again
                self.copies.let_go(own.fileno())
        return 0

    def bind(self, caller: Caller) -> int | None:
        """Bind the caller's socket, or return None to leave that to the kernel."""
        self.copies.sweep()  # a copy of a closed socket would keep its port taken
        if not self.is_on_hosts_loopback:
            return None
        with self._socket_of(caller) as own:
            if own.family == socket.AF_UNIX:  # Landlock judges where its file may be
                return None
            host, port = _internet_address(address := _address_given(caller))
            if not _is_local(host):
                raise OSError(errno.EADDRNOTAVAIL, "it has only a loopback")
            if port:
                is_for_ipv6 = host == "::1" or (host == "::" and _is_only_ipv6(own))
                with contextlib.ExitStack() as stack, contextlib.suppress(ConnectionRefusedError):
                    self._own_address("::1" if is_for_ipv6 else "127.0.0.1", port, stack)
                    raise OSError(errno.EADDRINUSE, "the sandbox listens there")
                address = _address_for(own, self.for_ipv6 if is_for_ipv6 else self.for_ipv4, port)
            return checked(libc.bind(own.fileno(), address, len(address)))

    def listen(self, caller: Caller) -> int:
        try:
            with self._socket_of(caller) as own:
                is_watched = self.is_on_hosts_loopback and own.family != socket.AF_UNIX
                # It takes a capability to undo this, so no other machine can ever connect.
                if (
                    is_watched
                    and own.getsockopt(socket.SOL_SOCKET, _SO_BINDTODEVICE, 16) != b"lo\0"
                ):
                    own.setsockopt(socket.SOL_SOCKET, _SO_BINDTODEVICE, b"lo\0")
                checked(libc.listen(own.fileno(), signed(caller.arguments[1])))
                if is_watched:
                    self.copies.keep(own.fileno(), caller.link_to(signed(caller.arguments[0])))
                else:
                    self.copies.let_go(own.fileno())
        except OSError as error:
            if error.errno != errno.EISCONN:  # it listens already
                raise
        return 0

    def listening(self) -> list[Address]:
        """The addresses at which the sandbox's programs can be reached by TCP."""
        if not self.is_on_hosts_loopback:
            ports = _listening_ports() - {port for _, port in self.open_addresses}
            return [(host, port) for port in sorted(ports) for host in ("127.0.0.1", "::1")]
        with contextlib.ExitStack() as stack:
            names = sorted(_name_of(listener) for listener in self._listeners(stack))
        return [({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(h, h), port) for h, port in names]

    def _own_address(self, host: str, port: int, stack: contextlib.ExitStack) -> str:
        """Where the sandbox itself listens for this address.

        The listener is held open by `stack`, so that its port cannot pass to another meanwhile.
        """
        if not _is_local(host):
            raise OSError(errno.EPERM, "outside the sandbox")
        wants_ipv6 = ":" in host
        for listener in self._listeners(stack):
            at, its_port = _name_of(listener)
            takes_both = at == self.for_ipv4 or (at == "::" and not _is_only_ipv6(listener))
            is_ipv6 = ":" in at or at == self.for_ipv6
            fits = is_ipv6 == wants_ipv6 or (takes_both and listener.family == socket.AF_INET6)
            if its_port == port and (fits or at == host):
                return at if at not in _ANYWHERE else "::1" if wants_ipv6 else "127.0.0.1"
        raise OSError(errno.ECONNREFUSED, "nothing in the sandbox listens there")

    def _listeners(self, stack: contextlib.ExitStack) -> Iterator[socket.socket]:
        for fd in self.copies.sockets(stack):
            each = stack.enter_context(_borrowed(fd))
            is_listening = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if is_listening and each.family != socket.AF_UNIX:
                yield each

    @contextlib.contextmanager
    def _socket_of(self, caller: Caller) -> Iterator[socket.socket]:
        with closing(self.copies.take(caller, caller.arguments[0])) as fd, _borrowed(fd) as own:
            yield own


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    borrowed = socket.socket(fileno=fd)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def _is_only_ipv6(own: socket.socket) -> bool:
    return bool(own.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY))


def _is_local(host: str) -> bool:
    return host.startswith("127.") or host in ("::1", *_ANYWHERE)


def _name_of(own: socket.socket) -> Address:
    host, port = own.getsockname()[:2]
    return host.removeprefix("::ffff:"), port


def _address_given(caller: Caller) -> bytes:
    return caller.memory(caller.arguments[1], min(signed(caller.arguments[2]), _LONGEST_ADDRESS))


def _address_for(own: socket.socket, host: str, port: int) -> bytes:
    """An address as this socket takes it. One of IPv6 is first made to take those of IPv4."""
    head = struct.pack("H", own.family) + struct.pack("!H", port)
    if own.family == socket.AF_INET:
        return head + socket.inet_pton(own.family, host) + bytes(8)
    if ":" not in host and _is_only_ipv6(own):
        own.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    host = host if ":" in host else f"::ffff:{host}"
    return head + bytes(4) + socket.inet_pton(own.family, host) + bytes(4)


def _listening_ports() -> set[int]:
    """The TCP ports on which something listens, on the network that this process is in."""
    ports = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as lines:
            rows = (line.split() for line in lines)
            ports |= {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}
    return ports


def _internet_address(address: bytes) -> Address:
    (family,), (port,) = struct.unpack_from("H", address), struct.unpack_from("!H", address, 2)
    if family == socket.AF_INET:
        return socket.inet_ntop(family, address[4:8]), port
    if family == socket.AF_INET6:
        return socket.inet_ntop(family, address[8:24]).removeprefix("::ffff:"), port
    raise OSError(errno.EAFNOSUPPORT, "it is no internet address")


def _own_unix_address(caller: Caller, address: bytes, stack: contextlib.ExitStack) -> bytes:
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
    listening = {
        f"socket:[{inode}]" for inode, attribute in _unix_listeners() if attribute == wanted
    }
    if not listening or not listening <= _tree.files_beneath(os.getpid()).keys():
        raise OSError(errno.ECONNREFUSED, "nothing in the sandbox listens there")
    return address


def _unix_listeners() -> Iterator[tuple[int, tuple[int, bytes]]]:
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
