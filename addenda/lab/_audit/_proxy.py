"""A proxy on loopback that passes everything through as it comes, and logs the prompts."""

import contextlib
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import parse_qsl

from addenda._util.log import ignoring
from addenda.errors import ConfigError, JournalError
from addenda.lab._audit._blocks import is_request
from addenda.lab._audit._recording import Recording

if TYPE_CHECKING:
    import httpx

MAX_BODY_BYTES = 64 << 20
_HOP_BY_HOP = {
    *("connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer"),
    *("transfer-encoding", "upgrade", "host", "expect"),
}


class Recorder:
    """Serves at `url` until it is closed. `on_problem` hears of what it could not do."""

    def __init__(
        self,
        upstream: str,
        log: str | os.PathLike[str],
        *,
        port: int = 0,
        on_problem: Callable[[str], object] = lambda _: None,
    ) -> None:
        import httpx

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
                httpx.Client(timeout=httpx.Timeout(None, connect=30), limits=limits)
            )
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            self._stack = stack.pop_all()
        self.url = f"http://127.0.0.1:{server.server_port}{self._base}"

    @property
    def count(self) -> int:
        """The requests recorded so far."""
        return self._recording.count

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pass_on(
        self, method: str, target: str, headers: list[tuple[str, str]], data: bytes
    ) -> "httpx.Response":
        import httpx

        path, _, query = target.partition("?")
        try:
            if is_request(body := _parsed(data, headers)):
                self._recording.add(path, body, [*headers, *parse_qsl(query)])
        except (JournalError, ValueError, RecursionError, zlib.error) as error:
            self._on_problem(f"a request to {path} was passed on but not recorded: {error}")
        if not f"{path}/".startswith(f"{self._base}/"):
            target = self._base + target
        url = self._upstream.copy_with(raw_path=target.encode("latin-1"))
        sent = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in _end_to_end(headers)]
        # Not the client's own request, which would add its headers and cookies.
        request = httpx.Request(method, url, headers=sent, content=data)
        request.extensions["timeout"] = self._client.timeout.as_dict()
        return self._client.send(request, stream=True)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    recorder: Recorder


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with ignoring(OSError):  # the client has gone
            super().handle()

    def _forward(self) -> None:
        import httpx

        recorder = self.server.recorder
        host = self.headers.get("host", "localhost").partition(":")[0]
        # A web page can reach loopback under its own host name.
        if not self.path.startswith("/") or host not in ("127.0.0.1", "localhost"):
            return self._refuse(400, f"use {recorder.url} as the base URL")
        try:
            if (data := self._body()) is None:
                return self._refuse(413, f"a request is larger than {MAX_BODY_BYTES >> 20} MB")
            response = recorder._pass_on(self.command, self.path, self.headers.items(), data)
        except (ValueError, httpx.InvalidURL, httpx.LocalProtocolError):
            return self._refuse(400, "a request is not valid HTTP")
        except httpx.HTTPError as error:
            return self._refuse(502, f"no answer from {recorder._upstream.host}: {error}")
        with contextlib.closing(response):
            try:
                self._relay(response)
            except httpx.HTTPError as error:  # the client must see it cut short too
                self.close_connection = True
                recorder._on_problem(f"a reply was cut short: {error}")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = do_OPTIONS = _forward

    def _body(self) -> bytes | None:
        """None if it is too large."""
        if "chunked" not in self.headers.get("transfer-encoding", "").lower():
            size = int(self.headers.get("content-length", 0))
            return self.rfile.read(size) if 0 <= size <= MAX_BODY_BYTES else None
        data = bytearray()
        while size := int(self.rfile.readline(1024).partition(b";")[0], 16):
            if not 0 < size <= MAX_BODY_BYTES - len(data):
                return None
            data += self.rfile.read(size + 2)[:size]
        while self.rfile.readline(1024).strip():
            pass
        return bytes(data)

    def _relay(self, response: "httpx.Response") -> None:
        self.send_response_only(response.status_code)
        headers = [(k.decode("latin-1"), v.decode("latin-1")) for k, v in response.headers.raw]
        for name, value in _end_to_end(headers):
            self.send_header(name, value)
        empty = self.command == "HEAD" or response.status_code in (204, 304)
        if chunked := not empty and "content-length" not in response.headers:
            self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in response.iter_raw():
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)
        if chunked:
            self.wfile.write(b"0\r\n\r\n")

    def _refuse(self, status: int, message: str) -> None:
        self.server.recorder._on_problem(message)
        data = json.dumps({"error": {"message": f"addenda cache record: {message}"}}).encode()
        self.send_response_only(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: Any) -> None:
        """Nothing, since a URL may hold a key."""


def _checked(upstream: str) -> "httpx.URL":
    import httpx

    with ignoring(httpx.InvalidURL):
        url = httpx.URL(upstream)
        if url.userinfo or url.query:
            raise ConfigError("the upstream URL takes no password or query; the client sends those")
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ConfigError("the upstream must be a URL that starts with http:// or https://")


def _end_to_end(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]


def _parsed(data: bytes, headers: list[tuple[str, str]]) -> Any:
    """None for what is not meant as JSON, such as an upload."""
    encoding = next((v.lower() for k, v in headers if k.lower() == "content-encoding"), "identity")
    if encoding in ("gzip", "deflate"):
        data = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MAX_BODY_BYTES)
    elif encoding != "identity":
        raise ValueError(f"it is compressed with {encoding}")
    return json.loads(data) if data.lstrip().startswith(b"{") else None
