"""The proxy: a sandbox's only way to the network, which lets through the hosts that are allowed.

It runs in the host, on sockets that listen on the sandbox's loopback. Programs find it by the usual
variables. One that ignores them reaches nothing, since the kernel gives it no other route.
"""

import contextlib
import functools
import socket
import threading
from collections.abc import Callable, Iterable

from addenda._util.log import ignoring
from addenda.sandbox._hosts import Host, NotAllowed, addresses_of

_MOST_CONNECTIONS = 128
_CONNECT_SECONDS = 30


class Proxy:
    """`on_refusal` hears of each entry that a request lacked. `allowed` may grow at any time."""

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
        from addenda.sandbox._proxy_http import answer  # most sandboxes never need h11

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
