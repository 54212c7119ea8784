"""The proxy that is a sandbox's only way to the hosts that it may reach.

It runs in the host, on sockets that listen on the sandbox's loopback. Programs find it by the usual
environment variables. One that ignores them reaches nothing, since the kernel gives it no other
route. It goes on through the user's own proxy, if they have one.
"""

import contextlib
import functools
import http.client
import importlib
import os
import re
import secrets
import socket
import ssl
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote, urlsplit

from addenda._util.aio import started_thread
from addenda._util.log import ignoring
from addenda.sandbox._access._installers import Installers, Login, basic_login
from addenda.sandbox._access._network import Host, NotAllowed, addresses_of

if TYPE_CHECKING:
    import trustme

AskForHost = Callable[[Host], bool]  # whether one connection may be made; it may take long to say

CERTIFICATE_FILES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO"),
)

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_MOST_CONNECTIONS = 128
_CONNECT_SECONDS, _PROOF_SECONDS = 30, 3


class Relay:
    """Accepts connections, attends to each in a thread, and ends them all when it is closed."""

    def __init__(self) -> None:
        self._room = threading.Semaphore(_MOST_CONNECTIONS)
        self._sockets: set[socket.socket] = set()
        self._listeners: list[socket.socket] = []

    def serve(
        self,
        listener: socket.socket,
        far_end: Callable[[socket.socket, contextlib.ExitStack], socket.socket | None],
    ) -> None:
        """Pass each client's bytes to and from the socket that `far_end` gives, if it gives one."""

        def accept() -> None:
            with ignoring(OSError):
                while self._room.acquire():
                    started_thread("addenda-proxy", attend, listener.accept()[0])

        def attend(client: socket.socket) -> None:
            with contextlib.ExitStack() as stack, ignoring(OSError, NotAllowed):
                stack.callback(self._room.release)
                if other := far_end(self.track(client, stack), stack):
                    outward = started_thread("addenda-proxy", _copy, client, other)
                    _copy(other, client)
                    outward.join()

        self._listeners.append(listener)
        started_thread("addenda-proxy", accept)

    @property
    def is_in_use(self) -> bool:
        return bool(self._sockets)

    def track(self, connection: socket.socket, stack: contextlib.ExitStack) -> socket.socket:
        """Have a connection closed with `stack`, and ended with this relay."""
        stack.enter_context(connection).settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets.add(connection)
        stack.callback(self._sockets.discard, connection)
        return connection

    def close(self) -> None:
        for each in (*self._listeners, *self._sockets):
            _end(each)
        for listener in self._listeners:
            listener.close()


