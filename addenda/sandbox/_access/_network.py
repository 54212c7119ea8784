"""The hosts that a sandbox may reach, and the proxy that is its only way to them.

The proxy runs in the host, on sockets that listen on the sandbox's loopback. Programs find it by
the usual environment variables. One that ignores them reaches nothing, since the kernel gives it no
other route.
"""

import contextlib
import functools
import ipaddress
import re
import socket
import threading
from collections.abc import Callable, Iterable, Sequence

from attrs import frozen

from addenda._util.log import ignoring
from addenda.errors import ConfigError

IP = ipaddress.IPv4Address | ipaddress.IPv6Address

_ENTRY = re.compile(r"(?:\[(?P<v6>[^]]+)]|(?P<name>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"(?:\*\.)?[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63}){0,30}")

_MOST_CONNECTIONS = 128
_CONNECT_SECONDS = 30


@frozen
class Host:
    """A host's name, `*.name` for all beneath it, or an address. No port means every port."""

    name: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Host":
        with ignoring(ValueError, TypeError):
            if address := _address(text.strip()):
                return cls(str(address))
            if found := _ENTRY.fullmatch(text.strip()):
                port = int(found["port"]) if found["port"] else None
                name = (found["v6"] or found["name"]).rstrip(".").encode("idna").decode().lower()
                if port is None or 0 < port < 65536:
                    if address := _address("127.0.0.1" if name == "localhost" else name):
                        return cls(str(address), port)
                    if _NAME.fullmatch(name):
                        return cls(name, port)
        raise ConfigError(
            f"{text!r:.80} is not a host; write a name or an address, such as example.com, "
            "*.example.com or 127.0.0.1:8080, with no scheme or path"
        )

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name

    @property
    def is_loopback(self) -> bool:
        return bool((address := _address(self.name)) and address.is_loopback)

    def covers(self, other: "Host") -> bool:
        is_beneath = self.name.startswith("*.") and other.name.endswith(self.name[1:])
        is_named = self.name == other.name or (is_beneath and not _address(other.name))
        return is_named and self.port in (None, other.port)


class NotAllowed(Exception):
    """A request is for a host that is not allowed. `missing` is the entry that would allow it."""

    def __init__(self, missing: Host) -> None:
        self.missing = missing


def addresses_of(wanted: Host, allowed: Sequence[Host]) -> list[str]:
    """The addresses at which `wanted` may be reached. Raises `NotAllowed` if there are none.

    A name is looked up once, here, so it cannot change after it is judged. One that is not allowed
    is never looked up, since the lookup itself could carry data out.
    """
    if not any(entry.covers(wanted) for entry in allowed):
        raise NotAllowed(wanted)
    found = socket.getaddrinfo(wanted.name, wanted.port, type=socket.SOCK_STREAM)
    addresses = list(filter(None, (_address(str(each[4][0])) for each in found)))
    usable = [
        str(address)
        for address in addresses
        if (address.is_global and not address.is_multicast)
        or any(entry.covers(Host(str(address), wanted.port)) for entry in allowed)
    ]
    if not usable:
        raise NotAllowed(Host(str(addresses[0]), wanted.port))
    return usable


def _address(text: str) -> IP | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


# The proxy


class Proxy:
    """Passes a sandbox's connections on to the hosts in `allowed`, which may grow at any time.

    `on_refusal` is called with each entry that a request lacked.
    """

    def __init__(self, allowed: Iterable[Host], on_refusal: Callable[[Host], None]) -> None:
        self.allowed = list(allowed)
        self._on_refusal = on_refusal
        self._room = threading.Semaphore(_MOST_CONNECTIONS)
        self._sockets: set[socket.socket] = set()
        self._listeners: list[socket.socket] = []

    def serve(self, listener: socket.socket, only_to: Host | None = None) -> None:
        """Take HTTP requests from `listener`; or pass all its bytes on, `only_to` one host."""
        self._listeners.append(listener)
        _in_background(self._accept, listener, only_to)

    def close(self) -> None:
        for each in (*self._listeners, *self._sockets):
            with ignoring(OSError):
                each.shutdown(socket.SHUT_RDWR)  # which wakes the thread that waits on it
        for listener in self._listeners:
            listener.close()

    def _accept(self, listener: socket.socket, only_to: Host | None) -> None:
        with ignoring(OSError):
            while self._room.acquire():
                _in_background(self._attend, listener.accept()[0], only_to)

    def _attend(self, client: socket.socket, only_to: Host | None) -> None:
        from addenda.sandbox._access._proxy_http import answer  # most sandboxes never need h11

        with contextlib.ExitStack() as stack, ignoring(OSError):
            stack.callback(self._room.release)
            self._track(client, stack)
            connect = functools.partial(self._connect, stack)
            if upstream := connect(only_to) if only_to else answer(client, connect):
                _relay(client, upstream)

    def _connect(self, stack: contextlib.ExitStack, wanted: Host) -> socket.socket:
        try:
            *others, last = addresses_of(wanted, self.allowed)
        except NotAllowed as refusal:
            self._on_refusal(refusal.missing)
            raise
        for address in others:
            with ignoring(OSError):
                return self._track(_connection(address, wanted), stack)
        return self._track(_connection(last, wanted), stack)

    def _track(self, connection: socket.socket, stack: contextlib.ExitStack) -> socket.socket:
        stack.enter_context(connection).settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets.add(connection)
        stack.callback(self._sockets.discard, connection)
        return connection


def _connection(address: str, host: Host) -> socket.socket:
    return socket.create_connection((address, host.port or 0), _CONNECT_SECONDS)


def _relay(client: socket.socket, upstream: socket.socket) -> None:
    """Pass bytes both ways, until both have ended."""

    def copy(source: socket.socket, target: socket.socket) -> None:
        with ignoring(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with ignoring(OSError):
            target.shutdown(socket.SHUT_WR)

    outward = _in_background(copy, client, upstream)
    copy(upstream, client)
    outward.join()


def _in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="addenda-proxy", daemon=True)
    thread.start()
    return thread
