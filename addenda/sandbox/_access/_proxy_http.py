"""The proxy's HTTP: one request from a client, which is refused, passed on, or made a tunnel."""

import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import SplitResult, urlsplit

import h11
from attrs import frozen

from addenda._util.log import ignoring
from addenda.errors import ConfigError
from addenda.sandbox._access._network import Host, NotAllowed

Connect = Callable[[Host], socket.socket]

_FOR_THE_PROXY = (b"host", b"connection", b"proxy-connection", b"proxy-authorization", b"expect")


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


def answer(connection: socket.socket, connect: Connect) -> socket.socket | None:
    """Serve one request. Returns the far end of a tunnel, if the client has opened one."""
    client = _Side(h11.Connection(h11.SERVER), connection)
    with ignoring(h11.ProtocolError):
        if not isinstance(request := client.receive(), h11.Request):
            return None
        try:
            url = _target_of(request)
            upstream = connect(Host(Host.parse(url.hostname or "").name, url.port or 80))
        except NotAllowed as refusal:
            _refuse(client, 403, f"the sandbox may not reach {refusal.missing}")
        except (ValueError, ConfigError):
            _refuse(client, 400, "this proxy takes http:// URLs, and CONNECT")
        except OSError as error:
            _refuse(client, 502, f"cannot connect: {error.strerror or 'timed out'}")
        else:
            if request.method == b"CONNECT":
                client.send(h11.Response(status_code=200, headers=[]))
                upstream.sendall(client.http.trailing_data[0])
                return upstream
            _forward(request, url, client, _Side(h11.Connection(h11.CLIENT), upstream))
    return None


def _target_of(request: h11.Request) -> SplitResult:
    target = request.target.decode()
    if request.method == b"CONNECT":
        return urlsplit(f"//{target}")
    if (url := urlsplit(target)).scheme != "http":
        raise ValueError(target)
    return url


def _forward(request: h11.Request, url: SplitResult, client: _Side, server: _Side) -> None:
    """Pass on one request and its response. The Host header is the host that was judged."""
    headers = [(b"Host", url.netloc.rpartition("@")[2].encode()), *_passed_on(request)]
    path = url._replace(scheme="", netloc="", path=url.path or "/").geturl()
    server.send(h11.Request(method=request.method, target=path, headers=headers))
    if client.http.they_are_waiting_for_100_continue:
        client.send(h11.InformationalResponse(status_code=100, headers=[]))
    while server.http.our_state is h11.SEND_BODY:
        server.send(client.receive())
    while client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
        match event := server.receive():
            case h11.Response(status_code=status, reason=reason):
                headers = _passed_on(event)
                client.send(h11.Response(status_code=status, reason=reason, headers=headers))
            case h11.Data() | h11.EndOfMessage():
                client.send(event)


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
