"""A proxy on loopback that passes everything through as it comes, and logs the prompts."""

import contextlib
import json
import os
import socketserver
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import parse_qsl

import h11

from addenda._util.log import ignoring
from addenda.errors import ConfigError, JournalError
from addenda.lab._audit._blocks import is_request
from addenda.lab._audit._recording import Recording, Tap

if TYPE_CHECKING:
    import httpx

Headers = list[tuple[str, str]]

MAX_BODY_BYTES = 64 << 20
_NOT_HTTP = "a request is not valid HTTP"
_HOP_BY_HOP = {
    *("connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer"),
    *("transfer-encoding", "upgrade", "host", "expect"),
}


class Recorder:
    """A proxy on loopback that passes requests on to `upstream`, and logs their prompts.

    It serves at `url` until it is closed. `on_problem` is told of whatever it could not do.
    """

    def __init__(
        self,
        upstream: str,
        log: str | os.PathLike[str],
        *,
        port: int = 0,
        on_problem: Callable[[str], object] = lambda _: None,
    ) -> None:
        import httpx

        from addenda._util.network import client_options, proxy_for

        self._upstream = _checked(upstream)
        self._base = self._upstream.raw_path.decode().rstrip("/")
        self._on_problem = on_problem
        with contextlib.ExitStack() as stack:
            try:
                server = stack.enter_context(_Server(("127.0.0.1", port), _Handler))
            except (OSError, OverflowError) as error:
                reason = getattr(error, "strerror", error)
                raise ConfigError(f"cannot listen on port {port}: {reason}") from None
            server.recorder = self
            self._recording = stack.enter_context(contextlib.closing(Recording(Path(log))))
            # How long to wait for a model, and for how many at once, is the client's to decide.
            limits = httpx.Limits(max_connections=None)
            self._client = stack.enter_context(
                httpx.Client(
                    timeout=httpx.Timeout(None, connect=30),
                    limits=limits,
                    **client_options(proxy_for(upstream)),
                )
            )
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            self._stack = stack.pop_all()
        self.url = f"http://127.0.0.1:{server.server_address[1]}{self._base}"

    @property
    def count(self) -> int:
        """The number of requests recorded so far."""
        return self._recording.count

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pass_on(
        self, tap: Tap, method: str, target: str, headers: Headers, data: bytes
    ) -> "httpx.Response":
        import httpx

        path, _, query = target.partition("?")
        try:
            if is_request(body := _parsed(data, headers)):
                self._recording.start(tap, path, body, [*headers, *parse_qsl(query)])
        except (ValueError, RecursionError, zlib.error) as error:
            self._on_problem(f"a request to {path} was passed on but not recorded: {error}")
        if not f"{path}/".startswith(f"{self._base}/"):
            target = self._base + target
        url = self._upstream.copy_with(raw_path=target.encode("latin-1"))
        # Not the client's own request, which would add its headers and cookies.
        request = httpx.Request(method, url, headers=_end_to_end(headers), content=data)
        request.extensions["timeout"] = self._client.timeout.as_dict()
        return self._client.send(request, stream=True)

    def _tapped(self, tap: Tap, response: "httpx.Response") -> Iterator[bytes]:
        """Yield the reply's bytes, and let `tap` read them on the way.

        The request's line is in the log by the time that the client has the whole reply.
        """
        tap.begin(response.status_code, response.headers)
        for piece in response.iter_raw():
            tap.feed(piece)
            if tap.is_whole:
                self._record(tap)
            yield piece
        self._record(tap)

    def _record(self, tap: Tap) -> None:
        try:
            self._recording.end(tap)
        except (JournalError, RecursionError) as error:
            self._on_problem(f"a request was passed on but not recorded: {error}")


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    recorder: Recorder


class _Refused(Exception):
    """A request goes no further. The arguments are the reply's status and its message."""


