"""The proxy's HTTP: one request from a client, which is refused, passed on, or made a tunnel.

A tunnel to a registry at which the user has a login ends in the proxy, which adds that login to the
request inside. So the addresses in lock files stay as they are, and no password enters the sandbox.
"""

import contextlib
import hmac
import http.client
import re
import socket
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import h11
from attrs import frozen

from addenda._util.log import ignoring
from addenda.errors import ConfigError
from addenda.sandbox._access._installers import Login, basic_login
from addenda.sandbox._access._network import Host, NotAllowed
from addenda.sandbox._access._proxy import Proxy, own_authority

_FOR_THE_PROXY = (b"host", b"connection", b"proxy-connection", b"proxy-authorization", b"expect")
# Where cargo's settings of an index, or a page of a Python index, name their downloads.
_DOWNLOAD = re.compile(r'(?:"dl" *: *"|href="(?=[^"]{1,500}\.whl))(https?://[^/"]+)')
_MOST_DOWNLOAD_HOSTS, _MOST_PAGE_BYTES, _PAGE_SECONDS = 3, 1 << 20, 10


@frozen
class _Side:
    """One of the two HTTP connections of a request."""

    http: h11.Connection
    connection: socket.socket

    def receive(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(self.connection.recv(1 << 16))
        return event

    def send(self, event: h11.Event) -> None:
        self.connection.sendall(self.http.send(event) or b"")


class Exchange:
    """All that the proxy does for one client. `stack` closes its connections."""

    def __init__(self, proxy: Proxy, stack: contextlib.ExitStack) -> None:
        self._proxy, self._stack = proxy, stack
        self._has_password = not proxy.password

    def answer(self, connection: socket.socket) -> socket.socket | None:
        """Serve one request. Returns the far end of a tunnel, if its bytes are to be passed on."""
        client = _Side(h11.Connection(h11.SERVER), connection)
        with ignoring(h11.ProtocolError):
            if not isinstance(request := client.receive(), h11.Request):
                return None
            said = dict(request.headers).get(b"proxy-authorization", b"")
            wanted = basic_login("sandbox", self._proxy.password).encode()
            self._has_password |= hmac.compare_digest(said, wanted)
            target, is_tunnel = request.target.decode(), request.method == b"CONNECT"
            try:
                if not is_tunnel and not target.startswith("http://"):
                    raise ValueError(target)
                host = Host.of_url(f"//{target}" if is_tunnel else target)
                upstream, headers = self._connect(host, is_tunnel=is_tunnel)
            except NotAllowed as refusal:
                _refuse(client, 403, f"the sandbox may not reach {refusal.missing}")
            except (ValueError, ConfigError):
                _refuse(client, 400, "this proxy takes http:// URLs, and CONNECT")
            except (OSError, http.client.HTTPException) as error:
                why = getattr(error, "strerror", None) or str(error)
                _refuse(client, 502, f"cannot connect: {ascii(why)[1:-1]:.200}")
            else:
                if not is_tunnel:
                    self._forward(request, host, client, upstream, headers)
                    return None
                client.send(h11.Response(status_code=200, headers=[]))
                if early := client.http.trailing_data[0]:
                    upstream.sendall(early)
                    return upstream
                return self.tunnel(connection, host, upstream)
        return None

    def tunnel(
        self, connection: socket.socket, host: Host, upstream: socket.socket | None = None
    ) -> socket.socket | None:
        """Return the far end of a tunnel; or serve the request in it, if it may need a login."""
        upstream = upstream or self._connect(host, is_tunnel=True)[0]
        if not self._has_password or not (logins := self._proxy.logins_at(host)):
            return upstream
        if logins[0].is_tls:
            upstream = self._secured(upstream, host)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            own_authority().issue_cert(host.name).configure_cert(context)
            connection = context.wrap_socket(connection.dup(), server_side=True)
            self._stack.enter_context(connection)
        client = _Side(h11.Connection(h11.SERVER), connection)
        with ignoring(h11.ProtocolError):
            if isinstance(request := client.receive(), h11.Request):
                self._forward(request, host, client, upstream)
        return None

    def download_hosts(self, index: Host) -> list[Host]:
        """Ask a registry's index for the hosts from which its packages are downloaded."""
        mirrors = [url for url in self._proxy.installers.mirrors if Host.of_url(url) == index]
        usual = [f"https://{index}/simple", f"https://{index}"]
        pages = [
            f"{url.rstrip('/')}/{p}" for url in mirrors or usual for p in ("pip/", "config.json")
        ]
        for url in pages:
            with ignoring(OSError, NotAllowed, ValueError, ConfigError, http.client.HTTPException):
                if found := dict.fromkeys(_DOWNLOAD.findall(self._get(url, index))):
                    hosts = [host for host in map(Host.of_url, found) if host != index]
                    # The index must not open this machine, or a private address, to the sandbox.
                    return [host for host in hosts if host.is_name][:_MOST_DOWNLOAD_HOSTS]
        return []

    def _get(self, url: str, host: Host) -> str:
        is_tls, path = url.startswith("https"), urlsplit(url).path
        upstream = self._connect(host, is_tunnel=True)[0]
        upstream.settimeout(_PAGE_SECONDS)
        with contextlib.closing(http.client.HTTPConnection(_authority(host))) as client:
            client.sock = self._secured(upstream, host) if is_tls else upstream
            path, headers, _ = self._logged_in(host, "GET", path, is_tls)
            client.request("GET", path, headers=headers)
            return client.getresponse().read(_MOST_PAGE_BYTES).decode(errors="replace")

    def _connect(
        self, host: Host, *, is_tunnel: bool
    ) -> tuple[socket.socket, Mapping[str, str] | None]:
        has_password = self._has_password
        return self._proxy.connect(
            host, self._stack, is_tunnel=is_tunnel, has_password=has_password
        )

    def _secured(self, upstream: socket.socket, host: Host) -> socket.socket:
        """Start TLS on a copy of a connection, so that the proxy can still end the original."""
        secured = self._proxy.tls.wrap_socket(upstream.dup(), server_hostname=host.name)
        return self._stack.enter_context(secured)

    def _logged_in(
        self, host: Host, method: str, path: str, is_tls: bool
    ) -> tuple[str, dict[str, str], Login | None]:
        """A request's path and headers with the user's login, and the login whose key it has."""
        logins = self._proxy.logins_at(host) if self._has_password else ()
        usable = [each for each in logins if each.is_tls == is_tls and each.covers(method, path)]
        headers = next(({"Authorization": each.header} for each in usable if each.header), {})
        if keyed := next((each for each in usable if each.key), None):
            path = path.replace(keyed.stand_in, keyed.key, 1)
            headers["Accept-Encoding"] = "identity"  # so that the key can be found in the answer
        return path, headers, keyed

    def _forward(
        self,
        request: h11.Request,
        host: Host,
        client: _Side,
        upstream: socket.socket,
        for_users_proxy: Mapping[str, str] | None = None,
    ) -> None:
        """Pass on one request and its response. The Host header is the host that was judged."""
        url, is_tls = urlsplit(request.target.decode()), isinstance(upstream, ssl.SSLSocket)
        path = url._replace(scheme="", netloc="", path=url.path or "/").geturl()
        path, own, keyed = self._logged_in(host, request.method.decode(), path, is_tls)
        replaced = {name.lower().encode() for name in own}
        headers: list[Any] = [
            each for each in _passed_on(request) if each[0].lower() not in replaced
        ]
        own |= {"Host": _authority(host), **(for_users_proxy or {})}
        target = path if for_users_proxy is None else f"http://{_authority(host)}{path}"
        server = _Side(h11.Connection(h11.CLIENT), upstream)
        server.send(
            h11.Request(method=request.method, target=target, headers=[*own.items(), *headers])
        )
        if client.http.they_are_waiting_for_100_continue:
            client.send(h11.InformationalResponse(status_code=100, headers=[]))
        while server.http.our_state is h11.SEND_BODY:
            server.send(client.receive())
        _pass_back(server, client, keyed)


def _pass_back(server: _Side, client: _Side, keyed: Login | None) -> None:
    """Pass on a response. If the request had a key in its path, the links in it may have too."""
    key, stand_in = (keyed.key.encode(), keyed.stand_in.encode()) if keyed else (b"", b"")
    held = b""  # which may be the start of the key
    while client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
        match event := server.receive():
            case h11.Response(status_code=status, reason=reason):
                headers = [(name, text.replace(key, stand_in)) for name, text in _passed_on(event)]
                client.send(h11.Response(status_code=status, reason=reason, headers=headers))
            case h11.Data(data=data) if key:
                held = (held + data).replace(key, stand_in)
                client.send(h11.Data(held[: -len(key)]))
                held = held[-len(key) :]
            case h11.Data():
                client.send(event)
            case h11.EndOfMessage():
                if held:
                    client.send(h11.Data(held))
                client.send(event)


def _authority(host: Host) -> str:
    """A host as a URL has it, without the usual port."""
    return str(Host(host.name) if host.port in (80, 443) else host)


def _passed_on(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    """The headers of `message` to pass on, with `Connection: close`.

    No connection serves a second request, which could be for another host.
    """
    kept = [each for each in message.headers.raw_items() if each[0].lower() not in _FOR_THE_PROXY]
    return [*kept, (b"Connection", b"close")]


def _refuse(client: _Side, status: int, why: str) -> None:
    body = f"{why}\n".encode()
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body)))]
    headers += [("X-Proxy-Error", why), ("Connection", "close")]
    client.send(h11.Response(status_code=status, reason=why, headers=headers))
    client.send(h11.Data(body))