class Proxy:
    """Passes a sandbox's connections on to the hosts in `allowed`, which may grow at any time.

    For any other host the connection waits for `ask`. If that is None, every host is allowed.
    Where other programs of the machine can reach the proxy, it has a `password`, without which
    none of the user's logins is used.
    """

    def __init__(self, ask: AskForHost | None, installers: Installers, *, is_private: bool) -> None:
        self.allowed: list[Host] = []
        self.installers = installers
        self.password = secrets.token_hex(16) if has_logins(installers) and not is_private else ""
        self._ask = ask
        self._relay = Relay()
        self._exceptions: dict[socket.socket, Host] = {}  # made only because `ask` said yes

    def serve(self, listener: socket.socket, only_to: Host | None = None) -> None:
        """Take HTTP requests from `listener`; or pass all its bytes on, `only_to` one host."""

        def far_end(client: socket.socket, stack: contextlib.ExitStack) -> socket.socket | None:
            from addenda.sandbox._access._proxy_http import Exchange  # most never need h11

            exchange = Exchange(self, stack)
            return exchange.tunnel(client, only_to) if only_to else exchange.answer(client)

        self._relay.serve(listener, far_end)

    def end_exceptions(self) -> None:
        """End the connections to hosts that were allowed only for a while."""
        for connection, host in list(self._exceptions.items()):
            if not any(entry.covers(host) for entry in self.allowed):
                _end(connection)

    def close(self) -> None:
        self._relay.close()

    def logins_at(self, host: Host) -> list[Login]:
        """The user's logins at a host, the one with the longest path first."""
        logins = (login for login in self.installers.logins if login.host == host)
        return sorted(logins, key=lambda login: -len(login.path))

    def connect(
        self, wanted: Host, stack: contextlib.ExitStack, *, is_tunnel: bool, has_password: bool
    ) -> tuple[socket.socket, dict[str, str] | None]:
        """Connect to a host, or raise `NotAllowed`.

        If the connection is to the user's proxy, and no tunnel, this also gives its headers.
        """
        onward = None if wanted.is_loopback else users_proxy(self.installers, wanted, is_tunnel)
        *others, last = self._addresses(wanted, is_tunnel, may_be_unknown=bool(onward))
        headers = None
        if onward:
            login = basic_login(unquote(onward.username or ""), unquote(onward.password or ""))
            headers = {"Proxy-Authorization": login} if onward.username and has_password else {}
            to_proxy = http.client.HTTPConnection(onward.hostname or "", onward.port or 80)
            to_proxy.timeout = _CONNECT_SECONDS
            if is_tunnel:
                to_proxy.set_tunnel(wanted.name, wanted.port, headers)
            to_proxy.connect()
            connection = to_proxy.sock
        else:
            connection = next(filter(None, (_tried(each, wanted) for each in others)), None)
            connection = connection or _connection(last, wanted)
        if self._ask and not any(entry.covers(wanted) for entry in self.allowed):
            # A copy, since the first loses its descriptor if TLS is started on it.
            self._exceptions[copy := stack.enter_context(connection.dup())] = wanted
            stack.callback(self._exceptions.pop, copy)
        return self._relay.track(connection, stack), None if is_tunnel else headers

    @functools.cached_property
    def tls(self) -> ssl.SSLContext:
        """A context that trusts what the user's own tools do."""
        return ssl.create_default_context(cadata=trusted_certificates(self.installers))

    def _addresses(self, wanted: Host, is_tunnel: bool, *, may_be_unknown: bool) -> list[str]:
        if not self._ask:
            return [wanted.name]

        def is_its_own(address: str) -> bool:
            is_mirror = wanted in self.installers.hosts
            return is_mirror or (is_tunnel and self._proves_its_name(address, wanted))

        allowed = list(self.allowed)
        while True:
            try:
                return addresses_of(wanted, allowed, is_its_own)
            except socket.gaierror:
                if not may_be_unknown:  # behind a proxy, names often cannot be looked up
                    raise
                return [wanted.name]
            except NotAllowed as refusal:
                if not self._ask(refusal.missing):
                    raise
                allowed.append(refusal.missing)

    def _proves_its_name(self, address: str, host: Host) -> bool:
        with (
            ignoring(OSError),
            _connection(address, host, _PROOF_SECONDS) as plain,
            self.tls.wrap_socket(plain, server_hostname=host.name),
        ):
            return True
        return False


def users_proxy(installers: Installers, host: Host, is_tls: bool) -> SplitResult | None:
    """The HTTP proxy through which the user's own programs would reach a host."""
    if not any(name.lower().endswith("_proxy") for name in os.environ) and not installers.proxy:
        return None
    from addenda._util.network import proxy_for

    url = proxy_for(f"{'https' if is_tls else 'http'}://{host}", otherwise=installers.proxy)
    return urlsplit(url) if url and url.startswith("http://") else None


def has_logins(installers: Installers) -> bool:
    """Whether the user has logins that only the proxy may use: a registry's, or their proxy's."""
    proxies = [text for name, text in os.environ.items() if name.lower().endswith("_proxy")]
    return bool(installers.logins) or any(
        "@" in (url or "") for url in (*proxies, installers.proxy)
    )


def trusted_certificates(installers: Installers) -> str:
    """The authorities that this machine or one of the user's tools trusts, as one PEM text."""
    named = (os.environ.get(name) for name in CERTIFICATE_FILES)
    system = ssl.get_default_verify_paths().cafile or importlib.import_module("certifi").where()
    found: list[str] = []
    for path in dict.fromkeys(filter(None, [system, *named, *installers.certificates])):
        with ignoring(OSError), open(os.path.expanduser(path), errors="replace") as file:
            found += _CERTIFICATE.findall(file.read())  # and no private key beside them
    return "".join(f"{certificate}\n" for certificate in dict.fromkeys(found))


@functools.cache
def own_authority() -> "trustme.CA":
    """The authority with which the proxy stands in for a registry, to add the user's login.

    Only sandboxes trust it, and its key ends with this process.
    """
    import trustme

    return trustme.CA(organization_name="addenda's proxy")


def _connection(address: str, host: Host, seconds: float = _CONNECT_SECONDS) -> socket.socket:
    return socket.create_connection((address, host.port or 0), seconds)


def _tried(address: str, host: Host) -> socket.socket | None:
    with ignoring(OSError):
        return _connection(address, host)
    return None


def _end(connection: socket.socket) -> None:
    with ignoring(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # which wakes the thread that waits on it


def _copy(source: socket.socket, target: socket.socket) -> None:
    with ignoring(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with ignoring(OSError):
        target.shutdown(socket.SHUT_WR)