class _Handler(socketserver.StreamRequestHandler):
    """One client's connection. h11 reads and writes its HTTP."""

    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self._http = h11.Connection(h11.SERVER)
        with ignoring(OSError, h11.LocalProtocolError):  # the client has gone
            try:
                while isinstance(request := self._receive(), h11.Request):
                    try:
                        self._forward(request, tap := Tap())
                    finally:
                        self.server.recorder._record(tap)
                    self._http.start_next_cycle()  # which raises unless the connection stays open
            except _Refused as refusal:
                self._refuse(*refusal.args)

    def _forward(self, request: h11.Request, tap: Tap) -> None:
        import httpx

        recorder = self.server.recorder
        target, headers = request.target.decode("latin-1"), _as_text(request.headers.raw_items())
        host = dict(request.headers).get(b"host", b"localhost").partition(b":")[0]
        # A web page can reach loopback under its own host name.
        if not target.startswith("/") or host not in (b"127.0.0.1", b"localhost"):
            raise _Refused(400, f"use {recorder.url} as the base URL")
        data = self._body(request)
        try:
            response = recorder._pass_on(tap, request.method.decode(), target, headers, data)
        except (ValueError, httpx.InvalidURL, httpx.LocalProtocolError):
            raise _Refused(400, _NOT_HTTP) from None
        except httpx.HTTPError as error:
            raise _Refused(502, f"no answer from {recorder._upstream.host}: {error}") from None
        with contextlib.closing(response):
            try:
                self._reply(
                    response.status_code,
                    _as_text(response.headers.raw),
                    recorder._tapped(tap, response),
                )
            except httpx.HTTPError as error:  # the reply is not ended, so the client sees that too
                recorder._on_problem(f"a reply was cut short: {error}")

    def _body(self, request: h11.Request) -> bytes:
        data, stated = bytearray(), int(dict(request.headers).get(b"content-length", 0))
        if self._http.they_are_waiting_for_100_continue and stated <= MAX_BODY_BYTES:
            self._send(h11.InformationalResponse(status_code=100, headers=[]))
        while max(stated, len(data)) <= MAX_BODY_BYTES:
            if not isinstance(piece := self._receive(), h11.Data):
                return bytes(data)
            data += piece.data
        raise _Refused(413, f"a request is larger than {MAX_BODY_BYTES >> 20} MB")

    def _refuse(self, status: int, message: str) -> None:
        self.server.recorder._on_problem(message)
        data = json.dumps({"error": {"message": f"addenda cache record: {message}"}}).encode()
        headers = [("content-type", "application/json"), ("content-length", str(len(data)))]
        self._reply(status, headers, [data], close=True)

    def _reply(
        self, status: int, headers: Headers, pieces: Iterable[bytes], *, close: bool = False
    ) -> None:
        sent = _end_to_end(headers) + ([(b"connection", b"close")] if close else [])
        self._send(h11.Response(status_code=status, headers=sent))
        for piece in pieces:
            self._send(h11.Data(piece))
        self._send(h11.EndOfMessage())

    def _receive(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(self.connection.recv(1 << 16))
        except h11.RemoteProtocolError:
            raise _Refused(400, _NOT_HTTP) from None
        return event

    def _send(self, event: h11.Event) -> None:
        self.wfile.write(self._http.send(event) or b"")


def _checked(upstream: str) -> "httpx.URL":
    import httpx

    with ignoring(httpx.InvalidURL):
        url = httpx.URL(upstream)
        if url.userinfo or url.query:
            raise ConfigError("the upstream URL takes no password or query; the client sends those")
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ConfigError("the upstream must be a URL that starts with http:// or https://")


def _as_text(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def _end_to_end(headers: Headers) -> list[tuple[bytes, bytes]]:
    """Select the headers that a proxy passes on, and encode them as the bytes that they were."""
    kept = ((name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP)
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in kept]


def _parsed(data: bytes, headers: Headers) -> Any:
    """Unpack and parse a request's body.

    Gives None for what is not meant as JSON, such as an upload.
    """
    encoding = next((v.lower() for k, v in headers if k.lower() == "content-encoding"), "identity")
    if encoding in ("gzip", "deflate"):
        data = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MAX_BODY_BYTES)
    elif encoding != "identity":
        raise ValueError(f"it is compressed with {encoding}")
    return json.loads(data) if data.lstrip().startswith(b"{") else None
